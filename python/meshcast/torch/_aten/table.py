"""The table from PyTorch's ops to functions of meshcast's tensors, which the other files fill."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import meshcast as mc

from ..._tensor import Tensor

Value: TypeAlias = Tensor
_Function = TypeVar("_Function", bound=Callable[..., Any])

# How a call is prepared. "promotes" casts each tensor to the result's dtype, "compares" to the
# dtype that they promote to, and "shaped by values" does not ask PyTorch for the result's form.
Kind: TypeAlias = Literal["plain", "promotes", "compares", "shaped by values"]
Dims: TypeAlias = int | Sequence[int] | None


class Entry(NamedTuple):
    function: Callable[..., Any]
    kind: Kind


class NoCounterpart(Exception):
    """The function does not cover these arguments."""


# By "name" for all of an op's overloads, or by "name.overload".
ENTRIES: dict[str, Entry] = {}


def maps(*names: str, kind: Kind = "plain") -> Callable[[_Function], _Function]:
    """Enters a function that takes an op's arguments, with our tensors and dtypes for PyTorch's.

    Its results are cast to PyTorch's dtypes, and may lack or have extra axes of length 1.
    The op's forms that write in place or take ``out=`` follow from it.
    """

    def enter(function: _Function) -> _Function:
        ENTRIES.update(dict.fromkeys(names, Entry(function, kind)))
        return function

    return enter


def require(is_sound: Value) -> None:
    """Refuses the call, so that PyTorch raises its own error, unless every element is true.

    An index is checked in the place of a read, which a capture or a meta tensor would not allow.
    """
    mc.take(mc.zeros((1,), device=is_sound.device), mc.astype(~mc.all(is_sound), mc.int64))


def axes_of(x: Value, dims: Dims) -> tuple[int, ...] | None:
    """PyTorch takes no dims for all of them, and lets a 0-d tensor have a dim 0."""
    if dims is None or not x.ndim:
        return None
    return (dims,) if isinstance(dims, int) else tuple(dims) or None


def with_an_axis(x: Value) -> Value:
    return x if x.ndim else x.reshape((1,))


def at(axis: int, ndim: int, entry: Any) -> tuple[Any, ...]:
    """Returns the index that has an entry on one axis."""
    return (*[slice(None)] * (axis % ndim), entry)
