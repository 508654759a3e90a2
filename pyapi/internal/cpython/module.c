//go:build cpython

/* The meshcast._c module. python/meshcast/_c.pyi describes its functions. */
#include "module.h"

static PyObject *configure(PyObject *module, PyObject *args) {
    Package p;
    if (!PyArg_ParseTuple(args, "O!OOOOOO", &PyType_Type, &p.tensor_class, &p.dtypes, &p.make_error, &p.coerce, &p.site, &p.warn,
                          &p.check_reflected))
        return NULL;
    if (!PyType_IsSubtype((PyTypeObject *)p.tensor_class, tensor_type)) return PyErr_Format(PyExc_TypeError, "not a tensor class");
    Py_INCREF(args); /* The module lives as long as the process. */
    package = p;
    Py_RETURN_NONE;
}

static PyObject *op(PyObject *module, PyObject *name) { return bind_op(name, ONE_RESULT); }
static PyObject *tuple_op(PyObject *module, PyObject *name) { return bind_op(name, TUPLE_RESULT); }
static PyObject *in_place_op(PyObject *module, PyObject *name) { return bind_op(name, IN_PLACE); }

static PyObject *adopt(PyObject *module, PyObject *id) {
    mc_handle handle = PyLong_AsLongLong(id);
    return PyErr_Occurred() ? NULL : wrap_tensor(handle, 1);
}

static PyObject *pack_arguments(PyObject *module, PyObject *args) {
    Packer packer = NEW_PACKER;
    mc_value list;
    PyObject *result = NULL;
    if (PyTuple_Size(args) > packer.budget) {
        PyObject *message = PyUnicode_FromFormat("a call takes at most %zd arguments", packer.budget);
        if (message) raise_error(MC_ERROR_VALUE, message);
        Py_XDECREF(message);
    } else if (pack(&packer, args, &list, -1) == 0) {
        result = Py_BuildValue("NO", PyLong_FromVoidPtr((void *)list.as.items), packer.kept);
    }
    Py_XDECREF(packer.kept);
    return result;
}

static PyObject *address(PyObject *module, PyObject *bytes) {
    char *first = PyBytes_AsString(bytes);
    return first ? PyLong_FromVoidPtr(first) : NULL;
}

static PyObject *items(PyObject *module, PyObject *args) {
    long long address, size;
    if (!PyArg_ParseTuple(args, "LL", &address, &size)) return NULL;
    /* Package wire puts the count before the first item. */
    const int64_t *first = (const int64_t *)(intptr_t)address;
    return PyBytes_FromStringAndSize((const char *)first, (Py_ssize_t)(first[-1] * size));
}

mc_status mc_free(const void *result);

static PyObject *free_result(PyObject *module, PyObject *address) {
    void *result = PyLong_AsVoidPtr(address);
    if (!result) return NULL;
    mc_free(result);
    return Py_NewRef(Py_None);
}

static PyObject *callback(PyObject *module, PyObject *function) {
    if (refuse_if_forked() < 0) return NULL;
    return PyLong_FromLongLong(mcpy_callback((uintptr_t)Py_NewRef(function)));
}

static PyObject *take_raised(PyObject *module, PyObject *unused) {
    PyObject *error = thread.raised;
    thread.raised = NULL;
    return error ? error : Py_NewRef(Py_None);
}

static PyObject *scope(PyObject *module, PyObject *unused) { return PyLong_FromLongLong(thread.scope); }

static PyObject *set_scope(PyObject *module, PyObject *id) {
    mc_handle next = PyLong_AsLongLong(id);
    if (PyErr_Occurred() || watch_thread() < 0) return NULL;
    replace_scope(mcpy_unless_default(next));
    Py_RETURN_NONE;
}

static PyObject *forked(PyObject *module, PyObject *unused) { return PyBool_FromLong(is_forked); }

/* Calls a function of gopy's module, and gives its errors their own types again. */
static PyObject *call(PyObject *module, PyObject *args) {
    PyObject *function = PyTuple_GetItem(args, 0);
    PyObject *rest = function ? PyTuple_GetSlice(args, 1, PyTuple_Size(args)) : NULL;
    if (!rest) return NULL;
    release_pending();
    PyObject *result = PyObject_CallObject(function, rest);
    Py_DECREF(rest);
    if (result) {
        drop_objects();
        return result;
    }
    if (PyErr_Occurred() != PyExc_RuntimeError) return NULL;
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyObject *text = PyObject_Str(error);
    const char *coded = text ? PyUnicode_AsUTF8AndSize(text, NULL) : NULL;
    if (coded) {
        char *colon;
        mc_status status = (mc_status)strtol(coded, &colon, 10);
        PyObject *message = PyUnicode_FromString(*colon == ':' ? colon + 1 : coded);
        if (message) raise_error(*colon == ':' ? status : MC_ERROR_INTERNAL, message);
        Py_XDECREF(message);
    }
    Py_XDECREF(text);
    Py_XDECREF(traceback);
    Py_XDECREF(error);
    Py_DECREF(type);
    return NULL;
}

static PyMethodDef functions[] = {
    {"configure", configure, METH_VARARGS, NULL},
    {"op", op, METH_O, NULL},
    {"tuple_op", tuple_op, METH_O, NULL},
    {"in_place_op", in_place_op, METH_O, NULL},
    {"adopt", adopt, METH_O, NULL},
    {"pack", pack_arguments, METH_VARARGS, NULL},
    {"address", address, METH_O, NULL},
    {"items", items, METH_VARARGS, NULL},
    {"free", free_result, METH_O, NULL},
    {"from_buffer", tensor_from_buffer, METH_VARARGS, NULL},
    {"make_capsule", make_capsule, METH_VARARGS, NULL},
    {"lend_capsule", lend_capsule, METH_VARARGS, NULL},
    {"view_capsule", view_capsule, METH_VARARGS, NULL},
    {"open_capsule", open_capsule, METH_O, NULL},
    {"callback", callback, METH_O, NULL},
    {"take_raised", take_raised, METH_NOARGS, NULL},
    {"scope", scope, METH_NOARGS, NULL},
    {"set_scope", set_scope, METH_O, NULL},
    {"forked", forked, METH_NOARGS, NULL},
    {"call", call, METH_VARARGS, NULL},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "meshcast._c", NULL, -1, functions};

/* gopy's module is in the same shared object, so that there is one Go runtime. It
 * is weak because the package also builds alone, for the linters. */
__attribute__((weak)) PyObject *PyInit__gopy(void);

PyMODINIT_FUNC PyInit__c(void) {
    /* Go starts on a thread of its own, and any call waits for that. It may load MPI, whose libraries patch
       sbrk and mmap as they load, so no Python may run and allocate meanwhile. */
    mcpy_release(NULL, 0);
    PyObject *module = PyModule_Create(&definition);
    if (!module) return NULL;
    tensor_type = (PyTypeObject *)PyType_FromSpec(&tensor_spec);
    token_type = tensor_type ? (PyTypeObject *)PyType_FromSpec(&token_spec) : NULL;
    PyObject *gopy = token_type ? PyInit__gopy() : NULL;
    if (!gopy || PyModule_AddObjectRef(module, "gopy", gopy) < 0 || PyModule_AddType(module, tensor_type) < 0 ||
        PyModule_AddType(module, token_type) < 0 || watch_process() < 0 || watch_collections() < 0) {
        Py_CLEAR(module);
    }
    Py_XDECREF(gopy);
    return module;
}
