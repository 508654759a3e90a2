/* Shared by the C files of the meshcast._c module. */
#ifndef MESHCAST_MODULE_H
#define MESHCAST_MODULE_H

#define Py_LIMITED_API 0x030B0000
#include <Python.h>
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
} Tensor;

/* An argument that is one word: a dtype, a placement, or a handle, which it owns. */
typedef struct {
    PyObject_HEAD
    mc_kind kind;
    int64_t word;
} Token;

typedef struct {
    /* The thread owns its scope, unless that is 0. */
    mc_handle scope;
    /* Set while Go runs with the GIL held, and may give it up; then the saved state. */
    int holds_gil;
    PyThreadState *suspended;
    /* The exception of a callback, on its way through Go. */
    PyObject *raised;
} Thread;

/* What the Python package supplies, through configure. */
typedef struct {
    PyObject *tensor_class, *dtypes, *make_error, *coerce, *site, *warn;
} Package;

extern __thread Thread thread;
extern Package package;
extern PyTypeObject *tensor_type, *token_type;
extern PyType_Spec tensor_spec, token_spec;

/* runtime.c */
void begin_call(Thread *t);
/* Takes the GIL back, and returns -1 with an exception set if the status is an error. */
int end_call(Thread *t, mc_status status);
PyObject *raise_error(mc_status status, PyObject *message);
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
PyObject *packed_as_python(const mc_value *value);

/* call.c */
typedef enum { ONE_RESULT, TUPLE_RESULT, IN_PLACE } CallMode;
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

#pragma GCC visibility pop

#endif
