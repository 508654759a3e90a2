"""The elementwise functions and operators against NumPy, special values included."""

import math
import operator

import numpy as np
import pytest

import meshcast as mc
from arraykit import (
    DTYPES,
    FLOATS,
    INTEGERS,
    NUMBERS,
    THREE,
    assert_same,
    layouts,
    rounded,
    special_values,
    widened,
)
from meshcast import dist
from pykit import LINE, S0, S1, P, leaf, on_line, refused

ORACLES = {
    "erf": np.vectorize(math.erf),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))),
    # The standard divides where an operand is infinite, and NumPy follows Python.
    "floor_divide": lambda x, y: (
        np.where(np.isinf(x) | np.isinf(y), x / y, x // y) if x.dtype.kind == "f" else x // y
    ),
}
TO_FLOAT = """acos acosh asin asinh atan atanh cos cosh erf exp expm1 log log1p log2 log10
    reciprocal rsqrt sigmoid sin sinh sqrt tan tanh atan2 copysign divide hypot logaddexp"""
KEEP_DTYPE = """abs ceil conj floor imag negative positive real round sign square trunc
    add floor_divide maximum minimum multiply pow remainder subtract"""
TO_BOOL = """isfinite isinf isnan signbit logical_not logical_and logical_or logical_xor
    equal not_equal less less_equal greater greater_equal"""
BITWISE = "bitwise_and bitwise_or bitwise_xor bitwise_invert"
CASES = [
    *((name, DTYPES) for name in (TO_FLOAT + " " + TO_BOOL).split()),
    *((name, NUMBERS) for name in KEEP_DTYPE.split()),
    *((name, ["bool", *INTEGERS]) for name in BITWISE.split()),
    ("bitwise_left_shift", INTEGERS),
    ("bitwise_right_shift", INTEGERS),
]
# These subtract nearly equal numbers near their roots, so their error there is absolute.
CANCELLING = {"logaddexp", "sin", "tan"}
# The sign of these zeros is left open by the standard.
ANY_ZERO = {"maximum", "minimum"}


@pytest.mark.parametrize(("name", "dtypes"), CASES, ids=[name for name, _ in CASES])
def test_special_values_match_numpy(name, dtypes):
    function, oracle = getattr(mc, name), ORACLES.get(name) or getattr(np, name)
    for dtype in dtypes:
        x = special_values(dtype)
        arrays = [x] if function.__code__.co_argcount == 1 else [x[:, None], x]
        if name == "pow" and dtype in INTEGERS:
            arrays[1] = x[x >= 0]
        result, exact = dtype, [widened(a) for a in arrays]
        if name in TO_FLOAT.split() and dtype not in FLOATS:
            result, exact = "float32", [widened(a.astype("float32")) for a in arrays]
        with np.errstate(all="ignore"):
            want = oracle(*exact)
        others = [mc.asarray(a, dtype=getattr(mc, dtype)) for a in arrays[1:]]
        dense, sharded, *_ = layouts(arrays[0], dtype)
        for first in (dense, sharded):
            got = function(first, *others)
            if name in TO_BOOL.split():
                assert_same(got, want, "bool")
                continue
            assert_same(got, want, result, ulps=4, scale=name in CANCELLING and result == "float64")
            if result in FLOATS and name not in ANY_ZERO:
                zeros = want == 0
                assert np.array_equal(np.signbit(got.numpy()[zeros]), np.signbit(want[zeros]))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_nextafter_steps_in_the_operands_own_format(dtype):
    x = special_values(dtype)
    with np.errstate(all="ignore"):
        want = np.nextafter(x[:, None], x)
    for first in layouts(x[:, None]):
        assert_same(mc.nextafter(first, x), want)
    assert mc.nextafter(mc.ones(1, dtype=mc.bfloat16), 2).item() == 1 + 2**-7


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"]
)
def test_operators_have_reflected_and_in_place_forms(name):
    plain, in_place = getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")
    a, b = np.array([9, 4, 0, 7, 3], "int32"), np.array([2, 3, 1, 0, 5], "int32")
    with np.errstate(all="ignore"):
        for x in layouts(a):
            assert_same(plain(x, b), plain(a, b))
            assert_same(plain(b, x), plain(b, a))
            assert_same(plain(3, x), plain(3, a))
            assert in_place(x, b) is x
            assert_same(x, plain(a, b))
    assert_same(~on_line(a), ~a)


COMPARISONS = [operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge]
NUMBERS_TO_COMPARE = [-1, 300, 2**63, 2**64 - 1, 2**24 + 1, 0.5, 1e-60, 2.0**63, 2.0**64, math.nan]


@pytest.mark.parametrize("dtype", ["bool", *INTEGERS])
def test_integers_compare_exactly_with_any_number(dtype):
    a = special_values(dtype)
    x = on_line(a)
    for compare in COMPARISONS:
        for number in NUMBERS_TO_COMPARE:
            assert compare(x, number).tolist() == [compare(n, number) for n in a.tolist()]
            assert compare(number, x).tolist() == [compare(number, n) for n in a.tolist()]
        for other in ("int64", "uint64", "float16", "float32", "float64"):
            b = np.append(special_values(other), rounded(a, other))
            want = [[compare(n, m) for n in a.tolist()] for m in b.tolist()]
            assert compare(x, b[:, None]).tolist() == want


def test_a_large_exponent_costs_no_digits():
    x = 1 + 10.0 ** -np.arange(1, 16)
    assert_same(on_line(x) ** (1 / (x - 1)), x ** (1 / (x - 1)), ulps=4)
    assert (10 ** mc.arange(23, dtype=mc.float64)).tolist() == [10**n for n in range(23)]


def test_a_scalar_beside_a_16_bit_float_is_not_rounded_first():
    x = on_line(np.array([2**-10, 0, 1024], "float16"))
    assert (x * 131072.0).tolist() == [128, 0, math.inf]
    assert (x / 131072).tolist() == [0, 0, 2**-7]
    assert (x * 2.0**-30).tolist() == [0, 0, 2**-20]
    assert (mc.full(1, 0.1, dtype=mc.float16) == 0.1).item()


def test_addends_of_16_bits_do_not_overflow_where_their_sum_would_not():
    @mc.custom_op("add_rows", signature="rij->ij", summed="r")
    def add_rows(x):
        return x.sum(axis=0)

    rows = np.array([[40000, 40000], [-39968, -39968]], "float16")

    def pending():
        addends = add_rows(on_line(rows[:, None]))
        assert addends.placements == [P]
        return addends

    assert (pending() * 2).tolist() == [[64, 64]]
    assert (pending() / 0.5).tolist() == [[64, 64]]
    assert (pending() + pending()).tolist() == [[64, 64]]
    assert pending().sum(axis=1).tolist() == [64]
    assert mc.cumulative_sum(pending(), axis=1).tolist() == [[32, 64]]
    twos = mc.full((1, 2), 2, dtype=mc.float16)
    assert (twos @ on_line(rows)).tolist() == [[64, 64]]
    assert mc.nn.functional.linear(twos, on_line(rows).T).tolist() == [[64, 64]]
    assert mc.einsum("ij,jk", twos, on_line(rows)).tolist() == [[64, 64]]


@pytest.mark.parametrize("source", FLOATS)
def test_floats_become_integers_by_truncation_within_the_range(source):
    a = special_values(source)
    for target in INTEGERS:
        info = np.iinfo(target)
        want = [0 if math.isnan(x) else int(min(max(x, info.min), info.max)) for x in a.tolist()]
        for x in layouts(a, source):
            assert x.astype(getattr(mc, target)).tolist() == want


@pytest.mark.parametrize("dtype", NUMBERS)
def test_clip(dtype):
    a = special_values(dtype)
    bound = mc.asarray(a[:, None], dtype=getattr(mc, dtype))
    for x in layouts(a, dtype):
        assert_same(mc.clip(x), a, dtype)
        assert_same(x.clip(1, 7), np.clip(a, 1, 7), dtype)
        assert_same(x.clip(-300, 2**62), np.clip(widened(a), -300, 2**62), dtype)
        assert_same(mc.clip(x, min=bound), np.maximum(a, a[:, None]), dtype)
        assert_same(mc.clip(x, 2, bound), np.clip(a, 2, a[:, None]), dtype)


def test_gradients_at_kinks_and_infinities():
    def slope(function, *points):
        x = leaf(list(points))
        return mc.grad(function(x).sum(), [x])[0].tolist()

    assert slope(lambda x: x.clip(0, 1), -1.0, 0.0, 1.0, 2.0) == [0, 1, 1, 0]
    assert slope(lambda x: mc.hypot(x, 0), 0.0, -2.0) == [0, -1]
    assert slope(lambda x: mc.atan2(x, 0), 0.0) == [0]
    assert slope(lambda x: mc.logaddexp(x, -math.inf), -math.inf, 1.0) == [0.5, 1]


def test_elementwise_work_moves_nothing():
    x = dist.shard_tensor(np.ones((4, 5), "float32"), THREE, [S1])
    with mc.trace() as t:
        y = mc.tril(mc.clip(x % 2, 0, mc.ones(5)) // 1)
        mask = ~(mc.isnan(y) | (y > 0))
    assert (mask.placements, t.collectives) == ([S1], [])


def test_refusals():
    x, n = dist.shard_tensor([1.0, 2.0], LINE, [S0]), on_line(np.array([1, 2], "int8"))
    with refused(TypeError, "bitwise_and", "x1", "float32"):
        x & 1
    with refused(OverflowError, "floor_divide", "x2", "int8", "300"):
        n // 300
    with refused(OverflowError, "clip", "min", "int8", "300"):
        n.clip(300)
    with refused(TypeError, "floor_divide", "in place", unchanged=[n]):
        n //= 0.5
    with refused(ValueError, "clip", "(2,)", "(3,)"):
        x.clip(mc.ones(3))
