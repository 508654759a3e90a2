/* Shared by the C files of the meshcast._c module. */
#ifndef MESHCAST_MODULE_H
#define MESHCAST_MODULE_H

#include "stable_abi.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "_cgo_export.h"

#pragma GCC visibility push(hidden)

typedef struct {
    PyObject_HEAD
    mc_handle handle;
    /* A large tensor is released at once, and a small one with the next call. */
    int is_large;
    /* Set on a view, or a callback's argument, that has been written. */
    int is_changed_view;
} Tensor;

/* An argument that is one word: a dtype, a placement, or a handle, which it owns. */
typedef struct {
    PyObject_HEAD
    mc_kind kind;
    int64_t word;
} Token;

typedef struct {
    /* The thread owns its scope, unless that is its root, which is 0 on all but the main thread. */
    mc_handle scope, root;
    /* Set while Go runs with the GIL held, and may give it up; then the saved state. */
    int holds_gil;
    PyThreadState *suspended;
    /* The exception of a callback, on its way through Go. */
    PyObject *raised;
    /* The error text of a call to gopy's module, until the thread has the GIL again. */
    char *gopy_failure;
    uintptr_t stack_floor;
    int callback_depth;
    /* Whether this call has seen to Ctrl-C, and whether the thread's end will be noticed. */
    char is_interruptible, is_watched;
} Thread;

/* What the Python package supplies, through configure. */
typedef struct {
    PyObject *tensor_class, *dtypes, *make_error, *coerce, *site, *warn, *check_reflected;
} Package;

extern __thread Thread thread;
extern Package package;
extern PyTypeObject *tensor_type, *token_type;
extern PyType_Spec tensor_spec, token_spec;

static inline int is_main(const Thread *t) { return t->root != 0; }

/* process.c */
/* The reasons why a call cannot go straight into Go. */
enum { SIGNALLED = 1, FORKED = 2, MIRRORED = 4 };
extern atomic_int needs_attention;
extern int is_forked;
int watch_process(void);
int refuse_if_forked(void);
/* Needs no GIL, and is false if watch_interrupts has nothing to do. */
int may_watch_interrupts(void);
void watch_interrupts(void);
/* On the main thread, lowers the flag that stops Go, and raises the KeyboardInterrupt if Python has not yet. */
int deliver_interrupt(void);

/* thread.c */
int watch_thread(void);
/* Takes over the next scope. 0 stands for the thread's root. */
void replace_scope(mc_handle next);
int check_callback_depth(void);

/* cycles.c */
int watch_collections(void);
int visit_callbacks(mc_handle tensor, visitproc visit, void *arg);
static inline void withdraw_mirrors(void) {
    if (needs_attention & MIRRORED) needs_attention &= ~MIRRORED;
}

/* runtime.c */
/* Evaluates a call into Go, if Go may be called. Gives -1 with an exception set, or 0. */
#define CALL_GO(t, call) (begin_call(t) < 0 ? -1 : end_call(t, call))
__attribute__((warn_unused_result)) int begin_call(Thread *t);
void give_up_gil(Thread *t);
void take_gil_back(Thread *t);
/* Takes the GIL back, and returns -1 with an exception set if the status is an error. */
int end_call(Thread *t, mc_status status);
PyObject *raise_error(mc_status status, PyObject *message);
void release_now(mc_handle *handles, int count);
void release_later(mc_handle handle);
void release_pending(void);
void take_pending(mcpy_call *call, mc_handle *room);
void drop_objects(void);
#define MAX_PENDING 32

/* pack.c */
typedef struct {
    /* A list of the objects and buffers that packed values point into, or NULL. */
    PyObject *kept;
    Py_ssize_t budget;
} Packer;
#define NEW_PACKER {NULL, 1 << 20}
int pack(Packer *packer, PyObject *object, mc_value *value, int depth);

/* call.c */
typedef enum { ONE_RESULT, TUPLE_RESULT, IN_PLACE, AUGMENTED } CallMode;
PyObject *call_packed(mc_handle op, const mc_value *args, Py_ssize_t nargs, CallMode mode);
PyObject *call_op(mc_handle op, PyObject *const *args, Py_ssize_t nargs, CallMode mode);
mc_handle find_op(const char *name);
PyObject *bind_op(PyObject *name, CallMode mode);

/* tensor.c */
/* Takes over the handle, also on failure. Handle 0 gives None. */
PyObject *wrap_tensor(mc_handle handle, int is_large);
PyObject *wrap_tensors(const mc_handle *handles, Py_ssize_t count);
static inline int is_tensor(PyObject *object) {
    return (PyObject *)Py_TYPE(object) == package.tensor_class || PyType_IsSubtype(Py_TYPE(object), tensor_type);
}

/* buffer.c */
int tensor_get_buffer(PyObject *self, Py_buffer *view, int flags);
void tensor_release_buffer(PyObject *self, Py_buffer *view);
PyObject *tensor_from_buffer(PyObject *module, PyObject *args);

/* dlpack.c */
PyObject *make_capsule(PyObject *module, PyObject *args);
PyObject *lend_capsule(PyObject *module, PyObject *args);
PyObject *view_capsule(PyObject *module, PyObject *args);
PyObject *open_capsule(PyObject *module, PyObject *capsule);

#pragma GCC visibility pop

#endif
