/* What the C test programs share. */
#include <stdio.h>
#include <stdlib.h>

#include "meshcast.h"

#define EXPECT(condition) ((condition) ? (void)0 : failed(__LINE__, #condition))
#define OK(call) EXPECT((call) == MC_OK)
#define FAILS(call, status, words) EXPECT((call) == (status) && strstr(mc_last_error(), words))
#define HOLDS(tensor, ...) EXPECT(holds(tensor, (float[]){__VA_ARGS__}, sizeof((float[]){__VA_ARGS__})))
#define VECTOR(...) vector((float[]){__VA_ARGS__}, sizeof((float[]){__VA_ARGS__}) / sizeof(float))
#define OP(scope, name, ...) op(scope, name, MC_ARGS(__VA_ARGS__))
#define T mc_object

static inline void failed(int line, const char *condition) {
    fprintf(stderr, "line %d: %s (last error: %s)\n", line, condition, mc_last_error());
    exit(1);
}

static mc_handle kept[256], mesh;
static int kept_count;

static inline mc_handle keep(mc_handle handle) { return kept[kept_count++] = handle; }

static inline mc_handle vector(const float *data, int64_t n) {
    mc_handle t;
    OK(mc_tensor_new(MC_FLOAT32, &n, 1, data, &t));
    return keep(t);
}

static inline mc_handle op(mc_handle scope, const char *name, const mc_value *args, int32_t nargs) {
    mc_handle t;
    OK(mc_apply_one(scope, name, args, nargs, &t));
    return keep(t);
}

static inline mc_handle sharded(mc_handle t) { return OP(0, "shard_tensor", T(t), T(mesh), MC_LIST(mc_shard(0))); }

static inline mc_handle leaf(mc_handle t) {
    OK(mc_set_requires_grad(t, 1));
    return t;
}

static inline mc_handle grad_of(mc_handle t) {
    mc_handle grad;
    OK(mc_get_grad(t, &grad));
    return keep(grad);
}

static inline mc_tensor_info info_of(mc_handle t) {
    mc_tensor_info info;
    OK(mc_tensor_describe(t, &info));
    return info;
}

static inline int holds(mc_handle t, const float *want, size_t bytes) {
    float got[16];
    return mc_tensor_read(0, t, got, (int64_t)bytes) == MC_OK && !memcmp(got, want, bytes);
}
