//go:build cpython

/* Shows Python's collector the references that lead through Go, from tensors to callbacks.
 *
 * When a collection starts, the part of the graph that only tensors keep alive is mirrored in
 * Python objects. The mirror is withdrawn if anything enters or leaves Go before the collection
 * ends, as a finalizer or another thread may, and Go's callbacks then count as held from outside. */
#include "module.h"

/* For each handle's slot, a reference to the mirror of what that tensor holds, or NULL. */
static PyObject **mirrors;
static int64_t mirror_count;

/* Stands for Go's reference to a function, and has one of its own. */
typedef struct {
    PyObject_HEAD
    PyObject *function;
} Held;

static PyTypeObject *held_type;

static int held_traverse(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(((Held *)self)->function);
    if (needs_attention & MIRRORED) Py_VISIT(((Held *)self)->function);
    return 0;
}

static void held_dealloc(PyObject *self) {
    PyObject_GC_UnTrack(self);
    Py_XDECREF(((Held *)self)->function);
    PyObject_GC_Del(self);
    Py_DECREF(held_type);
}

int visit_callbacks(mc_handle tensor, visitproc visit, void *arg) {
    if (needs_attention & MIRRORED && tensor && (uint32_t)tensor < mirror_count) Py_VISIT(mirrors[(uint32_t)tensor]);
    return 0;
}

static void drop_mirrors(void) {
    withdraw_mirrors();
    while (mirror_count) Py_XDECREF(mirrors[--mirror_count]);
    free(mirrors);
    mirrors = NULL;
}

static int mirror_step(PyObject *made, mcpy_mirror_step step) {
    Py_ssize_t count = PyList_Size(made);
    PyObject *next;
    switch (step.kind) {
    case MCPY_MIRROR_LINK: return PyList_Append(PyList_GetItem(made, count - 1), PyList_GetItem(made, step.object));
    case MCPY_MIRROR_TENSOR: mirrors[step.slot] = Py_NewRef(PyList_GetItem(made, step.object)); return 0;
    case MCPY_MIRROR_GROUP: next = PyList_New(0); break;
    default:
        if ((next = PyType_GenericAlloc(held_type, 0))) ((Held *)next)->function = Py_NewRef((PyObject *)step.object);
    }
    int status = next ? PyList_Append(made, next) : -1;
    Py_XDECREF(next);
    return status;
}

static void make_mirrors(int is_full) {
    mcpy_mirror plan = {0};
    mcpy_plan_mirror(is_full, &plan);
    if (!plan.count) return;
    PyObject *made = PyList_New(0);
    int64_t done = 0;
    if (made && (mirrors = calloc((size_t)plan.slots, sizeof *mirrors))) {
        mirror_count = plan.slots;
        while (done < plan.count && mirror_step(made, plan.steps[done]) == 0) done++;
    }
    /* Without the memory for a mirror, the cycles wait for a later collection. */
    if (done == plan.count) needs_attention |= MIRRORED;
    PyErr_Clear();
    Py_XDECREF(made);
    free(plan.steps);
}

static PyObject *on_collection(PyObject *unused, PyObject *args) {
    const char *phase;
    PyObject *info;
    if (!PyArg_ParseTuple(args, "sO!", &phase, &PyDict_Type, &info)) return NULL;
    drop_mirrors();
    release_pending();
    if (strcmp(phase, "start") == 0 && !is_forked) {
        PyObject *generation = PyDict_GetItemString(info, "generation");
        make_mirrors(generation && PyLong_AsLong(generation) == 2);
    }
    Py_RETURN_NONE;
}

int watch_collections(void) {
    static PyMethodDef method = {"meshcast_on_collection", on_collection, METH_VARARGS, NULL};
    static PyType_Slot slots[] = {{Py_tp_traverse, held_traverse}, {Py_tp_dealloc, held_dealloc}, {0, NULL}};
    static PyType_Spec spec = {"meshcast._c.Held", sizeof(Held), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    held_type = (PyTypeObject *)PyType_FromSpec(&spec);
    PyObject *gc = held_type ? PyImport_ImportModule("gc") : NULL;
    PyObject *callbacks = gc ? PyObject_GetAttrString(gc, "callbacks") : NULL;
    PyObject *callback = callbacks ? PyCFunction_NewEx(&method, NULL, NULL) : NULL;
    int status = callback ? PyList_Append(callbacks, callback) : -1;
    Py_XDECREF(callback);
    Py_XDECREF(callbacks);
    Py_XDECREF(gc);
    return status;
}
