"""Sends one thread's calls of a module elsewhere, while other threads go on using it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

# PyTorch calls this attribute of a module, if it is set, in the place of hooks and forward.
_SLOT = "_compiled_call_impl"
_lock = threading.Lock()


class _Switch:
    def __init__(self, module: nn.Module) -> None:
        self.before = vars(module).get(_SLOT)
        self.usual = self.before or module._call_impl
        self.users, self.mine = 0, threading.local()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        target, self.mine.target = getattr(self.mine, "target", None), None
        try:
            return (target or self.usual)(*args, **kwargs)
        finally:
            self.mine.target = target


@contextlib.contextmanager
def called_through(module: nn.Module, target: Callable[..., Any]) -> Iterator[None]:
    """The target's own calls of the module are ordinary ones."""
    with _lock:
        switch = vars(module).get(_SLOT)
        if not isinstance(switch, _Switch):
            switch = vars(module)[_SLOT] = _Switch(module)
        switch.users += 1
    outer, switch.mine.target = getattr(switch.mine, "target", None), target
    try:
        yield
    finally:
        switch.mine.target = outer
        with _lock:
            switch.users -= 1
            if not switch.users:
                del vars(module)[_SLOT]
                vars(module).update({_SLOT: switch.before} if switch.before else {})
