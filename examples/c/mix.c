/* Shards one tensor, mixes it with a dense one, and runs backward. */
#include <stdio.h>
#include <stdlib.h>

#include "meshcast.h"

static void check(mc_status status) {
    if (status != MC_OK) {
        fprintf(stderr, "%s\n", mc_last_error());
        exit(1);
    }
}

int main(void) {
    mc_handle mesh, data, x, w, trace, scope, y, loss, grad;
    check(mc_mesh_new((int64_t[]){2}, 1, NULL, (const char *[]){"dp"}, &mesh));
    check(mc_tensor_new(MC_FLOAT32, (int64_t[]){3, 2}, 2, (float[]){1, 2, 3, 4, 5, 6}, &data));
    check(mc_apply_one(0, "shard_tensor", MC_ARGS(mc_object(data), mc_object(mesh), MC_LIST(mc_shard(0))), &x));
    check(mc_tensor_new(MC_FLOAT32, (int64_t[]){2}, 1, (float[]){10, 20}, &w));
    check(mc_set_requires_grad(w, 1));

    check(mc_trace_new(&trace));
    check(mc_scope_with_trace(0, trace, &scope));
    check(mc_apply_one(scope, "matmul", MC_ARGS(mc_object(x), mc_object(w)), &y));
    check(mc_apply_one(scope, "sum", MC_ARGS(mc_object(y)), &loss));
    check(mc_backward(scope, loss, 0, 0));

    float values[2];
    char summary[1024];
    int64_t room = sizeof summary;
    check(mc_get_grad(w, &grad));
    check(mc_tensor_read(scope, grad, values, sizeof values));
    check(mc_trace_summary(trace, summary, &room));
    printf("gradient: %g %g\n%s\n", values[0], values[1], summary);

    mc_handle all[] = {mesh, data, x, w, trace, scope, y, loss, grad};
    for (size_t i = 0; i < sizeof all / sizeof *all; i++) check(mc_release(all[i]));
    return 0;
}
