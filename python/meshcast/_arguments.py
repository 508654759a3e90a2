"""Finds the tensors among the arguments of a user's function, and puts others in their places."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ._asarray import as_optional_tensor, as_tensor
from ._errors import ArgumentTypeError, ArgumentValueError
from ._tensor import Tensor

_MAX_DEPTH = 4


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


class Arguments:
    """One call's arguments, with the tensors taken out in the order of the parameters.

    NumPy arrays count as tensors, and lists, tuples and dicts are searched.
    """

    def __init__(self, op: str, signature: inspect.Signature) -> None:
        self.op = op
        self.names: list[str] = []
        self._signature = signature
        self._template: dict[str, Any] = {}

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
        if not depth or not isinstance(value, list | tuple | dict):
            return value
        before = len(found)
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
        return _Group(value, items) if len(found) > before else value

    def fill(self, tensors: Sequence[Any]) -> inspect.BoundArguments:
        """Returns the call again, with other values in the places of its tensors."""

        def filled(value: Any) -> Any:
            if isinstance(value, _Group):
                return value.rebuild([filled(item) for item in value.items.values()])
            return tensors[value.index] if isinstance(value, _Slot) else value

        bound = self._signature.bind_partial()
        bound.arguments.update((name, filled(value)) for name, value in self._template.items())
        return bound

    def call(self, function: Callable[..., Any], tensors: Sequence[Any], *leading: Any) -> Any:
        """Calls a function with the leading values and then the filled arguments."""
        bound = self.fill(tensors)
        return function(*leading, *bound.args, **bound.kwargs)

    def _each_argument(self) -> Iterator[tuple[str, Any]]:
        for name, value in self._template.items():
            kind = self._signature.parameters[name].kind
            if kind in (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD):
                items = value.items if isinstance(value, _Group) else value
                each = items.values() if isinstance(items, dict) else items
                yield from ((name, item) for item in each)
            else:
                yield name, value

    def gradients(self, returned: Any) -> list[Tensor | None]:
        """Reads what a backward returned: an entry for each argument, or for each tensor."""
        entries = list(returned) if isinstance(returned, tuple | list) else [returned]
        values = [value for _, value in self._each_argument()]
        holders = [value for value in values if isinstance(value, _Slot | _Group)]
        # As in PyTorch, entries for the last arguments may be missing if those hold no tensor.
        needed = max(
            (i + 1 for i, v in enumerate(values) if isinstance(v, _Slot | _Group)), default=0
        )
        if needed <= len(entries) and all(entry is None for entry in entries[len(values) :]):
            pairs = list(zip(values, entries, strict=False))
        elif len(entries) == len(holders):
            pairs = list(zip(holders, entries, strict=True))
        else:
            pairs = [(_Slot(index), entry) for index, entry in enumerate(entries)]
        grads: dict[int, Any] = {}
        fits = all(_spread(value, entry, grads) for value, entry in pairs)
        if not fits or len(grads) != len(self.names):
            if len(entries) != len(self.names):
                raise ArgumentValueError(
                    f"{self.op}: backward must return a gradient, or None, for each of the "
                    f"tensor inputs {self.names}, got {len(entries)} values"
                )
            grads = dict(enumerate(entries))
        return [
            as_optional_tensor(self.op, f"backward's gradient of {name}", grads[index])
            for index, name in enumerate(self.names)
        ]


def _spread(value: Any, entry: Any, grads: dict[int, Any]) -> bool:
    """Gives each tensor in an argument its part of the entry, and returns whether that fits."""
    if isinstance(value, _Slot):
        grads[value.index] = entry
        return True
    if not isinstance(value, _Group) or entry is None:
        inner = value.items.values() if isinstance(value, _Group) else ()
        return entry is None and all(_spread(item, None, grads) for item in inner)
    if not isinstance(entry, list | tuple | dict) or len(entry) != len(value.items):
        return False
    parts = entry if isinstance(entry, dict) else dict(zip(value.items, entry, strict=True))
    return all(_spread(item, parts.get(key), grads) for key, item in value.items.items())
