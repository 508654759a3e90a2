//go:build cpython

/* The buffer protocol, both ways. */
#include "module.h"

/* The struct module has no code for bfloat16. */
static const struct {
    const char *format;
    int size;
} elements[] = {
    [MC_BOOL] = {"?", 1},
    [MC_INT8] = {"b", 1}, [MC_INT16] = {"h", 2}, [MC_INT32] = {"i", 4}, [MC_INT64] = {sizeof(long) == 8 ? "l" : "q", 8},
    [MC_UINT8] = {"B", 1}, [MC_UINT16] = {"H", 2}, [MC_UINT32] = {"I", 4}, [MC_UINT64] = {sizeof(long) == 8 ? "L" : "Q", 8},
    [MC_FLOAT16] = {"e", 2}, [MC_BFLOAT16] = {NULL, 2}, [MC_FLOAT32] = {"f", 4}, [MC_FLOAT64] = {"d", 8},
};

_Static_assert(sizeof(Py_ssize_t) == sizeof(int64_t), "shapes and strides are shared with Py_buffer");

static int has_flag(int flags, int flag) { return (flags & flag) == flag; }

static int refuse(PyObject *self, Py_buffer *view, const char *reason) {
    if (view->internal) tensor_release_buffer(self, view);
    view->obj = NULL;
    PyErr_SetString(PyExc_BufferError, reason);
    return -1;
}

int tensor_get_buffer(PyObject *self, Py_buffer *view, int flags) {
    *view = (Py_buffer){.readonly = 1};
    if (has_flag(flags, PyBUF_WRITABLE)) return refuse(self, view, "a tensor's buffer is read-only");
    mcpy_memory *memory = malloc(sizeof *memory);
    if (!memory) return PyErr_NoMemory(), -1;
    int row_major = !has_flag(flags, PyBUF_STRIDES) || has_flag(flags, PyBUF_C_CONTIGUOUS) || has_flag(flags, PyBUF_ANY_CONTIGUOUS);
    if (CALL_GO(&thread, mcpy_export(thread.scope, ((Tensor *)self)->handle, row_major, memory)) < 0) {
        free(memory);
        return -1;
    }
    view->internal = memory;
    view->buf = memory->data;
    view->len = view->itemsize = elements[memory->dtype].size;
    for (int axis = 0; axis < memory->ndim; axis++) view->len *= memory->shape[axis];
    view->ndim = has_flag(flags, PyBUF_ND) ? memory->ndim : 1;
    if (has_flag(flags, PyBUF_ND) && memory->ndim) view->shape = (Py_ssize_t *)memory->shape;
    if (has_flag(flags, PyBUF_STRIDES) && memory->ndim) view->strides = (Py_ssize_t *)memory->strides;
    if (has_flag(flags, PyBUF_FORMAT) && !(view->format = (char *)elements[memory->dtype].format)) {
        return refuse(self, view, "the buffer protocol has no bfloat16; cast the tensor with astype");
    }
    if (has_flag(flags, PyBUF_F_CONTIGUOUS) && !PyBuffer_IsContiguous(view, 'F')) {
        return refuse(self, view, "the tensor is not in Fortran order");
    }
    view->obj = Py_NewRef(self);
    return 0;
}

void tensor_release_buffer(PyObject *self, Py_buffer *view) {
    mcpy_memory *memory = view->internal;
    release_later(memory->keeper);
    free(memory);
    release_pending();
}

/* The caller has checked that the elements are aligned and in native byte order. */
PyObject *tensor_from_buffer(PyObject *module, PyObject *args) {
    PyObject *exporter;
    int dtype, borrow;
    Py_buffer view;
    if (!PyArg_ParseTuple(args, "Oip", &exporter, &dtype, &borrow) || PyObject_GetBuffer(exporter, &view, PyBUF_STRIDES) < 0) return NULL;
    mc_handle handle = 0;
    if (dtype < MC_BOOL || dtype > MC_FLOAT64 || view.itemsize != elements[dtype].size || view.ndim > MC_MAX_DIMS) {
        PyErr_SetString(PyExc_ValueError, "the buffer does not hold a tensor of that dtype");
    } else {
        mcpy_memory memory = {.data = view.buf, .dtype = dtype, .ndim = view.ndim};
        for (int axis = 0; axis < view.ndim; axis++) {
            memory.shape[axis] = view.shape[axis];
            memory.strides[axis] = view.strides[axis];
        }
        CALL_GO(&thread, mcpy_import(thread.scope, &memory, borrow ? (uintptr_t)Py_NewRef(exporter) : 0, &handle));
    }
    PyBuffer_Release(&view);
    return handle ? wrap_tensor(handle, 1) : NULL;
}
