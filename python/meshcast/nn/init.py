"""Fills a tensor in place, without gradients. It keeps its layout."""

from __future__ import annotations

from typing import TypeVar

from .. import _api
from .._errors import wrong_type
from .._tensor import Tensor

__all__ = ["constant_", "normal_", "ones_", "uniform_", "zeros_"]

_Tensor = TypeVar("_Tensor", bound=Tensor)


def _fill(op: str, tensor: _Tensor, **numbers: float) -> _Tensor:
    if not isinstance(tensor, Tensor):
        raise wrong_type(op, "tensor", "a tensor", tensor)
    checked = [_api.number(op, name, value) for name, value in numbers.items()]
    _api.scoped("FillTensor", op, tensor._handle, checked[0], checked[-1])
    return tensor


def normal_(tensor: _Tensor, mean: float = 0.0, std: float = 1.0) -> _Tensor:
    """Draws from a normal distribution."""
    return _fill("normal_", tensor, mean=mean, std=std)


def uniform_(tensor: _Tensor, a: float = 0.0, b: float = 1.0) -> _Tensor:
    """Draws uniformly between a and b."""
    return _fill("uniform_", tensor, a=a, b=b)


def constant_(tensor: _Tensor, val: float) -> _Tensor:
    """Sets every element to val."""
    return _fill("constant_", tensor, val=val)


def zeros_(tensor: _Tensor) -> _Tensor:
    """Sets every element to 0."""
    return _fill("zeros_", tensor, val=0)


def ones_(tensor: _Tensor) -> _Tensor:
    """Sets every element to 1."""
    return _fill("ones_", tensor, val=1)
