"""What the optimizers share."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self, TypeAlias, cast

import numpy as np

from .. import _api, _go, _replay, _site
from .._asarray import as_stored
from .._errors import ArgumentTypeError, ArgumentValueError, wrong_type
from .._scope import enable_grad, no_grad
from .._tensor import Tensor
from ..nn._module import models_with, named_tensors, note_models
from ._groups import described, follow_decay, ignored_keys, moments_of
from ._own_capture import captured, fixed_options
from ._own_state import State
from ._stage import Stage

Params: TypeAlias = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]


def _listed(op: str, params: Any) -> list[Any]:
    # A set's order differs between processes.
    if isinstance(params, Tensor | set | frozenset | Mapping) or not isinstance(params, Iterable):
        raise wrong_type(op, "params", "an ordered iterable of tensors or of dicts", params)
    return list(params)


def _as_array(key: object, value: Any) -> Any:
    # Older versions of PyTorch save a plain count.
    return np.asarray(value) if key == "step" and isinstance(value, int) else value


def _warning(name: str) -> Callable[..., Any]:
    def change(listing: _Listing, *args: Any, **kwargs: Any) -> Any:
        # This is how "+=" ends, after its write in place.
        if name != "__setitem__" or listing.get(args[0]) is not args[1]:
            _site.warn(
                "state: the optimizer does not see a change to this dict; "
                "write to its tensors in place, or call load_state_dict",
                UserWarning,
            )
        return getattr(dict, name)(listing, *args, **kwargs)

    return change


class _Listing(dict[Any, Any]):
    """A dict of the tensors that Go has, which is made anew for each reader."""

    __setitem__, __delitem__ = _warning("__setitem__"), _warning("__delitem__")
    clear, pop, update = _warning("clear"), _warning("pop"), _warning("update")
    setdefault = _warning("setdefault")

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _Groups(_replay.Watched[list[dict[str, Any]]]):
    """A user's own step may read them even while it is captured."""

    def __get__(self, holder: Any, owner: object = None) -> list[dict[str, Any]]:
        live: list[dict[str, Any]] | None = getattr(holder, "_live_groups", None)
        return super().__get__(holder, owner) if live is None else live


def _stepping(step: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a user's step."""

    @functools.wraps(step)
    def run(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        state = optimizer._own
        if state is None or optimizer._live_groups is not None:
            return step(optimizer, *args, **kwargs)
        _replay.tell_watcher(optimizer)
        _replay.repeat(lambda: optimizer._send_options(f"{type(optimizer).__name__}.step"))
        _go.optimizer_step(optimizer._optimizer)
        if _replay.dry_run.get() is not None:
            _replay.on_failure(functools.partial(state.restore, state.copied()))
        groups: contextlib.AbstractContextManager[list[dict[str, Any]]]
        if _replay.is_capturing():
            groups = captured(type(optimizer).__name__, optimizer._groups, state)
        else:
            groups = contextlib.nullcontext(optimizer._groups)
        try:
            with groups as optimizer._live_groups:
                return step(optimizer, *args, **kwargs)
        finally:
            optimizer._live_groups = None

    return run


class Optimizer:
    """The base of optimizers. To write one, define ``step`` from ops, with tensors in ``state``.

    ``param_groups`` has a dict for each group, whose options may be changed between steps. ``SGD``,
    ``Adam`` and ``AdamW`` update a 16-bit parameter through a float32 copy, its ``master_weight``.
    """

    # Go has the update and the state of these. Any other has an _own state.
    _algorithm: ClassVar[str] = ""
    _own: State | None = None
    _live_groups: list[dict[str, Any]] | None = None
    # An estimate that is in progress will put it back as it was.
    _is_on_trial = False
    param_groups = _Groups()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not cls._algorithm and "step" in vars(cls):
            cls.step = _stepping(vars(cls)["step"])  # type: ignore[method-assign]

    def __init__(self, params: Params, defaults: dict[str, Any]) -> None:
        if not self._algorithm and type(self).step is Optimizer.step:
            raise ArgumentTypeError(
                "Optimizer: make an SGD, an Adam or an AdamW, or a subclass that defines step"
            )
        if not isinstance(defaults, Mapping):
            raise wrong_type(self._name, "defaults", "a dict", defaults)
        self.defaults = defaults
        self.param_groups = []
        self._parameters: list[list[Tensor]] = []
        self._stage: Stage | None = None
        self._warned_of: set[object] = set()
        self._optimizer = _go.optimizer_new(cast(_go.Algorithm, self._algorithm.lower() or "own"))
        self._own = None if self._algorithm else State(self._optimizer)
        given = _listed(self._name, params)
        if not given:
            raise ArgumentValueError(f"{self._name}: params must not be empty")
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    @property
    def _name(self) -> str:
        return self._algorithm or type(self).__name__

    def _check(self, op: str, group: Mapping[str, Any]) -> None:
        """Raises if a group does not suit an optimizer whose update is not Go's."""

    @property
    def _groups(self) -> list[dict[str, Any]]:
        groups: list[dict[str, Any]] = vars(self)["param_groups"]
        return groups

    def _options(self, op: str, group: Mapping[str, Any]) -> _go.OptimizerOptions:
        if self._own is not None:
            self._check(op, group)
            return _go.optimizer_defaults("sgd")
        options = described(op, group, self.defaults)
        if ignored := ignored_keys(group, self.defaults, self._warned_of):
            message = f"{op}: {self._algorithm} ignores {ignored} in a group"
            _site.warn(f"{message}; its options are {list(self.defaults)}", RuntimeWarning)
            self._warned_of.update(ignored)
        return options

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds ``param_group["params"]``, with any options that differ from the defaults."""
        op = self._name
        if self._is_on_trial:
            raise ArgumentValueError(f"{op}: an estimate cannot add a group to an optimizer")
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
        group["params"] = params
        self._note_models(self._stage, params)
        _go.optimizer_add_group(self._optimizer, params, self._options(op, group))
        if self._own is not None:
            self._own.add(params)
        self._groups.append(group)
        self._parameters.append(list(params))

    def _moments(self) -> list[object]:
        """Describes what a compiled step takes for fixed: the options that decide its state."""
        if self._own is not None:
            return [*map(fixed_options, self._groups), *self._own.marks()]
        return moments_of(self._groups)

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
        if self._own is not None:
            return loss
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
        """Each parameter's live state. In an optimizer of your own, it starts as an empty dict."""
        if self._own is not None:
            if self._live_groups is None:
                _replay.refuse_use_of("an optimizer's state")
            return self._own
        by_index = self.state_dict()["state"]
        parameters = itertools.chain(*self._parameters)
        return _Listing({p: _Listing(by_index[i]) for i, p in enumerate(parameters)})

    def state_dict(self) -> dict[str, Any]:
        """Returns the live state by parameter index, and a copy of each group's options.

        Step counts and still unused moments are included. Deepcopy it for a snapshot.
        """
        _replay.refuse_use_of("an optimizer's state")
        self._send_options("state_dict")
        state: dict[int, dict[str, Any]] = {} if self._own is None else self._own.by_position()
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
            state = {
                positions.get(str(index), index): dict(entries.items())
                for index, entries in state_dict["state"].items()
            }
        except (AttributeError, LookupError, TypeError, ValueError):
            raise wrong_type(op, "state_dict", "an optimizer's state dict", state_dict) from None
        sizes = [len(indices) for indices in listed]
        if sizes != (own := [len(params) for params in self._parameters]):
            raise ArgumentValueError(f"{op}: the groups must have {own} parameters, got {sizes}")
        if self._own is None:
            self._load(op, groups, state)
        else:
            _replay.refuse_use_of("an optimizer's state")
            for group, loaded in zip(self._groups, groups, strict=True):
                self._check(op, group | loaded)
            with no_grad():
                self._own.load(op, state)
        for group, loaded in zip(self._groups, groups, strict=True):
            group.update(loaded)

    def _load(self, op: str, groups: list[dict[str, Any]], state: dict[Any, Any]) -> None:
        tensors = [
            (name := f"state.{position}.{key}", as_stored(op, name, _as_array(key, value)))
            for position, entries in state.items()
            for key, value in entries.items()
            if value is not None or key != "momentum_buffer"
        ]
        for group, loaded in zip(self._groups, groups, strict=True):
            follow_decay(self._algorithm, group, loaded)
        options = [self._options(op, group) for group in groups]
        _go.optimizer_load(self._optimizer, options, named_tensors(tensors))

    @staticmethod
    def _note_models(stage: Stage | None, parameters: Iterable[Tensor]) -> None:
        if stage is not None and stage._level == 3:
            note_models(models_with(parameters))

    def _shard(self, stage: Stage) -> None:
        self._send_options("shard_optimizer")
        self._note_models(stage, itertools.chain(*self._parameters))
        _go.optimizer_shard(self._optimizer, stage._described())
        self._stage = stage
        if self._own is not None:
            self._own.follow_parameters()

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        attributes = {k: v for k, v in vars(self).items() if k not in ("_optimizer", "_own")}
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
