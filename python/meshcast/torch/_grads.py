"""What a captured step does with ``.grad``, which PyTorch keeps, and Go never sees."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import torch

from .. import _api, _go
from .._tensor import Tensor as Value
from ._host import twin
from ._tensor import Tensor, grad_of, set_grad, value_of, wrapper

_ZERO_GRAD = {
    inspect.unwrap(kind.zero_grad).__code__ for kind in (torch.optim.Optimizer, torch.nn.Module)
}


class Change(NamedTuple):
    """What becomes of a leaf's gradient."""

    leaf: Tensor
    kind: Literal["dropped", "written", "replaced"]
    is_placed: bool = False


class Effects(NamedTuple):
    """What a replay must find, and do."""

    # The leaves whose gradients must look as they did, and how that was.
    read: list[Tensor]
    look: object
    # Those whose gradients go before anything can fail.
    freed: list[Tensor]
    changes: list[Change]

    def hold(self) -> bool:
        return look_at(self.read) == self.look

    def apply(self, values: Iterator[Value]) -> None:
        for leaf, kind, is_placed in self.changes:
            if kind == "written":
                grad = leaf.grad
                assert isinstance(grad, Tensor)
                grad._store.write(next(values))
                continue
            new = None if kind == "dropped" else wrapper(next(values), leaf._form)
            if new is not None and is_placed:
                new._store.hold()
            set_grad(leaf, new)


def look_at(leaves: Sequence[Tensor]) -> object:
    grads = [leaf.grad for leaf in leaves]
    present = [value_of(grad) for grad in grads if grad is not None]
    return [grad is None for grad in grads], present and _go.tensors_metadata_digest(present)


class Grads:
    """Follows the gradients of some leaves through a capture, which leaves the old ones alone."""

    def __init__(self, leaves: Sequence[Tensor]) -> None:
        self.leaves = {id(leaf): leaf for leaf in leaves}
        self.first = {id(leaf): leaf.grad for leaf in leaves}
        self._owners = {id(self.first[id(leaf)]): leaf for leaf in leaves}
        self._read: set[int] = set()
        # Whether each was cleared before any value was looked at.
        self._cleared: dict[int, bool] = {}
        self._fed: dict[int, Tensor] = {}
        self.has_branched = False
        self.is_unknown = False

    def note_read(self, leaf: Tensor) -> None:
        caller = sys._getframe(2)
        # zero_grad looks only to save a write, so a step that starts with it depends on nothing.
        if caller.f_code in _ZERO_GRAD and caller.f_locals["set_to_none"]:
            self.note_replaced(leaf)
        elif id(leaf) not in self._cleared:
            self._read.add(id(leaf))
        self.is_unknown |= id(leaf) not in self.leaves and grad_of(leaf) is not None

    def note_replaced(self, leaf: Tensor) -> None:
        key = id(leaf)
        is_untouched = key in self.first and grad_of(leaf) is self.first[key]
        if is_untouched and key not in self._read and key not in self._fed:
            self._cleared.setdefault(key, not self.has_branched)

    def stand_in(self, grad: torch.Tensor) -> Tensor | None:
        """Makes an input of a gradient that was there before the call."""
        if (leaf := self._owners.get(id(grad))) is None:
            return None
        first = [grad]

        def current(_: object) -> list[Value]:
            return [twin(value_of(first.pop() if first else grad_of(leaf)))]

        self._cleared.pop(id(leaf), None)
        fed = self._fed[id(leaf)] = wrapper(_go.step_input(_api.callback(current)), leaf._form)
        fed._store.hold()
        return fed

    def undo(self) -> None:
        for key, leaf in self.leaves.items():
            set_grad(leaf, self.first[key])

    def finish(self) -> tuple[list[Change], list[Value]]:
        """Returns what changed, and the new values."""
        changes, values = [], []
        for key, leaf in self.leaves.items():
            now, fed = grad_of(leaf), self._fed.get(key)
            if now is None and (self.first[key] is not None or key in self._cleared):
                changes.append(Change(leaf, "dropped"))
            elif now is not None and now is not self.first[key]:
                is_placed = isinstance(now, Tensor) and now._store.is_held
                changes.append(Change(leaf, "replaced", is_placed))
                values.append(twin(value_of(now)))
            elif fed is not None and fed._store.version:
                changes.append(Change(leaf, "written"))
                values.append(twin(value_of(fed)))
        return changes, values

    def effects(self, changes: list[Change]) -> Effects:
        """Puts the old gradients back first, since the effects begin from those."""
        self.undo()
        read = [leaf for key, leaf in self.leaves.items() if key not in self._cleared]
        freed = [self.leaves[key] for key, is_early in self._cleared.items() if is_early]
        return Effects(read, look_at(read), freed, changes)
