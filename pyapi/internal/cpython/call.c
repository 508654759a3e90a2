//go:build cpython

/* Op calls: one packed call into Go, which keeps the GIL unless the work is long. */
#include "module.h"

#define MAX_ARGS 16

PyObject *call_packed(mc_handle op, const mc_value *args, Py_ssize_t nargs, CallMode mode) {
    Thread *t = &thread;
    mc_handle releases[MAX_PENDING];
    mcpy_call call = {.scope = t->scope, .op = op, .args = args, .nargs = (int32_t)nargs,
                      .in_place = mode == AUGMENTED ? MCPY_AUGMENTED : mode == IN_PLACE};
    if (begin_call(t) < 0) return NULL;
    take_pending(&call, releases);
    if (end_call(t, mcpy_apply(&call)) < 0) return NULL;
    if (mode == IN_PLACE || mode == AUGMENTED) return PyBool_FromLong(call.is_changed_view);
    if (mode == ONE_RESULT && call.count == 1) return wrap_tensor(call.result, call.is_large);
    PyObject *results = wrap_tensors(call.count == 1 ? &call.result : call.results, call.count);
    free(call.results);
    return results;
}

PyObject *call_op(mc_handle op, PyObject *const *args, Py_ssize_t nargs, CallMode mode) {
    if (nargs > MAX_ARGS) return PyErr_Format(PyExc_TypeError, "no op takes %zd arguments", nargs);
    mc_value packed[MAX_ARGS];
    Packer packer = NEW_PACKER;
    Py_ssize_t done = 0;
    while (done < nargs && pack(&packer, args[done], &packed[done], 0) == 0) done++;
    PyObject *result = done == nargs ? call_packed(op, packed, nargs, mode) : NULL;
    Py_XDECREF(packer.kept);
    if (!result || mode != IN_PLACE) return result;
    if (result == Py_True && is_tensor(args[0])) ((Tensor *)args[0])->is_changed_view = 1;
    Py_DECREF(result);
    return Py_NewRef(args[0]);
}

mc_handle find_op(const char *name) {
    mc_handle op = 0;
    return CALL_GO(&thread, mcpy_find_op((char *)name, &op)) < 0 ? 0 : op;
}

static PyObject *call_one(PyObject *op, PyObject *const *args, Py_ssize_t nargs) {
    return call_op(PyLong_AsLongLong(op), args, nargs, ONE_RESULT);
}

static PyObject *call_tuple(PyObject *op, PyObject *const *args, Py_ssize_t nargs) {
    return call_op(PyLong_AsLongLong(op), args, nargs, TUPLE_RESULT);
}

static PyObject *call_in_place(PyObject *op, PyObject *const *args, Py_ssize_t nargs) {
    return call_op(PyLong_AsLongLong(op), args, nargs, IN_PLACE);
}

PyObject *bind_op(PyObject *name, CallMode mode) {
    static PyMethodDef callers[] = {
        [ONE_RESULT] = {"op", (PyCFunction)(void (*)(void))call_one, METH_FASTCALL, NULL},
        [TUPLE_RESULT] = {"op", (PyCFunction)(void (*)(void))call_tuple, METH_FASTCALL, NULL},
        [IN_PLACE] = {"op", (PyCFunction)(void (*)(void))call_in_place, METH_FASTCALL, NULL},
    };
    const char *text = PyUnicode_AsUTF8AndSize(name, NULL);
    mc_handle op = text ? find_op(text) : 0;
    PyObject *self = op ? PyLong_FromLongLong(op) : NULL;
    PyObject *function = self ? PyCFunction_NewEx(&callers[mode], self, NULL) : NULL;
    Py_XDECREF(self);
    return function;
}
