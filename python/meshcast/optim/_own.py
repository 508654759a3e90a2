"""The state and the step of an optimizer that a user writes from ops."""

from __future__ import annotations

import contextlib
import functools
import itertools
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import _api, _go, _replay
from .._asarray import as_stored, asarray
from .._dtypes import float32, float64
from .._errors import ArgumentValueError, MissingKeyError, StateError
from .._scope import conversion_policy, no_grad
from .._spellings import astype
from .._tensor import Tensor
from ..nn._parameter import Parameter

if TYPE_CHECKING:
    from ._optimizer import Optimizer

_PLAIN = (type(None), bool, int, float, str)


def _snapshot(tensor: Tensor) -> Tensor:
    """Returns a tensor of its own with the same value, which takes no memory until a write."""
    return astype(tensor.detach(), tensor.dtype)


def _is_alike(a: Tensor, b: Tensor) -> bool:
    return (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)


def _described(value: object) -> object:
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
            (position, key, _described(value))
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


class _Rate(Tensor):
    """Stands for a float, so ``*=`` and the like make a new one."""

    def _decline(self, other: object) -> Any:
        return NotImplemented

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = _decline


def _has_live_rate(group: Mapping[str, Any]) -> bool:
    """Reports whether each replay reads the group's rate anew."""
    return isinstance(rate := group.get("lr"), numbers.Real) and not isinstance(rate, bool)


def _with_live_rate(group: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy of a group whose rate is a tensor that each replay makes anew."""
    if not _has_live_rate(group):
        return dict(group)
    dtype = float64 if any(p.dtype is float64 for p in group["params"]) else float32
    read = _api.callback(lambda _: [asarray(float(group["lr"]), dtype, device="cpu")])
    (rate := _go.step_input(read)).__class__ = _Rate
    return group | {"lr": rate}


def _options_of(group: Mapping[str, Any]) -> dict[str, object]:
    return {key: _described(value) for key, value in group.items() if key != "params"}


def fixed_options(group: Mapping[str, Any]) -> list[object]:
    """Describes the options that a compiled step takes for fixed."""
    return [*(_options_of(group) | ({"lr": None} if _has_live_rate(group) else {})).items()]


def _is_same(a: object, b: object) -> bool:
    return a is b or (isinstance(a, _PLAIN) and type(a) is type(b) and a == b)


@contextlib.contextmanager
def _captured(optimizer: Optimizer, state: State) -> Iterator[None]:
    """Has the step that is being captured keep no program that a replay would get wrong."""
    name, before = type(optimizer).__name__, state.copied()
    _replay.on_failure(functools.partial(state.restore, before))
    live = optimizer._live_groups = [_with_live_rate(group) for group in optimizer._groups]
    given = [_options_of(group) for group in live]
    with conversion_policy("auto"):
        yield
    for group, now, then in zip(optimizer._groups, live, given, strict=True):
        if changed := [key for key, value in _options_of(now).items() if value != then.get(key)]:
            _replay.refuse_use_of(f"the groups of {name} to keep {', '.join(changed)}")
            if "lr" in changed and _has_live_rate(group):
                now["lr"] = float(now["lr"])
            group.update({key: now[key] for key in changed})
    pairs = [(now, before.get(parameter, {})) for parameter, now in state.items()]
    for now, then in pairs:
        for key, value in now.items():
            if not isinstance(value, Tensor) and not (
                isinstance(value, _PLAIN) and _is_same(value, then.get(key, value))
            ):
                _replay.refuse_use_of(f"{key!r} in the state of {name}, where a tensor should be")
                return
    with no_grad():
        state.keep_tensors(before)
    for now, then in pairs:
        if now.keys() != then.keys() or not all(_is_same(now[key], then[key]) for key in now):
            _go.step_once()


def stepping(step: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a user's step."""

    @functools.wraps(step)
    def run(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        state = optimizer._own
        if state is None or optimizer._live_groups is not None:
            return step(optimizer, *args, **kwargs)
        _replay.tell_watcher(optimizer)
        _replay.repeat(lambda: optimizer._send_options(f"{type(optimizer).__name__}.step"))
        _go.optimizer_step(optimizer._optimizer)
        capture = (
            _captured(optimizer, state) if _replay.is_capturing() else contextlib.nullcontext()
        )
        if _replay.dry_run.get() is not None:
            _replay.on_failure(functools.partial(state.restore, state.copied()))
        try:
            optimizer._live_groups = optimizer._groups
            with capture:
                return step(optimizer, *args, **kwargs)
        finally:
            optimizer._live_groups = None

    return run
