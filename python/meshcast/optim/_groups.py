"""The options in a group of parameters."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from .. import _api, _go, _site
from .._errors import ArgumentValueError, wrong_type

_DECOUPLED = "decoupled_weight_decay"
_FLAGS = frozenset({"maximize", "nesterov", "amsgrad", _DECOUPLED})
# These change no result in PyTorch either, or belong to a schedule.
_HARMLESS = frozenset(
    {"params", "param_names", "foreach", "fused", "capturable"}
    | {"initial_lr", "max_lr", "min_lr", "swa_lr", "base_momentum", "max_momentum"}
)
# Saved groups may list these with values that turn them off.
_OF_ANY_ALGORITHM = _FLAGS | {"momentum", "dampening", "betas", "eps", "differentiable"}


def _checked(op: str, name: str, value: Any) -> Any:
    if name in _FLAGS:
        return _api.flag(op, name, value)
    if name == "betas":
        if not isinstance(value, list | tuple) or len(value) != 2:
            raise wrong_type(op, name, "a pair of numbers", value)
        return [_checked(op, f"betas[{i}]", beta) for i, beta in enumerate(value)]
    if not math.isfinite(number := _api.number(op, name, value)):
        raise ArgumentValueError(f"{op}: {name} must be finite, got {number}")
    return number


def described(op: str, group: Mapping[str, Any], names: Collection[str]) -> _go.OptimizerOptions:
    """Checks the options of a group that have these names, and lists them for Go."""
    options = {name: _checked(op, name, group.get(name)) for name in names if name != _DECOUPLED}
    options["beta1"], options["beta2"] = options.get("betas", (0, 0))
    options["decay"] = "own"
    if "betas" in names and _DECOUPLED in group:
        options["decay"] = "decoupled" if _checked(op, _DECOUPLED, group[_DECOUPLED]) else "coupled"
    return _go.OptimizerOptions(*[options.get(name, 0) for name in _go.OptimizerOptions._fields])


def moments_of(groups: Iterable[Mapping[str, Any]]) -> list[object]:
    """Describes the options that decide what state there is."""
    return [(bool(group.get("momentum")), bool(group.get("amsgrad"))) for group in groups]


def _looks_like_an_option(key: object, value: object) -> bool:
    numbers = value if isinstance(value, list | tuple) else [value]
    if not numbers or not all(hasattr(number, "__float__") for number in numbers):
        return False
    if key in _OF_ANY_ALGORITHM:
        return not all(isinstance(number, int | float) and number == 0 for number in numbers)
    return not str(key).startswith("_")


def ignored_keys(
    group: Mapping[str, Any], names: Collection[str], known: Collection[object]
) -> list[str]:
    """Lists the keys that hold numbers or flags and have no effect, apart from the known ones."""
    return [
        key
        for key, value in group.items()
        if key not in names and key not in _HARMLESS and key not in known
        if not (key == _DECOUPLED and "betas" in names) and _looks_like_an_option(key, value)
    ]


def follow_decay(algorithm: str, group: Mapping[str, Any], loaded: dict[str, Any]) -> None:
    """Settles a loaded group's kind of decay. As in PyTorch, AdamW does not give up its own."""
    if algorithm == "SGD":
        return
    own = group.get(_DECOUPLED, algorithm == "AdamW")
    saved = _checked("load_state_dict", _DECOUPLED, loaded.setdefault(_DECOUPLED, own))
    if saved != own:
        loaded[_DECOUPLED] = saved or algorithm == "AdamW"
        theirs, ours, now = ("AdamW" if on else "Adam" for on in (saved, own, loaded[_DECOUPLED]))
        _site.warn(
            f"load_state_dict: the state is {theirs}'s, but the group was {ours}'s; "
            f"its weights now decay as in {now}, with {_DECOUPLED}={loaded[_DECOUPLED]}",
            RuntimeWarning,
        )
