/* The meshcast C ABI. docs/c-abi.md is the guide.
 *
 * Objects are handles. Release each one that a function gives you with mc_release.
 * A function returns MC_OK or an error code, and then mc_last_error has the
 * message. A failed call changes no tensor. Any thread may call any function.
 *
 * Where a function fills an array or a string, *count is the room on entry and
 * the full length on return, with a string's final NUL. As much as fits is written,
 * so a room of 0 asks for the length. Ops' results must all fit.
 */
#ifndef MESHCAST_H
#define MESHCAST_H

#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Later versions only add: constants, functions, and entries at the end of mc_api. */
#define MC_ABI_VERSION 1
#define MC_MAX_DIMS 32
#define MC_MAX_MESH_DIMS 8

/* Zero is no object. As a scope, it means the default settings. A handle that was
 * released, is of the wrong kind or was never made gives MC_ERROR_HANDLE. */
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
    MC_ERROR_OVERFLOW,
    MC_ERROR_DEVICE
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

typedef struct mc_mesh_info {
    int32_t ndim;
    int64_t shape[MC_MAX_MESH_DIMS];
} mc_mesh_info;

/* What happens when a dense tensor meets a distributed one. */
typedef int32_t mc_policy;
enum { MC_POLICY_AUTO, MC_POLICY_WARN, MC_POLICY_ERROR };

/* Flags for mc_backward and mc_grad. Creating a graph also retains the old one. */
enum { MC_RETAIN_GRAPH = 1, MC_CREATE_GRAPH = 2, MC_ALLOW_UNUSED = 4 };

/* The entries of a trace. Text that does not fit is cut short. */
typedef struct mc_conversion {
    char op[64], argument[64], mesh[128], file[256];
    int32_t line;
} mc_conversion;

typedef struct mc_collective {
    char kind[32], mesh_dim[64], op[64], file[256];
    int32_t line;
    int32_t no_rule; /* the op gathered for lack of a sharding rule */
    int64_t bytes;
} mc_collective;

/* What a hook, a function or an op's backward is given. It runs on the calling thread. */
typedef struct mc_call {
    void *data;
    mc_handle scope;          /* use this one for calls from the callback */
    mc_handle op;             /* in an op's backward, the op */
    const double *attributes; /* and its attributes */
    const mc_handle *args;    /* global tensors; like scope and op, lent until you return */
    mc_handle *results;       /* all 0 on entry; meshcast releases what you put here */
    int32_t nargs, nresults;
} mc_call;

/* To fail, return the status of a failed call or of mc_fail. Never throw or longjmp. */
typedef mc_status (*mc_callback)(const mc_call *call);

/* Frees a callback's data. It runs once, on any thread, and must not call meshcast. */
typedef void (*mc_destructor)(void *data);

/* A computation on global tensors with a gradient of its own. */
typedef struct mc_function {
    const char *name;
    int32_t nresults, nsaved;
    mc_callback forward;  /* the inputs -> the results, then the tensors to save */
    mc_callback backward; /* the results' gradients, then the saved tensors -> a gradient or 0 an input */
    void *data;
    mc_destructor destroy; /* may be NULL */
} mc_function;

/* One rank's part of a tensor: size elements, row-major, with no gaps. It may be empty. */
typedef struct mc_piece {
    void *data;
    int64_t size;
    mc_dtype dtype;
    int32_t ndim;
    int64_t shape[MC_MAX_DIMS];
} mc_piece;

/* A kernel reads the inputs, never writes them, and fills the outputs, which start as zeros. */
typedef struct mc_kernel_call {
    void *data;
    const double *attributes;
    const mc_piece *inputs, *outputs;
    int32_t ninputs, noutputs;
} mc_kernel_call;

/* Sets each output's global dtype, ndim and shape. They start as the first input's. */
typedef struct mc_infer_call {
    void *data;
    const double *attributes;
    const mc_tensor_info *inputs;
    mc_tensor_info *outputs;
    int32_t ninputs, noutputs;
} mc_infer_call;

/* A custom op. docs/custom-ops.md explains signature, split and summed. Only name,
 * inputs and kernel are required. The text is copied, but data must outlive every use. */
typedef struct mc_op_def {
    const char *name;
    const char *inputs;     /* the tensors' names: "x, w" */
    const char *attributes; /* numbers, with their defaults: "gain=1, shift=0" */
    const char *signature, *split, *summed;
    mc_dtype dtype;   /* if set, inputs of another dtype are refused */
    int32_t noutputs; /* without a signature; 0 means 1 */
    mc_status (*kernel)(const mc_kernel_call *call);
    mc_callback backward; /* the outputs' gradients, then the inputs -> a gradient or 0 an input */
    mc_status (*infer)(const mc_infer_call *call);
    void *data;
} mc_op_def;

/* What an op library's mc_op_library_open returns. */
typedef struct mc_op_library {
    int32_t abi_version; /* MC_ABI_VERSION */
    int32_t count;
    const mc_op_def *ops;
} mc_op_library;

/* The message of this thread's last error. It is good until the next call. */
const char *mc_last_error(void);

/* Sets that message and returns status, for a callback to return in turn. */
mc_status mc_fail(mc_status status, const char *message);

#ifndef MC_IMPLEMENTATION /* cgo declares these itself, without const. */

/* ---- The runtime ---- */

/* The MC_ABI_VERSION that the library was built with. */
int32_t mc_abi_version(void);

/* Ends a handle. Releasing 0 does nothing. */
mc_status mc_release(mc_handle handle);

/* Counts the handles that are alive, to find leaks. */
mc_status mc_live_handles(int64_t *count);

/* Computes every deferred result that is still held. */
mc_status mc_sync(mc_handle scope);

mc_status mc_set_num_threads(int32_t count);
mc_status mc_manual_seed(uint64_t seed);

/* ---- Scopes: each function returns a copy of a scope with one setting changed ---- */

mc_status mc_scope_with_grad(mc_handle scope, int32_t enabled, mc_handle *changed);
mc_status mc_scope_with_fusion(mc_handle scope, int32_t enabled, mc_handle *changed);
mc_status mc_scope_with_policy(mc_handle scope, mc_policy policy, mc_handle *changed);
mc_status mc_scope_with_trace(mc_handle scope, mc_handle trace, mc_handle *changed);

/* Traces and warnings then name this line: pass __FILE__ and __LINE__. */
mc_status mc_scope_with_site(mc_handle scope, const char *file, int32_t line, mc_handle *changed);

/* ---- Tensors and meshes ---- */

/* Copies row-major data into a new dense tensor. The op "shard_tensor" puts one on a mesh. */
mc_status mc_tensor_new(mc_dtype dtype, const int64_t *shape, int32_t ndim, const void *data, mc_handle *tensor);

mc_status mc_tensor_describe(mc_handle tensor, mc_tensor_info *info);

/* Copies the global value, row-major, into a buffer of exactly its size. */
mc_status mc_tensor_read(mc_handle scope, mc_handle tensor, void *data, int64_t bytes);

/* Gives the tensor's mesh, or 0 if it is dense. */
mc_status mc_tensor_mesh(mc_handle tensor, mc_handle *mesh);

/* Gives a placement for each mesh dim, and none for a dense tensor. */
mc_status mc_tensor_placements(mc_handle tensor, mc_value *placements, int64_t *count);

/* Gives the piece on one of this process's ranks, dense and detached. */
mc_status mc_tensor_shard(mc_handle scope, mc_handle tensor, int64_t rank, mc_handle *shard);

/* Draws which rank holds what. */
mc_status mc_tensor_visualize(mc_handle tensor, char *text, int64_t *count);

/* NULL ranks count up from 0, and NULL names are d0, d1 and so on. */
mc_status mc_mesh_new(const int64_t *shape, int32_t ndim, const int64_t *ranks, const char *const *names, mc_handle *mesh);

mc_status mc_mesh_describe(mc_handle mesh, mc_mesh_info *info);
mc_status mc_mesh_ranks(mc_handle mesh, int64_t *ranks, int64_t *count);
mc_status mc_mesh_dim_name(mc_handle mesh, int32_t dim, char *name, int64_t *count);

/* ---- Ops ---- */

/* Runs an op by name, with its arguments in the order of the op reference.
 * Trailing optional ones may be left out. */
mc_status mc_apply(mc_handle scope, const char *op, const mc_value *args, int32_t nargs, mc_handle *results, int32_t *count);

/* Is mc_apply for an op with one result. */
mc_status mc_apply_one(mc_handle scope, const char *op, const mc_value *args, int32_t nargs, mc_handle *result);

/* Runs an op and writes the result to its first argument, as += does. */
mc_status mc_apply_in_place(mc_handle scope, const char *op, const mc_value *args, int32_t nargs);

/* ---- Gradients ---- */

mc_status mc_set_requires_grad(mc_handle tensor, int32_t on);

/* Adds the output's gradient to the leaves. The seed may be 0 for an output with one element. */
mc_status mc_backward(mc_handle scope, mc_handle output, mc_handle seed, int32_t flags);

/* Gives each input the gradient of the outputs' sum, and changes no leaf. seeds may be NULL. */
mc_status mc_grad(mc_handle scope, const mc_handle *outputs, const mc_handle *seeds, int32_t noutputs,
                  const mc_handle *inputs, int32_t ninputs, int32_t flags, mc_handle *grads);

/* Gives a leaf's gradient, or 0 if it has none. */
mc_status mc_get_grad(mc_handle tensor, mc_handle *grad);

/* Replaces a tensor's gradient, which it places as the tensor is, or with 0, clears it. */
mc_status mc_set_grad(mc_handle scope, mc_handle tensor, mc_handle grad);

/* Has backward call the hook with the tensor's gradient; a result other than 0 replaces
 * that. Releasing the handle leaves the hook on. destroy may be NULL. */
mc_status mc_register_hook(mc_handle tensor, mc_callback call, void *data, mc_destructor destroy, mc_handle *hook);

mc_status mc_remove_hook(mc_handle hook);

/* Converts the inputs, runs forward without gradients, and records backward. */
mc_status mc_function_apply(mc_handle scope, const mc_function *function, const mc_handle *inputs, int32_t ninputs, mc_handle *results);

/* ---- Custom ops ---- */

mc_status mc_op_new(const mc_op_def *def, mc_handle *op);

/* Gives the op with that name from an op library, which stays loaded. */
mc_status mc_op_load(const char *path, const char *name, mc_handle *op);

/* attributes has a value for each of the op's, or is NULL for the defaults. */
mc_status mc_op_apply(mc_handle scope, mc_handle op, const mc_handle *inputs, int32_t ninputs,
                      const double *attributes, mc_handle *results, int32_t *count);

/* Compares the op in every layout with the dense run, and its gradient with finite
 * differences. A wrong rule or gradient gives MC_ERROR_VALUE. */
mc_status mc_op_check(mc_handle scope, mc_handle op, const mc_handle *inputs, int32_t ninputs, const double *attributes);

/* ---- Traces ---- */

mc_status mc_trace_new(mc_handle *trace);
mc_status mc_trace_conversions(mc_handle trace, mc_conversion *conversions, int64_t *count);
mc_status mc_trace_collectives(mc_handle trace, mc_collective *collectives, int64_t *count);
mc_status mc_trace_launches(mc_handle trace, int64_t *launches);
mc_status mc_trace_summary(mc_handle trace, char *text, int64_t *count);

/* Writes a timeline that Perfetto opens. */
mc_status mc_trace_save(mc_handle trace, const char *path);

/* ---- Op libraries ---- */

#define MC_FUNCTIONS(X) \
    X(last_error) X(fail) X(abi_version) X(release) X(live_handles) X(set_num_threads) X(manual_seed) X(sync) \
    X(scope_with_grad) X(scope_with_fusion) X(scope_with_policy) X(scope_with_trace) X(scope_with_site) \
    X(tensor_new) X(tensor_describe) X(tensor_read) X(tensor_mesh) X(tensor_placements) X(tensor_shard) \
    X(tensor_visualize) X(mesh_new) X(mesh_describe) X(mesh_ranks) X(mesh_dim_name) \
    X(apply) X(apply_one) X(apply_in_place) X(set_requires_grad) X(backward) X(grad) X(get_grad) X(set_grad) \
    X(register_hook) X(remove_hook) X(function_apply) X(op_new) X(op_load) X(op_apply) X(op_check) \
    X(trace_new) X(trace_conversions) X(trace_collectives) X(trace_launches) X(trace_summary) X(trace_save)

/* Every function above, without its prefix: api->apply is mc_apply. An op library calls
 * these, so it links against nothing and uses the runtime that loaded it. */
typedef struct mc_api {
#define MC_ENTRY(name) __typeof__(mc_##name) *name;
    MC_FUNCTIONS(MC_ENTRY)
#undef MC_ENTRY
} mc_api;

/* An op library defines this. It may be called more than once, and the table lasts for good.
 * To refuse, call api->fail and return NULL. */
__attribute__((visibility("default"))) const mc_op_library *mc_op_library_open(const mc_api *api);

/* ---- Arguments. A value only points at its text or items, which must outlive the call. ---- */

static inline mc_value mc_value_of(mc_kind kind, int64_t word) {
    mc_value value = {kind, 0, {word}};
    return value;
}

static inline mc_value mc_none(void) { return mc_value_of(MC_KIND_NONE, 0); }
static inline mc_value mc_default(void) { return mc_value_of(MC_KIND_DEFAULT, 0); }
static inline mc_value mc_ellipsis(void) { return mc_value_of(MC_KIND_ELLIPSIS, 0); }
static inline mc_value mc_bool(int on) { return mc_value_of(MC_KIND_BOOL, on != 0); }
static inline mc_value mc_int(int64_t n) { return mc_value_of(MC_KIND_INT, n); }
static inline mc_value mc_uint(uint64_t n) { return mc_value_of(MC_KIND_UINT, (int64_t)n); }
static inline mc_value mc_type(mc_dtype dtype) { return mc_value_of(MC_KIND_DTYPE, dtype); }
static inline mc_value mc_object(mc_handle handle) { return mc_value_of(MC_KIND_HANDLE, handle); }
static inline mc_value mc_replicate(void) { return mc_value_of(MC_KIND_REPLICATE, 0); }
static inline mc_value mc_shard(int64_t axis) { return mc_value_of(MC_KIND_SHARD, axis); }
static inline mc_value mc_partial(void) { return mc_value_of(MC_KIND_PARTIAL, 0); }

static inline mc_value mc_float(double x) {
    mc_value value = mc_value_of(MC_KIND_FLOAT, 0);
    value.as.f = x;
    return value;
}

static inline mc_value mc_string(const char *text) {
    mc_value value = {MC_KIND_STRING, (int32_t)strlen(text), {0}};
    value.as.text = text;
    return value;
}

static inline mc_value mc_list(const mc_value *items, int32_t count) {
    mc_value value = {MC_KIND_LIST, count, {0}};
    value.as.items = items;
    return value;
}

static inline mc_value mc_slice(const mc_value start_stop_step[3]) {
    mc_value value = mc_list(start_stop_step, 3);
    value.kind = MC_KIND_SLICE;
    return value;
}

#ifndef __cplusplus
/* An array and its length: mc_apply_one(0, "add", MC_ARGS(mc_object(x), mc_float(1)), &y). */
#define MC_ARGS(...) (const mc_value[]){__VA_ARGS__}, (int32_t)(sizeof((const mc_value[]){__VA_ARGS__}) / sizeof(mc_value))
#define MC_LIST(...) mc_list(MC_ARGS(__VA_ARGS__))
#endif

#endif

#ifdef __cplusplus
}
#endif

#endif
