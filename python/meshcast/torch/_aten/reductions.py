"""Ops along axes: sums, extremes, scans, sorts and searches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import meshcast as mc

from ...nn import functional as F
from .._context import capturing
from .._host import cast
from .elementwise import truth
from .table import Dims, NoCounterpart, Value, axes_of, maps, with_an_axis

Pair = tuple[Value, Value]
DType = mc.DType | None


def _reduces(names: str, function: Callable[..., Value], kind: Any = "promotes") -> None:
    @maps(*names.split(), kind=kind)
    def reduce(x: Value, dim: Dims = None, keepdim: bool = False, dtype: DType = None) -> Value:
        return function(x, axes_of(x, dim), keepdims=keepdim)


_reduces("sum", mc.sum)
_reduces("mean", mc.mean)
_reduces("prod", mc.prod)
_reduces("logsumexp", mc.logsumexp)
_reduces(
    "amax max.default", lambda x, a, **k: (mc.any if x.dtype is mc.bool else mc.max)(x, a, **k)
)
_reduces(
    "amin min.default", lambda x, a, **k: (mc.all if x.dtype is mc.bool else mc.min)(x, a, **k)
)


def _tests(name: str) -> None:
    @maps(name)
    def test(x: Value, dim: Dims = None, keepdim: bool = False) -> Any:
        # Here alone, no dims means none.
        return truth(x) if dim == [] else getattr(mc, name)(truth(x), axes_of(x, dim))


_tests("any")
_tests("all")


def _ordered(x: Value) -> Value:
    return with_an_axis(cast(x, mc.uint8) if x.dtype is mc.bool else x)


def _finds(name: str, find: Callable[..., Value]) -> None:
    @maps(f"arg{name}")
    def position(x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
        return find(_ordered(x), dim)

    @maps(f"{name}.dim")
    def extreme(x: Value, dim: int, keepdim: bool = False) -> Pair:
        return getattr(mc, name)(_ordered(x), dim), position(x, dim)


_finds("max", mc.argmax)
_finds("min", mc.argmin)


@maps("var.correction")
def variance(x: Value, dim: Dims = None, correction: Any = None, keepdim: bool = False) -> Value:
    return mc.var(x, axes_of(x, dim), correction=1 if correction is None else correction)


@maps("std.correction")
def deviation(x: Value, dim: Dims = None, correction: Any = None, keepdim: bool = False) -> Value:
    return mc.std(x, axes_of(x, dim), correction=1 if correction is None else correction)


@maps("var_mean.correction")
def variance_and_mean(x: Value, dim: Dims = None, **options: Any) -> Pair:
    return variance(x, dim, **options), mc.mean(x, axes_of(x, dim))


@maps("linalg_vector_norm", kind="promotes")
def vector_norm(
    x: Value, ord: float = 2, dim: Dims = None, keepdim: bool = False, dtype: DType = None
) -> Value:
    return mc.linalg.vector_norm(x, axes_of(x, dim), ord=ord)


@maps("cumsum", kind="promotes")
def cumsum(x: Value, dim: int, dtype: DType = None) -> Value:
    return mc.cumulative_sum(with_an_axis(x), dim)


@maps("cumprod", kind="promotes")
def cumprod(x: Value, dim: int, dtype: DType = None) -> Value:
    return mc.cumulative_prod(with_an_axis(x), dim)


@maps("_softmax", kind="promotes")
def softmax(x: Value, dim: int, half_to_float: bool) -> Value:
    return F.softmax(with_an_axis(x), dim)


@maps("_log_softmax", kind="promotes")
def log_softmax(x: Value, dim: int, half_to_float: bool) -> Value:
    return F.log_softmax(with_an_axis(x), dim)


@maps("sort")
def sort(x: Value, dim: int = -1, descending: bool = False, stable: Any = None) -> Pair:
    x = _ordered(x)
    order = mc.argsort(x, dim, descending=descending)
    return mc.take_along_axis(x, order, dim), order


@maps("topk")
def topk(x: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return tuple(mc.topk(_ordered(x), k, dim, largest=largest))


@maps("isin.Tensor_Tensor", "isin.Tensor_Scalar")
def isin(x: Value, tests: Any, assume_unique: bool = False, invert: bool = False) -> Value:
    return mc.isin(x, tests, invert=invert)


@maps("searchsorted.Tensor")
def searchsorted(
    sequence: Value, x: Value, right: bool = False, side: Any = None, **options: Any
) -> Value:
    if sequence.ndim != 1:
        raise NoCounterpart
    side = side or ("right" if right else "left")
    return mc.searchsorted(sequence, x, side=side, sorter=options.get("sorter"))


@maps("bucketize.Tensor")
def bucketize(x: Value, boundaries: Value, **options: Any) -> Value:
    return searchsorted(boundaries, x, **options)


@maps("histc")
def histc(x: Value, bins: int = 100, min: float = 0, max: float = 0) -> Value:
    if min == max:
        raise NoCounterpart
    x = mc.reshape(x, (-1,))
    is_inside = (x >= min) & (x <= max)
    scaled = mc.where(is_inside, (x - min) * bins / (max - min), 0)
    chosen = mc.minimum(cast(scaled, mc.int64), bins - 1)
    counts = mc.zeros((bins,), dtype=mc.int64, device=x.device)
    return mc.index_add(counts, 0, chosen, cast(is_inside, mc.int64))


@maps("bincount", kind="shaped by values")
def bincount(x: Value, weights: Value | None = None, minlength: int = 0) -> Value:
    if weights is not None and weights.dtype is not mc.float32:
        weights = cast(weights, mc.float64)
    return mc.bincount(x, weights, minlength)


@maps("_unique2", kind="shaped by values")
def unique(x: Value, sorted: bool = True, inverse: bool = False, counts: bool = False) -> Any:
    found, nothing = mc.unique_all(x), mc.zeros((0,), dtype=mc.int64, device=x.device)
    return found[0], found[2] if inverse or counts else nothing, found[3] if counts else nothing


@maps("equal", kind="shaped by values")
def equal(x: Value, y: Value) -> Any:
    return x.shape == y.shape and read_number(mc.all(x == y))


@maps("allclose", kind="shaped by values")
def allclose(x: Value, y: Value, *tolerances: Any) -> Any:
    if x.dtype is not y.dtype:
        raise NoCounterpart
    return read_number(mc.all(mc.isclose(x, y, *tolerances)))


@maps("_local_scalar_dense", kind="shaped by values")
def read_number(x: Value) -> Any:
    capture = capturing.get()
    return x.item() if capture is None or x.dtype is not mc.bool else capture.decide(x)
