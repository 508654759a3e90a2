/* A custom op in C: y[b, h] = x[b, h] * w[h] * gain, with its sharding rule and gradient. */
#include "meshcast.h"

static const mc_api *mc;

static mc_status kernel(const mc_kernel_call *call) {
    const float *x = call->inputs[0].data, *w = call->inputs[1].data;
    float *y = call->outputs[0].data;
    int64_t width = call->inputs[1].size;
    for (int64_t i = 0; i < call->outputs[0].size; i++) y[i] = x[i] * w[i % width] * (float)call->attributes[0];
    return MC_OK;
}

/* Backward works on global tensors, so it needs no rule of its own. */
static mc_status backward(const mc_call *call) {
    mc_handle s = call->scope, grad = call->args[0], x = call->args[1], w = call->args[2], product = 0, total = 0;
    int32_t count = 1;
    mc_status status = mc->op_apply(s, call->op, (mc_handle[]){grad, w}, 2, call->attributes, &call->results[0], &count);
    if (!status) status = mc->apply_one(s, "multiply", MC_ARGS(mc_object(grad), mc_object(x)), &product);
    if (!status) status = mc->apply_one(s, "sum", MC_ARGS(mc_object(product), mc_int(0)), &total);
    if (!status) status = mc->apply_one(s, "multiply", MC_ARGS(mc_object(total), mc_float(call->attributes[0])), &call->results[1]);
    mc->release(product);
    mc->release(total);
    return status;
}

static const mc_op_def ops[] = {{
    .name = "row_scale", .inputs = "x, w", .attributes = "gain=1", .dtype = MC_FLOAT32,
    .signature = "bh,h->bh", .split = "bh", .kernel = kernel, .backward = backward,
}};

const mc_op_library *mc_op_library_open(const mc_api *api) {
    static const mc_op_library library = {MC_ABI_VERSION, 1, ops};
    mc = api;
    return &library;
}
