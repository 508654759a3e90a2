"""Runs a function of meshcast's tensors as one node of PyTorch's graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

import meshcast as mc

from .. import _go
from .._tensor import Tensor as Value
from .._tensor import tensor_op
from ..nn import Parameter
from ._context import staged
from ._dispatch import formed
from ._host import plainly, to_plain, twin
from ._storage import Form, Store
from ._tensor import Tensor, now, read, view_wrapper, wrapped

_Function = Callable[..., Sequence[Value | None]]
_detach = tensor_op("detach")
_NOTHING = Form((0,), (1,), torch.float32)


class _Graph(Store):
    """Has meshcast's graph in the place of a value.

    PyTorch then frees it with its saved tensors, and checkpointing drops it and makes it again.
    """

    def __init__(self, function: _Function, values: list[Any], wanted: Sequence[bool]) -> None:
        self.form, self.born = _NOTHING, now()
        pairs = zip(values, wanted, strict=True)
        inputs = [_leaf(value) if is_wanted else value for value, is_wanted in pairs]
        self.leaves = [x for x, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]
        if not _go.scope_grad():
            function = mc.enable_grad()(function)
        self.results = function(*inputs)

    @property
    def value(self) -> Value:  # type: ignore[override]
        """A hook for saved tensors may copy this one."""
        return mc.zeros((0,), device="cpu")


def _leaf(value: Value) -> Value:
    if type(value) is Parameter:
        return _go.parameter_new(value, True)
    # A twin of a view of a parameter that stage 3 has cut would be whole.
    leaf = _detach(value) if value._is_dist else twin(value)
    if not leaf._requires_grad:
        _go.set_requires_grad(leaf, True)
    return leaf


def _gradients(results: Any, leaves: Any, grads: Any, find: Any) -> tuple[Value, ...]:
    pairs = [(y, g) for y, g in zip(results, grads, strict=True) if g is not None]
    used = [(y, g) for y, g in pairs if y is not None and y.requires_grad]
    if not used:
        return (None,) * len(leaves)  # type: ignore[return-value]
    return tuple(find([y for y, _ in used], leaves, [g for _, g in used]))


def _value(tensor: torch.Tensor | None) -> Any:
    return None if tensor is None else read(tensor)


class Meshcast(torch.autograd.Function):
    """Its name shows in ``grad_fn``."""

    @staticmethod
    def forward(ctx: Any, function: _Function, forms: Any, *tensors: torch.Tensor | None) -> Any:
        graph = _Graph(function, list(map(_value, tensors)), ctx.needs_input_grad[2:])
        ctx.function, ctx.is_plain = function, [type(each) is not Tensor for each in tensors]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(view_wrapper(graph, None, _NOTHING, 0), *tensors)
        results = [None if y is None else y.detach() for y in graph.results]
        if forms is None:
            return tuple(None if y is None else wrapped(y) for y in results)
        return tuple(formed(function, results, forms))

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        wanted = ctx.needs_input_grad[2:]
        found = iter(_again(ctx, grads) if torch.is_grad_enabled() else _once(ctx, grads))
        return None, None, *(next(found) if is_wanted else None for is_wanted in wanted)


def _unpacked(saved: Any) -> Any:
    if hasattr(saved, "unpack"):
        return saved.unpack()
    # PyTorch 2.11 has only the parts.
    return saved.data if saved.unpack_hook is None else saved.unpack_hook(saved.data)


def _once(ctx: Any, grads: Any) -> list[torch.Tensor | None]:
    # The graph has the inputs' values as they were, so a later write to one is no fault.
    graph = getattr(_unpacked(ctx._raw_saved_tensors[0]), "_store", None)
    wanted = ctx.needs_input_grad[2:]
    if not isinstance(graph, _Graph):
        graph = _Graph(ctx.function, list(map(_value, ctx.saved_tensors[1:])), wanted)
    keeps = torch._C._autograd._get_current_graph_task_keep_graph()
    seeds = list(map(_value, grads))

    def find(leaves: list[Value], keeps: bool) -> tuple[Value, ...]:
        return _gradients(
            graph.results, leaves, seeds, lambda ys, xs, gs: _go.grads_unsummed(ys, xs, gs, keeps)
        )

    run = staged.get()
    if run is None or keeps:
        found: Sequence[Value | None] = find(graph.leaves, keeps)
    else:
        nodes = [node for node, _ in ctx.next_functions if node is not None]
        found = run.find_or_postpone(find, graph.leaves, nodes)
    plain = [
        is_plain for is_plain, is_wanted in zip(ctx.is_plain, wanted, strict=True) if is_wanted
    ]
    return [
        None if g is None else to_plain(g) if is_plain else wrapped(g)
        for g, is_plain in zip(found, plain, strict=True)
    ]


def _again(ctx: Any, grads: Any) -> Any:
    """Computes the gradients as a node of their own, so that they can be differentiated."""
    function, wanted, tensors = ctx.function, ctx.needs_input_grad[2:], ctx.saved_tensors[1:]

    def gradients(*values: Any) -> tuple[Value, ...]:
        inputs, seeds = values[: len(wanted)], values[len(wanted) :]
        leaves = [x for x, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]
        find = functools.partial(mc.grad, allow_unused=True, create_graph=True)
        return _gradients(function(*inputs), leaves, seeds, find)

    with plainly():
        chosen = [x for x, is_wanted in zip(tensors, wanted, strict=True) if is_wanted]
        forms = [Form.contiguous(tuple(x.shape), x.dtype) for x in chosen]
    return Meshcast.apply(gradients, forms, *tensors, *grads)


def run(function: Callable[..., Value], form: Form, *tensors: torch.Tensor | None) -> Tensor:
    """Returns the function's result. The caller has turned ``__torch_function__`` off."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return Meshcast.apply(lambda *values: [function(*values)], [form], *tensors)[0]
    return formed(function, function(*map(_value, tensors)), form)


def moved(function: Callable[[Value], Value], tensor: torch.Tensor) -> Tensor:
    """Applies a function that changes only a layout or a device."""
    with torch._C.DisableTorchFunction():
        return run(function, Form.contiguous(tuple(tensor.shape), tensor.dtype), tensor)
