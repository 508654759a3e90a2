"""Gives a PyTorch optimizer one of ours, which shards its work and may do its update."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from .. import _go, _replay
from .._dtypes import float32
from .._errors import ArgumentValueError, wrong_type
from .._tensor import Tensor as Value
from ..optim._groups import described, moments_of
from ..optim._stage import Stage
from ._context import capturing
from ._host import from_plain, plainly, twin
from ._models import note_models_of
from ._place import on_default_device
from ._plan import take_over
from ._storage import Form, Step
from ._tensor import (
    Tensor,
    grad_of,
    read,
    set_grad,
    unobserved,
    unplaced_grad,
    view_wrapper,
    wrapped,
)

_Optimizer = TypeVar("_Optimizer", bound=torch.optim.Optimizer)

_ADAM = ("lr", "betas", "eps", "weight_decay", "amsgrad", "maximize", "decoupled_weight_decay")
_SGD = ("lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize")
_RULES = {
    torch.optim.SGD: ("sgd", _SGD),
    torch.optim.Adam: ("adam", _ADAM),
    torch.optim.AdamW: ("adamw", _ADAM),
}


def has_counterpart(optimizer: torch.optim.Optimizer) -> bool:
    """Reports whether our update is this optimizer's. That of a subclass may not be."""
    return type(optimizer) in _RULES and not optimizer.defaults.get("differentiable")


def companion_of(optimizer: torch.optim.Optimizer) -> Companion | None:
    return vars(optimizer).get("_meshcast")


def _number(option: Any) -> Any:
    if isinstance(option, list | tuple):
        return tuple(map(_number, option))
    return option.item() if isinstance(option, torch.Tensor) else option


def _same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


class Companion:
    """Once SGD, Adam or AdamW has one, its ``state`` shows our optimizer's live tensors."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        # PyTorch's optimizer holds this, and nothing here may keep that alive.
        self.optimizer = weakref.proxy(optimizer)
        self.updates = has_counterpart(optimizer)
        self.algorithm, self.names = _RULES[type(optimizer)] if self.updates else ("own", ())
        self.stage: Stage | None = None
        self.parameters: list[Tensor] = []
        self._handles: list[Value] = []
        self._shown: list[object] = []
        self._stepped: set[int] = set()
        self._has_news = False
        self._moments = moments_of(optimizer.param_groups)
        # Each parameter's bucket, and the positions whose gradients are still whole.
        self._buckets: tuple[int, ...] = ()
        self._waiting: frozenset[int] = frozenset()
        self._hooks: list[Any] = []
        self._accumulators: list[Any] = []
        self._loading: dict[str, Any] = {}
        self.follow()
        optimizer._meshcast = self
        if self.updates:
            # The step asks this for each group's tensors, after its closure and its hooks.
            optimizer._init_group = self._update
            optimizer.register_load_state_dict_pre_hook(self._before_their_load)
            optimizer.register_load_state_dict_post_hook(self._after_their_load)
        else:
            optimizer.register_step_pre_hook(self._before_their_step)
            optimizer.register_step_post_hook(self._after_their_step)

    def options(self) -> list[_go.OptimizerOptions]:
        if not self.updates:
            return [_go.optimizer_defaults("sgd") for _ in self.optimizer.param_groups]
        groups = self.optimizer.param_groups
        numbers = [{name: _number(group[name]) for name in self.names} for group in groups]
        return [described("step", group, self.names) for group in numbers]

    def _state_now(self) -> list[object]:
        shown = [each for entries in self.optimizer.state.values() for each in entries.values()]
        return [*shown, *(getattr(each, "_store", None) for each in shown)]

    def follow(self) -> bool:
        """Catches up with loaded state, and with new parameters, of which it reports any."""
        parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        handles = list(map(_handle_of, parameters))
        is_new = not _same(handles, self._handles)
        if is_new:
            self._start(parameters, handles)
        if self.updates and (is_new or not _same(self._state_now(), self._shown)):
            self._take_state()
        return is_new

    def _start(self, parameters: list[Tensor], handles: list[Value]) -> None:
        ours, supply = _go.optimizer_new(cast(_go.Algorithm, self.algorithm)), iter(handles)
        for group, options in zip(self.optimizer.param_groups, self.options(), strict=True):
            _go.optimizer_add_group(ours, [next(supply) for _ in group["params"]], options)
        if self.stage is not None:
            _shard(ours, self.stage, parameters, handles)
        self.ours, self.parameters, self._handles = ours, parameters, handles
        self._watch_parameters()

    def shard(self, stage: Stage) -> None:
        self.follow()
        _go.optimizer_set_options(self.ours, self.options())
        _shard(self.ours, stage, self.parameters, self._handles)
        self.stage = stage
        self._watch_parameters()
        if not self.updates:
            self._after_their_step()

    def _watch_parameters(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._accumulators, self._waiting = [], frozenset()
        if self.stage is None:
            for parameter in self.parameters:
                if parameter._siblings() is None:
                    parameter._siblings = weakref.WeakMethod(self._listed)
            return
        me, self._buckets = weakref.ref(self), _go.optimizer_buckets(self.ours)
        for position, parameter in enumerate(self.parameters):
            parameter._companion = me
            if self.stage._level > 1 and parameter.requires_grad:
                arrival = _Arrival(me, position)
                # A node keeps its hooks only while something holds it.
                self._accumulators.append(node := _accumulator_of(parameter))
                self._hooks.append(node.register_prehook(arrival.before))
                self._hooks.append(parameter.register_post_accumulate_grad_hook(arrival.after))

    def _listed(self) -> list[Tensor]:
        return self.parameters

    def _take_state(self) -> None:
        state, named = self.optimizer.state, []
        self._stepped = {i for i, p in enumerate(self.parameters) if state.get(p)}
        for i in sorted(self._stepped):
            for key, tensor in state[self.parameters[i]].items():
                if tensor is not None:
                    named.append(_go.NamedTensor(f"state.{i}.{key}", read(torch.as_tensor(tensor))))
        _go.optimizer_load(self.ours, self.options(), named)
        self._has_news = True
        self.show_state()

    def show_state(self) -> None:
        """Lists our state in the optimizer's, for the parameters that have taken a step."""
        if not self._has_news:
            return
        state = self.optimizer.state
        for i, key, handle in _go.optimizer_state(self.ours) if self._stepped else ():
            if i in self._stepped and (key, self.algorithm) != ("step", "sgd"):
                state[self.parameters[i]][key] = _live(handle, is_count=key == "step")
        self._shown, self._has_news = self._state_now(), False

    def _before_their_load(self, _: object, saved: dict[str, Any]) -> None:
        self._loading = saved

    def _after_their_load(self, optimizer: torch.optim.Optimizer) -> None:
        """PyTorch has rounded the float32 state of each 16-bit parameter to 16 bits."""
        saved, self._loading = self._loading, {}
        for old, group in zip(saved["param_groups"], optimizer.param_groups, strict=True):
            for position, parameter in zip(old["params"], group["params"], strict=True):
                entries = saved["state"].get(position, {}) if parameter.element_size() == 2 else {}
                for key, tensor in entries.items():
                    if getattr(tensor, "dtype", None) is torch.float32:
                        optimizer.state[parameter][key] = tensor.clone()

    def layout_of_state(self) -> dict[int, Value]:
        """Returns, by position, a tensor that is cut as each parameter's state is."""
        found = _go.optimizer_state(self.ours) if self.updates else ()
        return {i: handle for i, key, handle in found if key != "step"}

    # Gradients

    def note_arrival(self, position: int) -> None:
        """From stage 2, a bucket goes when it is full, or when unused parameters hold up two."""
        self._waiting |= {position}
        bucket = self._buckets[position]
        others = (i for i, each in enumerate(self._buckets) if each == bucket)
        with unobserved():
            is_full = all(
                i in self._waiting or not self.parameters[i].requires_grad for i in others
            )
        if is_full or len({self._buckets[i] for i in self._waiting}) > 2:
            self.reduce_grads()

    def reduce_grads(self) -> None:
        """Sums the gradients that are as backward left them, and cuts them as the state is."""
        self._waiting = frozenset()
        grads = list(map(unplaced_grad, self.parameters))
        _go.optimizer_take_grads(self.ours, [g if g is None else read(g) for g in grads])
        for parameter, grad, handle in zip(self.parameters, grads, self._handles, strict=True):
            if grad is not None:
                grad._store.keep(twin(cast(Value, handle.grad)))
                if (earlier := grad.__dict__.pop("_earlier", None)) is not None:
                    with torch.no_grad():
                        set_grad(parameter, earlier.add_(grad))
        _go.optimizer_zero_grad(self.ours, False)

    def reduce_if_set_aside(self) -> None:
        """Runs when backward ends, so that no old gradient stays aside."""
        if any(hasattr(grad_of(self.parameters[i]), "_earlier") for i in self._waiting):
            self.reduce_grads()

    # Steps

    def _update(self, group: dict[str, Any], *_: object) -> bool:
        """Does the whole step, and leaves PyTorch's lists empty, so that it has nothing to do."""
        if group is not self.optimizer.param_groups[0]:
            return False
        if (capture := capturing.get()) is None:
            self.follow()
        else:
            capture.note_update(self)
        grads = self._unscaled([p.grad for p in self.parameters])
        grads = [g if g is None or type(g) is Tensor else g.to_dense() for g in grads]
        moments = moments_of(self.optimizer.param_groups)
        try:
            _replay.repeat(self._send_options)
            _go.optimizer_take_grads(self.ours, [g if g is None else read(g) for g in grads])
            _go.optimizer_step(self.ours)
        finally:
            _go.optimizer_zero_grad(self.ours, False)
        stepped = {i for i, grad in enumerate(grads) if grad is not None}
        self._has_news |= not stepped <= self._stepped or moments != self._moments
        self._stepped, self._moments = self._stepped | stepped, moments
        if capture is None:
            self.finish_step()
        else:
            self.show_state()
        return False

    def _send_options(self) -> None:
        with torch._C.DisableTorchFunction():
            _go.optimizer_set_options(self.ours, self.options())

    def _unscaled(self, grads: list[Any]) -> list[Any]:
        """A GradScaler leaves its work to an optimizer that was made with ``fused=True``."""
        scale, overflowed = (getattr(self.optimizer, n, None) for n in ("grad_scale", "found_inf"))
        if overflowed is not None and overflowed.item():
            return [None] * len(grads)
        return grads if scale is None else [g if g is None else g.div_(scale) for g in grads]

    def finish_step(self) -> None:
        """Tells PyTorch of the writes, so that it refuses a graph that saved the old weights."""
        stepped = [self.parameters[i] for i in self._stepped]
        with plainly():
            torch.autograd.graph.increment_version(stepped)
        for parameter in stepped:
            parameter._store.changed()
        self.show_state()

    def _before_their_step(self, *_: object) -> None:
        self.follow()
        self.reduce_grads()

    def _after_their_step(self, *_: object) -> None:
        for position, parameter in enumerate(self.parameters):
            for tensor in self.optimizer.state.get(parameter, {}).values():
                if isinstance(tensor, Tensor) and tensor._view is None:
                    _go.optimizer_adopt(self.ours, position, tensor._store.hold())


class _Arrival:
    """The hooks around the adding of one parameter's gradient.

    To add a pending sum to a gradient that has been cut would take a collective of its own.
    So the old one is set aside, and ``reduce_grads`` adds the new one to it.
    """

    def __init__(self, companion: Callable[[], Companion | None], position: int) -> None:
        self.companion, self.position = companion, position
        self.earlier: Tensor | None = None

    def before(self, grads: tuple[torch.Tensor | None, ...]) -> None:
        if (companion := self.companion()) is None:
            return
        parameter, self.earlier = companion.parameters[self.position], None
        if hasattr(grad_of(parameter), "_earlier"):
            companion.reduce_grads()
        old = grad_of(parameter)
        is_cut = type(old) is Tensor and old._store.is_held and old._view is None
        # A hook of the user's would see the new gradient alone.
        with unobserved():
            is_watched = len(parameter._post_accumulate_grad_hooks) > 1
        if is_cut and type(grads[0]) is Tensor and not is_watched and not torch.is_grad_enabled():
            self.earlier = cast(Tensor, old)
            set_grad(parameter, None)

    def after(self, parameter: Tensor) -> None:
        if (companion := self.companion()) is None:
            return
        earlier, self.earlier = self.earlier, None
        if earlier is not None and (grad := unplaced_grad(parameter)) is not None:
            grad._earlier = earlier
            torch.autograd.Variable._execution_engine.queue_callback(companion.reduce_if_set_aside)
        elif earlier is not None:
            set_grad(parameter, earlier.add_(grad_of(parameter)))
        companion.note_arrival(self.position)


class _Passing(torch.autograd.Function):
    """Gives a parameter a node, and runs no op on it."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor) -> torch.Tensor:
        with plainly():
            return torch.empty(0, dtype=torch.float32, device="cpu")


def _accumulator_of(parameter: Tensor) -> Any:
    with torch.inference_mode(False), torch.enable_grad(), unobserved():
        return _Passing.apply(parameter).grad_fn.next_functions[0][0]


def _shard(ours: Any, stage: Stage, parameters: list[Tensor], handles: list[Value]) -> None:
    if stage._level == 3:
        note_models_of(dict(zip(map(id, parameters), handles, strict=True)))
    _go.optimizer_shard(ours, stage._described())


def _handle_of(parameter: torch.Tensor) -> Value:
    if not isinstance(parameter, Tensor):
        value = on_default_device(from_plain(parameter))
        if take_over(parameter, value, or_replace=False) is None:
            raise ArgumentValueError(
                "a graph or a view still holds a plain parameter of the optimizer, so it cannot "
                "move to meshcast; call parallelize on its model before you run that"
            )
    elif parameter._view is not None:
        parameter.data = wrapped(read(parameter))
    return parameter._store.hold(as_parameter=True)


def _live(handle: Value, *, is_count: bool) -> Tensor:
    tensor = wrapped(handle)
    tensor._store.keep(handle)
    if not is_count:
        return tensor
    # PyTorch counts steps in a float.
    as_float = Step(None, lambda n: n.astype(float32), lambda n: n.astype(handle.dtype))
    return view_wrapper(tensor._store, as_float, Form((), (), torch.float32), 0)


def shard_optimizer(optimizer: _Optimizer, stage: Stage | None = None) -> _Optimizer:
    """Has a PyTorch optimizer follow a stage, in place, and returns it.

    SGD, Adam and AdamW then take their steps with our kernels, with or without a stage.
    """
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise wrong_type("shard_optimizer", "optimizer", "a torch.optim.Optimizer", optimizer)
    if not isinstance(stage, Stage | None):
        raise wrong_type("shard_optimizer", "stage", "a ShardingStage1, 2 or 3, or None", stage)
    if stage is not None or has_counterpart(optimizer):
        companion = companion_of(optimizer) or Companion(optimizer)
        if stage is not None:
            companion.shard(stage)
    return optimizer
