"""Ops that choose an element by its rank, along an axis or so far along it."""

from __future__ import annotations

from collections.abc import Callable

import meshcast as mc

from .elementwise import wide
from .table import NoCounterpart, Value, at, maps, with_an_axis

Pair = tuple[Value, Value]


def _of_rank(x: Value, dim: int, rank: Value) -> Pair:
    """NaN sorts last."""
    if x.dtype is mc.bool or not x.size:
        raise NoCounterpart
    places = mc.take_along_axis(mc.argsort(x, dim), rank, dim)
    return mc.take_along_axis(x, places, dim), places


def _numbers_in(x: Value, dim: int) -> Value:
    return mc.count_nonzero(~mc.isnan(x), dim, keepdims=True)


def _along(x: Value, dim: int | None) -> tuple[Value, int]:
    return (mc.reshape(x, (-1,)), 0) if dim is None else (with_an_axis(x), dim)


@maps("kthvalue")
def kth_value(x: Value, k: int, dim: int = -1, keepdim: bool = False) -> Pair:
    x = with_an_axis(x)
    if not 1 <= k <= x.shape[dim]:
        raise NoCounterpart
    return _of_rank(x, dim, mc.full_like(_numbers_in(x, dim), k - 1))


@maps("median.dim")
def median(x: Value, dim: int | None, keepdim: bool = False) -> Pair:
    """It is the lower of two middles, or the first NaN."""
    x, dim = _along(x, dim)
    count = _numbers_in(x, dim)
    return _of_rank(x, dim, mc.where(count < x.shape[dim], count, (count - 1) // 2))


@maps("nanmedian.dim")
def median_of_numbers(x: Value, dim: int | None, keepdim: bool = False) -> Pair:
    x, dim = _along(x, dim)
    return _of_rank(x, dim, mc.maximum(_numbers_in(x, dim) - 1, 0) // 2)


maps("median.default")(lambda x: median(x, None)[0])
maps("nanmedian.default")(lambda x: median_of_numbers(x, None)[0])


def _scan(join: Callable[..., list[Value]], dim: int, *parts: Value) -> tuple[Value, ...]:
    """Each pass doubles how far back an element has looked."""
    reach, ndim = 1, parts[0].ndim
    while reach < parts[0].shape[dim]:
        first, earlier, later = (
            [part[at(dim, ndim, cut)] for part in parts]
            for cut in (slice(reach), slice(-reach), slice(reach, None))
        )
        pairs = zip(first, join(earlier, later), strict=True)
        parts, reach = tuple(mc.concat(list(pair), axis=dim) for pair in pairs), 2 * reach
    return parts


def _runs(name: str, wins: Callable[[Value, Value], Value]) -> None:
    def join(earlier: list[Value], later: list[Value]) -> list[Value]:
        is_later = wins(later[0], earlier[0]) | mc.isnan(later[0])
        return [mc.where(is_later, *pair) for pair in zip(later, earlier, strict=True)]

    @maps(name)
    def running_extreme(x: Value, dim: int) -> tuple[Value, ...]:
        x = with_an_axis(x)
        return _scan(join, dim, x, mc.cumulative_sum(mc.ones_like(x, dtype=mc.int64), dim) - 1)


_runs("cummax", mc.greater_equal)
_runs("cummin", mc.less_equal)


@maps("logcumsumexp")
def running_logsumexp(x: Value, dim: int) -> Value:
    if not mc.isdtype(x.dtype, "real floating"):
        raise NoCounterpart
    return _scan(lambda a, b: [mc.logaddexp(a[0], b[0])], dim, wide(with_an_axis(x)))[0]
