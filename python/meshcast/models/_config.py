"""Checks the settings of a config.json."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from .. import nn
from .._errors import CheckpointError, wrong_type

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu_new": lambda: nn.GELU("tanh"),
    "gelu_pytorch_tanh": lambda: nn.GELU("tanh"),
    "relu": nn.ReLU,
}


class Config:
    """A setting that is absent has the default that the transformers library gives it."""

    def __init__(self, op: str, model_type: str, settings: object) -> None:
        if not isinstance(settings, Mapping):
            raise wrong_type(op, "config", "a dict", settings)
        self.op, self.settings = op, settings
        self.require(model_type=model_type, add_cross_attention=False)
        for name in "pruned_heads", "quantization_config":
            self._get(name, None, "absent", lambda value: not value)

    def _get(self, name: str, default: Any, expected: str, is_good: Callable[[Any], bool]) -> Any:
        if not is_good(value := self.settings.get(name, default)):
            raise CheckpointError(
                f"{self.op}: the config's {name} is {value!r}, which is not supported; "
                f"it must be {expected}"
            )
        return value

    def require(self, **only: object) -> None:
        """Refuses the settings that would change the model into one that is not built here."""
        for name, supported in only.items():
            self._get(name, supported, repr(supported), [supported].__contains__)

    def size(self, name: str, default: int) -> int:
        return int(self._get(name, default, "a positive integer", _is_size))

    def heads(self, name: str, width: int) -> int:
        expected = f"an integer that divides the width, {width}"
        return int(self._get(name, 12, expected, lambda n: _is_size(n) and width % n == 0))

    def number(self, name: str, default: float, most: float = math.inf) -> float:
        def is_good(value: Any) -> bool:
            return type(value) in (int, float) and 0 <= value <= most

        return float(self._get(name, default, f"a number from 0 to {most}", is_good))

    def rate(self, name: str) -> float:
        return self.number(name, 0.1, most=1)

    def flag(self, name: str, default: bool) -> bool:
        return bool(self._get(name, default, "true or false", lambda value: type(value) is bool))

    def activation(self, name: str, default: str) -> Callable[[], nn.Module]:
        names = list(_ACTIVATIONS)
        return _ACTIVATIONS[self._get(name, default, f"one of {names}", names.__contains__)]


def _is_size(value: object) -> bool:
    return type(value) is int and value > 0
