//go:build cpython

/* DLPack's capsules, both ways. python/meshcast/_dlpack.py decides what goes in them, and what to make of them. */
#include "module.h"

/* The layouts of DLPack 1. */
typedef struct {
    void *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    /* Strides count elements, and NULL means row-major. */
    int64_t *shape, *strides;
    uint64_t byte_offset;
} Described;

typedef struct Legacy {
    Described tensor;
    void *context;
    void (*deleter)(struct Legacy *);
} Legacy;

typedef struct Versioned {
    uint32_t major, minor;
    void *context;
    void (*deleter)(struct Versioned *);
    uint64_t flags;
    Described tensor;
} Versioned;

enum { DEVICE_CPU = 1 };
static const char LEGACY[] = "dltensor", VERSIONED[] = "dltensor_versioned";
static const char BORROWED_LEGACY[] = "meshcast.dltensor", BORROWED_VERSIONED[] = "meshcast.dltensor_versioned";
static const char EXPORT[] = "meshcast.export";

/* A Python object, the context, owns this. */
typedef struct {
    Legacy legacy;
    Versioned versioned;
    Py_buffer view;
    int64_t shape[MC_MAX_DIMS], strides[MC_MAX_DIMS];
} Export;

/* A deleter may run on any thread, and after Python has shut down, so it only leaves a note. */
static void delete_legacy(Legacy *self) { mcpy_drop_later((uintptr_t)self->context); }
static void delete_versioned(Versioned *self) { mcpy_drop_later((uintptr_t)self->context); }

static void free_export(PyObject *owner) {
    Export *export = PyCapsule_GetPointer(owner, EXPORT);
    PyBuffer_Release(&export->view);
    free(export);
}

/* Calls the deleter, unless a consumer has renamed the capsule and so taken that over. */
static void end_capsule(PyObject *capsule) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    const char *name = PyCapsule_GetName(capsule);
    if (name == LEGACY || name == BORROWED_LEGACY) {
        Legacy *managed = PyCapsule_GetPointer(capsule, name);
        if (managed->deleter) managed->deleter(managed);
    } else if (name == VERSIONED || name == BORROWED_VERSIONED) {
        Versioned *managed = PyCapsule_GetPointer(capsule, name);
        if (managed->deleter) managed->deleter(managed);
    }
    PyErr_Restore(type, error, traceback);
}

PyObject *make_capsule(PyObject *module, PyObject *args) {
    PyObject *tensor;
    int code, versioned, flags;
    if (!PyArg_ParseTuple(args, "O!ipi", tensor_type, &tensor, &code, &versioned, &flags)) return NULL;
    Export *export = calloc(1, sizeof *export);
    if (!export) return PyErr_NoMemory();
    PyObject *owner = PyCapsule_New(export, EXPORT, free_export);
    if (!owner) return free(export), NULL;
    Py_buffer *view = &export->view;
    if (PyObject_GetBuffer(tensor, view, PyBUF_STRIDES) < 0) return Py_DECREF(owner), NULL;
    for (int axis = 0; axis < view->ndim; axis++) {
        export->shape[axis] = view->shape[axis];
        export->strides[axis] = view->strides[axis] / view->itemsize;
        /* PyTorch aborts the process when it meets one. */
        if (view->strides[axis] < 0) return Py_DECREF(owner), Py_NewRef(Py_None);
    }
    Described described = {view->buf, DEVICE_CPU, 0, view->ndim, (uint8_t)code, (uint8_t)(8 * view->itemsize), 1, export->shape, export->strides, 0};
    export->legacy = (Legacy){described, owner, delete_legacy};
    export->versioned = (Versioned){1, 0, owner, delete_versioned, (uint64_t)flags, described};
    PyObject *capsule = versioned ? PyCapsule_New(&export->versioned, VERSIONED, end_capsule) : PyCapsule_New(&export->legacy, LEGACY, end_capsule);
    if (!capsule) Py_DECREF(owner);
    return capsule;
}

static PyObject *integers(const int64_t *values, int count) {
    PyObject *all = PyTuple_New(count);
    for (int i = 0; all && i < count; i++) {
        PyObject *one = PyLong_FromLongLong(values[i]);
        if (!one || PyTuple_SetItem(all, i, one) < 0) Py_CLEAR(all);
    }
    return all;
}

PyObject *open_capsule(PyObject *module, PyObject *capsule) {
    int versioned = PyCapsule_IsValid(capsule, VERSIONED);
    if (!versioned && !PyCapsule_IsValid(capsule, LEGACY)) return PyErr_Format(PyExc_BufferError, "it gave no DLPack capsule that is still unused");
    void *managed = PyCapsule_GetPointer(capsule, versioned ? VERSIONED : LEGACY);
    if (versioned && ((Versioned *)managed)->major != 1) return PyErr_Format(PyExc_BufferError, "it gave a version of DLPack other than 1");
    const Described *t = versioned ? &((Versioned *)managed)->tensor : &((Legacy *)managed)->tensor;
    if (t->device_type != DEVICE_CPU) return PyErr_Format(PyExc_BufferError, "its memory is not on the CPU");
    if (t->ndim < 0 || t->ndim > MC_MAX_DIMS) return PyErr_Format(PyExc_BufferError, "it has %d dims, but the limit is %d", t->ndim, MC_MAX_DIMS);
    PyObject *owner = PyCapsule_New(managed, versioned ? BORROWED_VERSIONED : BORROWED_LEGACY, end_capsule);
    if (!owner) return NULL;
    PyCapsule_SetName(capsule, versioned ? "used_dltensor_versioned" : "used_dltensor");
    return Py_BuildValue("NKNN(iii)", owner, (unsigned long long)((uintptr_t)t->data + t->byte_offset), integers(t->shape, t->ndim),
                         t->strides ? integers(t->strides, t->ndim) : Py_NewRef(Py_None), t->code, t->bits, t->lanes);
}
