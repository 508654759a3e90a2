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

enum { DEVICE_CPU = 1, IS_COPIED = 2 };
static const char LEGACY[] = "dltensor", VERSIONED[] = "dltensor_versioned";
static const char BORROWED_LEGACY[] = "meshcast.dltensor", BORROWED_VERSIONED[] = "meshcast.dltensor_versioned";
static const char EXPORT[] = "meshcast.export";

/* A Python object, the context, owns this. */
typedef struct {
    Legacy legacy;
    Versioned versioned;
    /* One of these keeps the memory: the first the host's, and the second a device's. */
    Py_buffer view;
    mc_handle keeper;
    int64_t shape[MC_MAX_DIMS], strides[MC_MAX_DIMS];
} Export;

/* A deleter may run on any thread, and after Python has shut down, so it only leaves a note. */
static void delete_legacy(Legacy *self) { mcpy_drop_later((uintptr_t)self->context); }
static void delete_versioned(Versioned *self) { mcpy_drop_later((uintptr_t)self->context); }

static void free_export(PyObject *owner) {
    Export *export = PyCapsule_GetPointer(owner, EXPORT);
    PyBuffer_Release(&export->view);
    if (export->keeper) release_later(export->keeper), release_pending();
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

/* Returns the capsule, or None if a stride is negative. It takes over the owner. Strides count bytes. */
static PyObject *seal(PyObject *owner, Described described, const int64_t *shape, const int64_t *strides, int versioned, int flags) {
    Export *export = PyCapsule_GetPointer(owner, EXPORT);
    for (int axis = 0; axis < described.ndim; axis++) {
        export->shape[axis] = shape[axis];
        export->strides[axis] = strides[axis] / (described.bits / 8);
        /* PyTorch aborts the process when it meets one. */
        if (strides[axis] < 0) return Py_DECREF(owner), Py_NewRef(Py_None);
    }
    described.shape = export->shape, described.strides = export->strides;
    export->legacy = (Legacy){described, owner, delete_legacy};
    export->versioned = (Versioned){1, 0, owner, delete_versioned, (uint64_t)flags, described};
    PyObject *capsule = versioned ? PyCapsule_New(&export->versioned, VERSIONED, end_capsule) : PyCapsule_New(&export->legacy, LEGACY, end_capsule);
    if (!capsule) Py_DECREF(owner);
    return capsule;
}

static PyObject *new_export(Export **export) {
    if (!(*export = calloc(1, sizeof **export))) return PyErr_NoMemory();
    PyObject *owner = PyCapsule_New(*export, EXPORT, free_export);
    if (!owner) free(*export);
    return owner;
}

PyObject *make_capsule(PyObject *module, PyObject *args) {
    PyObject *tensor, *owner;
    Export *export;
    int code, versioned, flags;
    if (!PyArg_ParseTuple(args, "O!ipi", tensor_type, &tensor, &code, &versioned, &flags) || !(owner = new_export(&export))) return NULL;
    Py_buffer *view = &export->view;
    if (PyObject_GetBuffer(tensor, view, PyBUF_STRIDES) < 0) return Py_DECREF(owner), NULL;
    Described described = {view->buf, DEVICE_CPU, 0, view->ndim, (uint8_t)code, (uint8_t)(8 * view->itemsize), 1};
    return seal(owner, described, (int64_t *)view->shape, (int64_t *)view->strides, versioned, flags);
}

PyObject *lend_capsule(PyObject *module, PyObject *args) {
    PyObject *tensor, *owner;
    Export *export;
    int code, versioned, flags, bits, unit, type, id;
    if (!PyArg_ParseTuple(args, "O!ipiii(ii)", tensor_type, &tensor, &code, &versioned, &flags, &bits, &unit, &type, &id)) return NULL;
    if (!(owner = new_export(&export))) return NULL;
    mcpy_memory memory;
    if (CALL_GO(&thread, mcpy_lend(thread.scope, ((Tensor *)tensor)->handle, unit, flags == IS_COPIED, &memory)) < 0) return Py_DECREF(owner), NULL;
    export->keeper = memory.keeper;
    Described described = {memory.data, type, id, memory.ndim, (uint8_t)code, (uint8_t)bits, 1};
    return seal(owner, described, memory.shape, memory.strides, versioned, flags);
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
    if (t->ndim < 0 || t->ndim > MC_MAX_DIMS) return PyErr_Format(PyExc_BufferError, "it has %d dims, but the limit is %d", t->ndim, MC_MAX_DIMS);
    PyObject *owner = PyCapsule_New(managed, versioned ? BORROWED_VERSIONED : BORROWED_LEGACY, end_capsule);
    if (!owner) return NULL;
    PyCapsule_SetName(capsule, versioned ? "used_dltensor_versioned" : "used_dltensor");
    return Py_BuildValue("NKNN(iii)(ii)", owner, (unsigned long long)((uintptr_t)t->data + t->byte_offset), integers(t->shape, t->ndim),
                         t->strides ? integers(t->strides, t->ndim) : Py_NewRef(Py_None), t->code, t->bits, t->lanes, t->device_type, t->device_id);
}

PyObject *view_capsule(PyObject *module, PyObject *args) {
    PyObject *owner;
    int dtype, unit;
    if (!PyArg_ParseTuple(args, "Oii", &owner, &dtype, &unit)) return NULL;
    int versioned = PyCapsule_IsValid(owner, BORROWED_VERSIONED);
    void *managed = PyCapsule_GetPointer(owner, versioned ? BORROWED_VERSIONED : BORROWED_LEGACY);
    if (!managed) return NULL;
    const Described *t = versioned ? &((Versioned *)managed)->tensor : &((Legacy *)managed)->tensor;
    mcpy_memory memory = {.data = (char *)t->data + t->byte_offset, .dtype = dtype, .ndim = t->ndim};
    uint64_t row_major = 1;
    for (int axis = t->ndim - 1; axis >= 0; row_major *= (uint64_t)t->shape[axis--]) {
        memory.shape[axis] = t->shape[axis];
        memory.strides[axis] = (int64_t)((t->strides ? (uint64_t)t->strides[axis] : row_major) * (t->bits / 8));
    }
    mc_handle handle = 0;
    CALL_GO(&thread, mcpy_borrow(thread.scope, &memory, unit, (uintptr_t)Py_NewRef(owner), &handle));
    return handle ? wrap_tensor(handle, 1) : NULL;
}
