"""Captures the step of an optimizer that a user writes from ops."""

from __future__ import annotations

import contextlib
import functools
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

from .. import _api, _go, _replay
from .._asarray import asarray
from .._dtypes import float32, float64
from .._scope import conversion_policy, no_grad
from .._tensor import Tensor
from ._own_state import State, mark_of

_PLAIN = (type(None), bool, int, float, str)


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
    return {key: mark_of(value) for key, value in group.items() if key != "params"}


def fixed_options(group: Mapping[str, Any]) -> list[object]:
    """Describes the options that a compiled step takes for fixed."""
    return [*(_options_of(group) | ({"lr": None} if _has_live_rate(group) else {})).items()]


def _is_same(a: object, b: object) -> bool:
    return a is b or (isinstance(a, _PLAIN) and type(a) is type(b) and a == b)


@contextlib.contextmanager
def captured(
    name: str, groups: list[dict[str, Any]], state: State
) -> Iterator[list[dict[str, Any]]]:
    """Gives the groups for the step to read, and keeps no program that would replay wrongly."""
    before = state.copied()
    _replay.on_failure(functools.partial(state.restore, before))
    live = [_with_live_rate(group) for group in groups]
    given = [_options_of(group) for group in live]
    with conversion_policy("auto"):
        yield live
    for group, now, then in zip(groups, live, given, strict=True):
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
