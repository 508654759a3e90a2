"""The functions of meshcast.h. Each op is also run through mc_apply, from its record."""

import ctypes as c
import functools
import tempfile
from pathlib import Path

import numpy as np

import meshcast as mc
from audit import Family, case, reals
from audit.c_abi import (
    Callback,
    Function,
    Handle,
    Value,
    apply,
    apply_to_handles,
    call,
    counted,
    giving,
    handles,
    result,
    scoped,
    values,
)
from ckit import ROW_SCALE, compile_library

CREATE_GRAPH = 2


@case(Family.FUNCTIONS, "mc_apply", "mc_apply_one")
def c_apply(x=reals(5, 7), y=reals(7)):
    return apply("add", x, y), giving(1, scoped, "mc_apply_one", b"matmul", *values(x, y))


@case(Family.OPERATORS, "mc_apply_in_place", writes="x")
@case(Family.ASSIGNMENT, "mc_apply_in_place", writes="x")
def c_apply_in_place(x=reals(5, 7), y=reals(7)):
    scoped("mc_apply_in_place", b"copy_", *values(x, y))
    scoped("mc_apply_in_place", b"multiply", *values(x, y))


@case(Family.ASSIGNMENT, "mc_set_grad", "mc_get_grad", follows="x")
def c_set_grad(x=reals(5, 7), grad=reals(5, 7)):
    scoped("mc_set_grad", x, grad)
    return giving(1, call, "mc_get_grad", x)


@case(Family.BACKWARD, "mc_backward", "mc_set_requires_grad", follows="x")
def c_backward(x=reals(5, 7), seed=reals(5, 7)):
    leaf = x.detach()
    call("mc_set_requires_grad", leaf, 1)
    scoped("mc_backward", mc.tanh(leaf), seed, 0)
    return leaf.grad


@case(Family.BACKWARD, "mc_grad", follows="x")
@case(Family.INSIDE_BACKWARD, "mc_grad", follows="x")
def c_grad(x=reals(5, 7), seed=reals(5, 7)):
    y = mc.tanh(x)
    return giving(1, scoped, "mc_grad", handles(y), handles(seed), 1, handles(x), 1, CREATE_GRAPH)


@case(Family.CALLBACKS, "mc_register_hook", follows="x")
def c_hook(x=reals(5, 7), replacement=reals(5, 7)):
    @Callback
    def replace(pointer):
        given = pointer.contents
        return apply_to_handles(given.scope, "detach", replacement._handle, result=result(given, 0))

    hook = Handle()
    call("mc_register_hook", x, replace, None, None, c.byref(hook))
    try:
        return mc.grad((x * x).sum(), x)
    finally:
        call("mc_remove_hook", hook)
        call("mc_release", hook)


@Callback
def product(pointer):
    given = pointer.contents
    given.results[1], given.results[2] = given.args[:2]
    return apply_to_handles(given.scope, "multiply", *given.args[:2], result=result(given, 0))


@Callback
def product_backward(pointer):
    given = pointer.contents
    grad, x, y = given.args[:3]
    multiply = functools.partial(apply_to_handles, given.scope, "multiply", grad)
    return multiply(y, result=result(given, 0)) or multiply(x, result=result(given, 1))


@case(Family.CALLBACKS, "mc_function_apply")
def c_function(x=reals(5, 7), y=reals(5, 7)):
    function = Function(b"product", 1, 2, product, product_backward)
    return giving(1, scoped, "mc_function_apply", c.byref(function), handles(x, y), 2)


@functools.cache
def row_scale():
    op = Handle()
    with tempfile.TemporaryDirectory() as folder:
        library = compile_library(ROW_SCALE, Path(folder, "ops.so"))
        call("mc_op_load", bytes(library), b"row_scale", c.byref(op))
    return op


@case(Family.CUSTOM_OPS, "mc_op_apply", op="row_scale")
def c_op_apply(x=reals(5, 7, dtype="float32"), w=reals(7, dtype="float32")):
    return counted("mc_op_apply", row_scale(), handles(x, w), 2, None)


@case(Family.CUSTOM_OPS, "mc_op_check", meets=False)
def c_op_check(x=reals(2, 2, dtype="float32"), w=reals(2, dtype="float32")):
    scoped("mc_op_check", row_scale(), handles(x, w), 2, None)


@case(Family.READING, "mc_tensor_read", "mc_tensor_describe")
def c_read(x=reals(5, 7)):
    data, info = np.empty((5, 7)), np.zeros(2 + 32, np.int64)
    scoped("mc_tensor_read", x, c.c_void_p(data.ctypes.data), c.c_int64(data.nbytes))
    call("mc_tensor_describe", x, c.c_void_p(info.ctypes.data))
    return data, info[2:4]


@case(
    Family.READING, *(f"mc_tensor_{name}" for name in ["mesh", "placements", "shard", "visualize"])
)
def c_layout(x=reals(5, 7)):
    mesh, count, text = Handle(), c.c_int64(8), c.create_string_buffer(999)
    call("mc_tensor_mesh", x, c.byref(mesh))
    call("mc_release", mesh)
    call("mc_tensor_placements", x, (Value * 8)(), c.byref(count))
    call("mc_tensor_visualize", x, text, c.byref(c.c_int64(len(text))))
    assert count.value == len(x.placements or ())
    assert bool(mesh) == x.is_dist() == (b"rank 1" in text.value)
    for rank, piece in x.local_shards().items():
        [shard] = giving(1, scoped, "mc_tensor_shard", x, c.c_int64(rank))
        assert shard.tolist() == piece.tolist()
