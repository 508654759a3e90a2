"""Takes the arguments and the results of a compiled call apart, and puts them together again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ._guards import MAX_DEPTH, MAX_ITEMS, PLAIN, Uncapturable, describe_plain
from ._replay import KnownByIdentity
from ._tensor import Tensor, as_tensor
from .nn import KVCache, Module
from .optim import Optimizer
from .optim._schedule import Schedule

Rebuild = Callable[[Iterator[Tensor]], Any]


class Parts:
    """The tensors and caches inside nested values, and text that describes the rest."""

    def __init__(self, role: str) -> None:
        self.role = role
        self.tensors: list[Tensor] = []
        self.caches: list[KVCache] = []
        # The modules, optimizers, schedules and pipelines, which a program knows by identity.
        self.objects: list[object] = []
        self.text: list[str] = []
        self.arrays: list[tuple[np.ndarray[Any, Any], Tensor]] = []
        # Each container that was made again: the original, its copy, and what that held.
        self.copies: list[tuple[Any, Any, list[object]]] = []

    def take(self, value: Any, depth: int = 0) -> Rebuild:
        """Returns what makes the value again around other tensors."""
        if depth > MAX_DEPTH or len(self.text) > MAX_ITEMS:
            raise Uncapturable(f"{self.role} nests too deeply or is too long")
        kind = type(value)
        self.text.append(kind.__qualname__ if not isinstance(value, Tensor) else "tensor")
        if isinstance(value, Tensor) or (kind is np.ndarray and self.role == "an argument"):
            self.tensors.append(as_tensor("compile", self.role, value))
            if kind is np.ndarray:
                self.arrays.append((value, self.tensors[-1]))
            return next
        if kind in (list, tuple) or (isinstance(value, tuple) and hasattr(kind, "_make")):
            items = self._take_all(value, depth)
            make = getattr(kind, "_make", kind)
            return self._noting(value, lambda tensors: make([each(tensors) for each in items]))
        is_record = hasattr(kind, "__dataclass_fields__") and hasattr(value, "__dict__")
        if kind is dict or (is_record and not isinstance(value, dict)):
            entries = vars(value) if is_record else value
            keys, items = self._take_all(entries, depth), self._take_all(entries.values(), depth)
            pairs = list(zip(keys, items, strict=True))
            return self._noting(value, functools.partial(_rebuild_mapping, kind, pairs))
        if isinstance(value, PLAIN):
            self.text.append(describe_plain(value))
        elif isinstance(value, KVCache) and self.role == "an argument":
            self.caches.append(value)
        elif isinstance(value, Module | Optimizer | Schedule | KnownByIdentity):
            self.objects.append(value)
            if self.role != "an argument":
                self.text.append(str(id(value)))
        else:
            raise Uncapturable(f"{self.role} is a {kind.__name__}, which a replay cannot follow")
        return lambda _: value

    def _noting(self, original: object, rebuild: Rebuild) -> Rebuild:
        if self.role != "an argument" or isinstance(original, tuple):
            return rebuild
        copies = self.copies

        def noting(tensors: Iterator[Tensor]) -> Any:
            copy = rebuild(tensors)
            copies.append((original, copy, _contents(copy)))
            return copy

        return noting

    def changed_copies(self) -> list[tuple[Any, Any]]:
        """Returns each original whose copy has been changed, with that copy."""
        return [
            (original, copy)
            for original, copy, held in self.copies
            if list(map(id, held)) != list(map(id, _contents(copy)))
        ]

    def pass_writes_on(self, aliases: tuple[Tensor, ...]) -> None:
        """Gives the caller's containers what was written to their copies."""
        own = {id(copy): original for original, copy, _ in self.copies}
        own |= zip(map(id, aliases), self.tensors, strict=True)
        for original, copy in self.changed_copies():
            if isinstance(copy, list):
                original[:] = [own.get(id(item), item) for item in copy]
            else:
                _entries(original).clear()
                _entries(original).update({k: own.get(id(v), v) for k, v in _entries(copy).items()})

    def array_bytes(self) -> list[bytes]:
        """Returns what the NumPy arguments hold, as their tensors hold it."""
        return [a.astype(a.dtype.newbyteorder("="), copy=False).tobytes() for a, _ in self.arrays]

    def pass_array_writes_on(self, before: list[bytes]) -> bool:
        """Gives NumPy arguments what was written to their tensors. Reports whether anything was."""
        pairs = zip(self.arrays, before, strict=True)
        written = [(a, t) for (a, t), old in pairs if t.numpy().tobytes() != old]
        for array, tensor in written:
            array[...] = tensor.numpy()
        return bool(written)

    def _take_all(self, values: Any, depth: int) -> list[Rebuild]:
        self.text.append(str(len(values)))
        return [self.take(value, depth + 1) for value in values]


def _entries(container: object) -> dict[Any, Any]:
    return container if isinstance(container, dict) else vars(container)


def _contents(container: object) -> list[object]:
    if isinstance(container, list):
        return list(container)
    return [*_entries(container), *_entries(container).values()]


def _rebuild_mapping(
    kind: type, entries: list[tuple[Rebuild, Rebuild]], tensors: Iterator[Tensor]
) -> Any:
    keys = [key(tensors) for key, _ in entries]
    mapping = dict(zip(keys, [item(tensors) for _, item in entries], strict=True))
    if kind is dict:
        return mapping
    instance: object = object.__new__(kind)
    vars(instance).update(mapping)
    return instance
