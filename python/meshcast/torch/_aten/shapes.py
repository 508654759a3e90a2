"""Ops that join, pad or reorder. Views are in _views.py."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import meshcast as mc

from ...nn import functional as F
from .._host import twin
from .elementwise import as_element
from .table import NoCounterpart, Value, at, maps

Ints = Sequence[int]


@maps("cat", kind="promotes")
def cat(tensors: list[Value], dim: int = 0) -> Value:
    # PyTorch passes over an empty vector, whatever the others' shapes.
    parts = [x for x in tensors if x.shape != (0,)] or tensors[:1]
    return parts[0] if len(parts) == 1 else mc.concat(parts, axis=dim)


@maps("stack", kind="promotes")
def stack(tensors: list[Value], dim: int = 0) -> Value:
    return mc.stack(tensors, axis=dim)


@maps("view_copy.default", kind="shaped by values")
def reshaped(x: Value, shape: Ints) -> Value:
    """On the CPU this takes any strides, which on meta tensors it does not."""
    return mc.reshape(x, tuple(shape))


@maps("flip")
def flip(x: Value, dims: Ints) -> Value:
    return mc.flip(x, tuple(dims)) if dims and x.ndim else x


@maps("roll")
def roll(x: Value, shifts: Ints, dims: Ints = ()) -> Value:
    return mc.roll(x, tuple(shifts), tuple(dims)) if dims and x.ndim else mc.roll(x, shifts[0])


@maps("repeat")
def repeat(x: Value, repeats: Ints) -> Value:
    return mc.tile(x, tuple(repeats))


@maps("repeat_interleave.Tensor", kind="shaped by values")
def repeated_positions(repeats: Value, output_size: int | None = None) -> Value:
    if repeats.ndim != 1:
        raise NoCounterpart
    positions = mc.repeat(mc.arange(repeats.size, dtype=repeats.dtype), repeats, axis=0)
    if output_size not in (None, positions.size):
        raise NoCounterpart
    return positions


@maps("tril")
def tril(x: Value, diagonal: int = 0) -> Value:
    return mc.tril(x, k=diagonal)


@maps("triu")
def triu(x: Value, diagonal: int = 0) -> Value:
    return mc.triu(x, k=diagonal)


@maps("constant_pad_nd")
def pad(x: Value, widths: Ints, value: Any = 0) -> Value:
    return F.pad(x, list(widths), value=as_element(value, x.dtype)) if widths else x


def _pads_by(mode: Any) -> None:
    @maps(*(f"{mode}ion_pad{dims}d".replace("eion", "ion") for dims in (1, 2, 3)))
    def pad_by_mode(x: Value, widths: Ints) -> Value:
        return F.pad(x, list(widths), mode)


_pads_by("reflect")
_pads_by("replicate")


def _spread(part: Value, axis: int, before: int, length: int) -> Value:
    widths = [(0, 0)] * part.ndim
    widths[axis] = before, length - before - part.shape[axis]
    return mc.pad(part, widths) if any(widths[axis]) else part


@maps("slice_backward")
def slice_backward(grad: Value, sizes: Ints, dim: int, start: int, end: int, step: int) -> Value:
    if step == 1:
        return _spread(grad, dim, slice(start, end).indices(sizes[dim])[0], sizes[dim])
    whole = mc.zeros(tuple(sizes), dtype=grad.dtype, device=grad.device)
    return slice_scatter(whole, grad, dim, start, end, step)


@maps("select_backward")
def select_backward(grad: Value, sizes: Ints, dim: int, index: int) -> Value:
    return _spread(mc.expand_dims(grad, dim), dim, index % sizes[dim], sizes[dim])


@maps("slice_scatter")
def slice_scatter(
    x: Value, part: Value, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Value:
    whole = twin(x)
    whole[at(dim, x.ndim, slice(start, end, step))] = part
    return whole


@maps("select_scatter")
def select_scatter(x: Value, part: Value, dim: int, index: int) -> Value:
    whole = twin(x)
    whole[at(dim, x.ndim, index)] = part
    return whole
