/* The meshcast C ABI. docs/c-abi.md is the guide.
 *
 * Objects are handles. Release each one that a function gives you with mc_release.
 * A function returns MC_OK or an error code, and then mc_last_error has the
 * message. A failed call changes no tensor. Any thread may call any function.
 *
 * Where a function fills an array or a string, *count is the room on entry and
 * the full length on return, with a string's final NUL. As much as fits is written,
 * so a room of 0 asks for the length. Ops' results must all fit.
 *
 * Where it sets a pointer to const, the memory is meshcast's: free it with mc_free.
 * In a struct that you pass, a NULL string is empty. Flags are 0 or 1.
 */
#ifndef MESHCAST_H
#define MESHCAST_H

#include <stdint.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Later versions only add: constants, functions, and entries at the end of mc_api. */
#define MC_ABI_VERSION 2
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
    MC_ERROR_DEVICE,
    MC_ERROR_NOTHING_SAVED = 100 /* no save to a checkpoint's path has ever finished */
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

/* Ends each of some handles, even if one of them fails. */
mc_status mc_release_all(const mc_handle *handles, int64_t count);

/* Frees a string, a list or a struct that a function gave, with all that it points at.
 * The handles in it stay yours to release. Freeing NULL does nothing. */
mc_status mc_free(const void *result);

/* Makes a handle for the functions that take a callback. Each call must set all nresults,
 * unless it is an op's backward. destroy may be NULL. */
mc_status mc_callback_new(mc_callback call, void *data, mc_destructor destroy, int32_t nresults, mc_handle *callback);

/* Gives a copy of a scope whose traces and warnings name this line: pass __FILE__ and __LINE__. */
mc_status mc_scope_with_site(mc_handle scope, const char *file, int32_t line, mc_handle *changed);

/* ---- Tensors and meshes ---- */

/* Copies row-major data into a new dense tensor. The op "shard_tensor" puts one on a mesh. */
mc_status mc_tensor_new(mc_dtype dtype, const int64_t *shape, int32_t ndim, const void *data, mc_handle *tensor);

mc_status mc_tensor_describe(mc_handle tensor, mc_tensor_info *info);

/* Copies the global value, row-major, into a buffer of exactly its size. */
mc_status mc_tensor_read(mc_handle scope, mc_handle tensor, void *data, int64_t bytes);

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

/* ---- Gradients, hooks and functions ---- */

/* Gives each input the gradient of the outputs' sum, and changes no leaf. seeds may be NULL. */
mc_status mc_grad(mc_handle scope, const mc_handle *outputs, const mc_handle *seeds, int32_t noutputs,
                  const mc_handle *inputs, int32_t ninputs, int32_t flags, mc_handle *grads);

/* Has backward call the hook with the tensor's gradient; a result other than 0 replaces
 * that. Releasing the handle leaves the hook on. destroy may be NULL. */
mc_status mc_register_hook(mc_handle tensor, mc_callback call, void *data, mc_destructor destroy, mc_handle *hook);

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

/* ---- Reading traces ---- */

mc_status mc_trace_conversions(mc_handle trace, mc_conversion *conversions, int64_t *count);
mc_status mc_trace_collectives(mc_handle trace, mc_collective *collectives, int64_t *count);
mc_status mc_trace_summary(mc_handle trace, char *text, int64_t *count);

/* ======== From here, make generate writes what pyapi/internal/api describes. ======== */

/* ---- Key-value caches, for generation ---- */

/* Makes an empty cache, for one attention layer. */
mc_status mc_kv_cache_new(mc_handle *cache);

/* Makes an empty cache in which a query sees only the last window tokens, its own included, and which stores them
 * in a dtype. Either may be none. */
mc_status mc_kv_cache_new_with(mc_value window, mc_value dtype, mc_handle *cache);

/* Adds keys and values, and gives causal attention over all that the cache then holds. All three tensors are
 * (batch, heads, tokens, width), and each key head may serve a group of query heads. The scale may be none. */
mc_status mc_kv_cache_attend(mc_handle scope, mc_handle cache, mc_value query, mc_value key, mc_value value,
                             mc_value scale, mc_handle *result);

/* Also takes a mask, (batch, tokens), that is false or 0 at padding, or none. No query sees the padding, now or
 * later, and its own results are zeros. With a window, these queries see only that many tokens. */
mc_status mc_kv_cache_attend_masked(mc_handle scope, mc_handle cache, mc_value query, mc_value key, mc_value value,
                                    mc_value scale, mc_value mask, mc_value window, mc_handle *result);

/* Gives the positions of the tokens that such a mask covers. With a mask, now or earlier, they are (batch, count),
 * and each row counts only its own real tokens. */
mc_status mc_kv_cache_positions_masked(mc_handle scope, mc_handle cache, mc_value count, mc_value limit,
                                       mc_value mask, mc_handle *positions);

/* Gives the positions of the next count tokens, and fails if they pass the limit, which may be none. */
mc_status mc_kv_cache_positions(mc_handle scope, mc_handle cache, mc_value count, mc_value limit,
                                mc_handle *positions);

/* Gives the number of tokens in a cache. A call that asks cannot be compiled. */
mc_status mc_kv_cache_length(mc_handle scope, mc_handle cache, int64_t *length);

/* Forgets all but the first tokens of a cache. */
mc_status mc_kv_cache_truncate(mc_handle scope, mc_handle cache, int64_t length);

/* Gives copies of a cache's keys and values, if it has any, and then a record of all else about it. */
mc_status mc_kv_cache_contents(mc_handle scope, mc_handle cache, const mc_handle **contents, int64_t *count);

/* Makes a cache with copies of another's contents. */
mc_status mc_kv_cache_from_contents(mc_handle scope, const mc_handle *contents, int64_t ncontents,
                                    mc_handle *cache);

/* ---- Checkpoints. Every process must call the functions that save, load and confirm ---- */

/* The type of one value of a state. A refused value is one that cannot be saved, and its text says why. */
typedef int32_t mc_state_kind;
enum { MC_STATE_DICT, MC_STATE_LIST, MC_STATE_TUPLE, MC_STATE_TENSOR, MC_STATE_GENERATOR, MC_STATE_NONE,
       MC_STATE_BOOL, MC_STATE_INT, MC_STATE_FLOAT, MC_STATE_STR, MC_STATE_BYTES, MC_STATE_REFUSED };

/* A tree of values to save, or to load into. */
typedef struct mc_state {
    mc_state_kind kind;
    /* text spells a plain value, as docs/checkpoint-format.md says. A dict whose text is "whole" loads only if the
     * keys are the same. */
    const char *text;
    /* key is set on the items of a dict, and is a string or an integer. */
    const struct mc_state *key;
    const struct mc_state *items;
    int64_t nitems;
    mc_handle tensor;
    mc_handle generator;
    /* scalar_type names the dtype of a number that was a NumPy scalar. */
    const char *scalar_type;
} mc_state;

/* Writes a state, and the default generator's position, into a folder. It replaces any old checkpoint there whole
 * or not at all. */
mc_status mc_checkpoint_save(mc_handle scope, const mc_state *state, const char *path);

/* Says whether a load also restores the default generator. A load is resuming if the state takes every top-level
 * key that holds tensors. */
typedef int32_t mc_random_choice;
enum { MC_RANDOM_IF_RESUMING, MC_RANDOM_RESTORED, MC_RANDOM_KEPT };

/* Reads and verifies what a state needs, in the layouts that it has now, and changes nothing. */
mc_status mc_checkpoint_load(mc_handle scope, const mc_state *state, const char *path, mc_random_choice choice,
                             mc_handle *loaded);

/* Gives the tree that a checkpoint holds, and reads no tensor. In place of one, it has its shape as the items and,
 * like "[2,3]", as the text, and its dtype as the scalar type. One process may call it alone. */
mc_status mc_checkpoint_outline(const char *path, const mc_state **state);

/* Puts the loaded values in the state's tensors and generators or, with false, puts their own back. */
mc_status mc_loaded_place(mc_handle loaded, int32_t placed);

/* Gives the state's tree with the checkpoint's plain values, and no handles. */
mc_status mc_loaded_values(mc_handle loaded, const mc_state **state);

/* Fails in every process if any gives a problem that it had with those values. */
mc_status mc_checkpoint_confirm(mc_handle scope, const char *path, const char *problem);

/* Describes a checkpoint, a model folder or a safetensors file, and reads no tensor. */
mc_status mc_checkpoint_inspect(const char *path, const char **text);

/* Reads all of one, and says what it checked. */
mc_status mc_checkpoint_verify(mc_handle scope, const char *path, const char **text);

/* Writes its tensors, or those under a key, as one safetensors file, and says what it wrote. */
mc_status mc_checkpoint_merge(mc_handle scope, const char *path, const char *output, const char *key,
                              const char **text);

/* ---- Compiling ---- */

/* Makes an empty set of programs, for one function. */
mc_status mc_compiled_new(mc_handle *compiled);

/* Describes what a call depends on besides its tensors: another text captures another program. With train the call
 * is a whole training step. With strict it fails where it would run eagerly. */
mc_status mc_call_state_new(const char *text, int32_t train, int32_t strict, mc_handle *state);

/* Lets the body of a call change the text, by what it saw while it ran, and label its program. An empty label says
 * not to keep the program. */
mc_status mc_call_state_revise(mc_handle state, const char *text, const char *label);

/* A call's results, and after a replay, the label of their program. */
typedef struct mc_outcome {
    const mc_handle *results;
    int64_t nresults;
    const char *label;
} mc_outcome;

/* Replays a program, or runs the body on the inputs and captures one. The caches are those that the body uses. */
mc_status mc_compiled_call(mc_handle scope, mc_handle compiled, mc_handle body, mc_handle state,
                           const mc_handle *inputs, int64_t ninputs, const mc_handle *caches, int64_t ncaches,
                           const mc_outcome **outcome);

/* Says how often an op runs. */
typedef struct mc_op_count {
    const char *op;
    int64_t times;
} mc_op_count;

/* Lists the ops of the last call's program, by name. */
mc_status mc_compiled_op_counts(mc_handle compiled, const mc_op_count **ops, int64_t *count);

/* Says what each pass did to the last call's program, or why that call ran eagerly. */
mc_status mc_compiled_explain(mc_handle compiled, const char **text);

/* Counts the captures, the calls that ran eagerly, and the compiled steps that were taken. */
typedef struct mc_call_counts {
    int64_t captures;
    int64_t eager_calls;
    int64_t steps_taken;
} mc_call_counts;

/* Gives those counts. */
mc_status mc_compiled_counts(mc_handle compiled, mc_call_counts *counts);

/* Frees the programs for a state's text that cannot come back. During a call it may leave them. */
mc_status mc_compiled_forget(mc_handle compiled, const char *text);

/* Sums up the tensors' dtypes, shapes, layouts and devices, and which require a gradient, for a state's text. It
 * holds in this process only. */
mc_status mc_tensors_metadata_digest(const mc_handle *tensors, int64_t ntensors, uint64_t *digest);

/* Says whether this thread is capturing a training step. */
mc_status mc_step_is_capturing(int32_t *capturing);

/* Says why the training step that this thread is capturing cannot be replayed. */
mc_status mc_step_refuse(const char *reason);

/* Runs a callback, and has each replay of the training step that this thread is capturing run it first. */
mc_status mc_step_repeat(mc_handle callback);

/* Says that the training step that this thread is capturing does what no later one will, such as making state. */
mc_status mc_step_once(void);

/* Makes a generator that a captured step may draw from, though it is made during the capture. The caller must seed
 * it before each replay. */
mc_status mc_step_generator(uint64_t seed, mc_handle *generator);

/* Gives the one tensor that a callback makes from the host's own values. Each replay of the training step that this
 * thread is capturing calls it again, and it must keep its shape and dtype. */
mc_status mc_step_input(mc_handle callback, mc_handle *input);

/* ---- Devices ---- */

/* Says where Python's packages are, among which are XLA's plugins. No other thread may be using meshcast yet. */
mc_status mc_set_package_folders(const char *const *folders, int64_t nfolders);

/* Where a tensor's elements are, and where the ops on it run. */
typedef int32_t mc_device;
enum { MC_DEVICE_CPU, MC_DEVICE_META, MC_DEVICE_XLA_CPU, MC_DEVICE_CUDA };

/* Lists those that work here. It loads their plugins to find out. */
mc_status mc_devices(const mc_device **devices, int64_t *count);

/* Fails, and says why, unless the device works here. */
mc_status mc_device_check(mc_device device);

/* Says which GPUs, or stand-ins for them, this process has for one of XLA's devices. */
mc_status mc_device_describe(mc_device device, const char **text);

/* Gives the number by which other libraries know each unit of one of XLA's devices. */
mc_status mc_device_ordinals(mc_device device, const int64_t **ordinals, int64_t *count);

/* Gives a tensor's device. The op "to_device" makes a copy on another. */
mc_status mc_tensor_device(mc_handle tensor, mc_device *device);

/* Gives the unit of its device from which a tensor is shared with other libraries. */
mc_status mc_tensor_unit(mc_handle scope, mc_handle x, int64_t *unit);

/* Gives zeros that take no memory, like a tensor but on a device, for the ops that end in "_like". */
mc_status mc_tensor_template(mc_handle scope, mc_handle like, mc_device device, mc_handle *zeros);

/* Takes leaves to a device, in place. */
mc_status mc_tensors_move(mc_handle scope, const mc_handle *tensors, int64_t ntensors, mc_device device);

/* A tensor with its name in a model, a file or an error. */
typedef struct mc_named_tensor {
    const char *name;
    mc_handle tensor;
} mc_named_tensor;

/* Builds meta tensors in place, on a device or, given meta, on the scope's. */
mc_status mc_tensors_materialize(mc_handle scope, const mc_named_tensor *tensors, int64_t ntensors,
                                 mc_device device);

/* Counts XLA's programs: those that this process compiled, and those that it read from the disk. */
typedef struct mc_program_counts {
    int64_t compiled;
    int64_t read;
} mc_program_counts;

/* Gives those counts. */
mc_status mc_count_programs(mc_program_counts *counts);

/* The opt-ins for speed on a GPU. */
typedef struct mc_gpu_options {
    int32_t tf32;
    int32_t flash_attention;
} mc_gpu_options;

/* Gives those in force. */
mc_status mc_get_gpu_options(mc_gpu_options *options);

/* Says whether a GPU's float32 products may use TF32. */
mc_status mc_set_tf32(int32_t on);

/* Says whether a GPU's attention may use cuDNN. */
mc_status mc_set_flash_attention(int32_t on);

/* ---- Dtypes and shapes ---- */

/* Gives the dtype that tensors, dtypes and numbers promote to. */
mc_status mc_result_type(const mc_value *args, int64_t nargs, mc_dtype *dtype);

/* Gives the shape that all the given ones broadcast to. */
mc_status mc_broadcast_shapes(const mc_value *shapes, int64_t nshapes, const int64_t **shape, int64_t *count);

/* Says whether one dtype promotes to another of its kind. */
mc_status mc_can_cast(mc_dtype source, mc_dtype target, int32_t *can);

/* Describes the finite values of a dtype. */
typedef struct mc_limits {
    int64_t bits;
    /* min and the next three are a floating-point dtype's, and the last two any other's. */
    double min;
    double max;
    double epsilon;
    double smallest_normal;
    int64_t min_integer;
    uint64_t max_integer;
} mc_limits;

/* Gives a dtype's. */
mc_status mc_dtype_limits(mc_dtype dtype, mc_limits *limits);

/* ---- Estimates and automatic plans. A cluster, an estimate or a plan is a string, which the "describe" functions open ---- */

/* Describes nodes of eight GPUs of one kind: "a100", "h100" or "h200". */
mc_status mc_cluster_preset(const char *name, int64_t nodes, const char **cluster);

/* Describes this machine or job, from a cache unless refresh is set. Every process must call it. */
mc_status mc_cluster_measure(mc_handle scope, int32_t refresh, const char **cluster);

/* Fails unless a cluster's figures make sense. */
mc_status mc_cluster_check(const char *cluster);

/* Says what a callback without arguments would cost on a cluster. The tensors that it uses are on meta meanwhile,
 * and do not change. */
mc_status mc_estimate_run(mc_handle scope, mc_handle step, const char *cluster, const char **found);

/* Leaves what such a callback has done so far out of its estimate. */
mc_status mc_estimate_restart(void);

/* Says that such a callback, or that of mc_plan_search, begins a module's call. The first tensor that the module is
 * given may be none. first may be 0. */
mc_status mc_estimate_enter(const char *module, mc_handle first);

/* Ends the innermost call. */
mc_status mc_estimate_leave(void);

/* Says that the forward of mc_plan_search has changed something other than tensors, so that nothing may be
 * recomputed. */
mc_status mc_plan_note_impure(void);

/* Gives what the judge of mc_plan_search_pipelines answers if a plan's pipeline cannot run. */
mc_status mc_plan_refusal(const char *reason, const char **answer);

/* Say what a plan is wanted for. Zero means the default in each. */
typedef struct mc_plan_options {
    const char *cluster;
    /* ranks is for a search without a mesh, and memory is bytes a rank. */
    int64_t ranks;
    double memory;
    double time_limit;
    /* With neither, it is for training if the model's call returns a loss. */
    int32_t training;
    int32_t inference;
    /* trained has an entry for each parameter. */
    const int32_t *trained;
    int64_t ntrained;
} mc_plan_options;

/* A plan and its estimate. */
typedef struct mc_planned {
    const char *plan;
    const char *estimate;
} mc_planned;

/* Chooses a plan. forward calls the model on the batch, which it finds for itself, and gives the results. judge
 * takes a plan's text as a vector of bytes, and gives that of mc_estimate_run for a step under that plan. progress
 * takes two numbers: the parts done, and all. mesh may be 0. progress may be 0. */
mc_status mc_plan_search(mc_handle scope, const mc_named_tensor *parameters, int64_t nparameters,
                         const mc_handle *batch, int64_t nbatch, mc_handle mesh, mc_handle forward, mc_handle judge,
                         mc_handle progress, const mc_plan_options *options, const mc_planned **planned);

/* Is mc_plan_search for a judge that runs a plan's pipeline, or else gives the text of mc_plan_refusal. Unless
 * anySize is set, the plan has one only if the mesh has a dim "pp", or the model is too large for a node. mesh may
 * be 0. progress may be 0. */
mc_status mc_plan_search_pipelines(mc_handle scope, const mc_named_tensor *parameters, int64_t nparameters,
                                   const mc_handle *batch, int64_t nbatch, mc_handle mesh, mc_handle forward,
                                   mc_handle judge, mc_handle progress, const mc_plan_options *options,
                                   int32_t any_size, const mc_planned **planned);

/* Gives the text of a plan's file, once that is checked. */
mc_status mc_plan_load(const char *path, const char **plan);

/* Gives the parameters their layouts, in place. modules names all that can reshard or recompute. A plan that does
 * not fit changes nothing. */
mc_status mc_plan_place(mc_handle scope, const char *plan, const mc_named_tensor *parameters, int64_t nparameters,
                        const char *const *modules, int64_t nmodules);

/* Describes a plan, an estimate or both. Either may be empty. */
mc_status mc_plan_summary(const mc_planned *planned, const char **text);

/* Writes them as a page if the path ends in .html, and otherwise the plan, or else the estimate, as JSON. */
mc_status mc_plan_save(const mc_planned *planned, const char *path);

/* ---- What clusters, estimates and plans hold ---- */

/* One figure that calibration has found. */
typedef struct mc_rate {
    const char *name;
    double value;
} mc_rate;

/* Describe devices and what joins them. Each is for one device, in bytes and seconds. */
typedef struct mc_cluster_figures {
    int64_t nodes;
    int64_t devices_per_node;
    /* flops is the rate of products in 16 bits. */
    double memory;
    double flops;
    double memory_bandwidth;
    /* link_bandwidth is what a device sends within its node, and network_bandwidth beyond. latency is that of one
     * step of a collective. */
    double link_bandwidth;
    double network_bandwidth;
    double latency;
    /* float32_flops is the rate of wider products, if it differs. It and the rest may be left as 0. */
    double float32_flops;
    const char *name;
    const char *source;
    const mc_rate *rates;
    int64_t nrates;
} mc_cluster_figures;

/* Makes a cluster of figures that make sense. */
mc_status mc_cluster_new(const mc_cluster_figures *figures, const char **cluster);

/* Gives a cluster's figures. */
mc_status mc_cluster_describe(const char *cluster, const mc_cluster_figures **figures);

/* A collective that a trace of the call would have. */
typedef struct mc_estimated_collective {
    const char *kind;
    const char *mesh_dim;
    int64_t nbytes;
    const char *op;
    const char *site;
    int32_t no_rule;
    double seconds;
} mc_estimated_collective;

/* The time of one module's own kernels, or of one kind of collective on one mesh dim. */
typedef struct mc_time_share {
    const char *name;
    double seconds;
} mc_time_share;

/* What a call would cost. */
typedef struct mc_estimate_figures {
    const char *cluster;
    /* flops is the work of all the ranks. What replicas repeat counts once. */
    double seconds;
    double flops;
    /* peak_bytes is the most that the fullest rank holds, and the next four are what that is made of. */
    int64_t peak_bytes;
    int64_t parameters;
    int64_t gradients;
    int64_t optimizer_state;
    int64_t activations;
    const mc_estimated_collective *collectives;
    int64_t ncollectives;
    /* The longest come first in these two. */
    const mc_time_share *by_module;
    int64_t nby_module;
    const mc_time_share *by_collective;
    int64_t nby_collective;
} mc_estimate_figures;

/* Gives an estimate's figures. */
mc_status mc_estimate_describe(const char *found, const mc_estimate_figures **figures);

/* Says how a tensor lies along one mesh dim. */
typedef int32_t mc_placement_kind;
enum { MC_PLACEMENT_REPLICATE, MC_PLACEMENT_SHARD, MC_PLACEMENT_PARTIAL };

/* All that there is to a mesh. Its ranks are in row-major order. */
typedef struct mc_grid {
    const int64_t *shape;
    int64_t nshape;
    const int64_t *ranks;
    int64_t nranks;
    const char *const *names;
    int64_t nnames;
} mc_grid;

/* A kind, and for a shard, the axis that is cut. */
typedef struct mc_placement {
    mc_placement_kind kind;
    int64_t axis;
} mc_placement;

/* Has a placement for each mesh dim, for a parameter, a module's first argument or, with no name, a tensor of the
 * batch. */
typedef struct mc_plan_layout {
    const char *name;
    const mc_placement *placements;
    int64_t nplacements;
} mc_plan_layout;

/* Say how a model is cut and run. */
typedef struct mc_pipeline_options {
    /* split_at names the module that starts each stage after the first. */
    const char *const *split_at;
    int64_t nsplit_at;
    const char *mesh_dim;
    const char *schedule;
    int64_t microbatches;
    /* exact has a step give the whole batch's answer or an error. Without it, each micro-batch's loss counts by its
     * rows. */
    int32_t exact;
} mc_pipeline_options;

/* Say how a model, its batches and its optimizer lie on a mesh. */
typedef struct mc_plan_contents {
    const mc_grid *mesh;
    /* stage is the optimizer's level along stage_dim, or 0 for none. */
    int64_t stage;
    const char *stage_dim;
    const mc_plan_layout *inputs;
    int64_t ninputs;
    const mc_plan_layout *parameters;
    int64_t nparameters;
    const mc_plan_layout *reshards;
    int64_t nreshards;
    /* recompute names the modules that backward runs again. */
    const char *const *recompute;
    int64_t nrecompute;
    /* pipeline is NULL if a batch runs whole. */
    const mc_pipeline_options *pipeline;
    /* inference says that no backward pass was planned. */
    int32_t inference;
} mc_plan_contents;

/* Gives a plan's contents. */
mc_status mc_plan_describe(const char *plan, const mc_plan_contents **contents);

/* ---- Safetensors files and model folders ---- */

/* A key with its text. */
typedef struct mc_pair {
    const char *key;
    const char *value;
} mc_pair;

/* Writes tensors as one safetensors file, which replaces any old one whole. If the path is a folder or ends in a
 * slash, or if max_shard_bytes is positive, it writes a model folder. If any tensor is distributed, every process
 * must call it. */
mc_status mc_file_save(mc_handle scope, const mc_named_tensor *tensors, int64_t ntensors, const char *path,
                       const mc_pair *metadata, int64_t nmetadata, int64_t max_shard_bytes);

/* Gives the tensors of a safetensors file, a model folder or a checkpoint, dense and in the order of their names. */
mc_status mc_file_load(mc_handle scope, const char *path, const mc_named_tensor **tensors, int64_t *count);

/* ---- Generation ---- */

/* Say how tokens are chosen. At a temperature of 0 the likeliest wins, a top_k or a top_p of 0 keeps all, and a
 * repetition penalty of 1 is none. A row that has given a stop token repeats it, or the padding if that has a
 * token. */
typedef struct mc_generation_options {
    int64_t max_new_tokens;
    int64_t top_k;
    double temperature;
    double top_p;
    double repetition_penalty;
    const int64_t *stop_tokens;
    int64_t nstop_tokens;
    const int64_t *padding;
    int64_t npadding;
} mc_generation_options;

/* Starts from prompts, (batch, tokens). Their mask, if there is one, is false or 0 at padding on the left. mask may
 * be 0. generator may be 0. */
mc_status mc_generation_new(mc_handle scope, mc_handle ids, mc_handle mask, const mc_generation_options *options,
                            mc_handle generator, mc_handle *generation);

/* Says that the model's caches already have the first tokens of the prompts. */
mc_status mc_generation_skip(mc_handle generation, int64_t tokens);

/* Takes at most some steps, and gives the tokens of the last, (batch, 1), or 0 if none was left. The model takes
 * new ids and their mask or 0, adds them to its caches, and gives the logits after the last, (batch, vocabulary). */
mc_status mc_generation_run(mc_handle scope, mc_handle generation, mc_handle model, int64_t steps,
                            mc_handle *tokens);

/* Gives the prompts, followed by the new tokens so far. */
mc_status mc_generation_tokens(mc_handle scope, mc_handle generation, mc_handle *tokens);

/* Gives a number that changes when one of a model's weights is written or replaced, and so its caches are stale. */
mc_status mc_generation_revision(const mc_handle *weights, int64_t nweights, int64_t *revision);

/* ---- Gradients ---- */

/* Says whether backward should give a leaf a gradient. */
mc_status mc_set_requires_grad(mc_handle tensor, int32_t on);

/* Says whether the tensor was not computed from one that requires a gradient. */
mc_status mc_tensor_is_leaf(mc_handle tensor, int32_t *is_leaf);

/* Gives a leaf's gradient, if it has one. */
mc_status mc_get_grad(mc_handle tensor, mc_handle *grad);

/* Replaces a tensor's gradient, which it places as the tensor is, or given none, clears it. grad may be 0. */
mc_status mc_set_grad(mc_handle scope, mc_handle tensor, mc_handle grad);

/* Adds the output's gradient to the leaves. An output with one element needs no seed. seed may be 0. */
mc_status mc_backward(mc_handle scope, mc_handle output, mc_handle seed, int32_t flags);

/* Grad for a library that has a backward of its own. An unused input gets no gradient, and that of a dense
 * parameter may be a pending sum on a mesh, for mc_grads_sum. */
mc_status mc_grads_unsummed(mc_handle scope, const mc_handle *outputs, int64_t noutputs, const mc_handle *inputs,
                            int64_t ninputs, const mc_handle *seeds, int64_t nseeds, int32_t retain_graph,
                            const mc_handle **grads, int64_t *count);

/* Gives each parameter's gradient that parameter's layout. Pending sums travel together, in buckets. */
mc_status mc_grads_sum(mc_handle scope, const mc_handle *parameters, int64_t nparameters, const mc_handle *grads,
                       int64_t ngrads, const mc_handle **sums, int64_t *count);

/* Takes a hook off its tensor. */
mc_status mc_remove_hook(mc_handle hook);

/* ---- Work on the pieces of tensors ---- */

/* The dense piece of a tensor that one rank holds. */
typedef struct mc_rank_shard {
    int64_t rank;
    mc_handle piece;
} mc_rank_shard;

/* Gives the tensor that is made of this process's pieces. The shape may be none. */
mc_status mc_tensor_from_local(mc_handle scope, const mc_rank_shard *shards, int64_t nshards, mc_value mesh,
                               mc_value placements, mc_value shape, mc_handle *whole);

/* Gives a new leaf on the mesh, with the value that a callback returns. With direct, the callback must call just
 * one creation op, which then makes only this process's pieces. */
mc_status mc_tensor_from_function(mc_handle scope, mc_handle callback, int32_t direct, mc_value mesh,
                                  mc_value placements, mc_handle *leaf);

/* Runs a callback on each rank's pieces of the inputs. The last two arguments are lists, with the placements of
 * each input, or none to leave it as it is, and of each result. */
mc_status mc_local_map(mc_handle scope, mc_handle callback, const mc_named_tensor *inputs, int64_t ninputs,
                       mc_value in_placements, mc_value out_placements, const mc_handle **results, int64_t *count);

/* Gives a callback's results. Backward runs it again, in place of keeping what it saved. */
mc_status mc_recompute(mc_handle scope, mc_handle callback, const mc_handle *inputs, int64_t ninputs,
                       const mc_handle **results, int64_t *count);

/* Gives a dense copy of a tensor whose whole value this process has, or else none. It never communicates. */
mc_status mc_tensor_read_here(mc_handle scope, mc_handle tensor, mc_handle *dense);

/* Gives the one element of a tensor of any dtype, as the nearest double. */
mc_status mc_tensor_item(mc_handle scope, mc_handle tensor, double *item);

/* ---- Meshes and layouts ---- */

/* Describes a mesh. */
mc_status mc_mesh_grid(mc_handle mesh, const mc_grid **grid);

/* Gives the index of the mesh dim with a name. */
mc_status mc_mesh_dim(mc_handle mesh, const char *name, int64_t *dim);

/* Gives the ranks at one index of a mesh dim, as a mesh without that dim. */
mc_status mc_mesh_slice(mc_handle mesh, int64_t dim, int64_t index, mc_handle *part);

/* Lists the ranks of a mesh that this process holds. */
mc_status mc_mesh_ranks_here(mc_handle mesh, const int64_t **ranks, int64_t *count);

/* Gives the tensor's mesh, or none if it is dense. */
mc_status mc_tensor_mesh(mc_handle tensor, mc_handle *mesh);

/* Gives the piece on each of this process's ranks, detached. */
mc_status mc_tensor_shards(mc_handle scope, mc_handle tensor, const mc_rank_shard **shards, int64_t *count);

/* Draws the same in HTML. */
mc_status mc_tensor_visualize_html(mc_handle tensor, const char **html);

/* ---- Pretrained models ---- */

/* One of a model's settings, under the same name for every family. It has a text, or else numbers: one for a size,
 * a rate or a flag, none for a setting that is null, and one for each element of a list. */
typedef struct mc_model_setting {
    const char *name;
    const char *text;
    const double *numbers;
    int64_t nnumbers;
} mc_model_setting;

/* What a config.json means. If the problem is not empty, the config is refused and there are no settings. If one
 * key is the cause, it is given too, with what its value must be. */
typedef struct mc_model_config {
    const mc_model_setting *settings;
    int64_t nsettings;
    const char *const *warnings;
    int64_t nwarnings;
    const char *problem;
    const char *key;
    const char *expected;
} mc_model_config;

/* Reads the text of a Hugging Face config.json as that of a family: "bert", "gpt2" or "llama". */
mc_status mc_model_config_read(const char *family, const char *text, const mc_model_config **config);

/* What a weight holds in a new model. The first two are normal, with the deviation and the residual deviation. */
typedef int32_t mc_start;
enum { MC_START_DRAWN, MC_START_DRAWN_FOR_RESIDUAL, MC_START_ONES, MC_START_ZEROS };

/* A tensor of a checkpoint, under the key and with the shape that transformers saves. The parameters that it makes
 * lie side by side on its last axis, and may each be the transpose of their part. */
typedef struct mc_model_weight {
    const char *key;
    const int64_t *shape;
    int64_t nshape;
    const char *const *parameters;
    int64_t nparameters;
    int32_t is_transposed;
    mc_start start;
} mc_model_weight;

/* Lists what the model of a config is made of. */
mc_status mc_model_weights(const char *family, const char *config, const mc_model_weight **weights, int64_t *count);

/* A parameter of a model, by its name there. */
typedef struct mc_model_parameter {
    const char *name;
    const int64_t *shape;
    int64_t nshape;
} mc_model_parameter;

/* Lists the parameters that the weights of a config make. */
mc_status mc_model_parameters(const char *family, const char *config, const mc_model_parameter **parameters,
                              int64_t *count);

/* How a plan cuts a module. */
typedef int32_t mc_style;
enum { MC_STYLE_COL_WISE, MC_STYLE_ROW_WISE, MC_STYLE_SEQUENCE, MC_STYLE_EXPERT };

/* Gives a style to the modules whose names match a glob pattern, in which * also matches dots. */
typedef struct mc_plan_entry {
    const char *pattern;
    mc_style style;
} mc_plan_entry;

/* Gives the tensor-parallel plan for a family: "bert", "gpt2" or "llama", of which only the last may have experts. */
mc_status mc_model_plan(const char *family, int32_t has_experts, const mc_plan_entry **plan, int64_t *count);

/* Has a checkpoint's key for each of a model's weights. If the second copy is not empty, it is the key of a tied
 * head, and the caller must give the complaint unless that equals the first weight. A stack of experts that is
 * stored as matrices has a key for each, and is those one above another. */
typedef struct mc_model_keys {
    const char *const *keys;
    int64_t nkeys;
    const char *const *warnings;
    int64_t nwarnings;
    const char *second_copy;
    const char *complaint;
} mc_model_keys;

/* Finds a model's weights among the tensors of a checkpoint, whatever prefixes they have. It reads no values. */
mc_status mc_model_match(const char *family, const char *config, const mc_named_tensor *stored, int64_t nstored,
                         const mc_model_keys **keys);

/* Gives a model's parameters, which are on meta, their values from a folder, a file or an index. A process reads
 * only its own shards. Blocks get the weight in the dtype, quantised. Progress is called with each parameter that
 * is done. progress may be 0. */
mc_status mc_model_load(mc_handle scope, const char *family, const char *config, const char *path,
                        const mc_named_tensor *parameters, int64_t nparameters, mc_dtype dtype, mc_handle progress,
                        const char *const **warnings, int64_t *count);

/* Gives the files that a model's index names, each once. */
mc_status mc_model_files(const char *index, const char *const **names, int64_t *count);

/* ---- Parameters ---- */

/* Makes a leaf with the value and layout of data. Where an op could move it or another operand, it moves the other. */
mc_status mc_parameter_new(mc_handle scope, mc_handle data, int32_t requires_grad, mc_handle *parameter);

/* Those of a linear layer. */
typedef struct mc_linear_parameters {
    mc_handle weight;
    mc_handle bias;
} mc_linear_parameters;

/* Makes a weight, and perhaps a bias, uniform within 1/sqrt(in_features). */
mc_status mc_linear_weights(mc_handle scope, int64_t in_features, int64_t out_features, int32_t with_bias,
                            mc_dtype dtype, mc_linear_parameters *made);

/* Those of a mixture of experts. */
typedef struct mc_mixture_parameters {
    mc_handle gate;
    mc_handle gate_up;
    mc_handle down;
} mc_mixture_parameters;

/* Makes a gate of shape (experts, width), and stacks of shapes (experts, 2 * hidden, width) and (experts, width,
 * hidden). Each matrix starts as a linear layer's does. */
mc_status mc_mixture_weights(mc_handle scope, int64_t width, int64_t hidden, int64_t experts, int64_t top_k,
                             mc_dtype dtype, mc_mixture_parameters *made);

/* Makes a standard normal table. */
mc_status mc_embedding_weight(mc_handle scope, int64_t rows, int64_t width, mc_dtype dtype, mc_handle *weight);

/* Makes a gain or a bias, full of one value. Errors name the layer. */
mc_status mc_norm_weight(mc_handle scope, const char *layer, const int64_t *shape, int64_t nshape, double value,
                         mc_dtype dtype, mc_handle *weight);

/* Sets every element, in place and without gradients. The tensor keeps its layout. */
mc_status mc_init_constant(mc_handle scope, mc_handle tensor, double value);

/* Is mc_init_constant for values from a normal distribution. */
mc_status mc_init_normal(mc_handle scope, mc_handle tensor, double mean, double deviation);

/* Is mc_init_constant for values between two bounds. */
mc_status mc_init_uniform(mc_handle scope, mc_handle tensor, double low, double high);

/* Changes the dtype of the floating-point ones among some leaves, in place. */
mc_status mc_tensors_cast(mc_handle scope, const mc_handle *tensors, int64_t ntensors, mc_dtype dtype);

/* The targets that had no source, and the sources that had no target. */
typedef struct mc_unmatched_names {
    const char *const *missing;
    int64_t nmissing;
    const char *const *unexpected;
    int64_t nunexpected;
} mc_unmatched_names;

/* Fills each target, in its own layout, from the source with its name. With strict, every name must match. Those of
 * the others that are on meta are materialized with the targets. */
mc_status mc_tensors_load(mc_handle scope, const mc_named_tensor *targets, int64_t ntargets,
                          const mc_named_tensor *others, int64_t nothers, const mc_named_tensor *sources,
                          int64_t nsources, int32_t strict, const mc_unmatched_names **names);

/* Scales the parameters' gradients so that the norm of them all is at most max_norm, and gives the norm that they
 * had. */
mc_status mc_clip_grad_norm(mc_handle scope, const mc_handle *parameters, int64_t nparameters, double max_norm,
                            double order, int32_t must_be_finite, mc_handle *norm);

/* ---- Ops whose kernel is a callback, and op libraries ---- */

/* Makes an op with the sharding rule that docs/custom-ops.md explains. The inputs are the names of its tensors;
 * without them, only the labels are checked. inputs may be NULL. */
mc_status mc_custom_op_declare(const char *name, const char *signature, const char *split, const char *summed,
                               const char *const *inputs, int64_t ninputs, mc_handle *op);

/* The global dtype and shape of one of a custom op's results. */
typedef struct mc_output {
    mc_dtype dtype;
    const int64_t *shape;
    int64_t nshape;
} mc_output;

/* Runs such an op. Its kernel takes and returns one rank's dense pieces. Without outputs, the labels give them.
 * backward may be 0. outputs may be NULL. */
mc_status mc_custom_op_apply(mc_handle scope, mc_handle op, mc_handle kernel, mc_handle backward,
                             const mc_output *outputs, int64_t noutputs, const mc_value *inputs, int64_t ninputs,
                             const mc_handle **results, int64_t *count);

/* Compares a callback in every layout with the dense run, and its gradient with finite differences. It says what is
 * wrong, or gives an empty string. */
mc_status mc_callback_check(mc_handle scope, const char *name, mc_handle callback, const mc_handle *inputs,
                            int64_t ninputs, const char **problem);

/* One op of a library, with the names of its tensors, and the names and defaults of its numbers. */
typedef struct mc_library_op {
    mc_handle op;
    const char *name;
    const char *const *inputs;
    int64_t ninputs;
    const char *const *attributes;
    int64_t nattributes;
    const double *defaults;
    int64_t ndefaults;
} mc_library_op;

/* Gives every op of a library, which stays loaded. */
mc_status mc_op_library_load(const char *path, const mc_library_op **ops, int64_t *count);

/* ---- Optimizers ---- */

/* An optimizer's update rule. */
typedef int32_t mc_algorithm;
enum { MC_ALGORITHM_SGD, MC_ALGORITHM_ADAM, MC_ALGORITHM_ADAMW, MC_ALGORITHM_OWN };

/* Says how Adam and AdamW decay the weights: as the optimizer's algorithm does, through the gradient, or directly. */
typedef int32_t mc_decay;
enum { MC_DECAY_OWN, MC_DECAY_COUPLED, MC_DECAY_DECOUPLED };

/* The settings of one group of parameters, with PyTorch's meanings. Start from mc_optimizer_defaults. */
typedef struct mc_optimizer_options {
    double lr;
    double weight_decay;
    int32_t maximize;
    /* momentum and the next two serve SGD, and the rest Adam and AdamW. */
    double momentum;
    double dampening;
    int32_t nesterov;
    double beta1;
    double beta2;
    double eps;
    int32_t amsgrad;
    mc_decay decay;
} mc_optimizer_options;

/* Gives an algorithm's usual options. */
mc_status mc_optimizer_defaults(mc_algorithm algorithm, mc_optimizer_options *options);

/* Makes an optimizer with no parameters yet. */
mc_status mc_optimizer_new(mc_algorithm algorithm, mc_handle *optimizer);

/* Makes a tensor part of the caller's own state for the parameter at a position. If it has the parameter's shape,
 * it moves, in place, to where the optimizer's stage wants such state. */
mc_status mc_optimizer_adopt(mc_handle scope, mc_handle optimizer, int64_t position, mc_handle state);

/* Adds parameters that share their options. */
mc_status mc_optimizer_add_group(mc_handle scope, mc_handle optimizer, const mc_handle *parameters,
                                 int64_t nparameters, const mc_optimizer_options *options);

/* Replaces each group's options. */
mc_status mc_optimizer_set_options(mc_handle scope, mc_handle optimizer, const mc_optimizer_options *groups,
                                   int64_t ngroups);

/* Gives each group's options. */
mc_status mc_optimizer_get_options(mc_handle optimizer, const mc_optimizer_options **groups, int64_t *count);

/* Replaces the gradient of each parameter, in order, with one that the caller has computed, or with none. Under a
 * stage, they are summed and cut bucket by bucket, as backward would. */
mc_status mc_optimizer_take_grads(mc_handle scope, mc_handle optimizer, const mc_handle *grads, int64_t ngrads);

/* Updates each parameter that has a gradient. */
mc_status mc_optimizer_step(mc_handle scope, mc_handle optimizer);

/* Forgets the gradients, or with keep, makes them zero. */
mc_status mc_optimizer_zero_grad(mc_handle scope, mc_handle optimizer, int32_t keep);

/* One tensor of an optimizer's state, such as the "exp_avg" of the parameter at some position. */
typedef struct mc_state_entry {
    int64_t position;
    const char *key;
    mc_handle tensor;
} mc_state_entry;

/* Gives the live tensors of the state, step counts included. */
mc_status mc_optimizer_state(mc_handle scope, mc_handle optimizer, const mc_state_entry **state, int64_t *count);

/* Replaces each group's options, and the state, whose tensors have any layout and names such as "state.0.exp_avg".
 * A failed load changes nothing. */
mc_status mc_optimizer_load(mc_handle scope, mc_handle optimizer, const mc_optimizer_options *groups,
                            int64_t ngroups, const mc_named_tensor *state, int64_t nstate);

/* Says how an optimizer shares its work among the ranks of one mesh dim. */
typedef struct mc_stage {
    /* level 1 shards the state. level 2 also frees whole gradients while backward runs, and 3 also shards the
     * parameters. */
    int64_t level;
    mc_handle mesh;
    const char *mesh_dim;
    /* tensor_fusion has parameters share their collectives, in buckets of up to bucket_mb MiB. */
    int32_t tensor_fusion;
    double bucket_mb;
    /* balanced_save_load lets a checkpoint move data to even out the ranks' files. */
    int32_t balanced_save_load;
} mc_stage;

/* Fails unless a stage's settings are sound. */
mc_status mc_stage_check(const mc_stage *stage);

/* Has an optimizer follow a stage. Dense parameters are placed on its mesh. */
mc_status mc_optimizer_shard(mc_handle scope, mc_handle optimizer, const mc_stage *stage);

/* Tells parameters their names in a model, a tied one each of them, in the model's order. Stage 3 then gathers
 * those of one entry of a list of layers, such as "layers.3.", together. Call it before the optimizer is sharded. */
mc_status mc_note_model(const mc_named_tensor *parameters, int64_t nparameters);

/* Numbers each parameter by the bucket in which its gradient travels. */
mc_status mc_optimizer_buckets(mc_handle scope, mc_handle optimizer, const int64_t **buckets, int64_t *count);

/* Opens a block in which backward only accumulates, or with false, closes one. */
mc_status mc_optimizer_pause_sync(mc_handle scope, mc_handle optimizer, int32_t pause);

/* Gives the share of the full learning rate at a step. */
mc_status mc_warmup_cosine(int64_t step, int64_t warmup_steps, int64_t total_steps, double min_ratio,
                           double *factor);

/* ---- Pipelines ---- */

/* One of a model's modules, by its dotted name, with its own parameters. */
typedef struct mc_pipeline_module {
    const char *name;
    const mc_handle *parameters;
    int64_t nparameters;
} mc_pipeline_module;

/* Moves each parameter to its stage's part of the mesh. A module comes before those inside it. mesh may be 0. */
mc_status mc_pipeline_new(mc_handle scope, const mc_pipeline_module *modules, int64_t nmodules, mc_handle mesh,
                          const mc_pipeline_options *options, mc_handle *made);

/* Runs a batch in micro-batches, adds to the gradients, and gives the loss. Its callbacks take nothing, and ask
 * mc_pipeline_task. start must have a new thread call mc_pipeline_work. backward is for a library that keeps its
 * own graph. backward may be 0. */
mc_status mc_pipeline_step(mc_handle scope, mc_handle pipe, const mc_handle *batch, int64_t nbatch, mc_handle start,
                           mc_handle backward, mc_handle *loss);

/* What a callback of mc_pipeline_step is asked for. */
typedef struct mc_task {
    /* kind is "forward", "backward" or "weights". */
    const char *kind;
    /* microbatch is -1 for the run on the whole batch. */
    int64_t stage;
    int64_t microbatch;
    /* splits says that backward should leave the weights' gradients for later, and factor is the gradient of the
     * loss. */
    int32_t splits;
    double factor;
} mc_task;

/* Gives the task of the step that is running on this thread. */
mc_status mc_pipeline_task(mc_handle pipe, const mc_task **task);

/* Runs a callback, which gives a loss, on the pieces of the micro-batch that has just been started. */
mc_status mc_pipeline_work(mc_handle scope, mc_handle pipe, mc_handle function);

/* Comes before the module that starts a stage. In a step, it returns when that stage has its turn. */
mc_status mc_pipeline_enter(mc_handle scope, mc_handle pipe, int64_t stage);

/* Gives a tensor's value on the stage that is running. */
mc_status mc_pipeline_fetch(mc_handle scope, mc_handle pipe, mc_handle tensor, mc_handle *here);

/* Starts to move a gradient to a stage, and gives a ticket for mc_pipeline_receive. */
mc_status mc_pipeline_send(mc_handle scope, mc_handle pipe, mc_handle grad, int64_t stage, mc_handle *ticket);

/* Waits for a ticket's gradient, of which the caller says whether it is 0-d. */
mc_status mc_pipeline_receive(mc_handle scope, mc_handle pipe, mc_handle ticket, int32_t scalar, mc_handle *grad);

/* A stage's work on one micro-batch. */
typedef struct mc_action {
    const char *kind;
    int64_t stage;
    int64_t microbatch;
    int64_t position;
    /* start and end are seconds since the process began. */
    double start;
    double end;
} mc_action;

/* Lists the actions of pipelines, in order. */
mc_status mc_trace_schedule(mc_handle trace, const mc_action **actions, int64_t *count);

/* ---- Plans ---- */

/* What a sequence-parallel plan asks of a module when it is called: mc_cut_sequence or mc_gather_sequence of its
 * first argument, or mc_cut_sequence of a linear layer's product, before the bias is added. */
typedef int32_t mc_duty;
enum { MC_DUTY_NONE, MC_DUTY_CUT_INPUT, MC_DUTY_GATHER_INPUT, MC_DUTY_CUT_PRODUCT };

/* One module of a model. One that is reached by two names is listed under both. */
typedef struct mc_module {
    /* name is dotted, and empty for the root. kind is "Linear", "Embedding", "Experts" or any other word. */
    const char *name;
    const char *kind;
    /* parameters are the module's own, such as "weight" and "bias". */
    const mc_named_tensor *parameters;
    int64_t nparameters;
} mc_module;

/* Shards parameters in place, along a mesh dim, and gives each module's duty. A bad plan changes nothing. */
mc_status mc_parallelize(mc_handle scope, const mc_module *modules, int64_t nmodules, mc_handle mesh,
                         const char *mesh_dim, const mc_plan_entry *plan, int64_t nplan, const mc_duty **duties,
                         int64_t *count);

/* Gives x sharded along its sequence, which is the last axis but one. */
mc_status mc_cut_sequence(mc_handle scope, mc_handle x, mc_handle mesh, const char *mesh_dim, mc_handle *cut);

/* Gives x whole along its sequence. */
mc_status mc_gather_sequence(mc_handle scope, mc_handle x, mc_handle mesh, const char *mesh_dim, mc_handle *whole);

/* Gives x sharded along axis 0. */
mc_status mc_shard_batch(mc_handle scope, mc_handle x, mc_handle mesh, const char *mesh_dim, mc_handle *cut);

/* Places the dense ones among some leaves on a mesh, in place. */
mc_status mc_tensors_replicate(mc_handle scope, const mc_handle *tensors, int64_t ntensors, mc_handle mesh);

/* Gives each target the value and the layout of a source, in place. */
mc_status mc_tensors_adopt(mc_handle scope, const mc_named_tensor *targets, int64_t ntargets,
                           const mc_handle *sources, int64_t nsources);

/* ---- Processes ---- */

/* What a process knows of the job that a launcher started. */
typedef struct mc_job {
    /* library is the MPI in use, and empty without a launcher. */
    const char *library;
    /* environment has the variables that keep child processes out of the job. */
    const mc_pair *environment;
    int64_t nenvironment;
    /* shared says that something else in the process uses that MPI too. */
    int32_t shared;
    /* warning tells of a likely mistake in how the process was started. Only the first caller gets it. */
    const char *warning;
} mc_job;

/* Describes the job, or fails with the error that kept this process out of it. */
mc_status mc_job_describe(const mc_job **described);

/* Takes this process out of its job: now, or only if something else started MPI and is about to end it. */
mc_status mc_job_leave(int64_t exit_status, int32_t now);

/* Gives this process's number in the job, which is 0 without a launcher. */
mc_status mc_process_index(int64_t *index);

/* Gives the number of processes in the job. */
mc_status mc_process_count(int64_t *count);

/* Returns once every process has called it. */
mc_status mc_barrier(mc_handle scope);

/* Sets how long a collective waits for another process. */
mc_status mc_set_timeout(double seconds);

/* ---- Quantised weights. Such a weight is uint8 blocks, (rows, blocks, bytes), that stand for a matrix of some width and dtype ---- */

/* Gives the blocks of a matrix, sharded as it is. The kind is "int8" or "int4". */
mc_status mc_quantize(mc_handle scope, mc_value matrix, const char *kind, mc_handle *blocks);

/* Gives the kind for a table that is also a head, in a model of the given kind. */
mc_status mc_quantized_kind_of_tied_table(const char *kind, const char **own);

/* Gives the matrix that blocks stand for. It refuses writes, which would not reach them. */
mc_status mc_dequantize(mc_handle scope, mc_handle blocks, int64_t width, mc_dtype dtype, mc_handle *matrix);

/* The op linear for a quantised weight. The bias may be none. */
mc_status mc_quantized_linear(mc_handle scope, mc_value input, mc_value blocks, mc_value bias, int64_t width,
                              mc_dtype dtype, mc_handle *result);

/* The op embedding for a quantised table. */
mc_status mc_quantized_embedding(mc_handle scope, mc_value input, mc_value blocks, int64_t width, mc_dtype dtype,
                                 mc_handle *rows);

/* ---- Threads, memory and random numbers ---- */

/* Counts the handles that are alive and the results that are not yet freed, to find leaks. */
mc_status mc_live_handles(int64_t *count);

/* Computes every deferred result that is still held, and raises any fault that a device has found. */
mc_status mc_sync(mc_handle scope);

/* Sets how many threads one op may use. */
mc_status mc_set_num_threads(int32_t count);

/* Gives how many threads one op may use. */
mc_status mc_num_threads(int64_t *count);

/* Names the instruction set of the kernels in use. */
mc_status mc_kernel_set(const char **name);

/* Counts the bytes of tensor buffers of 4 KiB or more. */
typedef struct mc_memory_counts {
    int64_t live_bytes;
    int64_t peak_bytes;
    int64_t pooled_bytes;
    /* cached_bytes is an upper estimate of the plans, layouts and XLA programs that are kept. */
    int64_t cached_bytes;
    int64_t handles;
    /* uses_xla says whether the rest, which is XLA's share, applies. */
    int32_t uses_xla;
    int64_t device_live_bytes;
    int64_t device_peak_bytes;
    int64_t device_pooled_bytes;
} mc_memory_counts;

/* Counts this process's memory, on all devices. */
mc_status mc_memory_stats(mc_memory_counts *counts);

/* Counts what one of this process's ranks would hold on a device of its own. */
mc_status mc_rank_memory_stats(int64_t rank, mc_memory_counts *counts);

/* Starts the peak again from the bytes that are live now. */
mc_status mc_reset_peak_memory(void);

/* Drops what is cached, and returns pooled buffers to the operating system or a GPU's driver. */
mc_status mc_empty_cache(mc_handle scope);

/* Fails unless the caller could allocate that many more bytes. */
mc_status mc_require_memory(int64_t nbytes);

/* Restarts the default generator. */
mc_status mc_manual_seed(uint64_t seed);

/* Makes a source of random tensors. */
mc_status mc_generator_new(uint64_t seed, mc_handle *generator);

/* Restarts a generator. */
mc_status mc_generator_seed(mc_handle generator, uint64_t seed);

/* A generator's seed, and how many draws it has made since that. */
typedef struct mc_random_position {
    uint64_t seed;
    uint64_t draws;
} mc_random_position;

/* Gives that position. */
mc_status mc_generator_position(mc_handle generator, mc_random_position *position);

/* Moves a generator past some draws. */
mc_status mc_generator_skip(mc_handle generator, uint64_t draws);

/* ---- Scopes: each "with" function gives a copy of a scope with one setting changed ---- */

/* Says whether a scope records ops for backward. */
mc_status mc_scope_grad(mc_handle scope, int32_t *enabled);

/* Does or does not record ops for backward. */
mc_status mc_scope_with_grad(mc_handle scope, int32_t enabled, mc_handle *changed);

/* Says whether a scope defers elementwise work. */
mc_status mc_scope_fusion(mc_handle scope, int32_t *enabled);

/* Does or does not defer elementwise work. */
mc_status mc_scope_with_fusion(mc_handle scope, int32_t enabled, mc_handle *changed);

/* The dtype in which autocast runs products. */
typedef int32_t mc_precision;
enum { MC_PRECISION_OWN, MC_PRECISION_FLOAT16, MC_PRECISION_BFLOAT16 };

/* Gives a scope's autocast. */
mc_status mc_scope_autocast(mc_handle scope, mc_precision *precision);

/* Runs products in a 16-bit dtype, and sums, norms and losses in float32. */
mc_status mc_scope_with_autocast(mc_handle scope, mc_precision precision, mc_handle *changed);

/* Says what happens when a dense tensor meets a distributed one. */
typedef int32_t mc_policy;
enum { MC_POLICY_AUTO, MC_POLICY_WARN, MC_POLICY_ERROR };

/* Gives a scope's conversion policy. */
mc_status mc_scope_policy(mc_handle scope, mc_policy *policy);

/* Has another conversion policy. */
mc_status mc_scope_with_policy(mc_handle scope, mc_policy policy, mc_handle *changed);

/* Gives the device on which a scope makes tensors. */
mc_status mc_scope_device(mc_handle scope, mc_device *device);

/* Makes its tensors on another device. */
mc_status mc_scope_with_device(mc_handle scope, mc_device device, mc_handle *changed);

/* Records into one more trace. */
mc_status mc_scope_with_trace(mc_handle scope, mc_handle trace, mc_handle *changed);

/* Does not record into the trace. */
mc_status mc_scope_without_trace(mc_handle scope, mc_handle trace, mc_handle *changed);

/* ---- Traces. A site is the caller's line, as "file:line" ---- */

/* Makes an empty trace. */
mc_status mc_trace_new(mc_handle *trace);

/* Has the default scope record into the trace from now on. No other thread may be using meshcast yet. */
mc_status mc_trace_every_thread(mc_handle trace);

/* Says where a tensor lay. A dense one has no placements, and its mesh no ranks. */
typedef struct mc_layout {
    const mc_grid *mesh;
    const mc_placement *placements;
    int64_t nplacements;
} mc_layout;

/* One op, with the layouts of its tensors as they were given, as it ran on them, and as it returned them. */
typedef struct mc_traced_op {
    const char *op;
    const char *within;
    const char *site;
    const mc_layout *inputs;
    int64_t ninputs;
    const mc_layout *planned;
    int64_t nplanned;
    const mc_layout *outputs;
    int64_t noutputs;
} mc_traced_op;

/* Lists the ops, in the order in which they began. */
mc_status mc_trace_ops(mc_handle trace, const mc_traced_op **ops, int64_t *count);

/* A copy between devices. */
typedef struct mc_transfer {
    const char *op;
    int64_t nbytes;
    const char *site;
    mc_device source;
    mc_device target;
} mc_transfer;

/* Lists the copies between devices, in order. */
mc_status mc_trace_transfers(mc_handle trace, const mc_transfer **transfers, int64_t *count);

/* An op whose tensors were gathered, for another library to run it. */
typedef struct mc_fallback {
    const char *op;
    const char *site;
} mc_fallback;

/* Lists the fallbacks, in order. */
mc_status mc_trace_fallbacks(mc_handle trace, const mc_fallback **fallbacks, int64_t *count);

/* For a caller that is about to gather an op's tensors, and have a library run it. It applies the conversion
 * policy, and tells the open traces. */
mc_status mc_admit_fallback(mc_handle scope, const char *op, const char *library);

/* Ops that ran as one pass over memory. */
typedef struct mc_fused_group {
    const char *const *ops;
    int64_t nops;
    /* stored counts the results that were written to memory, and forwarded the reads that needed no memory. */
    int64_t stored;
    int64_t forwarded;
    const char *site;
} mc_fused_group;

/* Lists the passes that ran more than one op, in order. */
mc_status mc_trace_fused_groups(mc_handle trace, const mc_fused_group **groups, int64_t *count);

/* An op that never ran, because its result was overwritten or freed unread. */
typedef struct mc_dropped_store {
    const char *op;
    const char *site;
} mc_dropped_store;

/* Lists those. */
mc_status mc_trace_dropped_stores(mc_handle trace, const mc_dropped_store **stores, int64_t *count);

/* Counts the compute kernels that ran. */
mc_status mc_trace_launches(mc_handle trace, int64_t *launches);

/* Writes a timeline that Perfetto opens. */
mc_status mc_trace_save(mc_handle trace, const char *path);

/* ---- Checkpoints of a training run, which Python and Go know as the state {"model": ..., "optimizer": ..., "step": ...} ---- */

/* Writes a model's tensors, its optimizer's state and options, and a count of steps. Every process must call it. */
mc_status mc_training_save(mc_handle scope, const mc_named_tensor *model, int64_t nmodel, mc_handle optimizer,
                           int64_t step, const char *path);

/* Loads such a checkpoint, from any mesh, in place, and gives its count of steps. The tensors keep their layouts. A
 * failed load changes nothing. Every process must call it. */
mc_status mc_training_resume(mc_handle scope, const mc_named_tensor *model, int64_t nmodel, mc_handle optimizer,
                             const char *path, int64_t *step);

#define MC_FUNCTIONS(X) \
    X(last_error) X(fail) X(abi_version) X(release) X(live_handles) X(set_num_threads) X(manual_seed) X(sync) \
    X(scope_with_grad) X(scope_with_fusion) X(scope_with_policy) X(scope_with_trace) X(scope_with_site) \
    X(tensor_new) X(tensor_describe) X(tensor_read) X(tensor_mesh) X(tensor_placements) X(tensor_shard) \
    X(tensor_visualize) X(mesh_new) X(mesh_describe) X(mesh_ranks) X(mesh_dim_name) X(apply) X(apply_one) \
    X(apply_in_place) X(set_requires_grad) X(backward) X(grad) X(get_grad) X(set_grad) X(register_hook) \
    X(remove_hook) X(function_apply) X(op_new) X(op_load) X(op_apply) X(op_check) X(trace_new) X(trace_conversions) \
    X(trace_collectives) X(trace_launches) X(trace_summary) X(trace_save) X(free) X(callback_new) X(kv_cache_new) \
    X(kv_cache_attend) X(kv_cache_positions) X(kv_cache_length) X(kv_cache_truncate) X(checkpoint_save) \
    X(checkpoint_load) X(loaded_place) X(loaded_values) X(checkpoint_confirm) X(checkpoint_inspect) \
    X(checkpoint_verify) X(checkpoint_merge) X(compiled_new) X(call_state_new) X(call_state_revise) X(compiled_call) \
    X(compiled_op_counts) X(compiled_explain) X(compiled_counts) X(step_is_capturing) X(step_refuse) X(step_repeat) \
    X(set_package_folders) X(devices) X(device_check) X(device_describe) X(device_ordinals) X(tensor_device) \
    X(tensor_unit) X(tensor_template) X(tensors_move) X(tensors_materialize) X(count_programs) X(get_gpu_options) \
    X(set_tf32) X(set_flash_attention) X(result_type) X(broadcast_shapes) X(can_cast) X(dtype_limits) X(file_save) \
    X(file_load) X(tensor_is_leaf) X(tensor_from_local) X(tensor_from_function) X(local_map) X(recompute) \
    X(tensor_read_here) X(mesh_grid) X(mesh_dim) X(mesh_slice) X(mesh_ranks_here) X(tensor_shards) \
    X(tensor_visualize_html) X(parameter_new) X(linear_weights) X(embedding_weight) X(norm_weight) X(init_constant) \
    X(init_normal) X(init_uniform) X(tensors_cast) X(tensors_load) X(clip_grad_norm) X(custom_op_declare) \
    X(custom_op_apply) X(callback_check) X(op_library_load) X(optimizer_defaults) X(optimizer_new) \
    X(optimizer_add_group) X(optimizer_set_options) X(optimizer_step) X(optimizer_zero_grad) X(optimizer_state) \
    X(optimizer_load) X(stage_check) X(optimizer_shard) X(optimizer_pause_sync) X(warmup_cosine) X(parallelize) \
    X(cut_sequence) X(gather_sequence) X(shard_batch) X(tensors_replicate) X(tensors_adopt) X(job_describe) \
    X(job_leave) X(process_index) X(process_count) X(barrier) X(set_timeout) X(num_threads) X(kernel_set) \
    X(memory_stats) X(rank_memory_stats) X(reset_peak_memory) X(empty_cache) X(require_memory) X(generator_new) \
    X(generator_seed) X(scope_grad) X(scope_fusion) X(scope_policy) X(scope_device) X(scope_with_device) \
    X(scope_without_trace) X(trace_every_thread) X(trace_transfers) X(trace_fused_groups) X(trace_dropped_stores) \
    X(model_config_read) X(model_load) X(model_files) X(kv_cache_contents) X(kv_cache_from_contents) \
    X(compiled_forget) X(tensors_metadata_digest) X(generator_position) X(generator_skip) X(trace_ops) \
    X(kv_cache_new_with) X(kv_cache_attend_masked) X(kv_cache_positions_masked) X(generation_new) X(generation_skip) \
    X(generation_run) X(generation_tokens) X(model_weights) X(model_match) X(quantize) X(dequantize) \
    X(quantized_linear) X(quantized_embedding) X(generation_revision) X(checkpoint_outline) X(step_once) \
    X(step_input) X(optimizer_adopt) X(scope_autocast) X(scope_with_autocast) X(step_generator) \
    X(optimizer_take_grads) X(trace_fallbacks) X(admit_fallback) X(cluster_preset) X(cluster_measure) \
    X(cluster_check) X(estimate_run) X(estimate_restart) X(estimate_enter) X(estimate_leave) X(plan_search) \
    X(plan_load) X(plan_place) X(plan_summary) X(plan_save) X(plan_note_impure) X(mixture_weights) X(grads_unsummed) \
    X(grads_sum) X(note_model) X(optimizer_buckets) X(pipeline_new) X(pipeline_step) X(pipeline_task) \
    X(pipeline_work) X(pipeline_enter) X(pipeline_fetch) X(pipeline_send) X(pipeline_receive) X(trace_schedule) \
    X(release_all) X(tensor_item) X(optimizer_get_options) X(training_save) X(training_resume) X(cluster_new) \
    X(cluster_describe) X(estimate_describe) X(plan_search_pipelines) X(plan_refusal) X(plan_describe) \
    X(model_parameters) X(model_plan) X(quantized_kind_of_tied_table)

/* ======== It ends here. ======== */

/* ---- Op libraries ---- */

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
