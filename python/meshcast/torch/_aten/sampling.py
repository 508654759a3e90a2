"""Random ops. Each takes its seed from PyTorch's generator, so torch.manual_seed rules them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import torch

import meshcast as mc

from ...nn import functional as F
from .._context import capturing
from .._host import THEIRS, from_plain, plainly
from .table import NoCounterpart, Value, maps, require, with_an_axis

Source: TypeAlias = torch.Generator | None


def next_seed(source: Source) -> int:
    with plainly():
        return int(torch.randint(2**63 - 1, (), generator=source, device="cpu"))


def draw(source: Source = None) -> Callable[[], mc.Generator]:
    """Advances PyTorch's generator, and returns what makes ours, which starts alike each time."""
    if (capture := capturing.get()) is not None:
        return capture.draws.seed(source)
    seed = next_seed(source)
    return lambda: mc.Generator(seed)


def _floats_like(x: Value, dtype: mc.DType | None = None) -> mc.DType:
    return mc.float64 if (dtype or x.dtype) is mc.float64 else mc.float32


@maps("rand_like")
def rand_like(x: Value, dtype: mc.DType | None = None, generator: Source = None) -> Value:
    return mc.rand_like(x, dtype=dtype, generator=draw(generator)())


@maps("randn_like")
def randn_like(x: Value, dtype: mc.DType | None = None, generator: Source = None) -> Value:
    return mc.randn_like(x, dtype=dtype, generator=draw(generator)())


@maps("uniform")
def uniform(x: Value, low: float = 0, high: float = 1, generator: Source = None) -> Value:
    if not low <= high or not mc.isdtype(x.dtype, "real floating"):
        raise NoCounterpart
    return rand_like(x, _floats_like(x), generator) * (high - low) + low


@maps("normal_functional")
def normal(x: Value, mean: float = 0, std: float = 1, generator: Source = None) -> Value:
    return randn_like(x, _floats_like(x), generator) * std + mean


@maps("bernoulli")
def bernoulli(x: Value, p: Any = None, generator: Source = None) -> Value:
    if p is None:
        return mc.bernoulli(x, generator=draw(generator)())
    if isinstance(p, Value):
        require((p >= 0) & (p <= 1))
    elif not 0 <= p <= 1:
        raise NoCounterpart
    return rand_like(x, _floats_like(x), generator) < p


@maps("native_dropout")
def dropout(x: Value, p: float, train: bool | None) -> tuple[Value, Value]:
    if train is False:
        return x, mc.ones_like(x)
    scales = F.dropout(mc.ones_like(x), p, generator=draw()())
    return x * scales, scales != 0


@maps("multinomial")
def multinomial(x: Value, count: int, replacement: bool = False, generator: Source = None) -> Value:
    if count < 1:
        raise NoCounterpart
    if replacement and count > 1:
        return mc.multinomial(x, count, True, generator=draw(generator)())

    def noise() -> Value:
        with plainly():
            empty = torch.empty(x.shape, dtype=THEIRS[x.dtype], device="cpu")
            return from_plain(empty.exponential_(generator=generator))

    # This is PyTorch's method on its own noise, so generation samples PyTorch's tokens.
    capture, weights = capturing.get(), with_an_axis(x)
    is_sound = mc.all((weights >= 0) & mc.isfinite(weights)) & mc.all(mc.any(weights > 0, -1))
    if not (bool(is_sound) if capture is None else capture.decide(is_sound)):
        raise NoCounterpart
    race = weights / (noise() if capture is None else capture.draws.tensor(noise, generator))
    return mc.argmax(race, -1) if count == 1 else mc.topk(race, count)[1]
