//go:build cpython

/* Token: the base of dtypes, placements, meshes and other one-word arguments. */
#include "module.h"

PyTypeObject *token_type;

static int token_init(PyObject *object, PyObject *args, PyObject *keywords) {
    Token *self = (Token *)object;
    int kind;
    long long word;
    if (!PyArg_ParseTuple(args, "iL", &kind, &word)) return -1;
    if (self->kind != MC_KIND_NONE || kind < MC_KIND_DTYPE || kind > MC_KIND_PARTIAL) {
        PyErr_SetString(PyExc_TypeError, "a token is set once, to a dtype, a handle or a placement");
        return -1;
    }
    self->kind = kind;
    self->word = word;
    return 0;
}

static void token_dealloc(PyObject *object) {
    Token *self = (Token *)object;
    PyTypeObject *type = Py_TYPE(object);
    mc_handle handle = self->kind == MC_KIND_HANDLE ? self->word : 0;
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(object);
    Py_DECREF(type);
    if (handle) {
        release_later(handle);
        release_pending();
    }
}

static PyObject *token_word(PyObject *self, void *unused) { return PyLong_FromLongLong(((Token *)self)->word); }

static PyObject *token_take(PyObject *object, PyObject *source) {
    Token *self = (Token *)object, *other = (Token *)source;
    if (self->kind != MC_KIND_NONE || !PyObject_TypeCheck(source, token_type)) {
        return PyErr_Format(PyExc_TypeError, "a token is set once, to a dtype, a handle or a placement");
    }
    self->kind = other->kind;
    self->word = other->word;
    other->word = 0;
    return Py_NewRef(Py_None);
}

static PyMethodDef token_methods[] = {{"_take", token_take, METH_O, NULL}, {NULL}};

static PyGetSetDef token_attributes[] = {{"_word", token_word, NULL, NULL, NULL}, {NULL}};

static PyType_Slot token_slots[] = {
    {Py_tp_new, PyType_GenericNew}, {Py_tp_init, token_init}, {Py_tp_dealloc, token_dealloc},
    {Py_tp_getset, token_attributes}, {Py_tp_methods, token_methods}, {0, NULL},
};

PyType_Spec token_spec = {"meshcast._c.Token", sizeof(Token), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, token_slots};
