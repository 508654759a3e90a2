"""Finds the tensors among the arguments of a user's function, and puts others in their places."""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from types import UnionType
from typing import Any

import numpy as np

from ._errors import ArgumentTypeError, ArgumentValueError, wrong_type
from ._tensor import Tensor, as_optional_tensor, as_tensor

ANY_ARGUMENTS = inspect.signature(lambda *args, **kwargs: None)

_MAX_DEPTH = 4
_MAX_ENTRIES = 2**17


def signature_of(op: str, name: str, function: Any) -> inspect.Signature:
    """Returns the parameters of any callable, also one that is not written in Python."""
    if not callable(function):
        raise wrong_type(op, name, "callable", function)
    if not isinstance(function, np.ufunc):
        with contextlib.suppress(TypeError, ValueError):
            return inspect.signature(function)
    return ANY_ARGUMENTS


class _Slot:
    """Stands for a tensor, so that a graph which keeps the arguments does not keep the tensor."""

    def __init__(self, index: int) -> None:
        self.index = index


class _Group:
    """A list, a tuple or a dict with a tensor somewhere inside."""

    def __init__(self, original: Any, items: dict[Any, Any]) -> None:
        self.kind, self.items = type(original), items

    def rebuild(self, values: list[Any]) -> Any:
        if issubclass(self.kind, dict):
            return dict(zip(self.items, values, strict=True))
        return getattr(self.kind, "_make", self.kind)(values)


def _filled(value: Any, tensors: Sequence[Any]) -> Any:
    # As a closure that calls itself, this would keep the tensors until the next collection.
    if isinstance(value, _Group):
        return value.rebuild([_filled(item, tensors) for item in value.items.values()])
    return tensors[value.index] if isinstance(value, _Slot) else value


class Arguments:
    """One call's arguments, with the tensors taken out in the order of the parameters.

    NumPy arrays count as tensors, and lists, tuples and dicts are searched.
    """

    def __init__(self, op: str, signature: inspect.Signature) -> None:
        self.op = op
        self.names: list[str] = []
        self._signature = signature
        self._template: dict[str, Any] = {}
        self._entries = 0

    def take(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        """Remembers a call, and returns its tensors."""
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentTypeError(f"{self.op}: {error}") from None
        bound.apply_defaults()
        found: list[Tensor] = []
        for name, value in bound.arguments.items():
            self._template[name] = self._hollow(name, value, found, _MAX_DEPTH)
        return found

    def _hollow(self, name: str, value: Any, found: list[Tensor], depth: int) -> Any:
        if isinstance(value, Tensor | np.ndarray):
            found.append(as_tensor(self.op, name, value))
            self.names.append(name)
            return _Slot(len(found) - 1)
        if not isinstance(value, list | tuple | dict):
            return value
        if not depth:
            # Such a tensor would be neither converted nor differentiated.
            if _holds_tensor(value):
                raise ArgumentValueError(
                    f"{self.op}: {name} holds a tensor more than {_MAX_DEPTH} containers deep"
                )
            return value
        if not _holds_tensor(value, Tensor | np.ndarray):
            return value
        self._entries += len(value)
        if self._entries > _MAX_ENTRIES:
            raise ArgumentValueError(
                f"{self.op}: containers with tensors may have {_MAX_ENTRIES} entries in all"
            )
        entries = value.items() if isinstance(value, dict) else enumerate(value)
        spread = getattr(self._signature.parameters.get(name), "kind", None)
        items = {
            key: self._hollow(
                str(key) if spread is inspect.Parameter.VAR_KEYWORD else f"{name}[{key!r}]",
                item,
                found,
                depth - 1,
            )
            for key, item in entries
        }
        return _Group(value, items)

    def fill(self, tensors: Sequence[Any]) -> inspect.BoundArguments:
        """Returns the call again, with other values in the places of its tensors."""
        bound = self._signature.bind_partial()
        for name, value in self._template.items():
            bound.arguments[name] = _filled(value, tensors)
        return bound

    def call(self, function: Callable[..., Any], tensors: Sequence[Any], *leading: Any) -> Any:
        """Calls a function with the leading values and then the filled arguments."""
        bound = self.fill(tensors)
        return function(*leading, *bound.args, **bound.kwargs)

    def _each_argument(self) -> Iterator[Any]:
        for name, value in self._template.items():
            kind = self._signature.parameters[name].kind
            if kind in (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD):
                items = value.items if isinstance(value, _Group) else value
                yield from items.values() if isinstance(items, dict) else items
            else:
                yield value

    def require_grad(self, tensors: Sequence[Tensor]) -> tuple[bool, ...]:
        """Returns whether each argument holds a tensor that requires a gradient."""
        return tuple(
            any(tensors[index].requires_grad for index in _indices(value))
            for value in self._each_argument()
        )

    def gradients_by_tensor(self, returned: Any) -> list[Tensor | None]:
        """Reads a backward's result that has an entry for each tensor, flat or in lists."""
        grads = list(itertools.islice(_flatten(returned), _MAX_ENTRIES + 1))
        if len(grads) != len(self.names):
            raise self._miscounted(f"each of the tensor inputs {self.names}", len(grads))
        return self._checked(grads)

    def gradients_by_argument(self, returned: Any) -> list[Tensor | None]:
        """Reads a backward's result that has an entry for each argument, shaped like it.

        Entries may be left off the end for arguments that hold no tensor.
        """
        entries = list(returned) if isinstance(returned, tuple | list) else [returned]
        values = list(self._each_argument())
        if any(_indices(value) for value in values[len(entries) :]):
            raise self._miscounted(f"each of the {len(values)} arguments", len(entries))
        pairs = enumerate(itertools.zip_longest(values, entries))
        return self._checked([g for i, pair in pairs for g in self._spread(i, *pair)])

    def _spread(self, position: int, value: Any, entry: Any) -> list[Any]:
        """Returns the part of an entry for each tensor in an argument."""
        if isinstance(value, _Slot):
            return [entry]
        if entry is None:
            return [None] * len(_indices(value))
        expected = "None, since that holds no tensor"
        if isinstance(value, _Group):
            expected = f"None or a {value.kind.__name__} like it"
            by_key = issubclass(value.kind, dict)
            if isinstance(entry, dict if by_key else list | tuple):
                parts = entry if isinstance(entry, dict) else dict(enumerate(entry))
                if parts.keys() == value.items.keys():
                    each = value.items.items()
                    return [g for key, v in each for g in self._spread(position, v, parts[key])]
        raise ArgumentValueError(
            f"{self.op}: backward's gradient of argument {position} must be {expected}, "
            f"got {type(entry).__name__}"
        )

    def _miscounted(self, what: str, count: int) -> ArgumentValueError:
        return ArgumentValueError(
            f"{self.op}: backward must return a gradient, or None, for {what}, got {count} values"
        )

    def _checked(self, grads: Sequence[Any]) -> list[Tensor | None]:
        return [
            as_optional_tensor(self.op, f"backward's gradient of {name}", grad)
            for name, grad in zip(self.names, grads, strict=True)
        ]


def _holds_tensor(container: Any, kind: type | UnionType = Tensor) -> bool:
    seen, waiting = set(), [container]
    while waiting:
        value = waiting.pop()
        if isinstance(value, kind):
            return True
        if isinstance(value, list | tuple | dict) and id(value) not in seen:
            seen.add(id(value))
            waiting.extend(value.values() if isinstance(value, dict) else value)
    return False


def _indices(value: Any) -> list[int]:
    if isinstance(value, _Group):
        return [index for item in value.items.values() for index in _indices(item)]
    return [value.index] if isinstance(value, _Slot) else []


def _flatten(value: Any, depth: int = _MAX_DEPTH + 1) -> Iterator[Any]:
    if depth and isinstance(value, list | tuple):
        for item in value:
            yield from _flatten(item, depth - 1)
    else:
        yield value
