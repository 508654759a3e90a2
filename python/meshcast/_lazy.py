"""Imports a part of the package when one of its names is first used."""

from __future__ import annotations

import atexit
import importlib
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from ._foreign import missing_function


def defer(
    scope: dict[str, Any], modules: Sequence[str], names: Mapping[str, Sequence[str]]
) -> None:
    """Gives the package some of its modules, and the names that are listed under others."""
    homes = {name: module for module, own in names.items() for name in own}

    def load(name: str) -> Any:
        if name in modules:
            return importlib.import_module(f".{name}", __package__)
        if name not in homes:
            missing_function(name)
        scope[name] = getattr(importlib.import_module(f".{homes[name]}", __package__), name)
        return scope[name]

    def load_all() -> None:
        for name in (*modules, *homes):
            if name not in scope:
                load(name)

    def load_at_exit() -> None:
        # Code that an import runs would make Python forget that it must die of the signal.
        if not isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            load_all()

    scope.update(__getattr__=load, __dir__=lambda: sorted({*scope, *modules, *homes}))
    # An import binds ops, which a forked child cannot ask Go to do.
    os.register_at_fork(before=load_all)
    # Nothing can be imported once Python is finalising, and a __del__ may want any name then.
    atexit.register(load_at_exit)
