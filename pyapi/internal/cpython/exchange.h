/* What the Go and C halves of the Python extension pass to each other. */
#ifndef MESHCAST_EXCHANGE_H
#define MESHCAST_EXCHANGE_H

#include "meshcast.h"

/* The value of in_place for an operator such as +=, which unlike a method may change a view. */
#define MCPY_AUGMENTED 2

/* One op call. Handles to release travel with it, which saves a call for each. */
typedef struct {
    mc_handle scope, op;
    const mc_value *args;
    const mc_handle *releases;
    int32_t nargs, nreleases, in_place;
    /* Go sets the rest. With several results, or none, the caller frees results. */
    int32_t count, is_large, is_changed_view;
    mc_handle result, *results;
} mcpy_call;

/* Strided memory. Strides count bytes. */
typedef struct {
    void *data;
    mc_dtype dtype;
    int32_t ndim;
    int64_t shape[MC_MAX_DIMS], strides[MC_MAX_DIMS];
    /* Set on an export, and keeps its memory alive. */
    mc_handle keeper;
} mcpy_memory;

/* handles.MainScopeID: the root scope of the main thread, whose long work stops once mcpy_interrupted is set. */
#define MCPY_MAIN_SCOPE ((mc_handle)1 << 33)
extern uint32_t mcpy_interrupted;

/* A step in mirroring the graph for Python's collector. Objects are numbered as they are made. */
enum {
    MCPY_MIRROR_FUNCTION, /* Makes an object for Go's reference to the function at that address. */
    MCPY_MIRROR_GROUP,    /* Makes an object that holds others. */
    MCPY_MIRROR_LINK,     /* Has the newest group hold the object. */
    MCPY_MIRROR_TENSOR,   /* Has the tensor whose handle has that slot hold the object. */
};

typedef struct {
    int32_t kind;
    uint32_t slot;
    intptr_t object;
} mcpy_mirror_step;

/* The caller frees steps. */
typedef struct {
    mcpy_mirror_step *steps;
    int64_t count, slots;
} mcpy_mirror;

/* Go calls these on the thread that called it, with or without the GIL. Objects are
 * PyObject pointers, and a result other than 0 means that Python raised. */
int32_t mcpy_let_others_run(void);
int32_t mcpy_site(char *file, int32_t capacity, int32_t *line);
int32_t mcpy_warn(const char *message);
/* Takes over the scope and the arguments. The caller frees *results and drops *keeper, which keeps them alive. */
int32_t mcpy_invoke(uintptr_t function, mc_handle scope, const mc_handle *args, int32_t nargs,
                    mc_handle **results, int32_t *count, uintptr_t *keeper);

/* Any thread may call this. The reference is dropped when a Python thread next returns from Go. */
void mcpy_drop_later(uintptr_t object);

#endif
