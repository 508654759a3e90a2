"""Sums and means of bags of embeddings."""

from __future__ import annotations

from typing import Any

import meshcast as mc

from .._host import cast
from .elementwise import wide
from .indexing import checked
from .reductions import read_number
from .table import NoCounterpart, Value, maps

_SUM, _MEAN = 0, 1


def _totals(count: int, places: Value, addends: Value) -> Value:
    zeros = mc.zeros((count, *addends.shape[1:]), dtype=addends.dtype, device=addends.device)
    return mc.index_add(zeros, 0, places, addends)


def _weighed(rows: Value, is_kept: Value, weights: Value | None) -> Value:
    return mc.where(is_kept[:, None], wide(rows) * (1 if weights is None else weights[:, None]), 0)


def _is_sound(table: Value, ids: Value, offsets: Value, weights: Value | None) -> bool:
    is_weighed_well = weights is None or (weights.shape, weights.dtype) == (ids.shape, table.dtype)
    has_shapes = (table.ndim, ids.ndim, offsets.ndim) == (2, 1, 1) and 0 not in offsets.shape
    has_dtypes = {ids.dtype, offsets.dtype} <= {mc.int32, mc.int64}
    if not (is_weighed_well and has_shapes and has_dtypes):
        return False
    is_rising = mc.all(offsets[1:] >= offsets[:-1])
    return read_number(is_rising & (offsets[0] == 0) & (offsets[-1] <= ids.size))


@maps("_embedding_bag", "_embedding_bag_forward_only", kind="shaped by values")
def embedding_bag(
    table: Value,
    ids: Value,
    offsets: Value,
    scales_by_count: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    weights: Value | None = None,
    has_end: bool = False,
    padding: int = -1,
) -> tuple[Value, ...]:
    """Also returns each id's bag and each bag's size, for backward."""
    is_covered = mode == _SUM or (mode == _MEAN and weights is None)
    if not (is_covered and mc.isdtype(table.dtype, "real floating")):
        raise NoCounterpart
    if not _is_sound(table, ids, offsets, weights):
        raise NoCounterpart
    if has_end and not read_number(offsets[-1] == ids.size):
        raise NoCounterpart
    count, dtype = offsets.size - has_end, mc.result_type(ids, offsets)
    bags = mc.searchsorted(offsets, mc.arange(ids.size, device=ids.device), side="right") - 1
    is_kept = ids != padding
    sizes = _totals(count, bags, cast(is_kept, dtype))
    totals = _totals(count, bags, _weighed(mc.take(table, checked(ids), 0), is_kept, weights))
    totals = totals / mc.maximum(sizes, 1)[:, None] if mode == _MEAN else totals
    return cast(totals, table.dtype), cast(bags, dtype), sizes, sizes


@maps("_embedding_bag_backward", kind="shaped by values")
def embedding_bag_backward(
    grad: Value, ids: Value, offsets: Value, bags: Value, sizes: Value, _: Value, *options: Any
) -> Value:
    count, scales_by_count, mode, sparse, weights = options[:5]
    padding = options[5] if len(options) > 5 else -1
    if scales_by_count or sparse or mode not in (_SUM, _MEAN) or bags.shape != ids.shape:
        raise NoCounterpart
    if mode == _MEAN:
        weights = 1 / cast(mc.take(sizes, bags), wide(grad).dtype)
    rows = _weighed(mc.take(grad, bags, 0), ids != padding, weights)
    return cast(_totals(count, ids, rows), grad.dtype)
