"""Checkpoints that load on any mesh."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from typing import Any, Protocol

from .. import _api, _go
from .._errors import CheckpointError, wrong_type
from .._files import PathLike
from .._paths import encoded_path
from ._state import Changes, Described


class Stateful(Protocol):
    """A module, an optimizer, a schedule, or any object of yours with these two methods."""

    def state_dict(self) -> Mapping[Any, Any]: ...

    def load_state_dict(self, state_dict: Any, /) -> object: ...


def save_state_dict(state: Mapping[Any, Any] | Stateful, path: PathLike) -> None:
    """Writes a checkpoint into a folder, where it replaces any old one whole or not at all.

    ``state`` is a nested dict of tensors, arrays, plain values, generators, modules, optimizers
    and schedules. The default generator's position is saved too. Every process must call it.
    """
    where, described = encoded_path("save_state_dict", path), Described(state)
    _go.checkpoint_save(described.root.node, where)


def load_state_dict(
    state: MutableMapping[Any, Any] | Stateful, path: PathLike, *, random_state: bool | None = None
) -> None:
    """Fills ``state`` in place, in whatever layout it has now. A failed load changes nothing.

    The default generator is restored if ``state`` takes every top-level key that holds tensors,
    or as ``random_state`` says. If nothing was saved at the path, the error is also a
    ``FileNotFoundError``. Every process must call it.
    """
    op = "load_state_dict"
    if isinstance(state, Mapping) and not isinstance(state, MutableMapping):
        raise wrong_type(op, "state", "a dict that can be changed", state)
    choice: _go.RandomChoice = "if_resuming"
    if random_state is not None:
        choice = "restored" if _api.flag(op, "random_state", random_state) else "kept"
    described = Described(state, where := encoded_path(op, path))
    loaded = _go.checkpoint_load(described.root.node, where, choice)
    changes = Changes(described.root, _go.loaded_values(loaded))
    try:
        _go.loaded_place(loaded, True)
        _load_objects(changes, where)
    except BaseException:
        _go.loaded_place(loaded, False)
        changes.undo()
        raise
    changes.write()


def _load_objects(changes: Changes, where: bytes) -> None:
    cause, problem = None, ""
    try:
        changes.load_objects()
    except Exception as error:
        cause, problem = error, f"the state refuses it: {type(error).__name__}: {error}"
    try:
        _go.checkpoint_confirm(where, problem)
    except CheckpointError as error:
        raise error from cause
