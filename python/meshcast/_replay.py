"""Lets modules, hooks, optimizers and schedules take part in a compiled call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Generic, Protocol, TypeVar, cast

from . import _api, _go_core

T = TypeVar("T")


class Namer(Protocol):
    """Tells an estimate which module is running."""

    def enter(self, module: Any, first: Any) -> None: ...
    def begins(self, module: Any) -> bool: ...
    def call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...


class KnownByIdentity:
    """May be an argument or a result of a compiled call, as a module may."""


# While mc.compile runs a function, this hears of each module, optimizer and hook that it runs,
# and, as a string, of any reason not to capture it.
watcher: ContextVar[Callable[[object], None] | None] = ContextVar("watcher", default=None)
# While a compiled step runs, this lists what puts Python's state back if the step fails.
undo: ContextVar[list[Callable[[], object]] | None] = ContextVar("undo", default=None)
# During an estimate, this names the modules that run.
dry_run: ContextVar[Namer | None] = ContextVar("dry_run", default=None)


def is_capturing() -> bool:
    """Reports whether this thread is capturing a training step."""
    return undo.get() is not None and _go_core.step_is_capturing()


def repeat(effect: Callable[[], object]) -> None:
    """Runs a function now and, if a step is being captured, at the start of each replay."""
    if not is_capturing():
        effect()
        return

    def run(_: object) -> tuple[()]:
        effect()
        return ()

    _go_core.step_repeat(_api.callback(run))


def on_failure(restore: Callable[[], object]) -> None:
    """Has a function run if the compiled step in progress, if there is one, fails."""
    if (steps := undo.get()) is not None:
        steps.append(restore)


def refuse(reason: str) -> None:
    """Says why the step that is being captured, if one is, cannot be replayed."""
    if undo.get() is not None:
        _go_core.step_refuse(reason)


def tell_watcher(used: object) -> None:
    """Has the compiled function that is running, if one is, guard something that it uses."""
    if (watch := watcher.get()) is not None:
        watch(used)


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Hides from any compiled function what a block uses."""
    outer = watcher.set(None)
    try:
        yield
    finally:
        watcher.reset(outer)


def refuse_use_of(name: str) -> None:
    """Stops any capture, for inference too, from freezing state that no guard looks at."""
    tell_watcher(reason := f"the call uses {name}, which a replay would not read or set again")
    refuse(reason)


class Watched(Generic[T]):
    """An attribute whose use stops a capture, which would freeze its value."""

    def __set_name__(self, _: type, name: str) -> None:
        self.name = name

    def __get__(self, holder: object, _: object = None) -> T:
        refuse_use_of(self.name)
        return cast(T, self if holder is None else vars(holder)[self.name])

    def __set__(self, holder: object, value: T) -> None:
        refuse_use_of(self.name)
        vars(holder)[self.name] = value
