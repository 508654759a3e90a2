//go:build cpython

/* Packs Python objects as mc_values. It knows no signatures: what no op takes is
 * packed as foreign, so that the casting layer can name the op and the argument. */
#include "module.h"

#define MAX_DEPTH 4

/* Takes over a new reference, or the failure to make one. */
static int keep(Packer *packer, PyObject *object) {
    if (!object) return -1;
    if (!packer->kept) packer->kept = PyList_New(0);
    int failed = !packer->kept || PyList_Append(packer->kept, object) < 0;
    Py_DECREF(object);
    return failed ? -1 : 0;
}

static int pack_foreign(mc_value *value, const char *description) {
    *value = (mc_value){MC_KIND_FOREIGN, (int32_t)strlen(description), {.text = description}};
    return 0;
}

static int pack_text(Packer *packer, PyObject *text, mc_value *value, mc_kind kind) {
    Py_ssize_t length = PyUnicode_GetLength(text), cost = length / (Py_ssize_t)sizeof *value;
    if (length > 1 << 16 || cost > packer->budget) return pack_foreign(value, "a string that is too long");
    packer->budget -= cost;
    PyObject *bytes = PyUnicode_AsEncodedString(text, "utf-8", "backslashreplace");
    if (keep(packer, bytes) < 0) return -1;
    *value = (mc_value){kind, (int32_t)PyBytes_Size(bytes), {.text = PyBytes_AsString(bytes)}};
    return 0;
}

static int pack_int(PyObject *object, mc_value *value) {
    int overflow;
    *value = (mc_value){MC_KIND_INT, 0, {.i = PyLong_AsLongLongAndOverflow(object, &overflow)}};
    if (!overflow) return 0;
    *value = (mc_value){MC_KIND_UINT, 0, {.u = PyLong_AsUnsignedLongLong(object)}};
    if (!PyErr_Occurred()) return 0;
    PyErr_Clear();
    return pack_foreign(value, "an integer outside 64 bits");
}

static int has_room(Packer *packer, Py_ssize_t count, int depth) { return depth < MAX_DEPTH && count <= packer->budget; }

/* Takes over items, a tuple, which unlike a list cannot change while it is packed. */
static int pack_items(Packer *packer, PyObject *items, mc_value *value, mc_kind kind, int depth) {
    if (keep(packer, items) < 0) return -1;
    Py_ssize_t count = PyTuple_Size(items);
    packer->budget -= count;
    PyObject *room = PyByteArray_FromStringAndSize(NULL, count * (Py_ssize_t)sizeof(mc_value));
    if (keep(packer, room) < 0) return -1;
    mc_value *packed = (mc_value *)PyByteArray_AsString(room);
    *value = (mc_value){kind, (int32_t)count, {.items = packed}};
    for (Py_ssize_t i = 0; i < count; i++) {
        if (pack(packer, PyTuple_GetItem(items, i), &packed[i], depth + 1) < 0) return -1;
    }
    return 0;
}

static PyObject *dict_entries(PyObject *dict) {
    PyObject *flat = PyList_New(0), *key, *item;
    for (Py_ssize_t position = 0; flat && PyDict_Next(dict, &position, &key, &item);) {
        if (PyList_Append(flat, key) < 0 || PyList_Append(flat, item) < 0) Py_CLEAR(flat);
    }
    PyObject *entries = flat ? PyList_AsTuple(flat) : NULL;
    Py_XDECREF(flat);
    return entries;
}

static PyObject *slice_parts(PyObject *slice) {
    return Py_BuildValue("(NNN)", PyObject_GetAttrString(slice, "start"), PyObject_GetAttrString(slice, "stop"),
                         PyObject_GetAttrString(slice, "step"));
}

/* The package turns NumPy's values into ours, and describes the rest in a string. */
static int pack_other(Packer *packer, PyObject *object, mc_value *value, int depth) {
    PyObject *coerced = PyObject_CallFunctionObjArgs(package.coerce, object, NULL);
    if (keep(packer, coerced) < 0) return -1;
    if (PyUnicode_Check(coerced)) return pack_text(packer, coerced, value, MC_KIND_FOREIGN);
    return pack(packer, coerced, value, depth);
}

int pack(Packer *packer, PyObject *object, mc_value *value, int depth) {
    if ((PyObject *)Py_TYPE(object) == package.tensor_class) {
        *value = (mc_value){MC_KIND_HANDLE, 0, {.handle = ((Tensor *)object)->handle}};
    } else if (object == Py_None) {
        *value = (mc_value){MC_KIND_NONE, 0, {0}};
    } else if (PyBool_Check(object)) {
        *value = (mc_value){MC_KIND_BOOL, 0, {.i = object == Py_True}};
    } else if (PyLong_Check(object)) {
        return pack_int(object, value);
    } else if (PyFloat_Check(object)) {
        *value = (mc_value){MC_KIND_FLOAT, 0, {.f = PyFloat_AsDouble(object)}};
    } else if (PyTuple_Check(object) || PyList_Check(object)) {
        if (!has_room(packer, Py_SIZE(object), depth)) return pack_foreign(value, "a list that is too long or too deep");
        return pack_items(packer, PyTuple_Check(object) ? Py_NewRef(object) : PyList_AsTuple(object), value, MC_KIND_LIST, depth);
    } else if (is_tensor(object)) {
        *value = (mc_value){MC_KIND_HANDLE, 0, {.handle = ((Tensor *)object)->handle}};
    } else if (PyObject_TypeCheck(object, token_type)) {
        *value = (mc_value){((Token *)object)->kind, 0, {.i = ((Token *)object)->word}};
    } else if (PyUnicode_Check(object)) {
        return pack_text(packer, object, value, MC_KIND_STRING);
    } else if (PySlice_Check(object)) {
        if (!has_room(packer, 3, depth)) return pack_foreign(value, "a slice in a list that is too long or too deep");
        return pack_items(packer, slice_parts(object), value, MC_KIND_SLICE, depth);
    } else if (PyDict_Check(object)) {
        if (!has_room(packer, 2 * PyDict_Size(object), depth)) return pack_foreign(value, "a dict that is too long or too deep");
        return pack_items(packer, dict_entries(object), value, MC_KIND_DICT, depth);
    } else if (object == Py_Ellipsis) {
        *value = (mc_value){MC_KIND_ELLIPSIS, 0, {0}};
    } else {
        return pack_other(packer, object, value, depth);
    }
    return 0;
}
