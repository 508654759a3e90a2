"""Plans for PyTorch's models. The search sees stand-ins on meta, and never the model's own."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from .. import _go
from .._guards import global_random_state
from .._mesh import Placement, ProcessMesh
from .._tensor import Tensor as Value
from ..dist._batches import mapped
from ..dist._front import Front
from ..nn._module import named_tensors
from ..optim._stage import Stage
from ._draws import state_of
from ._estimate import keeping, look_at, naming_modules
from ._experts import route_experts
from ._host import fits
from ._optim import companion_of, shard_optimizer
from ._pipeline import TorchStep
from ._place import reshard, shard_tensor
from ._plan import convert, finish_placing, in_role_of, members, released, stand_in
from ._tensor import Tensor, value_of, wrapped

_recompute = functools.partial(checkpoint, use_reentrant=False)


def _on_meta(tensor: torch.Tensor) -> Tensor:
    return in_role_of(tensor, wrapped(stand_in(tensor)))


class TorchFront(Front):
    """A ``torch.nn.Module``."""

    model_type = nn.Module
    step_type = TorchStep
    optimizer_type = torch.optim.Optimizer
    pre_hooks = "_forward_pre_hooks"
    move = staticmethod(reshard)
    recompute = staticmethod(_recompute)
    shard_optimizer = staticmethod(shard_optimizer)
    is_grad_enabled = staticmethod(torch.is_grad_enabled)
    value_of = staticmethod(value_of)

    @staticmethod
    def adamw(parameters: list[torch.Tensor]) -> torch.optim.AdamW:
        return shard_optimizer(torch.optim.AdamW(parameters))

    @staticmethod
    def is_tensor(value: object) -> bool:
        return isinstance(value, torch.Tensor)

    @staticmethod
    def shard(tensor: Any, mesh: ProcessMesh, placements: list[Placement]) -> Any:
        is_live = tensor.requires_grad or isinstance(tensor, Tensor)
        return (reshard if is_live else shard_tensor)(tensor, mesh, placements)

    @staticmethod
    def grad_mode(is_on: bool) -> contextlib.AbstractContextManager[Any]:
        return torch.set_grad_enabled(is_on)

    def recording(self) -> contextlib.AbstractContextManager[Any]:
        """Go works out the gradients of what it records for itself."""
        return torch.no_grad()

    @contextlib.contextmanager
    def on_trial(self, batch: Any) -> Iterator[Any]:
        with self.afresh(), naming_modules():
            yield mapped(batch, lambda each: _on_meta(torch.as_tensor(each)))

    @contextlib.contextmanager
    def afresh(self) -> Iterator[None]:
        own, made = members(self.model), dict[int, torch.Tensor]()
        routed = route_experts(self.model.modules())
        try:
            with released(self.model.modules()):
                for holder, name, tensor in own:
                    if id(tensor) not in made:
                        made[id(tensor)] = _on_meta(tensor) if fits(tensor) else tensor
                    holder[name] = made[id(tensor)]
            yield
        finally:
            for experts in routed:
                del experts.forward
            with released(self.model.modules()):
                for holder, name, tensor in own:
                    holder[name] = tensor

    @contextlib.contextmanager
    def keeping(self, loss_fn: Callable[..., Any]) -> Iterator[Callable[[], bool]]:
        look = look_at("auto_plan", loss_fn, [self.model])

        def states() -> object:
            return global_random_state(), list(map(state_of, look.generators.values()))

        def has_changed() -> bool:
            is_rebound = any(tree.changes() for tree in look.trees.values())
            after = look.guards.look([self.model], detailed=True)
            return is_rebound or drawn != states() or bool(look.changes(after))

        drawn = states()
        with keeping(look):
            yield has_changed

    def stage_of(self, optimizer: Any) -> Stage | None:
        return None if (companion := companion_of(optimizer)) is None else companion.stage

    def place(self, plan: str) -> None:
        named = list(self.model.named_parameters())
        layouts: dict[int, Value] = {id(each): stand_in(each) for _, each in named}
        entries = named_tensors((name, layouts[id(each)]) for name, each in named)
        _go.plan_place(plan, entries, [name for name, _ in self.model.named_modules()])
        convert(self.model, layouts)
        finish_placing(self.model)

    def set_recomputed(self, module: Any, is_on: bool) -> None:
        """transformers' layers must not add to their cache twice, and see to that themselves."""
        if not any(kind.__name__ == "GradientCheckpointingLayer" for kind in type(module).__mro__):
            super().set_recomputed(module, is_on)
        elif is_on or vars(module).get("_gradient_checkpointing_func") is _recompute:
            module.gradient_checkpointing, module._gradient_checkpointing_func = is_on, _recompute
