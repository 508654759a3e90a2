"""Schedules of the learning rate, with PyTorch's names. Call ``step`` after the optimizer's."""

from __future__ import annotations

import bisect
import copy
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .. import _api, _replay
from .._errors import ArgumentValueError, UndefinedError, wrong_type
from ._optimizer import Optimizer
from ._schedule import Schedule

__all__ = ["CosineAnnealingLR", "LRScheduler", "LambdaLR", "LinearLR", "SequentialLR", "StepLR"]


class LRScheduler(Schedule):
    """The base of schedules. Define ``get_lr``, from ``last_epoch`` and ``base_lrs``.

    To resume, load the state dict. A ``last_epoch`` needs an ``initial_lr`` in each group.
    """

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        op = type(self).__name__
        self._begin(op, optimizer)
        groups = optimizer._groups
        if _api.integer(op, "last_epoch", last_epoch) < -1 or (
            last_epoch >= 0 and not all("initial_lr" in group for group in groups)
        ):
            raise ArgumentValueError(
                f"{op}: last_epoch must be -1, or else a step, with an initial_lr in each group"
            )
        self.base_lrs = [group.get("initial_lr", group["lr"]) for group in groups]
        self._resumed_at = last_epoch + 1
        self._go_to(last_epoch + 1)
        for group, rate in zip(groups, self.base_lrs, strict=True):
            group["initial_lr"] = rate

    def get_lr(self) -> list[float]:
        """Returns each group's rate for ``last_epoch``, while the groups have the one before."""
        raise UndefinedError(f"{type(self).__name__} must define get_lr")

    def _rates(self) -> list[float]:
        return [group["lr"] for group in self.optimizer._groups]

    def _go_to(self, step: int) -> None:
        op, groups = type(self).__name__, self.optimizer._groups
        if len(groups) != len(self.base_lrs):
            raise ArgumentValueError(f"{op}: the optimizer has gained a group since this was made")
        before, vars(self)["last_epoch"] = vars(self).get("last_epoch"), step
        try:
            # What this reads, a replay reads again.
            with _replay.unwatched():
                rates = [_api.number(op, "each rate", rate) for rate in self.get_lr()]
            pairs = list(zip(groups, rates, strict=True))
        except BaseException:
            vars(self)["last_epoch"] = before
            raise
        for group, rate in pairs:
            group["lr"] = rate

    def _settings(self) -> dict[str, Any]:
        unsaved = "optimizer", "last_epoch", "lr_lambdas", "_resumed_at", "_schedulers"
        return {key: copy.copy(value) for key, value in vars(self).items() if key not in unsaved}

    def state_dict(self) -> dict[str, Any]:
        """Returns the schedule, its position and the groups' rates, as plain values."""
        return self._settings() | {"last_epoch": self.last_epoch, "_last_lr": self.get_last_lr()}

    def _checked(self, state_dict: Mapping[str, Any]) -> dict[str, Any]:
        op, keys, count = "load_state_dict", list(self.state_dict()), len(self.base_lrs)
        if not isinstance(state_dict, Mapping) or not all(key in state_dict for key in keys):
            raise ArgumentValueError(f"{op}: state_dict must be a dict with the keys {keys}")
        loaded = {key: state_dict[key] for key in keys}
        _api.integer(op, "last_epoch", loaded["last_epoch"])
        for key in "base_lrs", "_last_lr":
            if not isinstance(loaded[key], list | tuple) or len(loaded[key]) != count:
                raise ArgumentValueError(f"{op}: {key} must list {count} rates, got {loaded[key]}")
            loaded[key] = [_api.number(op, key, rate) for rate in loaded[key]]
        return loaded

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes a schedule and its position, and sets the rates. A failed load changes nothing."""
        self._take(self._checked(state_dict))

    def _take(self, loaded: dict[str, Any]) -> None:
        rates = zip(loaded.pop("_last_lr"), loaded["base_lrs"], strict=True)
        for group, (rate, initial) in zip(self.optimizer.param_groups, rates, strict=True):
            group.update(lr=rate, initial_lr=initial)
        vars(self).update(loaded, _resumed_at=0)


def _positive(op: str, name: str, value: int) -> int:
    if _api.integer(op, name, value) < 1:
        raise ArgumentValueError(f"{op}: {name} must be at least 1, got {value}")
    return value


class LambdaLR(LRScheduler):
    """Multiplies each group's first rate by a function of the step. The function is not saved."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        self._begin("LambdaLR", optimizer)
        count = len(optimizer._groups)
        functions = list(lr_lambda) if isinstance(lr_lambda, Sequence) else [lr_lambda] * count
        if len(functions) != count or not all(map(callable, functions)):
            raise wrong_type("LambdaLR", "lr_lambda", f"a function or {count} of them", lr_lambda)
        self.lr_lambdas = functions
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """Returns each group's rate for ``last_epoch``."""
        pairs = zip(self.base_lrs, self.lr_lambdas, strict=True)
        return [rate * factor(self.last_epoch) for rate, factor in pairs]


class StepLR(LRScheduler):
    """Multiplies the rates by gamma after every step_size steps."""

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.step_size = _positive("StepLR", "step_size", step_size)
        self.gamma = _api.number("StepLR", "gamma", gamma)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        """Returns each group's rate for ``last_epoch``."""
        falls = self.last_epoch > 0 and self.last_epoch % self.step_size == 0
        return [rate * self.gamma if falls else rate for rate in self._rates()]


class LinearLR(LRScheduler):
    """Multiplies the rates by a factor that goes in a line from one to another in total_iters."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        op = "LinearLR"
        self.start_factor = _api.number(op, "start_factor", start_factor)
        self.end_factor = _api.number(op, "end_factor", end_factor)
        if not (0 < start_factor <= 1 and 0 <= end_factor <= 1):
            raise ArgumentValueError(
                f"{op}: start_factor must be in (0, 1] and end_factor in [0, 1], "
                f"got {start_factor} and {end_factor}"
            )
        if _api.integer(op, "total_iters", total_iters) < 0:
            raise ArgumentValueError(f"{op}: total_iters must not be negative, got {total_iters}")
        self.total_iters = total_iters
        super().__init__(optimizer, last_epoch)

    def _factor_at(self, step: int) -> float:
        share = min(step, self.total_iters) / max(self.total_iters, 1)
        return self.start_factor + (self.end_factor - self.start_factor) * share

    def get_lr(self) -> list[float]:
        """Returns each group's rate for ``last_epoch``."""
        step = self.last_epoch
        if step and (step > self.total_iters or step == self._resumed_at):
            return self._rates()
        change = self._factor_at(step) / (self._factor_at(step - 1) if step else 1)
        return [rate * change for rate in self._rates()]


class CosineAnnealingLR(LRScheduler):
    """Lowers the rates to eta_min along half a cosine in T_max steps, and then raises them."""

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        self.T_max = _positive("CosineAnnealingLR", "T_max", T_max)
        self.eta_min = _api.number("CosineAnnealingLR", "eta_min", eta_min)
        super().__init__(optimizer, last_epoch)

    def _share(self, step: int) -> float:
        return (1 + math.cos(math.pi * step / self.T_max)) / 2

    def get_lr(self) -> list[float]:
        """Returns each group's rate for ``last_epoch``."""
        step, least = self.last_epoch, self.eta_min
        if step == 0:
            return self._rates()
        if step == self._resumed_at:
            return [least + (base - least) * self._share(step) for base in self.base_lrs]
        if (step - 1 - self.T_max) % (2 * self.T_max) == 0:
            pairs = zip(self._rates(), self.base_lrs, strict=True)
            return [rate + (base - least) * self._share(step) for rate, base in pairs]
        change = self._share(step) / self._share(step - 1)
        return [least + (rate - least) * change for rate in self._rates()]


class SequentialLR(LRScheduler):
    """Follows each schedule from one milestone to the next. Each starts from the first rates."""

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Sequence[LRScheduler],
        milestones: Sequence[int],
        last_epoch: int = -1,
    ) -> None:
        op = "SequentialLR"
        self._begin(op, optimizer)
        if not isinstance(schedulers, Sequence) or not all(
            isinstance(each, LRScheduler) and each.optimizer is optimizer for each in schedulers
        ):
            raise wrong_type(op, "schedulers", "a list of the optimizer's schedules", schedulers)
        if not isinstance(milestones, Sequence) or len(milestones) != len(schedulers) - 1:
            raise ArgumentValueError(f"{op}: there must be one milestone fewer than schedulers")
        steps = [0, *(_api.integer(op, "each milestone", step) for step in milestones)]
        if any(a > b for a, b in itertools.pairwise(steps)):
            raise ArgumentValueError(f"{op}: milestones must not fall, got {steps[1:]}")
        self._schedulers, self._milestones = list(schedulers), steps[1:]
        super().__init__(optimizer)
        for step in range(1, _api.integer(op, "last_epoch", last_epoch) + 2):
            self._go_to(step)

    def _members(self) -> list[Schedule]:
        return [self, *(member for each in self._schedulers for member in each._members())]

    def get_lr(self) -> list[float]:
        """Steps the schedule whose turn it is, and returns its rates."""
        turn = bisect.bisect_right(self._milestones, self.last_epoch)
        step = self.last_epoch - [0, *self._milestones][turn]
        if step == 0:
            for group, rate in zip(self.optimizer._groups, self.base_lrs, strict=True):
                group["lr"] = rate
        self._schedulers[turn]._go_to(step)
        return self._rates()

    def state_dict(self) -> dict[str, Any]:
        """Returns the schedules, their positions and the groups' rates, as plain values."""
        parts = [each.state_dict() for each in self._schedulers]
        return super().state_dict() | {"_schedulers": parts}

    def _checked(self, state_dict: Mapping[str, Any]) -> dict[str, Any]:
        loaded, count = super()._checked(state_dict), len(self._schedulers)
        if [len(loaded["_schedulers"]), len(loaded["_milestones"])] != [count, count - 1]:
            raise ArgumentValueError(f"load_state_dict: there must be {count} schedules")
        parts = zip(self._schedulers, loaded["_schedulers"], strict=True)
        return loaded | {"_schedulers": [each._checked(part) for each, part in parts]}

    def _take(self, loaded: dict[str, Any]) -> None:
        for each, part in zip(self._schedulers, loaded.pop("_schedulers"), strict=True):
            each._take(part)
        super()._take(loaded)
