"""Fills a tensor in place, without gradients. It keeps its layout."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from .. import _api, _go
from .._dtypes import float64
from .._errors import ArgumentValueError, Error, renamed, wrong_type
from .._generated.main import erfinv, eye, rand_like, randn
from .._inspection import isdtype
from .._scope import no_grad
from .._tensor import Tensor

__all__ = [
    "calculate_gain",
    "constant_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

_Tensor = TypeVar("_Tensor", bound=Tensor)


def _fill(op: str, fill: Callable[..., None], tensor: _Tensor, **numbers: float) -> _Tensor:
    if not isinstance(tensor, Tensor):
        raise wrong_type(op, "tensor", "a tensor", tensor)
    checked = [_api.number(op, name, value) for name, value in numbers.items()]
    try:
        fill(tensor, *checked)
    except Error as error:
        raise renamed(error, op) from None
    return tensor


def normal_(tensor: _Tensor, mean: float = 0.0, std: float = 1.0) -> _Tensor:
    """Draws from a normal distribution."""
    return _fill("normal_", _go.init_normal, tensor, mean=mean, std=std)


def uniform_(tensor: _Tensor, a: float = 0.0, b: float = 1.0) -> _Tensor:
    """Draws uniformly between a and b."""
    return _fill("uniform_", _go.init_uniform, tensor, a=a, b=b)


def constant_(tensor: _Tensor, val: float) -> _Tensor:
    """Sets every element to val."""
    return _fill("constant_", _go.init_constant, tensor, val=val)


def zeros_(tensor: _Tensor) -> _Tensor:
    """Sets every element to 0."""
    return _fill("zeros_", _go.init_constant, tensor, val=0)


def ones_(tensor: _Tensor) -> _Tensor:
    """Sets every element to 1."""
    return _fill("ones_", _go.init_constant, tensor, val=1)


_GAINS = {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4, "linear": 1.0, "sigmoid": 1.0}
_GAINS |= {f"conv{kind}{dims}d": 1.0 for kind in ("", "_transpose") for dims in (1, 2, 3)}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """Returns the factor that keeps a signal's variance. param is the slope of "leaky_relu"."""
    op = "calculate_gain"
    if _api.text(op, "nonlinearity", nonlinearity) == "leaky_relu":
        slope = 0.01 if param is None else _api.number(op, "param", param)
        return math.sqrt(2) / math.hypot(1, slope)
    if nonlinearity not in _GAINS:
        known = ["leaky_relu", *_GAINS]
        raise ArgumentValueError(f"{op}: nonlinearity must be one of {known}, got {nonlinearity!r}")
    return _GAINS[nonlinearity]


def _require_floats(op: str, tensor: object, least_dims: int) -> None:
    if not isinstance(tensor, Tensor) or not isdtype(tensor.dtype, "real floating"):
        raise wrong_type(op, "tensor", "a tensor of floats", tensor)
    if tensor.ndim < least_dims:
        raise ArgumentValueError(
            f"{op}: tensor must have {least_dims} or more dims, got shape {tensor.shape}"
        )


def _fans(op: str, tensor: Tensor) -> dict[str, int]:
    """They are those of the global shape, however the tensor is sharded."""
    _require_floats(op, tensor, 2)
    window = math.prod(tensor.shape[2:])
    return {"fan_in": tensor.shape[1] * window, "fan_out": tensor.shape[0] * window}


def _xavier(op: str, tensor: Tensor, gain: float) -> float:
    return _api.number(op, "gain", gain) * math.sqrt(2 / max(sum(_fans(op, tensor).values()), 1))


def _kaiming(op: str, tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    fans = _fans(op, tensor)
    if _api.text(op, "mode", mode) not in fans:
        raise ArgumentValueError(f'{op}: mode must be "fan_in" or "fan_out", got {mode!r}')
    try:
        return calculate_gain(nonlinearity, a) / math.sqrt(max(fans[mode], 1))
    except Error as error:
        raise renamed(error, op, param="a") from None


def _uniform(op: str, tensor: _Tensor, std: float) -> _Tensor:
    return _fill(op, _go.init_uniform, tensor, a=-math.sqrt(3) * std, b=math.sqrt(3) * std)


def xavier_uniform_(tensor: _Tensor, gain: float = 1.0) -> _Tensor:
    """Draws uniformly, with a deviation of gain * sqrt(2 / (inputs + outputs))."""
    return _uniform("xavier_uniform_", tensor, _xavier("xavier_uniform_", tensor, gain))


def xavier_normal_(tensor: _Tensor, gain: float = 1.0) -> _Tensor:
    """Draws normally, with a deviation of gain * sqrt(2 / (inputs + outputs))."""
    op = "xavier_normal_"
    return _fill(op, _go.init_normal, tensor, mean=0, std=_xavier(op, tensor, gain))


def kaiming_uniform_(
    tensor: _Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> _Tensor:
    """Draws uniformly, with a deviation of the nonlinearity's gain over the root of a fan."""
    op = "kaiming_uniform_"
    return _uniform(op, tensor, _kaiming(op, tensor, a, mode, nonlinearity))


def kaiming_normal_(
    tensor: _Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> _Tensor:
    """Draws normally, with a deviation of the nonlinearity's gain over the root of a fan."""
    op = "kaiming_normal_"
    std = _kaiming(op, tensor, a, mode, nonlinearity)
    return _fill(op, _go.init_normal, tensor, mean=0, std=std)


@no_grad()
def trunc_normal_(
    tensor: _Tensor, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0
) -> _Tensor:
    """Draws from the part of a normal distribution that lies between a and b."""
    op = "trunc_normal_"
    _require_floats(op, tensor, 0)
    given = {"mean": mean, "std": std, "a": a, "b": b}
    mean, std, a, b = (_api.number(op, name, value) for name, value in given.items())
    if not (std > 0 and a < b):
        raise ArgumentValueError(f"{op}: std must be above 0 and a below b, got {given}")
    scale = std * math.sqrt(2)
    low, high = (math.erf((end - mean) / scale) for end in (a, b))
    if not high - low > 1e-12:
        raise ArgumentValueError(f"{op}: a and b leave nothing of the distribution, got {given}")
    shares = rand_like(tensor.detach(), dtype=float64) * (high - low) + low
    return tensor.copy_((erfinv(shares) * scale + mean).clip(a, b))


@no_grad()
def orthogonal_(tensor: _Tensor, gain: float = 1.0) -> _Tensor:
    """Draws orthonormal rows or columns, times gain. The host holds the whole matrix meanwhile."""
    _require_floats("orthogonal_", tensor, 2)
    gain, shape = (
        _api.number("orthogonal_", "gain", gain),
        (len(tensor), math.prod(tensor.shape[1:])),
    )
    q, r = np.linalg.qr(randn(sorted(shape, reverse=True), dtype=float64, device="cpu").numpy())
    q *= gain * np.sign(np.diagonal(r))
    return tensor.copy_((q if q.shape == shape else q.T).reshape(tensor.shape))


@no_grad()
def eye_(tensor: _Tensor) -> _Tensor:
    """Makes a matrix the identity."""
    _require_floats("eye_", tensor, 2)
    if tensor.ndim > 2:
        raise ArgumentValueError(f"eye_: tensor must be a matrix, got shape {tensor.shape}")
    return tensor.copy_(eye(*tensor.shape, dtype=tensor.dtype, device=tensor.device))
