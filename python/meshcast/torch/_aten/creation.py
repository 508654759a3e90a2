"""Ops that make a tensor, copy one or change its dtype."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import meshcast as mc

from .._context import staged
from .._host import cast
from .._storage import like
from .elementwise import as_element
from .table import Value, maps

Shape = Sequence[int]


@maps("clone", "_to_copy", "lift_fresh_copy", "alias_copy", "detach_copy")
def same(x: Value, dtype: mc.DType | None = None) -> Value:
    """PyTorch wraps a float round in a short integer, where meshcast would clamp it."""
    is_short = dtype in (mc.uint8, mc.int8, mc.int16)
    return cast(x, mc.int64) if is_short and mc.isdtype(x.dtype, "real floating") else x


@maps("copy")
def copy(x: Value, source: Value, non_blocking: bool = False) -> Value:
    source = same(source, x.dtype)
    is_rehearsed = staged.get() is not None and "meta" in (source.device, x.device)
    if source.is_dist() and (source.device == x.device or is_rehearsed):
        return mc.broadcast_to(cast(source, x.dtype), x.shape)
    return like(x, source)


@maps("full_like", "fill")
def full_like(x: Value, value: Any, dtype: mc.DType | None = None) -> Value:
    if isinstance(value, Value):
        return like(x, value)
    return mc.full_like(x, as_element(value, dtype or x.dtype), dtype=dtype)


@maps("zeros_like", "zero")
def zeros_like(x: Value, dtype: mc.DType | None = None) -> Value:
    return mc.zeros_like(x, dtype=dtype)


@maps("empty_like")
def empty_like(x: Value, dtype: mc.DType | None = None) -> Value:
    """``to_empty`` builds a meta model through this. A pipeline's rehearsal builds nothing."""
    device = mc.get_default_device() if x.device == "meta" and staged.get() is None else None
    return mc.zeros_like(x, dtype=dtype, device=device)


@maps("ones_like")
def ones_like(x: Value, dtype: mc.DType | None = None) -> Value:
    return mc.ones_like(x, dtype=dtype)


@maps("new_full")
def new_full(x: Value, size: Shape, value: Any, dtype: mc.DType | None = None) -> Value:
    if tuple(size) == x.shape:
        return full_like(x, value, dtype)
    dtype = dtype or x.dtype
    return mc.full(tuple(size), as_element(value, dtype), dtype=dtype, device=x.device)


@maps("new_zeros", "new_empty")
def new_zeros(x: Value, size: Shape, dtype: mc.DType | None = None) -> Value:
    return new_full(x, size, 0, dtype)


@maps("new_empty_strided")
def new_empty_strided(x: Value, size: Shape, _: Shape, dtype: mc.DType | None = None) -> Value:
    return new_full(x, size, 0, dtype)


@maps("new_ones")
def new_ones(x: Value, size: Shape, dtype: mc.DType | None = None) -> Value:
    return new_full(x, size, 1, dtype)
