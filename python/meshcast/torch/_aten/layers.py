"""Layers, for the calls that reach ATen and so miss the paths in _functions.py."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import meshcast as mc

from ...nn import functional as F
from .._host import cast
from .elementwise import wide
from .indexing import checked
from .table import NoCounterpart, Value, maps, require

Ints = Sequence[int]


def gradients(function: Callable[..., Value], grad: Value, *inputs: Value) -> tuple[Value, ...]:
    """Differentiates one of our ops. Deferred fusion drops an elementwise result that is unread."""
    leaves = [x.astype(x.dtype).requires_grad_() for x in inputs]
    with mc.enable_grad():
        result = function(*leaves)
        return mc.grad(result, leaves, cast(grad, result.dtype))


def has_backward(name: str, function: Callable[..., Value], *, extra: int = 0) -> None:
    """Enters a backward op that takes the gradient, the forward op's arguments, and some more."""

    @maps(f"{name}_backward")
    def backward(grad: Value, x: Value, *args: Any, **kwargs: Any) -> Value:
        options = args[: len(args) - extra]
        return gradients(lambda x: function(x, *options, **kwargs), grad, x)[0]


has_backward("silu", F.silu)
has_backward("gelu", F.gelu)
for _dims in 1, 2, 3:
    has_backward(f"replication_pad{_dims}d", lambda x, widths: F.pad(x, widths, "replicate"))


@maps("embedding")
def embedding(weight: Value, indices: Value, *_: Any) -> Value:
    return mc.take(weight, checked(indices), 0)


def per_axis(values: Ints, count: int) -> tuple[int, ...]:
    return tuple(values) * (count if len(values) == 1 else 1)


@maps("convolution")
def convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Value:
    dims = weight.ndim - 2
    if x.dtype is not weight.dtype or (dims == 3 and transposed):
        raise NoCounterpart
    steps, edges, gaps, more = (
        per_axis(v, dims) for v in (stride, padding, dilation, output_padding)
    )
    if dims == 3:
        return _in_three_dims(x, weight, bias, steps, edges, gaps, groups)
    if transposed:
        transpose = F.conv_transpose1d if dims == 1 else F.conv_transpose2d
        return transpose(x, weight, bias, steps, edges, more, groups, gaps)
    return (F.conv1d if dims == 1 else F.conv2d)(x, weight, bias, steps, edges, gaps, groups)


def _in_three_dims(
    x: Value, weight: Value, bias: Any, steps: Ints, edges: Ints, gaps: Ints, groups: int
) -> Value:
    """Takes the depths of a result as a batch, and those of the filter as channels."""
    x, taps = F.pad(x, [0, 0, 0, 0, edges[0], edges[0]]), weight.shape[2]
    batch, channels, depth, *plane = x.shape
    count = (depth - gaps[0] * (taps - 1) - 1) // steps[0] + 1
    planes = [x[:, :, tap * gaps[0] :: steps[0]][:, :, :count] for tap in range(taps)]
    images = mc.moveaxis(mc.stack(planes, 2), 3, 1).reshape(
        (batch * count, channels * taps, *plane)
    )
    filters = weight.reshape((len(weight), weight.shape[1] * taps, *weight.shape[3:]))
    y = F.conv2d(images, filters, bias, tuple(steps[1:]), tuple(edges[1:]), tuple(gaps[1:]), groups)
    return mc.moveaxis(y.reshape((batch, count, *y.shape[1:])), 1, 2)


@maps("convolution_backward")
def convolution_backward(grad: Value, x: Value, weight: Value, _: Any, *options: Any) -> Any:
    of_both = gradients(lambda x, w: convolution(x, w, None, *options[:-1]), grad, x, weight)
    return *of_both, mc.sum(grad, (0, *range(2, grad.ndim)))


@maps("max_pool2d_with_indices")
def max_pool(
    x: Value, size: Ints, stride: Ints = (), padding: Ints = (0,), dilation: Ints = (1,), *ceil: Any
) -> Any:
    options = (per_axis(each, 2) for each in (size, stride or size, padding, dilation))
    pool: Any = F.max_pool2d
    return pool(x, *options, any(ceil), True)


def _flat(x: Value, dims: int) -> Value:
    return x.reshape((*x.shape[:-dims], math.prod(x.shape[-dims:])))


def to_chosen(grad: Value, x: Value, places: Value, dims: int) -> Value:
    """Adds each gradient where a pool over the last dims found its element."""
    zeros, places, grad = (_flat(each, dims) for each in (mc.zeros_like(x), places, grad))
    return mc.scatter_add(zeros, -1, places, grad).reshape(x.shape)


@maps("max_unpool2d", "max_unpool3d")
def max_unpool(x: Value, places: Value, size: Ints, *_: Ints) -> Value:
    dims = len(size)
    zeros = mc.zeros((*x.shape[:-dims], math.prod(size)), dtype=x.dtype, device=x.device)
    spread = mc.scatter(zeros, -1, checked(_flat(places, dims)), _flat(x, dims))
    return spread.reshape((*x.shape[:-dims], *size))


@maps(
    "max_pool2d_with_indices_backward",
    "adaptive_max_pool2d_backward",
    "fractional_max_pool2d_backward",
)
def max_pool_backward(grad: Value, x: Value, *options: Any) -> Value:
    return to_chosen(grad, x, options[-1], 2)


@maps("avg_pool2d")
def average_pool(x: Value, size: Ints, stride: Ints = (), padding: Ints = (0,), *more: Any) -> Any:
    options = (per_axis(each, 2) for each in (size, stride or size, padding))
    pool: Any = F.avg_pool2d
    return pool(x, *options, *more)


@maps("adaptive_max_pool2d")
def adaptive_max_pool(x: Value, size: Ints) -> Any:
    return F.adaptive_max_pool2d(x, tuple(size), True)


maps("_adaptive_avg_pool2d")(lambda x, size: F.adaptive_avg_pool2d(x, tuple(size)))
has_backward("avg_pool2d", average_pool)


@maps("_adaptive_avg_pool2d_backward")
def adaptive_average_pool_backward(grad: Value, x: Value) -> Value:
    return gradients(lambda x: F.adaptive_avg_pool2d(x, grad.shape[-2:]), grad, x)[0]


@maps("binary_cross_entropy")
def binary_cross_entropy(
    x: Value, target: Value, weight: Value | None = None, reduction: int = 1
) -> Value:
    if (x.shape, x.dtype) != (target.shape, target.dtype):
        raise NoCounterpart
    require((x >= 0) & (x <= 1) & (target >= 0) & (target <= 1))
    x, target = wide(x), wide(target)
    losses = (target - 1) * mc.maximum(mc.log1p(-x), -100) - target * mc.maximum(mc.log(x), -100)
    losses = losses if weight is None else losses * weight
    return losses if not reduction else mc.mean(losses) if reduction == 1 else mc.sum(losses)
