//go:build cpython

/* Calls from Go back into Python. */
#include "module.h"

/* Python may call Go again, so the state of the interrupted call is put aside. */
typedef struct {
    PyGILState_STATE gil;
    int held_gil;
    PyThreadState *suspended;
} Reentry;

static Reentry enter_python(void) {
    Reentry outer = {PyGILState_Ensure(), thread.holds_gil, thread.suspended};
    thread.holds_gil = 0;
    thread.suspended = NULL;
    return outer;
}

/* Keeps any exception for the Python code that called Go, and returns whether there was one. */
static int32_t leave_python(Reentry outer) {
    int32_t failed = PyErr_Occurred() != NULL;
    if (failed) {
        PyObject *type, *error, *traceback, *stale = thread.raised;
        PyErr_Fetch(&type, &error, &traceback);
        PyErr_NormalizeException(&type, &error, &traceback);
        if (traceback) PyException_SetTraceback(error, traceback);
        thread.raised = error;
        Py_XDECREF(stale);
        Py_XDECREF(traceback);
        Py_XDECREF(type);
    }
    thread.holds_gil = outer.held_gil;
    thread.suspended = outer.suspended;
    PyGILState_Release(outer.gil);
    return failed;
}

int32_t mcpy_site(char *file, int32_t capacity, int32_t *line) {
    Reentry outer = enter_python();
    PyObject *site = PyObject_CallNoArgs(package.site);
    const char *name;
    if (site && PyArg_ParseTuple(site, "yi", &name, line)) snprintf(file, (size_t)capacity, "%s", name);
    Py_XDECREF(site);
    return leave_python(outer);
}

int32_t mcpy_warn(const char *message) {
    Reentry outer = enter_python();
    Py_XDECREF(PyObject_CallFunction(package.warn, "s", message));
    return leave_python(outer);
}

/* Reads the handles of a tuple of tensors and Nones. */
static mc_handle *handles_of(PyObject *tensors) {
    Py_ssize_t count = PyTuple_Size(tensors);
    mc_handle *handles = calloc((size_t)count + 1, sizeof *handles);
    if (!handles) return (mc_handle *)PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *item = PyTuple_GetItem(tensors, i);
        if (is_tensor(item)) {
            handles[i] = ((Tensor *)item)->handle;
        } else if (item != Py_None) {
            free(handles);
            return (mc_handle *)PyErr_Format(PyExc_TypeError, "a callback must return tensors and Nones");
        }
    }
    return handles;
}

int32_t mcpy_invoke(uintptr_t function, mc_handle scope, const mc_handle *args, int32_t nargs,
                    mc_handle **results, int32_t *count, uintptr_t *keeper) {
    Reentry outer = enter_python();
    mc_handle outer_scope = thread.scope;
    thread.scope = scope;
    drop_objects();
    PyObject *tensors = wrap_tensors(args, nargs);
    PyObject *returned = tensors ? PyObject_CallFunctionObjArgs((PyObject *)function, tensors, NULL) : NULL;
    PyObject *tuple = returned ? PySequence_Tuple(returned) : NULL;
    if (tuple && (*results = handles_of(tuple))) {
        *count = (int32_t)PyTuple_Size(tuple);
        *keeper = (uintptr_t)Py_NewRef(tuple);
    }
    Py_XDECREF(tuple);
    Py_XDECREF(returned);
    Py_XDECREF(tensors);
    if (thread.scope) mcpy_release(&thread.scope, 1);
    thread.scope = outer_scope;
    return leave_python(outer);
}
