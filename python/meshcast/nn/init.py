"""Fills a tensor in place, without gradients. It keeps its layout."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from .. import _api, _go
from .._errors import Error, renamed, wrong_type
from .._tensor import Tensor

__all__ = ["constant_", "normal_", "ones_", "uniform_", "zeros_"]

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
