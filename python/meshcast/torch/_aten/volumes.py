"""Pools in three dimensions: over each plane, and then along the depth."""

from __future__ import annotations

import math
from typing import Any

import meshcast as mc

from ...nn import functional as F
from .elementwise import wide
from .layers import Ints, gradients, has_backward, per_axis, to_chosen
from .table import Value, maps


def _planes(x: Value) -> Value:
    return x.reshape((math.prod(x.shape[:-3]), *x.shape[-3:]))


def _columns(planes: Value) -> Value:
    batch, depth, height, width = planes.shape
    return planes.reshape((batch, 1, depth, height * width))


def _volumes(columns: Value, planes: Value, x: Value) -> Value:
    return columns.reshape((*x.shape[:-3], columns.shape[2], *planes.shape[2:]))


def _parted(options: list[Ints], neutral: Ints) -> tuple[list[Any], list[Any]]:
    """Returns the options for the planes, and those for the columns."""
    each = [per_axis(option, 3) for option in options]
    return [v[1:] for v in each], [(v[0], other) for v, other in zip(each, neutral, strict=True)]


@maps("avg_pool3d")
def average_pool(
    x: Value,
    size: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    ceil: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Value:
    across, down = _parted([size, stride or size, padding], (1, 1, 0))
    pool: Any = F.avg_pool2d
    planes = pool(_planes(wide(x)), *across, ceil, counts_padding, divisor)
    columns = pool(_columns(planes), *down, ceil, counts_padding, divisor and 1)
    return _volumes(columns, planes, x)


@maps("_adaptive_avg_pool3d")
def adaptive_average_pool(x: Value, size: Ints) -> Value:
    planes = F.adaptive_avg_pool2d(_planes(wide(x)), tuple(size[1:]))
    columns = F.adaptive_avg_pool2d(_columns(planes), (size[0], size[1] * size[2]))
    return _volumes(columns, planes, x)


def _largest(x: Value, of_planes: Any, of_columns: Any) -> tuple[Value, Value]:
    planes, in_plane = of_planes(_planes(x))
    columns, in_column = of_columns(_columns(planes))
    depths = in_column // in_column.shape[-1]
    places = depths * math.prod(x.shape[-2:]) + mc.take_along_axis(_columns(in_plane), depths, 2)
    return _volumes(columns, planes, x), _volumes(places, planes, x)


@maps("max_pool3d_with_indices")
def max_pool(
    x: Value, size: Ints, stride: Ints = (), padding: Ints = (0,), dilation: Ints = (1,), *ceil: Any
) -> tuple[Value, Value]:
    across, down = _parted([size, stride or size, padding, dilation], (1, 1, 0, 1))
    pool: Any = F.max_pool2d
    return _largest(
        x, lambda v: pool(v, *across, any(ceil), True), lambda v: pool(v, *down, any(ceil), True)
    )


@maps("adaptive_max_pool3d")
def adaptive_max_pool(x: Value, size: Ints) -> tuple[Value, Value]:
    across, down = tuple(size[1:]), (size[0], size[1] * size[2])
    pool = F.adaptive_max_pool2d
    return _largest(x, lambda v: pool(v, across, True), lambda v: pool(v, down, True))


has_backward("avg_pool3d", average_pool)


@maps("_adaptive_avg_pool3d_backward")
def adaptive_average_pool_backward(grad: Value, x: Value) -> Value:
    return gradients(lambda x: adaptive_average_pool(x, grad.shape[-3:]), grad, x)[0]


@maps(
    "max_pool3d_with_indices_backward",
    "adaptive_max_pool3d_backward",
    "fractional_max_pool3d_backward",
)
def max_pool_backward(grad: Value, x: Value, *options: Any) -> Value:
    return to_chosen(grad, x, options[-1], 3)
