"""Dtypes, asarray and operators, against NumPy."""

import operator

import numpy as np
import pytest

import meshcast as mc
from pykit import S0, XLA, assert_close, kinds, on_line, refused, values

DTYPES = ["bool", "float16", "float32", "float64"]
DTYPES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
ARITHMETIC = ["add", "sub", "mul", "truediv", "pow"]
A, B = abs(values(3, 3)) + 0.5, abs(values(3, 3, seed=1)) + 0.5
PLACES = pytest.mark.parametrize("place", [mc.asarray, on_line])


@PLACES
@pytest.mark.parametrize("name", DTYPES)
def test_arrays_keep_their_dtype(name, place):
    array = np.arange(6).reshape(3, 2).astype(name)
    tensor = place(array)
    assert (tensor.dtype, tensor.shape, tensor.ndim) == (getattr(mc, name), (3, 2), 2)
    assert (tensor.size, len(tensor), tensor.tolist()) == (6, 3, array.tolist())
    np.testing.assert_array_equal(tensor.numpy(), array, strict=True)
    np.testing.assert_array_equal(tensor.T.numpy(), array.T, strict=True)


def test_bfloat16_rounds_to_eight_bits():
    assert mc.asarray([1.00390625, 1.01171875], mc.bfloat16).tolist() == [1.0, 1.015625]


@pytest.mark.parametrize(
    ("obj", "dtype"),
    [(1.5, mc.float32), (2**62 + 1, mc.int64), (True, mc.bool), ([[1, 2.5]], mc.float32)],
)
def test_python_values_get_the_default_dtypes(obj, dtype):
    assert (mc.asarray(obj).dtype, mc.asarray(obj).tolist()) == (dtype, obj)


def test_python_integers_reach_uint64_unrounded():
    assert mc.asarray([2**64 - 1], mc.uint64).tolist() == [2**64 - 1]
    assert mc.asarray([1, 2**64 - 1], mc.uint64).tolist() == [1, 2**64 - 1]


def test_python_floats_reach_float64_unrounded():
    assert mc.asarray([0.1], mc.float64).tolist() == [0.1]
    assert (mc.zeros(1, dtype=mc.float64) + 0.1).tolist() == [0.1]


@pytest.mark.parametrize(
    "array", [A.T, A[::-1, ::2], A.astype(">f4"), np.broadcast_to(A, (2, 3, 3)), A[:0]]
)
def test_asarray_reads_any_strides_and_byte_order(array):
    assert_close(mc.asarray(array), array)


def test_asarray_shares_only_when_asked():
    array = np.zeros(3, "float32")
    copied, shared = mc.asarray(array), mc.asarray(array, copy=False)
    array[0] = 1
    assert (copied.tolist(), shared.tolist()) == ([0, 0, 0], [1, 0, 0])


def test_a_write_changes_no_view_and_no_exported_array():
    x = mc.asarray(A)
    view, exported = x.T, x.numpy()
    x.zero_()
    assert not exported.flags.writeable
    np.testing.assert_array_equal(exported, A)
    assert_close(view, A.T)
    assert_close(x, 0 * A)


@PLACES
@pytest.mark.parametrize("name", [*ARITHMETIC, "matmul", "lt", "le", "gt", "ge", "eq", "ne"])
def test_binary_operators(name, place):
    op = getattr(operator, name)
    others = [(place(B), B), (mc.asarray(B), B), (B, B)]
    if name != "matmul":
        others += [(number, number) for number in (2, 0.75, np.float32(0.75))]
    for other, plain in others:
        for got, want in (op(place(A), other), op(A, plain)), (op(other, place(A)), op(plain, A)):
            assert got.is_dist() == (place is on_line)
            assert got.numpy().dtype == want.dtype
            assert_close(got, want)


@PLACES
@pytest.mark.parametrize("name", [*ARITHMETIC, "matmul"])
def test_in_place_operators_keep_the_object_and_its_layout(name, place):
    others = [(on_line(B), B), (mc.asarray(B), B), (B, B)] + [(2, 2)] * (name != "matmul")
    for other, plain in others:
        x = place(A)
        assert getattr(operator, "i" + name)(x, other) is x
        assert x.placements == ([S0] if place is on_line else None)
        assert_close(x, getattr(operator, name)(A, plain))


@pytest.mark.parametrize("op", [operator.neg, operator.pos, abs])
def test_unary_operators_move_nothing(op):
    x = on_line(A - 1)
    with mc.trace() as trace:
        y = op(x)
    assert kinds(trace) == []
    assert_close(y, op(A - 1))


def test_foreign_operands_get_their_turn():
    class Foreign:
        def __radd__(self, other):
            return "theirs"

    assert mc.ones(2) + Foreign() == "theirs"
    assert (mc.ones(2) == "text") is False


@pytest.mark.parametrize("device", ["cpu", XLA])
def test_arange_in_integers_keeps_its_first_step(device):
    for bounds in (
        (-1.5, 2, 1),
        (1.5, -3, -1),
        (-3, 3, 0.5),
        (0.5, 9, 2.5),
        (-0.5, 0, 1),
        (0, 2, 0.5),
    ):
        for name in "int64", "int8":
            got = mc.arange(*bounds, dtype=getattr(mc, name), device=device)
            assert got.tolist() == np.arange(*bounds, dtype=name).tolist()
    for bounds in (0.0, 300.0), (1e30, 2e30, 1e29):
        with refused(OverflowError, "arange", "must fit"):
            mc.arange(*bounds, dtype=mc.uint8)
