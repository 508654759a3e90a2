"""Puts back the Python state that a function names, once it has run on meta."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .._guards import Guards, Survey, Uncapturable
from ..nn import Module
from ..optim import Optimizer
from ..optim._schedule import Schedule


def restorer(holder: object) -> Callable[[], None]:
    """Returns what gives an object back its attributes, and the items of its lists and dicts."""
    own = [each for each in vars(holder).values() if isinstance(each, dict | list)]
    return containers_restorer([vars(holder), *own])


def containers_restorer(containers: Iterable[Any]) -> Callable[[], None]:
    pairs: list[tuple[Any, Any]]
    pairs = [(each, each.copy() if isinstance(each, list) else dict(each)) for each in containers]

    def restore() -> None:
        for now, old in pairs:
            if isinstance(now, list):
                now[:] = old
                continue
            for key in [key for key in now if key not in old]:
                del now[key]
            for key, value in old.items():
                if key not in now or now[key] is not value:
                    now[key] = value

    return restore


def surveyed(function: Callable[..., Any], given: Iterable[object]) -> Survey | None:
    """Returns None if the function names more than can be looked at."""
    with contextlib.suppress(Uncapturable):
        return Guards(function).survey(given, detailed=True)
    return None


@contextlib.contextmanager
def keeping(function: Callable[..., Any], given: Iterable[object]) -> Iterator[Survey | None]:
    """Covers the modules, optimizers and schedules that a function names, and gives its survey."""
    survey = surveyed(function, given)
    found = survey.objects() if survey else []
    found += [each.optimizer for each in found if isinstance(each, Schedule)]
    with contextlib.ExitStack() as stack:
        for each in found:
            if isinstance(each, Module | Optimizer | Schedule):
                stack.callback(restorer(each))
            if isinstance(each, Optimizer):
                stack.callback(containers_restorer(each._groups))
                each._is_on_trial = True
        yield survey
