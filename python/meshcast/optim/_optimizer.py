"""What the optimizers share."""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias, cast

import numpy as np

from .. import _api, _go, _replay, _site
from .._asarray import as_stored
from .._errors import ArgumentTypeError, ArgumentValueError, wrong_type
from .._scope import enable_grad
from .._tensor import Tensor
from ..nn._module import named_tensors
from ._groups import described, follow_decay, ignored_keys

if TYPE_CHECKING:
    from ..dist._stage import Stage

Params: TypeAlias = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]


def _listed(op: str, params: Any) -> list[Any]:
    # A set's order differs between processes.
    if isinstance(params, Tensor | set | frozenset | Mapping) or not isinstance(params, Iterable):
        raise wrong_type(op, "params", "an ordered iterable of tensors or of dicts", params)
    return list(params)


def _as_array(key: object, value: Any) -> Any:
    # Older versions of PyTorch save a plain count.
    return np.asarray(value) if key == "step" and isinstance(value, int) else value


class Optimizer:
    """The base of ``SGD``, ``Adam`` and ``AdamW``.

    ``param_groups`` has a dict for each group, whose options may be changed between steps.
    A 16-bit parameter is updated through a float32 copy, its ``master_weight``.
    """

    _algorithm: ClassVar[str] = ""
    param_groups = _replay.Watched[list[dict[str, Any]]]()

    def __init__(self, params: Params, defaults: dict[str, Any]) -> None:
        if not self._algorithm:
            raise ArgumentTypeError("Optimizer: make an SGD, an Adam or an AdamW")
        self.defaults = defaults
        self.param_groups = []
        self._parameters: list[list[Tensor]] = []
        self._stage: Stage | None = None
        self._warned_of: set[object] = set()
        self._optimizer = _go.optimizer_new(cast(_go.Algorithm, self._algorithm.lower()))
        given = _listed(self._algorithm, params)
        if not given:
            raise ArgumentValueError(f"{self._algorithm}: params must not be empty")
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    @property
    def _groups(self) -> list[dict[str, Any]]:
        groups: list[dict[str, Any]] = vars(self)["param_groups"]
        return groups

    def _options(self, op: str, group: Mapping[str, Any]) -> _go.OptimizerOptions:
        options = described(op, group, self.defaults)
        if ignored := ignored_keys(group, self.defaults, self._warned_of):
            message = f"{op}: {self._algorithm} ignores {ignored} in a group"
            _site.warn(f"{message}; its options are {list(self.defaults)}", RuntimeWarning)
            self._warned_of.update(ignored)
        return options

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds ``param_group["params"]``, with any options that differ from the defaults."""
        op = self._algorithm
        if not isinstance(param_group, dict) or "params" not in param_group:
            raise wrong_type(op, "each group", 'a dict with "params"', param_group)
        group = {**self.defaults, **param_group}
        given = group["params"]
        params = [given] if isinstance(given, Tensor) else _listed(op, given)
        if params and all(isinstance(each, tuple) and len(each) == 2 for each in params):
            group["param_names"], params = map(list, zip(*params, strict=True))
        for index, param in enumerate(params):
            if not isinstance(param, Tensor):
                raise wrong_type(op, f"params[{index}]", "a tensor", param)
        _go.optimizer_add_group(self._optimizer, params, self._options(op, group))
        self._groups.append({**group, "params": params})
        self._parameters.append(list(params))

    def _moments(self) -> list[tuple[bool, bool]]:
        """Describes the options that decide which state a step has."""
        return [(bool(group.get("momentum")), bool(group.get("amsgrad"))) for group in self._groups]

    def _send_options(self, op: str) -> None:
        options = [self._options(op, group) for group in self._groups]
        _go.optimizer_set_options(self._optimizer, options)
        for group, known in zip(self._groups, self._parameters, strict=True):
            params = group["params"]
            if len(params) != len(known) or not all(map(operator.is_, params, known)):
                raise ArgumentValueError(
                    f"{op}: a group's params must not be changed; use add_param_group"
                )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient, and returns the closure's result."""
        loss = None if closure is None else enable_grad()(closure)()
        _replay.tell_watcher(self)
        _replay.repeat(lambda: self._send_options(f"{self._algorithm}.step"))
        _go.optimizer_step(self._optimizer)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forgets the parameters' gradients, or makes them zero."""
        keep = not _api.flag("zero_grad", "set_to_none", set_to_none)
        _go.optimizer_zero_grad(self._optimizer, keep)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Has backward only accumulate. The next backward outside, clip or step reduces the sum."""
        _go.optimizer_pause_sync(self._optimizer, True)
        try:
            yield
        finally:
            _go.optimizer_pause_sync(self._optimizer, False)

    @property
    def state(self) -> dict[Tensor, dict[str, Tensor]]:
        """Each parameter's live state."""
        by_index = self.state_dict()["state"]
        return {p: by_index[i] for i, p in enumerate(itertools.chain(*self._parameters))}

    def state_dict(self) -> dict[str, Any]:
        """Returns the live state by parameter index, and a copy of each group's options.

        Step counts and still unused moments are included. Deepcopy it for a snapshot.
        """
        _replay.refuse_use_of("an optimizer's state")
        self._send_options("state_dict")
        state: dict[int, dict[str, Tensor]] = {}
        for index, key, tensor in _go.optimizer_state(self._optimizer):
            state.setdefault(index, {})[key] = tensor
        indices = itertools.count()
        groups = [{**g, "params": [next(indices) for _ in g["params"]]} for g in self._groups]
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes options, and state of any layout or PyTorch's. A failed load changes nothing."""
        op = "load_state_dict"
        try:
            groups = [dict(group) for group in state_dict["param_groups"]]
            listed = [list(group.pop("params")) for group in groups]
            positions = {str(index): i for i, index in enumerate(itertools.chain(*listed))}
            named = [
                (f"state.{positions.get(str(index), index)}.{key}", _as_array(key, value))
                for index, entries in state_dict["state"].items()
                for key, value in entries.items()
                if value is not None or key != "momentum_buffer"
            ]
        except (AttributeError, KeyError, TypeError, ValueError):
            raise wrong_type(op, "state_dict", "an optimizer's state dict", state_dict) from None
        sizes = [len(indices) for indices in listed]
        if sizes != (own := [len(params) for params in self._parameters]):
            raise ArgumentValueError(f"{op}: the groups must have {own} parameters, got {sizes}")
        tensors = [(name, as_stored(op, name, value)) for name, value in named]
        for group, loaded in zip(self._groups, groups, strict=True):
            follow_decay(self._algorithm, group, loaded)
        options = [self._options(op, group) for group in groups]
        _go.optimizer_load(self._optimizer, options, named_tensors(tensors))
        for group, loaded in zip(self._groups, groups, strict=True):
            group.update(loaded)

    def _shard(self, stage: Stage) -> None:
        self._send_options("shard_optimizer")
        _go.optimizer_shard(self._optimizer, stage._described())
        self._stage = stage

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        attributes = {name: value for name, value in vars(self).items() if name != "_optimizer"}
        return attributes, self.state_dict()

    def __setstate__(self, saved: tuple[dict[str, Any], dict[str, Any]]) -> None:
        attributes, state_dict = saved
        Optimizer.__init__(self, attributes["param_groups"], attributes["defaults"])
        if attributes["_stage"] is not None:
            self._shard(attributes["_stage"])
        self.load_state_dict(state_dict)
        vars(self).update(attributes)

    def __copy__(self) -> Self:
        """Has the same parameters, but its own state and options."""
        twin, (attributes, state_dict) = object.__new__(type(self)), self.__getstate__()
        attributes["defaults"] = dict(self.defaults)
        attributes["param_groups"] = [{**g, "params": list(g["params"])} for g in self._groups]
        attributes["_parameters"] = [list(each) for each in self._parameters]
        twin.__setstate__((attributes, state_dict))
        return twin

    def __repr__(self) -> str:
        groups = [{**group, "params": len(group["params"])} for group in self._groups]
        return f"{type(self).__name__}({groups})"
