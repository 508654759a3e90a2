"""Ops that read or write where tensors of indices say."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import meshcast as mc

from .._host import cast, twin
from .elementwise import as_element, maximum, minimum, truth
from .table import NoCounterpart, Value, at, maps, with_an_axis

Indices = Sequence[Value | None]


def is_mask(index: Value | None) -> bool:
    return index is not None and index.dtype in (mc.bool, mc.uint8)


def key_of(indices: Indices) -> tuple[Any, ...]:
    """Returns the index that means the same to meshcast."""
    return tuple(slice(None) if i is None else truth(i) if is_mask(i) else i for i in indices)


@maps("index.Tensor", "_unsafe_index.Tensor", kind="shaped by values")
def index(x: Value, indices: Indices) -> Value:
    return x[key_of(indices)]


@maps("index_put", "_unsafe_index_put", "_index_put_impl")
def index_put(
    x: Value, indices: Indices, values: Value, accumulate: bool = False, unsafe: bool = False
) -> Value:
    if accumulate:
        return _accumulated(x, indices, cast(values, x.dtype))
    whole = twin(x)
    whole[key_of(indices)] = values
    return whole


def _accumulated(x: Value, indices: Indices, values: Value) -> Value:
    """Makes one axis of those that are indexed, and adds along it."""
    each: list[Value | None] = []
    for given in indices:
        each += mc.nonzero(given) if given is not None and is_mask(given) else [given]
    chosen = {axis: i for axis, i in enumerate(each) if i is not None}
    axes, rest = list(chosen), [axis for axis in range(x.ndim) if axis not in chosen]
    flat: Any = 0
    for axis, i in chosen.items():
        # Taking from a range checks each index, and turns a negative one round.
        flat = flat * x.shape[axis] + mc.take(mc.arange(x.shape[axis]), i)
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    order = (*rest[:first], *axes, *rest[first:])
    moved = mc.permute_dims(x, order)
    before, after = moved.shape[:first], moved.shape[first + len(axes) :]
    shape = (*before, *flat.shape, *after)
    values = mc.reshape(values, values.shape[max(values.ndim - len(shape), 0) :])
    addends = mc.reshape(mc.broadcast_to(values, shape), (*before, flat.size, *after))
    rows = mc.reshape(moved, (*before, math.prod(x.shape[axis] for axis in axes), *after))
    total = mc.reshape(mc.index_add(rows, first, mc.reshape(flat, (-1,)), addends), moved.shape)
    return mc.permute_dims(total, tuple(map(order.index, range(x.ndim))))


def checked(indices: Value) -> Value:
    """PyTorch refuses a negative index here, which meshcast would count from the end."""
    return mc.where(indices < 0, mc.iinfo(indices.dtype).min, indices)


@maps("index_select")
def index_select(x: Value, dim: int, indices: Value) -> Value:
    return mc.take(with_an_axis(x), checked(with_an_axis(indices)), dim)


@maps("index_add")
def index_add(x: Value, dim: int, indices: Value, source: Value, alpha: Any = 1) -> Value:
    x, indices, source = map(with_an_axis, (x, indices, source))
    return mc.index_add(x, dim, checked(indices), source, alpha=alpha)


@maps("index_fill")
def index_fill(x: Value, dim: int, indices: Value, value: Any) -> Value:
    if indices.dtype is not mc.int64 or indices.ndim > 1 or getattr(value, "shape", ()) != ():
        raise NoCounterpart
    whole = twin(with_an_axis(x))
    whole[at(dim, whole.ndim, with_an_axis(indices))] = as_element(value, x.dtype)
    return whole


@maps("index_copy")
def index_copy(x: Value, dim: int, indices: Value, source: Value) -> Value:
    whole = twin(with_an_axis(x))
    whole[at(dim, whole.ndim, checked(with_an_axis(indices)))] = source
    return whole


def _corner(x: Value, shape: Sequence[int], but: int | None = None) -> Value:
    """Cuts x to a shape, on all axes but one."""
    key = [slice(None if n == x.shape[axis] or axis == but else n) for axis, n in enumerate(shape)]
    return x if all(each.stop is None for each in key) else x[tuple(key)]


@maps("gather")
def gather(x: Value, dim: int, indices: Value, sparse_grad: bool = False) -> Value:
    if not indices.size:
        return mc.zeros(indices.shape, dtype=x.dtype, device=x.device)
    x, indices = with_an_axis(x), with_an_axis(indices)
    return mc.take_along_axis(_corner(x, indices.shape, dim % x.ndim), checked(indices), dim)


@maps("scatter.src", "scatter.value")
def scatter(x: Value, dim: int, indices: Value, source: Any) -> Value:
    source = with_an_axis(source) if isinstance(source, Value) else as_element(source, x.dtype)
    if not indices.size:
        return x
    return mc.scatter(with_an_axis(x), dim, checked(with_an_axis(indices)), source)


@maps("scatter_add")
def scatter_add(x: Value, dim: int, indices: Value, source: Value) -> Value:
    if not indices.size:
        return x
    x, indices, source = map(with_an_axis, (x, indices, source))
    return mc.scatter_add(x, dim, checked(indices), source)


def _scatter_extremes(
    x: Value, dim: int, indices: Value, source: Value, is_max: bool, include_self: bool
) -> Value:
    """The last write to a place stays, so the writes go in order, with any NaN at the end."""
    source = _corner(source, indices.shape)
    is_float = mc.isdtype(source.dtype, "real floating")
    order = mc.argsort(source if is_max else -source if is_float else ~source, dim)
    found = scatter(x, dim, *(mc.take_along_axis(v, order, dim) for v in (indices, source)))
    return (maximum if is_max else minimum)(found, x) if include_self else found


@maps("scatter_reduce.two")
def scatter_reduce(
    x: Value, dim: int, indices: Value, source: Value, reduce: str, include_self: bool = True
) -> Value:
    if reduce in ("amax", "amin") and indices.size:
        x, indices, source = map(with_an_axis, (x, indices, source))
        return _scatter_extremes(x, dim, indices, source, reduce == "amax", include_self)
    if reduce not in ("sum", "mean"):
        raise NoCounterpart
    total = scatter_add(x if include_self else scatter(x, dim, indices, 0), dim, indices, source)
    if reduce == "sum":
        return total
    counts = scatter_add(mc.full_like(x, int(include_self)), dim, indices, mc.ones_like(source))
    counts = mc.maximum(counts, 1)
    return total / counts if mc.isdtype(x.dtype, "real floating") else total // counts


@maps("index_reduce")
def index_reduce(
    x: Value, dim: int, indices: Value, source: Value, reduce: str, include_self: bool = True
) -> Value:
    x, indices, source = map(with_an_axis, (x, indices, source))
    shape = [indices.size if axis == dim % x.ndim else n for axis, n in enumerate(x.shape)]
    if reduce == "sum" or indices.ndim != 1 or list(source.shape) != shape:
        raise NoCounterpart
    column = indices.reshape((indices.size, *[1] * (x.ndim - 1 - dim % x.ndim)))
    return scatter_reduce(
        x, dim, mc.broadcast_to(column, source.shape), source, reduce, include_self
    )


@maps("put")
def put(x: Value, indices: Value, source: Value, accumulate: bool = False) -> Value:
    if (indices.dtype, indices.size, source.dtype) != (mc.int64, source.size, x.dtype):
        raise NoCounterpart
    flat, indices, source = (mc.reshape(each, (each.size,)) for each in (x, indices, source))
    return index_put(flat, [indices], source, accumulate).reshape(x.shape)


@maps("nonzero", kind="shaped by values")
def nonzero(x: Value) -> Value:
    found = mc.stack(list(mc.nonzero(with_an_axis(x))), axis=1)
    return found if x.ndim else found[:, :0]


@maps("masked_select", kind="shaped by values")
def masked_select(x: Value, mask: Value) -> Value:
    if mask.dtype is not mc.bool:
        raise NoCounterpart
    x, mask = mc.broadcast_arrays(with_an_axis(x), mask)
    return x[mask]


@maps("masked_scatter")
def masked_scatter(x: Value, mask: Value, source: Value) -> Value:
    if not source.size:
        raise NoCounterpart
    x, mask = mc.broadcast_arrays(x, mask)
    places = mc.maximum(mc.cumulative_sum(cast(mc.reshape(mask, (-1,)), mc.int64)) - 1, 0)
    return mc.where(mask, mc.reshape(mc.take(mc.reshape(source, (-1,)), places), x.shape), x)


@maps("masked_scatter_backward")
def masked_scatter_backward(grad: Value, mask: Value, sizes: Sequence[int]) -> Value:
    taken = masked_select(grad, mask)
    return mc.pad(taken, [(0, math.prod(sizes) - taken.size)]).reshape(tuple(sizes))
