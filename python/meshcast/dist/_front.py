"""What planning does with a model. meshcast.torch has a subclass for PyTorch's."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from .. import _go, nn, optim
from .._errors import ArgumentTypeError, wrong_type
from .._generated.dist import reshard
from .._guards import global_random_state
from .._local import recompute
from .._mesh import Placement, ProcessMesh
from .._scope import enable_grad, is_grad_enabled, no_grad
from .._tensor import Tensor, as_tensor
from ..nn._module import named_tensors
from ..optim._stage import Stage
from ._batches import mapped
from ._keeping import keeping, surveyed
from ._place import shard_tensor
from ._stage import shard_optimizer
from ._step import Step


@dataclass(frozen=True)
class Reshard:
    """A hook that moves a module's first argument."""

    front: type[Front]
    mesh: ProcessMesh
    placements: tuple[Placement, ...]

    def __call__(self, _: object, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if not args or not self.front.is_tensor(args[0]):
            return args
        return self.front.move(args[0], self.mesh, list(self.placements)), *args[1:]


@dataclass(frozen=True)
class Recomputed:
    """Stands for a module's forward."""

    front: type[Front]
    module: Any
    own: Callable[..., Any] | None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward = self.own or type(self.module).forward.__get__(self.module)
        return self.front.recompute(forward, *args, **kwargs)


class Front:
    """One of our own models."""

    model_type: Any = nn.Module
    step_type = Step
    optimizer_type: Any = optim.Optimizer
    adamw: Any = optim.AdamW
    pre_hooks = "_pre_hooks"
    move: Any = staticmethod(reshard)
    recompute: Any = staticmethod(recompute)
    is_grad_enabled: Callable[[], bool] = staticmethod(is_grad_enabled)
    shard_optimizer: Callable[[Any, Stage], Any] = staticmethod(shard_optimizer)

    def __init__(self, model: Any) -> None:
        self.model = model

    @staticmethod
    def is_tensor(value: object) -> bool:
        return isinstance(value, Tensor)

    @staticmethod
    def value_of(tensor: Any) -> Tensor:
        return as_tensor("auto_plan", "a tensor", tensor)

    @staticmethod
    def shard(tensor: Any, mesh: ProcessMesh, placements: list[Placement]) -> Any:
        is_live = isinstance(tensor, Tensor) and (tensor.requires_grad or tensor.is_dist())
        return (reshard if is_live else shard_tensor)(tensor, mesh, placements)

    @staticmethod
    def grad_mode(is_on: bool) -> contextlib.AbstractContextManager[Any]:
        return enable_grad() if is_on else no_grad()

    def recording(self) -> contextlib.AbstractContextManager[Any]:
        """The mode in which Go records the forward ops."""
        return self.grad_mode(True)

    @contextlib.contextmanager
    def on_trial(self, batch: Any) -> Iterator[Any]:
        """Gives the batch for some dry runs."""
        yield mapped(batch, self.value_of)

    def afresh(self) -> contextlib.AbstractContextManager[Any]:
        """Lets a dry run place the parameters. Go puts our own back by itself."""
        return contextlib.nullcontext()

    def place(self, plan: str) -> None:
        names = [name for name, _ in self.model.named_modules()]
        _go.plan_place(plan, named_tensors(self.model.named_parameters()), names)

    def mark(self, reshards: Mapping[str, Reshard], recomputed: list[str]) -> None:
        """Replaces what any earlier plan has put on the modules."""
        for name, module in self.model.named_modules():
            hooks = vars(module).get(self.pre_hooks, {})
            for key in [key for key, hook in hooks.items() if isinstance(hook, Reshard)]:
                del hooks[key]
            if name in reshards:
                module.register_forward_pre_hook(reshards[name])
            self.set_recomputed(module, name in recomputed)

    def set_recomputed(self, module: Any, is_on: bool) -> None:
        own = vars(module).pop("forward", None)
        own = own.own if isinstance(own, Recomputed) else own
        if is_on or own is not None:
            vars(module)["forward"] = Recomputed(type(self), module, own) if is_on else own

    @contextlib.contextmanager
    def keeping(self, loss_fn: Callable[..., Any]) -> Iterator[Callable[[], bool]]:
        """Puts Python's state back after a block, and gives what says whether it has changed."""
        drawn = global_random_state()

        def has_changed() -> bool:
            after = surveyed(loss_fn, [self.model])
            is_same = before and after and not before.changes(after)
            return not is_same or drawn != global_random_state()

        with keeping(loss_fn, [self.model]) as before:
            yield has_changed

    def stage_of(self, optimizer: Any) -> Stage | None:
        stage: Stage | None = optimizer._stage
        return stage


# Importing meshcast.torch adds its own.
FRONTS = [Front]


def front_of(op: str, model: object) -> Front:
    for front in FRONTS:
        if isinstance(model, front.model_type):
            return front(model)
    if any(kind.__module__.startswith("torch.nn.") for kind in type(model).__mro__):
        raise ArgumentTypeError(f"{op}: model is PyTorch's, so import meshcast.torch first")
    raise wrong_type(op, "model", "a Module", model)


def front_for(tensor: object) -> type[Front]:
    """A plain PyTorch tensor stays one if meshcast.torch is in use."""
    return next((front for front in FRONTS if front.is_tensor(tensor)), Front)
