"""The capture and the micro-batch that a thread is in, as the layers below those see them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import torch

from .._tensor import Tensor as Value


class GradsWatcher(Protocol):
    """Hears what a capture does with ``.grad``. ``_grads`` has it."""

    def note_read(self, leaf: Any, /) -> None: ...
    def note_replaced(self, leaf: Any, /) -> None: ...


class Capturing(Protocol):
    """One run of a compiled function. ``_capture`` has it."""

    @property
    def grads(self) -> GradsWatcher: ...
    @property
    def draws(self) -> Any: ...
    @property
    def ops(self) -> Any: ...
    def refuse(self, reason: str) -> None: ...
    def stand_in(self, tensor: torch.Tensor) -> torch.Tensor: ...
    def decide(self, condition: Value) -> bool: ...
    def run(self, op: Any, args: Any, kwargs: Any) -> Any: ...
    def note_update(self, companion: Any) -> None: ...


class Staged(Protocol):
    """One micro-batch of a pipeline. ``_pipeline`` has it."""

    def call(
        self, call: Callable[[Any, Any, Any], Any], function: Any, args: Any, kwargs: Any
    ) -> Any: ...
    def find_or_postpone(
        self, find: Callable[[list[Value], bool], Any], leaves: list[Value], nodes: list[Any]
    ) -> Sequence[Value | None]: ...


capturing: ContextVar[Capturing | None] = ContextVar("capturing", default=None)
staged: ContextVar[Staged | None] = ContextVar("staged", default=None)
