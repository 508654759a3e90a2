/* Uses ops, gradients and traces with no Python. Its arguments are an op library and a file to write. */
#include <pthread.h>

#include "kit.h"

static int destroyed;

static void layouts(void) {
    mc_handle dense = VECTOR(1, 2, 3), x = sharded(dense), found, shard;
    mc_value placements[MC_MAX_MESH_DIMS];
    mc_mesh_info info;
    int64_t count = MC_MAX_MESH_DIMS, ranks[2] = {-1, -1};
    char text[256];
    OK(mc_tensor_placements(x, placements, &count));
    EXPECT(count == 1 && placements[0].kind == MC_KIND_SHARD && placements[0].as.i == 0);
    OK(mc_tensor_mesh(dense, &found));
    EXPECT(found == 0);
    OK(mc_tensor_mesh(x, &found));
    OK(mc_mesh_describe(keep(found), &info));
    OK(mc_mesh_ranks(found, ranks, &count));
    EXPECT(info.ndim == 1 && info.shape[0] == 2 && count == 2 && ranks[0] == 5 && ranks[1] == -1);
    count = 3;
    OK(mc_mesh_dim_name(found, 0, text, &count));
    EXPECT(count == 4 && !strcmp(text, "d"));
    FAILS(mc_mesh_dim_name(found, 1, text, &count), MC_ERROR_INDEX, "dim 1");
    OK(mc_tensor_shard(0, x, 4, &shard));
    HOLDS(keep(shard), 3);
    FAILS(mc_tensor_shard(0, x, 0, &shard), MC_ERROR_VALUE, "[5 4]");
    count = sizeof text;
    OK(mc_tensor_visualize(x, text, &count));
    EXPECT(strstr(text, "| rank 5 | rank 4 |"));
}

static void scopes(const char *timeline) {
    mc_handle x = sharded(VECTOR(1, 2, 3)), w = leaf(VECTOR(4, 5, 6)), trace, traced, here, other, y;
    OK(mc_trace_new(&trace));
    OK(mc_scope_with_trace(0, keep(trace), &traced));
    OK(mc_scope_with_site(keep(traced), "model.c", 12, &here));
    mc_handle loss = OP(here, "sum", T(OP(keep(here), "multiply", T(x), T(w))));
    HOLDS(loss, 32);

    mc_conversion conversion;
    mc_collective collective;
    int64_t count = 1, launches;
    OK(mc_trace_conversions(trace, &conversion, &count));
    EXPECT(count == 1 && !strcmp(conversion.op, "multiply") && !strcmp(conversion.argument, "x2"));
    EXPECT(!strcmp(conversion.mesh, "[5, 4]") && !strcmp(conversion.file, "model.c") && conversion.line == 12);
    OK(mc_trace_collectives(trace, &collective, &count));
    EXPECT(count == 1 && !strcmp(collective.kind, "all_reduce") && collective.bytes == 4 && !collective.no_rule);
    OK(mc_trace_launches(trace, &launches));
    EXPECT(launches > 0);
    OK(mc_trace_save(trace, timeline));
    FAILS(mc_trace_save(trace, "/"), MC_ERROR_OS, "save");

    OK(mc_backward(0, loss, 0, 0));
    HOLDS(grad_of(w), 1, 2, 3);
    EXPECT(!info_of(grad_of(w)).is_dist && !info_of(w).is_dist);
    FAILS(mc_backward(0, loss, 0, 0), MC_ERROR_AUTOGRAD, "backward");

    OK(mc_scope_with_grad(0, 0, &other));
    OK(mc_apply_in_place(keep(other), "subtract", MC_ARGS(T(w), T(x))));
    HOLDS(w, 3, 3, 3);
    OK(mc_scope_with_policy(here, MC_POLICY_ERROR, &other));
    FAILS(mc_apply_one(keep(other), "add", MC_ARGS(T(x), T(w)), &y), MC_ERROR_CONVERSION, "add: x2 is dense");
    OK(mc_scope_with_policy(here, MC_POLICY_WARN, &other));
    OP(keep(other), "add", T(x), T(w));
    OK(mc_sync(0));
    OK(mc_scope_with_fusion(traced, 0, &other));
    OK(mc_trace_launches(trace, &launches));
    OP(keep(other), "negative", T(OP(0, "ones", mc_int(1 << 20))));
    OK(mc_trace_launches(trace, &count));
    EXPECT(count > launches);
    FAILS(mc_scope_with_policy(0, 9, &other), MC_ERROR_VALUE, "policy");
}

static void count_destroyed(void *data) { destroyed += data != NULL; }

static mc_status scale_by_data(const mc_call *call) {
    return mc_apply_one(call->scope, "multiply", MC_ARGS(T(call->args[0]), T(*(mc_handle *)call->data)), call->results);
}

static mc_status refuse(const mc_call *call) {
    call->results[0] = call->args[0];
    return mc_fail(MC_ERROR_VALUE, "not today");
}

static mc_status product(const mc_call *call) {
    call->results[1] = call->args[0];
    call->results[2] = call->args[1];
    return mc_apply_one(call->scope, "multiply", MC_ARGS(T(call->args[0]), T(call->args[1])), call->results);
}

static mc_status product_backward(const mc_call *call) {
    for (int i = 0; i < 2; i++) OK(mc_apply_one(call->scope, "multiply", MC_ARGS(T(call->args[0]), T(call->args[2 - i])), &call->results[i]));
    return MC_OK;
}

static void gradients(void) {
    mc_handle x = leaf(sharded(VECTOR(1, 2, 3))), w = leaf(VECTOR(4, 5, 6)), scale = VECTOR(1, 10, 100), hook, y, grads[2];
    mc_function function = {"product", 1, 2, product, product_backward, &scale, count_destroyed};
    OK(mc_function_apply(0, &function, (mc_handle[]){x, w}, 2, &y));
    HOLDS(keep(y), 4, 10, 18);
    OK(mc_grad(0, &y, &scale, 1, (mc_handle[]){x, w}, 2, MC_RETAIN_GRAPH, grads));
    HOLDS(keep(grads[0]), 4, 50, 600);
    HOLDS(keep(grads[1]), 1, 20, 300);

    OK(mc_set_grad(0, x, VECTOR(1, 1, 1)));
    OK(mc_register_hook(x, refuse, NULL, NULL, &hook));
    FAILS(mc_backward(0, y, scale, MC_RETAIN_GRAPH), MC_ERROR_VALUE, "the hook failed: not today");
    OK(mc_remove_hook(keep(hook)));
    OK(mc_register_hook(x, scale_by_data, &scale, count_destroyed, &hook));
    EXPECT(destroyed == 0);
    OK(mc_backward(0, y, VECTOR(1, 1, 1), 0));
    HOLDS(grad_of(x), 5, 51, 601);
    OK(mc_remove_hook(keep(hook)));
    EXPECT(info_of(grad_of(x)).is_dist && destroyed == 2);
    FAILS(mc_register_hook(scale, refuse, &scale, count_destroyed, &hook), MC_ERROR_AUTOGRAD, "never run");
    EXPECT(destroyed == 3);
    function.nsaved = 3;
    FAILS(mc_function_apply(0, &function, (mc_handle[]){x, w}, 2, &y), MC_ERROR_TYPE, "product: forward must");

    y = OP(0, "sum", T(OP(0, "pow", T(x), mc_int(3))));
    OK(mc_grad(0, &y, NULL, 1, &x, 1, MC_CREATE_GRAPH, grads));
    OK(mc_grad(0, grads, &scale, 1, &x, 1, 0, grads + 1));
    HOLDS(keep(grads[0]), 3, 12, 27);
    HOLDS(keep(grads[1]), 6, 120, 1800);
}

static mc_status running_sum(const mc_kernel_call *call) {
    const float *x = call->inputs[0].data;
    float *y = call->outputs[0].data, total = 0;
    for (int64_t i = 0; i < call->inputs[0].size; i++) y[i] = total += x[i];
    return MC_OK;
}

static mc_status one_longer(const mc_infer_call *call) {
    call->outputs[0].shape[0]++;
    return MC_OK;
}

static void custom_ops(const char *library) {
    mc_handle x = sharded(VECTOR(1, 2, 3)), custom, y;
    int32_t count = 1;
    mc_op_def def = {.name = "running_sum", .inputs = "x", .dtype = MC_FLOAT32, .kernel = running_sum, .infer = one_longer};
    OK(mc_op_new(&def, &custom));
    OK(mc_op_apply(0, keep(custom), &x, 1, NULL, &y, &count));
    HOLDS(keep(y), 1, 3, 6, 0);
    OK(mc_op_check(0, custom, &x, 1, NULL));

    def.signature = "i->i", def.split = "i", def.infer = NULL;
    OK(mc_op_new(&def, &custom));
    FAILS(mc_op_check(0, keep(custom), &x, 1, NULL), MC_ERROR_VALUE, "Shard(0)");
    def.attributes = "gain";
    FAILS(mc_op_new(&def, &custom), MC_ERROR_VALUE, "default");

    OK(mc_op_load(library, "row_scale", &custom));
    mc_handle inputs[] = {OP(0, "reshape", T(x), MC_LIST(mc_int(3), mc_int(1))), VECTOR(2)};
    OK(mc_op_apply(0, keep(custom), inputs, 2, (double[]){10}, &y, &count));
    HOLDS(keep(y), 20, 40, 60);
    FAILS(mc_op_apply(0, custom, inputs, 1, NULL, &y, &count), MC_ERROR_TYPE, "takes 2 tensors");
    FAILS(mc_op_load(library, "other", &custom), MC_ERROR_VALUE, "no op named");
}

static void *fail_elsewhere(void *unused) {
    EXPECT(!*mc_last_error());
    FAILS(mc_set_num_threads(-1), MC_ERROR_VALUE, "-1");
    return unused;
}

static void errors(void) {
    mc_handle x = sharded(VECTOR(1, 2, 3)), gone, reused, far, y;
    mc_tensor_info info;
    OK(mc_apply_one(0, "negative", MC_ARGS(T(x)), &gone));
    OK(mc_release(gone));
    FAILS(mc_release(gone), MC_ERROR_HANDLE, "was released");
    OK(mc_apply_one(0, "negative", MC_ARGS(T(x)), &reused));
    FAILS(mc_apply_one(0, "add", MC_ARGS(T(x), T(gone)), &y), MC_ERROR_HANDLE, "add: handle");
    FAILS(mc_release(gone), MC_ERROR_HANDLE, "was released");
    HOLDS(keep(reused), -1, -2, -3);
    mc_handle made_up[] = {0, 1, -1, INT64_MAX, INT64_MIN, x + 100000, mesh};
    for (size_t i = 0; i < sizeof made_up / sizeof *made_up; i++) FAILS(mc_tensor_describe(made_up[i], &info), MC_ERROR_HANDLE, "handle");
    FAILS(mc_apply_one(x, "negative", MC_ARGS(T(x)), &y), MC_ERROR_HANDLE, "not a scope");
    FAILS(mc_apply_one(0, "negative", MC_ARGS(T(x)), NULL), MC_ERROR_VALUE, "NULL");
    FAILS(mc_apply_one(0, "negative", MC_ARGS(mc_string("x")), &y), MC_ERROR_TYPE, "got \"x\"");
    FAILS(mc_tensor_read(0, x, &info, 4), MC_ERROR_VALUE, "must be 12");

    OK(mc_mesh_new((int64_t[]){3}, 1, NULL, NULL, &far));
    mc_handle z = OP(0, "reshard", T(x), T(keep(far)), MC_LIST(mc_replicate()));
    FAILS(mc_apply_one(0, "add", MC_ARGS(T(x), T(z)), &y), MC_ERROR_MESH, "x2 is on mesh [0, 1, 2]");
    pthread_t thread;
    EXPECT(!pthread_create(&thread, NULL, fail_elsewhere, NULL) && !pthread_join(thread, NULL));
    EXPECT(strstr(mc_last_error(), "x2 is on mesh"));
}

static void seeds(void) {
    float first[2];
    OK(mc_manual_seed(7));
    OK(mc_tensor_read(0, OP(0, "rand", mc_int(2), mc_type(MC_FLOAT32)), first, sizeof first));
    OK(mc_manual_seed(7));
    HOLDS(OP(0, "rand", mc_int(2), mc_default(), mc_none()), first[0], first[1]);
}

int main(int argc, char **argv) {
    EXPECT(argc == 3 && mc_abi_version() == MC_ABI_VERSION);
    OK(mc_mesh_new((int64_t[]){2}, 1, (int64_t[]){5, 4}, (const char *[]){"d\xc3\xa9"}, &mesh));
    keep(mesh);
    layouts();
    scopes(argv[2]);
    gradients();
    custom_ops(argv[1]);
    errors();
    seeds();
    int64_t alive;
    while (kept_count) OK(mc_release(kept[--kept_count]));
    OK(mc_live_handles(&alive));
    EXPECT(alive == 0);
    return 0;
}
