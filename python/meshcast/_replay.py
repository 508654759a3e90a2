"""Lets optimizers and schedules take part in a compiled training step."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

from . import _api

# While a compiled step runs, this lists what puts Python's state back if the step fails.
undo: ContextVar[list[Callable[[], object]] | None] = ContextVar("undo", default=None)


def is_capturing() -> bool:
    """Reports whether this thread is capturing a training step."""
    return undo.get() is not None and bool(_api.call("IsCapturingStep"))


def repeat(effect: Callable[[], object]) -> None:
    """Runs a function now and, if a step is being captured, at the start of each replay."""
    if not is_capturing():
        effect()
        return

    def run(_: object) -> tuple[()]:
        effect()
        return ()

    callback = _api.callback(run)
    _api.call("RepeatInReplays", callback._word)


def on_failure(restore: Callable[[], object]) -> None:
    """Has a function run if the compiled step in progress, if there is one, fails."""
    if (steps := undo.get()) is not None:
        steps.append(restore)


def refuse(reason: str) -> None:
    """Says why the step that is being captured, if one is, cannot be replayed."""
    if undo.get() is not None:
        _api.call("RefuseStep", reason)
