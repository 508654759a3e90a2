"""Estimates of PyTorch's steps. Go puts our tensors back, and this puts back the rest."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from .. import _go, _replay
from .._errors import ArgumentValueError, wrong_type
from .._guards import Uncapturable
from ..dist._cluster import Cluster, described
from ..dist._estimate import Estimate, Names, as_it_repeats, dry_run
from ..dist._keeping import containers_restorer, restorer
from ._guards import Look, TorchGuards
from ._optim import companion_of
from ._storage import estimate_began
from ._tensor import Tensor, grad_of, now, set_grad, unobserved, value_of


@contextlib.contextmanager
def naming_modules() -> Iterator[None]:
    """Tells this thread's dry runs which module is running."""

    def enter(module: torch.nn.Module, args: tuple[Any, ...]) -> None:
        if (names := _replay.dry_run.get()) is not None:
            names.enter(module, value_of(args[0]) if args and type(args[0]) is Tensor else None)

    def leave(*_: object) -> None:
        if _replay.dry_run.get() is not None:
            _go.estimate_leave()

    with contextlib.ExitStack() as stack:
        stack.enter_context(register_module_forward_pre_hook(enter))
        stack.enter_context(register_module_forward_hook(leave, always_call=True))
        stack.callback(estimate_began.reset, estimate_began.set(now()))
        yield


def _keep_optimizer(stack: contextlib.ExitStack, optimizer: torch.optim.Optimizer) -> None:
    if (companion := companion_of(optimizer)) is not None:
        companion.follow()
        stack.callback(containers_restorer([vars(companion)]))
    entries = [*optimizer.state.values(), *optimizer.param_groups]
    stack.callback(containers_restorer([vars(optimizer), optimizer.state, *entries]))
    # A plain count or rate is written in place.
    for table in entries:
        table.update({k: v.clone() for k, v in table.items() if type(v) is torch.Tensor})


@contextlib.contextmanager
def keeping(look: Look) -> Iterator[None]:
    """Puts back what the look has met, after a block."""
    with contextlib.ExitStack() as stack, torch.random.fork_rng(devices=[]):
        for tensor in look.theirs.values():
            if tensor.is_leaf:
                stack.callback(setattr, tensor, "requires_grad", tensor.requires_grad)
                stack.callback(set_grad, tensor, grad := grad_of(tensor))
                if grad is not None:
                    set_grad(tensor, grad.detach().clone())
            if type(tensor) is not Tensor and not tensor.requires_grad:
                stack.callback(_put_back, tensor, tensor.clone())
        for module in (module for tree in look.trees.values() for module in tree.modules):
            stack.callback(restorer(module))
        for optimizer in look.optimizers.values():
            _keep_optimizer(stack, optimizer)
        for schedule in look.schedules.values():
            stack.callback(schedule.load_state_dict, copy.deepcopy(schedule.state_dict()))
        for generator in look.generators.values():
            stack.callback(generator.set_state, generator.get_state())
        yield


def _put_back(tensor: torch.Tensor, old: torch.Tensor) -> None:
    if not tensor.is_meta and not torch.equal(tensor, old):
        tensor.data.copy_(old)


def look_at(op: str, function: Callable[..., Any], given: Iterable[object]) -> Look:
    try:
        return TorchGuards(function).look(given, detailed=True)
    except Uncapturable as reason:
        raise ArgumentValueError(f"{op}: the call's state cannot be kept, as {reason}") from None


def estimate(step: Callable[..., Any], *args: Any, cluster: Cluster | None = None) -> Estimate:
    """Is ``dist.estimate`` for a function of PyTorch's tensors, whose models are parallelized."""
    op = "estimate"
    if not callable(step):
        raise wrong_type(op, "step", "callable", step)
    look = look_at(op, step, args)
    with unobserved():
        if any(type(t) is not Tensor and t.requires_grad for t in look.theirs.values()):
            raise ArgumentValueError(f"{op}: a parameter is plain; call parallelize on its model")
    if look.caches:
        raise ArgumentValueError(f"{op}: the step uses a cache, which it would change")
    text = described(op, cluster)
    with keeping(look), naming_modules():
        return Estimate._of(dry_run(lambda: as_it_repeats(step, args), text, Names()))
