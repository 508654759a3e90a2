"""The state of an optimizer that a user writes from ops."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .. import _api, _go
from .._asarray import as_stored
from .._errors import ArgumentValueError, MissingKeyError, StateError
from .._spellings import astype
from .._tensor import Tensor
from ..nn._parameter import Parameter


def _snapshot(tensor: Tensor) -> Tensor:
    """Returns a tensor of its own with the same value, which takes no memory until a write."""
    return astype(tensor.detach(), tensor.dtype)


def _is_alike(a: Tensor, b: Tensor) -> bool:
    return (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)


def mark_of(value: object) -> object:
    """Returns what changes with an option or an entry, unless that is a tensor's elements."""
    return [value._handle] if isinstance(value, Tensor) else repr(value)


class Entries(dict[str, Any]):
    """One parameter's state. A tensor with the parameter's shape is sharded as it is put in."""

    def __init__(self, optimizer: _api.Handle, position: int, parameter: Tensor) -> None:
        self.optimizer, self.position, self.parameter = optimizer, position, parameter

    def __setitem__(self, key: str, value: Any) -> None:
        if isinstance(value, Tensor) and value is not self.get(key):
            if isinstance(value, Parameter) or value is self.parameter or value.requires_grad:
                value = _snapshot(value)
            _go.optimizer_adopt(self.optimizer, self.position, value)
        super().__setitem__(key, value)

    def setdefault(self, key: str, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def update(self, *others: Any, **entries: Any) -> None:
        for key, value in dict(*others, **entries).items():
            self[key] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class State(dict[Tensor, Any]):
    """Each parameter's entries, which start empty."""

    def __init__(self, optimizer: _api.Handle) -> None:
        self.optimizer, self.positions = optimizer, dict[Tensor, int]()

    def add(self, parameters: Iterable[Tensor]) -> None:
        self.positions |= zip(parameters, itertools.count(len(self.positions)))

    def __missing__(self, parameter: Tensor) -> Any:
        self[parameter] = {}
        return self[parameter]

    def __setitem__(self, parameter: Tensor, given: Mapping[str, Any]) -> None:
        if not isinstance(parameter, Tensor) or parameter not in self.positions:
            raise MissingKeyError("state: each key must be one of the optimizer's parameters")
        entries = Entries(self.optimizer, self.positions[parameter], parameter)
        entries.update(given)
        super().__setitem__(parameter, entries)

    def setdefault(self, parameter: Tensor, default: Any = None) -> Any:
        if parameter not in self:
            self[parameter] = default or {}
        return self[parameter]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def copied(self) -> dict[Tensor, dict[str, Any]]:
        """Returns the entries as they are now, with the live tensors."""
        return {parameter: dict(entries) for parameter, entries in self.items() if entries}

    def restore(self, before: dict[Tensor, dict[str, Any]]) -> None:
        self.clear()
        for parameter, entries in before.items():
            dict.update(self[parameter], entries)

    def by_position(self) -> dict[int, dict[str, Any]]:
        return dict(sorted((self.positions[p], entries) for p, entries in self.copied().items()))

    def marks(self) -> list[object]:
        """Describes what a compiled step depends on."""
        return [
            (position, key, mark_of(value))
            for position, entries in self.by_position().items()
            for key, value in entries.items()
        ]

    def keep_tensors(self, before: dict[Tensor, dict[str, Any]]) -> None:
        """Gives old tensors the values of those that replaced them, so a program can repeat.

        Entries that are one tensor afterwards, and only those, are one tensor now.
        """
        places: dict[int, list[tuple[Entries, str]]] = {}
        for entries in self.values():
            for key, value in entries.items():
                if isinstance(value, Tensor):
                    places.setdefault(id(value), []).append((entries, key))
        olds = {
            (id(self[parameter]), key): old
            for parameter, entries in before.items()
            for key, old in entries.items()
            if isinstance(old, Tensor)
        }
        taken = {id(e[key]) for e in self.values() for key in e if olds.get((id(e), key)) is e[key]}
        known = {id(old) for old in olds.values()}
        moves: list[tuple[list[tuple[Entries, str]], Tensor | None, Tensor]] = []
        for shared in places.values():
            new, own = shared[0][0][shared[0][1]], [olds.get((id(e), key)) for e, key in shared]
            if any(old is new for old in own):
                continue
            old = next((t for t in own if t is not None and id(t) not in taken), None)
            if old is not None and _is_alike(old, new):
                taken.add(id(old))
                moves.append((shared, old, _snapshot(new)))
            elif id(new) in known:
                moves.append((shared, None, _snapshot(new)))
        for shared, old, value in moves:
            # A view cannot be written.
            with contextlib.suppress(ArgumentValueError, StateError):
                value = value if old is None else old.copy_(value)
            for entries, key in shared:
                dict.__setitem__(entries, key, value)

    def to_fill(self, saved: Mapping[Any, Any]) -> dict[int, dict[str, Any]]:
        """Returns entries into which a checkpoint can load, given its shapes and dtypes."""
        parameters, state = list(self.positions), State(self.optimizer)
        state.add(parameters)
        for position, entries in saved.items():
            if position not in range(len(parameters)) or not isinstance(entries, dict):
                continue
            parameter = parameters[position]
            for key, value in entries.items():
                if isinstance(value, Tensor):
                    # These zeros take no memory.
                    like = parameter if value.shape == parameter.shape else value
                    value = _go.tensor_template(like, parameter.device).astype(value.dtype)
                state[parameter][key] = value
        return state.by_position()

    def load(self, op: str, given: Mapping[int, Mapping[str, Any]]) -> None:
        """Replaces everything. Tensors that fit keep their identity."""
        parameters, before, loaded = list(self.positions), self.copied(), State(self.optimizer)
        loaded.add(parameters)
        for position, entries in given.items():
            if position not in range(len(parameters)):
                raise ArgumentValueError(f"{op}: there is no parameter {position!r} for a state")
            parameter = parameters[position]
            for key, value in entries.items():
                if isinstance(value, Tensor | np.ndarray) or hasattr(value, "__dlpack__"):
                    value = _snapshot(as_stored(op, key, value)).to_device(parameter.device)
                    old = before.get(parameter, {}).get(key)
                    if isinstance(old, Tensor) and old.shape != value.shape:
                        raise ArgumentValueError(
                            f"{op}: state.{position}.{key} must have shape {old.shape}, "
                            f"got {value.shape}"
                        )
                loaded[parameter][key] = value
        self.restore(loaded.copied())
        self.keep_tensors(before)

    def follow_parameters(self) -> None:
        """Moves the tensors to where a new stage wants them."""
        for parameter, entries in self.items():
            for value in entries.values():
                if isinstance(value, Tensor):
                    _go.optimizer_adopt(self.optimizer, self.positions[parameter], value)
