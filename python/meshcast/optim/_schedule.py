"""What schedules share, and one that warms up and then falls."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from .. import _api, _go, _replay
from .._errors import ArgumentValueError, wrong_type
from ._optimizer import Optimizer

_OP = "WarmupCosineLR"


class Schedule:
    """Sets an optimizer's rates, step by step. A compiled step repeats that in each replay."""

    last_epoch = _replay.Watched[int]()

    def _begin(self, op: str, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise wrong_type(op, "optimizer", "an optimizer", optimizer)
        _replay.refuse("the call makes a schedule")
        self.optimizer = optimizer

    def _go_to(self, step: int) -> None:
        raise NotImplementedError

    def _members(self) -> list[Schedule]:
        return [self]

    def step(self) -> None:
        """Sets the rates for the next step."""
        _replay.repeat(self._advance)

    def _advance(self) -> None:
        for state in *map(vars, self._members()), *self.optimizer._groups:
            _replay.on_failure(functools.partial(state.update, dict(state)))
        self._go_to(vars(self)["last_epoch"] + 1)

    def get_last_lr(self) -> list[float]:
        """Returns each group's rate."""
        return [group["lr"] for group in self.optimizer.param_groups]


class WarmupCosineLR(Schedule):
    """Raises each group's rate in a line for warmup_steps, then lowers it along half a cosine.

    From total_steps on it is min_ratio of the group's ``initial_lr``, which is the rate
    that the group had when it was first scheduled. Call ``step`` after the optimizer's.
    """

    def __init__(
        self, optimizer: Optimizer, warmup_steps: int, total_steps: int, min_ratio: float = 0.0
    ) -> None:
        self._begin(_OP, optimizer)
        self._seek(0, warmup_steps, total_steps, min_ratio)

    def _seek(self, step: int, warmup_steps: int, total_steps: int, min_ratio: float) -> None:
        self._factor = _go.warmup_cosine(
            _api.integer(_OP, "last_epoch", step),
            _api.integer(_OP, "warmup_steps", warmup_steps),
            _api.integer(_OP, "total_steps", total_steps),
            _api.number(_OP, "min_ratio", min_ratio),
        )
        vars(self)["last_epoch"], self.min_ratio = step, min_ratio
        self.warmup_steps, self.total_steps = warmup_steps, total_steps
        self._set_rates()

    def _set_rates(self) -> None:
        for group in self.optimizer._groups:
            group["lr"] = group.setdefault("initial_lr", group["lr"]) * self._factor

    def _go_to(self, step: int) -> None:
        self._seek(step, self.warmup_steps, self.total_steps, self.min_ratio)

    def state_dict(self) -> dict[str, Any]:
        """Returns the schedule and its position, as plain values."""
        groups = self.optimizer.param_groups
        return {
            "last_epoch": self.last_epoch,
            "warmup_steps": self.warmup_steps,
            "total_steps": self.total_steps,
            "min_ratio": self.min_ratio,
            "base_lrs": [group.get("initial_lr", group["lr"]) for group in groups],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes a schedule and its position, and sets the rates. A failed load changes nothing."""
        op, groups, keys = "load_state_dict", self.optimizer.param_groups, list(self.state_dict())
        if not isinstance(state_dict, Mapping) or set(state_dict) != set(keys):
            raise ArgumentValueError(f"{op}: state_dict must be a dict with the keys {keys}")
        *position, given = (state_dict[key] for key in keys)
        if not isinstance(given, list | tuple) or len(given) != len(groups):
            raise ArgumentValueError(f"{op}: base_lrs must list {len(groups)} rates, got {given}")
        rates = [_api.number(op, "base_lrs", rate) for rate in given]
        self._seek(*position)
        for group, rate in zip(groups, rates, strict=True):
            group["initial_lr"] = rate
        self._set_rates()
