"""Reductions, scans, sorting and searching against NumPy, and what they move."""

import math
import warnings

import numpy as np
import pytest

import meshcast as mc
from arraykit import (
    DTYPES,
    FLOATS,
    THREE,
    assert_same,
    layouts,
    small_values,
    special_values,
    widened,
)
from meshcast import dist
from pykit import GRID, S0, S1, P, R, kinds, leaf, on_line, refused, values

every_dtype = pytest.mark.parametrize("dtype", DTYPES)


def arrays(dtype):
    """Yields an array full of ties, and one with the special values of floats."""
    a = small_values(dtype, 4, 7)
    yield a
    if dtype in FLOATS:
        a = a.copy()
        a[0, [2, 5]], a[1, 6], a[2, 0], a[3] = np.nan, np.inf, -0.0, -np.inf
        yield a


def quietly(function, *args, **kwargs):
    with warnings.catch_warnings(action="ignore"):
        return function(*args, **kwargs)


def log_sum_exp(a, **where):
    return np.log(np.sum(np.exp(a.astype("float64")), **where))


def norm(order):
    def ours(x, **where):
        return mc.linalg.vector_norm(x, ord=order, **where)

    def theirs(a, **where):
        norms = np.linalg.vector_norm(a.astype("float64"), ord=order, **where)
        return np.where(np.isnan(a).any(**where), np.nan, norms) if order else norms

    return ours, theirs


NAMES = "sum prod mean var std max min all any count_nonzero argmax argmin"
REDUCTIONS = {name: (getattr(mc, name), getattr(np, name)) for name in NAMES.split()}
REDUCTIONS["logsumexp"] = mc.logsumexp, log_sum_exp
REDUCTIONS |= {f"norm {order}": norm(order) for order in (2, 1, 0, 3, -1, math.inf, -math.inf)}


def float_dtype(want, dtype):
    if np.asarray(want).dtype.kind == "f":
        return dtype if dtype in FLOATS else "float32"
    return None


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions(name):
    ours, theirs = REDUCTIONS[name]
    for dtype in DTYPES:
        for a in arrays(dtype):
            for where in ({}, {"axis": 0}, {"axis": -1, "keepdims": True}):
                want = quietly(theirs, widened(a), **where)
                for x in layouts(a, dtype):
                    assert_same(ours(x, **where), want, float_dtype(want, dtype), ulps=4, scale=1)


def test_reductions_of_nothing():
    for x in layouts(np.zeros((2, 0), "float32")):
        for name, identity in (("prod", 1), ("all", True), ("any", False), ("logsumexp", -np.inf)):
            assert getattr(mc, name)(x, axis=1).tolist() == [identity] * 2
        assert mc.linalg.vector_norm(x, ord=math.inf).item() == 0
        assert math.isnan(x.var().item())
        with refused(ValueError, "argmax", "(2, 0)"):
            x.argmax(axis=1)


def test_variance_corrects_and_keeps_its_digits():
    a = values(5, 6) + np.float32(4000)
    for x in layouts(a):
        want = widened(a).var(axis=0, ddof=1)
        np.testing.assert_allclose(x.var(axis=0, correction=1).numpy(), want, rtol=1e-4)
        assert math.isnan(x.std(correction=30).item())


def test_16_bit_floats_accumulate_in_32():
    for x in layouts(np.full(5000, 300, "float16")):
        assert (x.mean().item(), x.std().item()) == (300, 0)
        assert_same(mc.linalg.vector_norm(x), 300 * 5000**0.5, "float16", ulps=1)
        assert_same(x.logsumexp(), 300 + math.log(5000), "float16", ulps=1)
        assert_same(mc.cumulative_sum(x / 300), np.arange(1, 5001), "float16")


def test_a_long_cumulative_sum_keeps_its_digits():
    a = np.full(2_000_000, 0.1, "float32")
    assert_same(mc.cumulative_sum(on_line(a)), np.cumsum(widened(a)), "float32", ulps=1)


@every_dtype
@pytest.mark.parametrize("name", ["cumulative_sum", "cumulative_prod"])
def test_cumulative(name, dtype):
    for a in arrays(dtype):
        for how in ({"axis": 0}, {"axis": 1}, {"axis": -1, "include_initial": True}):
            want = quietly(getattr(np, name), widened(a), **how)
            for x in layouts(a, dtype):
                assert_same(getattr(mc, name)(x, **how), want, float_dtype(want, dtype), ulps=2)


def test_products_have_gradients_at_zeros():
    for a, of_prod, of_cumulative in (
        ([2.0, 0.0, 3.0, 4.0], [0, 24, 0, 0], [1, 32, 0, 0]),
        ([2.0, 0.0, 3.0, 0.0], [0, 0, 0, 0], [1, 8, 0, 0]),
    ):
        for x in layouts(a):
            x.requires_grad = True
            assert mc.grad(x.prod(), [x])[0].tolist() == of_prod
            assert mc.grad(x.cumulative_prod().sum(), [x])[0].tolist() == of_cumulative
    x = leaf([0.0, 0.0])
    assert mc.grad(mc.linalg.vector_norm(x) + x.std(), [x])[0].tolist() == [0, 0]


@every_dtype
def test_diff(dtype):
    a = small_values(dtype, 4, 7)
    edge = mc.asarray(a[:1], dtype=getattr(mc, dtype))
    for x in layouts(a, dtype):
        assert_same(mc.diff(x, n=2), np.diff(a, 2), dtype)
        assert_same(mc.diff(x, n=9), np.diff(a, 9), dtype)
        assert_same(mc.diff(x, axis=0, prepend=edge), np.diff(a, axis=0, prepend=a[:1]), dtype)
        assert_same(mc.diff(x, axis=0, append=edge), np.diff(a, axis=0, append=a[:1]), dtype)


def stable_order(a, axis, descending):
    if not descending:
        return np.argsort(a, axis, stable=True)
    return np.flip(a.shape[axis] - 1 - np.argsort(np.flip(a, axis), axis, stable=True), axis)


@every_dtype
def test_sort_and_topk(dtype):
    long_rows = np.random.default_rng(0).choice(special_values(dtype), (3, 700))
    for a, axis in ((small_values(dtype, 4, 7), 0), (long_rows, 1)):
        for descending in (False, True):
            order = stable_order(a, axis, descending)
            for x in layouts(a, dtype):
                assert_same(x.argsort(axis, descending=descending), order)
                want = np.take_along_axis(a, order, axis)
                assert_same(x.sort(axis, descending=descending), want, dtype)
                for k in (0, 3, a.shape[axis] // 2):
                    top = mc.topk(x, k, axis, largest=descending)
                    assert_same(top.values, want.take(range(k), axis), dtype)
                    assert_same(top.indices, order.take(range(k), axis))


@every_dtype
def test_unique_and_nonzero(dtype):
    for a in (*arrays(dtype), small_values(dtype, 0, 2)):
        want = np.unique(a, True, True, True, equal_nan=False)
        for x in layouts(a, dtype):
            got = mc.unique_all(x)
            for field, expected in zip(got, want, strict=True):
                assert_same(field, expected, dtype if field is got.values else "int64")
            assert_same(mc.unique_values(x), want[0], dtype)
            assert_same(mc.unique_inverse(x).inverse_indices, want[2])
            assert_same(mc.unique_counts(x).counts, want[3])
            assert [t.tolist() for t in x.nonzero()] == [n.tolist() for n in a.nonzero()]


@every_dtype
def test_searchsorted_and_isin(dtype):
    sought = special_values(dtype)
    a = np.random.default_rng(0).choice(sought, 11)
    x2 = mc.asarray(sought, dtype=getattr(mc, dtype))
    for side in ("left", "right"):
        want = np.searchsorted(np.sort(a), sought, side)
        for x in layouts(np.sort(a), dtype):
            assert_same(mc.searchsorted(x, x2, side=side), want)
            assert_same(mc.searchsorted(x, 2.5), np.searchsorted(np.sort(widened(a)), 2.5))
        for x in layouts(a, dtype):
            assert_same(mc.searchsorted(x, x2, side=side, sorter=np.argsort(a)), want)
    for x in layouts(a, dtype):
        assert_same(mc.isin(x2, x), np.isin(sought, a))
        assert_same(mc.isin(x2, x, invert=True), ~np.isin(sought, a))
        assert_same(mc.isin(x, 1), a == 1)


ROWS, RANKS = 4, 3
# The bytes of each all-reduce, for one row of float32.
PER_ROW = {
    "prod": (lambda x: x.prod(axis=1), [4]),
    "any": (lambda x: x.any(axis=1), [1]),
    "count_nonzero": (lambda x: x.count_nonzero(axis=1), [8]),
    "std": (lambda x: x.std(axis=1), [4, 4]),
    "logsumexp": (lambda x: x.logsumexp(axis=1), [4, 4]),
    "vector_norm": (lambda x: mc.linalg.vector_norm(x, axis=1), [4]),
    "vecdot": (lambda x: mc.vecdot(x, x), [4]),
    "argmax": (lambda x: x.argmax(axis=1), [4, 8]),
    "topk": (lambda x: x.topk(2).values, [2 * RANKS * 8, 2 * RANKS * 4]),
    "cumulative_sum": (lambda x: x.cumulative_sum(axis=1), [RANKS * 8]),
    "cumulative_prod": (lambda x: x.cumulative_prod(axis=1), [RANKS * 8]),
}


@pytest.mark.parametrize("name", PER_ROW)
def test_a_sharded_axis_moves_per_row_results_only(name):
    function, row_bytes = PER_ROW[name]
    x = dist.shard_tensor(values(ROWS, 1000), THREE, [S1], requires_grad=True)
    with mc.trace() as forward:
        y = mc.abs(function(x).astype(mc.float32))
    assert [(c.kind, c.nbytes) for c in forward.collectives] == [
        ("all_reduce", ROWS * n) for n in row_bytes
    ]
    assert y.placements == [S1 if name.startswith("cumulative") else R]
    if y.requires_grad:
        with mc.trace() as backward:
            y.sum().backward()
        assert max((c.nbytes for c in backward.collectives), default=0) <= ROWS * RANKS * 16
    with mc.trace() as other_axis:
        assert function(dist.shard_tensor(values(ROWS, 9), THREE, [S0])).placements == [S0]
    assert other_axis.collectives == []


def test_sorting_a_sharded_axis_moves_the_tensor_once():
    with mc.trace() as t:
        on_line(values(8)).sort()
        on_line(values(8, 8)).sort(axis=0)
        mc.unique_all(on_line(values(8)))
    assert kinds(t) == ["all_gather", "all_to_all", "all_gather"]


def count(*shape):
    return np.arange(math.prod(shape), dtype="float32").reshape(shape)


def test_pending_sums_are_reduced_before_anything_reads_them():
    assert (on_line(count(12)).sum() + 10).item() == 76
    assert on_line(count(12)).sum().item() == 66
    addends = on_line(np.array([[3, 0], [0, 4]], "float32")).sum(axis=0)
    assert addends.placements == [P]
    assert mc.linalg.vector_norm(addends).item() == 5
    assert on_line(count(4), P).fill_(1).tolist() == [1] * 4


def test_uneven_and_empty_shards_weigh_what_they_hold():
    assert on_line(count(5, 4)).mean().item() == 9.5
    assert on_line(count(1, 4)).mean().item() == 1.5
    assert dist.shard_tensor(count(2), THREE, [S0]).max().item() == 1
    assert dist.shard_tensor(count(3), GRID, [S0, S0]).cumulative_sum().tolist() == [0, 1, 3]


def test_indices_are_global_and_the_first_of_equals():
    a = np.zeros((3, 12), "float32")
    a[0, [5, 9]], a[1, 11] = 1, 1
    assert dist.shard_tensor(a, THREE, [S1]).argmax(axis=1).tolist() == [5, 11, 0]
    rows, columns = mc.nonzero(on_line(count(4, 4)))
    assert (rows * 4 + columns).tolist() == list(range(1, 16))


def test_refusals():
    x = on_line(count(2, 3))
    with refused(ValueError, "topk", "k", "3", "4"):
        x.topk(4)
    with refused(ValueError, "cumulative_sum", "axis", "(2, 3)"):
        x.cumulative_sum()
    with refused(IndexError, "sort", "axis 2"):
        x.sort(2)
    with refused(ValueError, "searchsorted", "x1", "(2, 3)"):
        mc.searchsorted(x, 1)
    with refused(ValueError, "diff", "prepend", "(3,)"):
        mc.diff(x, prepend=count(3))
    with refused(ValueError, "nonzero", "()"):
        x.sum().nonzero()


@pytest.mark.parametrize("name", ["mean", "var", "std"])
@pytest.mark.parametrize(
    "array",
    [
        np.array([1, 64, 2**31 - 1, 7, 1 - 2**31, 3], "int32"),
        np.array([1, 3, 8], "int64") + 1_700_000_000,
        np.array([1, 3, 8], "uint32") + 2**31,
    ],
)
def test_statistics_of_integers_that_float32_cannot_hold(name, array):
    for x in mc.asarray(array), on_line(array):
        result = getattr(mc, name)(x)
        assert result.dtype == mc.float32
        assert result.item() == np.float32(getattr(np, name)(array))


def test_diff_of_order_zero_joins_nothing():
    x, ends = mc.arange(3), np.array([9])
    for placed in x, dist.shard_tensor(x, THREE, [S0]):
        assert mc.diff(placed, n=0, prepend=ends, append=ends).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("order", "want"), [(0.5, [0, 1]), (1.5, [0, 1]), (-0.5, [0, 0]), (-1, [0, 0])]
)
def test_a_norm_gives_a_zero_no_gradient(order, want):
    for x in layouts(np.float32([0, 2])):
        mc.linalg.vector_norm(x.requires_grad_(), ord=order).backward()
        assert x.grad.tolist() == pytest.approx(want)
