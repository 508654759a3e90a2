"""Handles, and checks of the arguments that Python passes to ``_go``."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

from . import _c
from ._errors import ArgumentValueError, wrong_type

# The mc_kind values of meshcast.h.
KIND_DTYPE, KIND_HANDLE, KIND_REPLICATE, KIND_SHARD, KIND_PARTIAL = range(6, 11)
# The flags of mc_backward and mc_grad.
RETAIN_GRAPH, CREATE_GRAPH, ALLOW_UNUSED = 1, 2, 4


class Handle(_c.Token):
    """Owns the handle of a Go object."""

    __slots__ = ()

    def __init__(self, handle: int) -> None:
        super().__init__(KIND_HANDLE, handle)


def callback(function: Callable[[tuple[Any, ...]], Sequence[_c.TensorBase | None]]) -> Handle:
    """Returns a handle through which Go can call a function of tensors and Nones."""
    return Handle(_c.callback(function))


def integer(op: str, name: str, value: Any) -> int:
    """Checks an argument that must fit in an int64."""
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise wrong_type(op, name, "an integer", value) from None
    if not -(2**63) <= number < 2**63:
        raise ArgumentValueError(f"{op}: {name} must fit in 64 bits")
    return number


def number(op: str, name: str, value: Any) -> float:
    """Checks an argument that must be a real number."""
    if not isinstance(value, bool) and hasattr(value, "__float__"):
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            return float(value)
    raise wrong_type(op, name, "a number", value)


def flag(op: str, name: str, value: object) -> bool:
    """Checks an argument that must be a bool."""
    if not isinstance(value, bool):
        raise wrong_type(op, name, "a bool", value)
    return value


def text(op: str, name: str, value: object) -> str:
    """Checks an argument that must be a string which C can carry."""
    if not isinstance(value, str):
        raise wrong_type(op, name, "a string", value)
    if "\0" in value or (not value.isascii() and value.encode(errors="replace").decode() != value):
        raise ArgumentValueError(f"{op}: {name} must be valid text, got {value!r}")
    return value
