//go:build cpython

/* TensorBase: a handle, with the operators and the attributes that must be fast. */
#include "module.h"

PyTypeObject *tensor_type;

PyObject *wrap_tensor(mc_handle handle, int is_large) {
    if (!handle) Py_RETURN_NONE;
    Tensor *self = (Tensor *)PyType_GenericAlloc((PyTypeObject *)package.tensor_class, 0);
    if (self) {
        self->handle = handle;
        self->is_large = is_large;
    } else {
        release_now(&handle, 1);
    }
    return (PyObject *)self;
}

PyObject *wrap_tensors(const mc_handle *handles, Py_ssize_t count) {
    PyObject *all = PyTuple_New(count);
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *one = wrap_tensor(handles[i], 1);
        if (!all) {
            Py_XDECREF(one);
        } else if (!one || PyTuple_SetItem(all, i, one) < 0) {
            Py_CLEAR(all);
        }
    }
    return all;
}

static void warn_if_unread(mc_handle view) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    int32_t unread = 0;
    if (CALL_GO(&thread, mcpy_has_unread_write(view, &unread)) < 0) {
        PyErr_Clear();
    } else if (unread && PyErr_WarnEx(PyExc_UserWarning,
                                      "a view, or a callback's argument, was changed and then dropped unread; tensors are "
                                      "values, so the one that it came from is as it was. Write to that, as in "
                                      "x[i] += 1, or return the argument", 1) < 0) {
        PyErr_WriteUnraisable(NULL);
    }
    PyErr_Restore(type, error, traceback);
}

static void tensor_dealloc(PyObject *object) {
    Tensor *self = (Tensor *)object;
    PyTypeObject *type = Py_TYPE(object);
    mc_handle handle = self->handle;
    int is_large = self->is_large;
    PyObject_GC_UnTrack(object);
    if (self->is_changed_view) warn_if_unread(handle);
    PyObject_GC_Del(object);
    Py_DECREF(type);
    if (handle) release_later(handle);
    if (is_large) release_pending();
}

static int tensor_traverse(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(self));
    return visit_callbacks(((Tensor *)self)->handle, visit, arg);
}

static Py_hash_t tensor_hash(PyObject *self) { return (Py_hash_t)((uintptr_t)self >> 4); }

typedef struct {
    const char *op;
    mc_handle found;
} Operator;

/* Where the other operand is none of ours and has the operator too, Python lets it try. */
static PyObject *call_operator(Operator *operator, PyObject *left, PyObject *right, int slot, CallMode mode) {
    if (!operator->found && !(operator->found = find_op(operator->op))) return NULL;
    if (!is_tensor(left) && PyObject_CheckBuffer(left)) {
        PyObject *checked = PyObject_CallFunctionObjArgs(package.check_reflected, left, NULL);
        if (!checked) return NULL;
        Py_DECREF(checked);
    }
    mc_value packed[2];
    Packer packer = NEW_PACKER;
    PyObject *result = NULL;
    if (pack(&packer, left, &packed[0], 0) == 0 && pack(&packer, right, &packed[1], 0) == 0) {
        int is_equality = slot == Py_tp_richcompare, kind = packed[1].kind;
        int is_ours = is_tensor(right) || (kind >= MC_KIND_BOOL && kind <= MC_KIND_FLOAT) || kind == MC_KIND_LIST ||
                      (kind == MC_KIND_HANDLE && !PyObject_TypeCheck(right, token_type));
        int defers = !is_ours && (is_equality || (slot && !PyLong_Check(right) && !PyObject_CheckBuffer(right) &&
                                                  PyType_GetSlot(Py_TYPE(right), slot)));
        result = defers ? Py_NewRef(Py_NotImplemented) : call_packed(operator->found, packed, 2, mode);
    }
    Py_XDECREF(packer.kept);
    if (mode != AUGMENTED || !result || result == Py_NotImplemented) return result;
    ((Tensor *)left)->is_changed_view = result == Py_True;
    Py_DECREF(result);
    return Py_NewRef(left);
}

#define OPERATOR(slot, op)                                                          \
    static Operator slot##_operator = {op, 0};                                      \
    static PyObject *tensor_##slot(PyObject *left, PyObject *right) {               \
        return call_operator(&slot##_operator, left, right, Py_nb_##slot, ONE_RESULT); \
    }                                                                               \
    static PyObject *tensor_inplace_##slot(PyObject *left, PyObject *right) {       \
        return call_operator(&slot##_operator, left, right, 0, AUGMENTED);          \
    }
#define OPERATOR_SLOTS(slot) {Py_nb_##slot, tensor_##slot}, {Py_nb_inplace_##slot, tensor_inplace_##slot}

OPERATOR(add, "add")
OPERATOR(subtract, "subtract")
OPERATOR(multiply, "multiply")
OPERATOR(true_divide, "divide")
OPERATOR(matrix_multiply, "matmul")
OPERATOR(floor_divide, "floor_divide")
OPERATOR(remainder, "remainder")
OPERATOR(lshift, "bitwise_left_shift")
OPERATOR(rshift, "bitwise_right_shift")
OPERATOR(and, "bitwise_and")
OPERATOR(or, "bitwise_or")
OPERATOR(xor, "bitwise_xor")

static Operator power_operator = {"pow", 0};

static PyObject *tensor_power(PyObject *left, PyObject *right, PyObject *modulus) {
    if (modulus != Py_None) Py_RETURN_NOTIMPLEMENTED;
    return call_operator(&power_operator, left, right, Py_nb_power, ONE_RESULT);
}

static PyObject *tensor_inplace_power(PyObject *left, PyObject *right, PyObject *modulus) {
    if (modulus != Py_None) Py_RETURN_NOTIMPLEMENTED;
    return call_operator(&power_operator, left, right, 0, AUGMENTED);
}

static PyObject *tensor_compare(PyObject *left, PyObject *right, int how) {
    static Operator comparisons[] = {
        [Py_LT] = {"less", 0},      [Py_LE] = {"less_equal", 0}, [Py_EQ] = {"equal", 0},
        [Py_NE] = {"not_equal", 0}, [Py_GT] = {"greater", 0},    [Py_GE] = {"greater_equal", 0},
    };
    return call_operator(&comparisons[how], left, right, how == Py_EQ || how == Py_NE ? Py_tp_richcompare : 0, ONE_RESULT);
}

#define UNARY_OPERATOR(slot, op)                          \
    static PyObject *tensor_##slot(PyObject *self) {      \
        static mc_handle found;                           \
        if (!found && !(found = find_op(op))) return NULL; \
        return call_op(found, &self, 1, ONE_RESULT);      \
    }

UNARY_OPERATOR(negative, "negative")
UNARY_OPERATOR(positive, "positive")
UNARY_OPERATOR(absolute, "abs")
UNARY_OPERATOR(invert, "bitwise_invert")

typedef enum { SHAPE, NDIM, SIZE, DTYPE, IS_DIST, REQUIRES_GRAD } Attribute;

mc_status mc_tensor_describe(mc_handle tensor, mc_tensor_info *info);

static PyObject *tensor_get(PyObject *self, void *attribute) {
    mc_tensor_info info;
    if (CALL_GO(&thread, mc_tensor_describe(((Tensor *)self)->handle, &info)) < 0) return NULL;
    int64_t size = 1;
    PyObject *shape;
    switch ((Attribute)(uintptr_t)attribute) {
    case NDIM: return PyLong_FromLong(info.ndim);
    case DTYPE: return PySequence_GetItem(package.dtypes, info.dtype - MC_BOOL);
    case IS_DIST: return PyBool_FromLong(info.is_dist);
    case REQUIRES_GRAD: return PyBool_FromLong(info.requires_grad);
    case SIZE:
        for (int axis = 0; axis < info.ndim; axis++) size *= info.shape[axis];
        return PyLong_FromLongLong(size);
    default:
        shape = PyTuple_New(info.ndim);
        for (int axis = 0; shape && axis < info.ndim; axis++) {
            PyObject *length = PyLong_FromLongLong(info.shape[axis]);
            if (!length || PyTuple_SetItem(shape, axis, length) < 0) Py_CLEAR(shape);
        }
        return shape;
    }
}

static PyObject *tensor_handle(PyObject *self, void *unused) { return PyLong_FromLongLong(((Tensor *)self)->handle); }

static PyGetSetDef tensor_attributes[] = {
    {"shape", tensor_get, NULL, "The global length of each axis.", (void *)SHAPE},
    {"ndim", tensor_get, NULL, "The number of axes.", (void *)NDIM},
    {"size", tensor_get, NULL, "The global number of elements.", (void *)SIZE},
    {"dtype", tensor_get, NULL, "The type of the elements.", (void *)DTYPE},
    {"_is_dist", tensor_get, NULL, NULL, (void *)IS_DIST},
    {"_requires_grad", tensor_get, NULL, NULL, (void *)REQUIRES_GRAD},
    {"_handle", tensor_handle, NULL, NULL, NULL},
    {NULL},
};

static PyType_Slot tensor_slots[] = {
    {Py_tp_dealloc, tensor_dealloc},
    {Py_tp_traverse, tensor_traverse},
    {Py_tp_hash, tensor_hash},
    {Py_tp_richcompare, tensor_compare},
    {Py_tp_getset, tensor_attributes},
    OPERATOR_SLOTS(add),
    OPERATOR_SLOTS(subtract),
    OPERATOR_SLOTS(multiply),
    OPERATOR_SLOTS(true_divide),
    OPERATOR_SLOTS(matrix_multiply),
    OPERATOR_SLOTS(power),
    OPERATOR_SLOTS(floor_divide),
    OPERATOR_SLOTS(remainder),
    OPERATOR_SLOTS(lshift),
    OPERATOR_SLOTS(rshift),
    OPERATOR_SLOTS(and),
    OPERATOR_SLOTS(or),
    OPERATOR_SLOTS(xor),
    {Py_nb_invert, tensor_invert},
    {Py_nb_negative, tensor_negative},
    {Py_nb_positive, tensor_positive},
    {Py_nb_absolute, tensor_absolute},
    {Py_bf_getbuffer, tensor_get_buffer},
    {Py_bf_releasebuffer, tensor_release_buffer},
    {0, NULL},
};

PyType_Spec tensor_spec = {
    "meshcast._c.TensorBase", sizeof(Tensor), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION, tensor_slots,
};
