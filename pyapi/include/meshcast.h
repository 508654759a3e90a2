/* The meshcast C ABI.
 *
 * Objects are handles, which the caller releases with mc_release. Every
 * function returns MC_OK or an error code, and then mc_last_error has the
 * message. A failed call changes no tensor. Any thread may call any function.
 */
#ifndef MESHCAST_H
#define MESHCAST_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Later versions only add to the ABI. */
#define MC_ABI_VERSION 1
#define MC_MAX_DIMS 32

/* Zero is no object. As a scope, it means the default settings. */
typedef int64_t mc_handle;

typedef int32_t mc_status;
enum {
    MC_OK,
    MC_ERROR_TYPE,
    MC_ERROR_VALUE,
    MC_ERROR_INDEX,
    MC_ERROR_MEMORY,
    MC_ERROR_OS,
    MC_ERROR_MESH,
    MC_ERROR_CONVERSION,
    MC_ERROR_DISTRIBUTED,
    MC_ERROR_CHECKPOINT,
    MC_ERROR_AUTOGRAD,
    MC_ERROR_INTERRUPTED,
    MC_ERROR_CALLBACK,
    MC_ERROR_HANDLE,
    MC_ERROR_INTERNAL,
    MC_ERROR_OVERFLOW
};

typedef int32_t mc_dtype;
enum {
    MC_BOOL = 1,
    MC_INT8, MC_INT16, MC_INT32, MC_INT64,
    MC_UINT8, MC_UINT16, MC_UINT32, MC_UINT64,
    MC_FLOAT16, MC_BFLOAT16, MC_FLOAT32, MC_FLOAT64
};

typedef int32_t mc_kind;
enum {
    MC_KIND_NONE,
    MC_KIND_BOOL,      /* as.i */
    MC_KIND_INT,       /* as.i */
    MC_KIND_UINT,      /* as.u */
    MC_KIND_FLOAT,     /* as.f */
    MC_KIND_STRING,    /* count bytes of UTF-8 at as.text */
    MC_KIND_DTYPE,     /* as.i */
    MC_KIND_HANDLE,    /* as.handle: a tensor, a mesh or a generator */
    MC_KIND_REPLICATE,
    MC_KIND_SHARD,     /* as.i is the axis */
    MC_KIND_PARTIAL,
    MC_KIND_LIST,      /* count values at as.items */
    MC_KIND_DICT,      /* the same, keys and values alternating */
    MC_KIND_SLICE,     /* the same: start, stop and step */
    MC_KIND_ELLIPSIS,
    MC_KIND_DEFAULT,   /* the parameter's default */
    MC_KIND_FOREIGN    /* as a string, describing a value that no op takes */
};

/* One argument of an op. */
typedef struct mc_value {
    mc_kind kind;
    int32_t count;
    union {
        int64_t i;
        uint64_t u;
        double f;
        mc_handle handle;
        const char *text;
        const struct mc_value *items;
    } as;
} mc_value;

/* A tensor's global metadata. */
typedef struct mc_tensor_info {
    mc_dtype dtype;
    int32_t ndim;
    int32_t is_dist;
    int32_t requires_grad;
    int64_t shape[MC_MAX_DIMS];
} mc_tensor_info;

/* The message of this thread's last error. It is good until the next one. */
const char *mc_last_error(void);

#ifndef MC_IMPLEMENTATION /* cgo declares these itself, without const. */

/* The MC_ABI_VERSION that the library was built with. */
int32_t mc_abi_version(void);

mc_status mc_release(mc_handle handle);

/* Copies row-major data into a new dense tensor. */
mc_status mc_tensor_new(mc_dtype dtype, const int64_t *shape, int32_t ndim, const void *data, mc_handle *tensor);

mc_status mc_tensor_describe(mc_handle tensor, mc_tensor_info *info);

/* Copies the global value, row-major, into a buffer of exactly its size. */
mc_status mc_tensor_read(mc_handle scope, mc_handle tensor, void *data, int64_t bytes);

/* NULL ranks count up from 0, and NULL names are d0, d1 and so on. */
mc_status mc_mesh_new(const int64_t *shape, int32_t ndim, const int64_t *ranks, const char *const *names, mc_handle *mesh);

/* Runs an op by name, with its arguments in the order of the op reference.
 * Trailing optional ones may be left out. *count is the room in results on
 * entry, and the number of results on return. */
mc_status mc_apply(mc_handle scope, const char *op, const mc_value *args, int32_t nargs, mc_handle *results, int32_t *count);

/* Runs an op and writes the result to its first argument, as += does. */
mc_status mc_apply_in_place(mc_handle scope, const char *op, const mc_value *args, int32_t nargs);

mc_status mc_set_requires_grad(mc_handle tensor, int32_t on);

/* The seed may be 0 for an output with one element. */
mc_status mc_backward(mc_handle scope, mc_handle output, mc_handle seed, int32_t retain_graph);

/* Gives a leaf's gradient, or 0 if it has none. */
mc_status mc_get_grad(mc_handle tensor, mc_handle *grad);

#endif

#ifdef __cplusplus
}
#endif

#endif
