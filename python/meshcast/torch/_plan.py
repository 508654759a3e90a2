"""Takes a PyTorch model's parameters to meshcast, and places them by a plan."""

from __future__ import annotations

import contextlib
import functools
import re
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

import meshcast as mc

from .. import _go, _site, dist
from .._device import Device, named_device
from .._errors import wrong_type
from .._mesh import dim_name
from .._tensor import Tensor as Value
from ..dist._plan import plan_entries
from ..nn._module import named_tensors
from . import _node
from ._experts import are_experts, route_experts
from ._host import fits, from_plain
from ._pretrained import save_pretrained
from ._storage import Form
from ._tensor import Tensor, grad_of, set_grad, users_attributes, value_of, wrapper

_Module = TypeVar("_Module", bound=nn.Module)
Plan = Mapping[str, dist.ParallelStyle]

_BY_OUTPUT, _BY_INPUT = dist.ColWiseParallel(), dist.RowWiseParallel()


def _kind(module: nn.Module) -> str:
    if isinstance(module, nn.Conv1d | nn.Conv2d):
        return "Convolution"
    if type(module).__name__ == "Conv1D" and hasattr(module, "nf"):
        # This is transformers' linear layer for GPT-2.
        return "FlippedLinear"
    if are_experts(module):
        return "Experts"
    if type(module).__name__ == "Experts":
        # A user's class that is only called so may have its experts on any axis, or in a list.
        return repr(type(module))
    kinds = [kind for kind in (nn.Linear, nn.Embedding) if isinstance(module, kind)]
    return [*kinds, type(module)][0].__name__


def own_plan(model: nn.Module) -> dict[str, dist.ParallelStyle]:
    """Reads the plans of the transformers models in a tree, less their gathers.

    Their experts are dealt out.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    plan: dict[str, dist.ParallelStyle] = {}
    for prefix, owner in modules.items():
        for pattern, style in (vars(owner).get("_tp_plan") or {}).items():
            if "colwise" in str(style) or "rowwise" in str(style):
                whole = re.escape(f"{prefix}.{pattern}".lstrip(".")).replace(r"\*", r"\d+")
                for name in filter(re.compile(whole).fullmatch, modules):
                    plan[name] = _BY_OUTPUT if "colwise" in style else _BY_INPUT
    plan = _through_adapters(plan, modules)
    plan = {name: style for name, style in plan.items() if _kind(modules[name]) in _PLANNED}
    plan = {name: plan[name] for name in _agreeing_on_ties(plan, modules)}
    plan |= {name: dist.ExpertParallel() for name, each in modules.items() if are_experts(each)}
    return {_literal(name): style for name, style in plan.items()}


_PLANNED = ("Linear", "Embedding", "FlippedLinear")


def _literal(name: str) -> str:
    return re.sub(r"([*?[\\])", r"\\\1", name)


def _through_adapters(plan: Plan, modules: Mapping[str, nn.Module]) -> dict[str, Any]:
    """Gives the style of a layer that peft has wrapped to its base, and to one LoRA factor."""
    found = {}
    for name, style in plan.items():
        if f"{name}.base_layer" not in modules:
            found[name] = style
            continue
        found[f"{name}.base_layer"] = style
        factors = f"{name}.lora_{'B' if style == _BY_OUTPUT else 'A'}"
        found |= {f"{factors}.{adapter}": style for adapter in modules.get(factors, ())}
    return found


def _agreeing_on_ties(plan: Plan, modules: Mapping[str, nn.Module]) -> list[str]:
    """Leaves out a layer whose weight an earlier one cuts another way."""
    axes: dict[int, bool] = {}

    def agrees(name: str) -> bool:
        cuts_rows = (plan[name] == _BY_OUTPUT) == (_kind(modules[name]) == "Linear")
        return axes.setdefault(id(modules[name].weight), cuts_rows) == cuts_rows

    return list(filter(agrees, plan))


def members(model: nn.Module) -> list[tuple[dict[str, Any], str, torch.Tensor]]:
    holders = [each for m in model.modules() for each in (m._parameters, m._buffers)]
    return [(each, name, t) for each in holders for name, t in each.items() if t is not None]


def stand_in(tensor: torch.Tensor) -> Value:
    """Returns a handle with the tensor's layout, on which a plan can be tried at no cost."""
    if isinstance(tensor, Tensor):
        return _go.tensor_template(value_of(tensor), "meta")
    return from_plain(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))


def placed(tensor: torch.Tensor, layout: Value | None, device: Device | None) -> Value:
    """A process copies only its own shards, so it reads no more than those of a mapped file."""
    is_plain = not isinstance(tensor, Tensor)
    value = from_plain(tensor, borrow=True) if is_plain else value_of(tensor)
    if layout is not None and layout.process_mesh is not None:
        value = dist.shard_tensor(value, layout.process_mesh, layout.placements or [])
    elif is_plain:
        value = from_plain(tensor)
    if value.device == "meta" or (device is None and not is_plain):
        return value
    return value.to_device(device or mc.get_default_device())


def in_role_of(tensor: torch.Tensor, made: Tensor) -> Tensor:
    """Gives a new tensor another's attributes, and makes it a parameter if that is one."""
    is_parameter = isinstance(tensor, nn.Parameter)
    made._store.hold(as_parameter=is_parameter)
    made.__dict__.update(users_attributes(tensor), **({"_is_param": True} if is_parameter else {}))
    return made.requires_grad_(tensor.requires_grad)


def take_over(tensor: torch.Tensor, value: Value, *, or_replace: bool = True) -> Any:
    """Returns the tensor, now on meshcast. If something holds it, that is another, or None."""
    is_parameter = isinstance(tensor, nn.Parameter)
    if isinstance(tensor, Tensor) and tensor._view is None:
        if is_parameter:
            handle = tensor._store.hold(as_parameter=True)
            if (handle.placements, handle.device) == (value.placements, value.device):
                return tensor
        tensor.data = wrapper(value, tensor._form)
        tensor._store.hold(as_parameter=is_parameter)
        return tensor
    made = in_role_of(tensor, wrapper(value, Form.of(tensor).packed()))
    grad, hooks = grad_of(tensor), (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)
    try:
        torch.utils.swap_tensors(tensor, made)
        made = tensor
    except RuntimeError:
        if not or_replace:
            return None
        if is_parameter:
            _site.warn(
                "parallelize: a graph or a view still holds some parameters, so the model gets "
                "new ones; make the optimizer after this call",
                RuntimeWarning,
            )
    set_grad(made, grad)
    with torch._C.DisableTorchFunction():
        if hooks[0]:
            made._backward_hooks = hooks[0]
        if hooks[1]:
            made._post_accumulate_grad_hooks = hooks[1]
    return made


@contextlib.contextmanager
def released(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Recurrent layers hold weak references to their weights, which would bar a take-over."""
    recurrent = [each for each in modules if isinstance(each, nn.RNNBase)]
    for layer in recurrent:
        layer._flat_weight_refs.clear()
    try:
        yield
    finally:
        for layer in recurrent:
            layer._init_flat_weights()


def convert(
    model: nn.Module, layouts: Mapping[int, Value] | None = None, device: Device | None = None
) -> None:
    """Takes each parameter and buffer to meshcast, in the layout that is listed under its id."""
    done: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    with released(model.modules()):
        for holder, name, tensor in members(model):
            if id(tensor) not in done and fits(tensor):
                value = placed(tensor, (layouts or {}).get(id(tensor)), device)
                done[id(tensor)] = tensor, take_over(tensor, value)
            holder[name] = done.get(id(tensor), (tensor, tensor))[1]
    route_experts(model.modules())
    siblings = weakref.WeakMethod(types.MethodType(nn.Module.parameters, model))
    for parameter in model.parameters():
        if isinstance(parameter, Tensor):
            parameter._siblings = siblings


@dataclass(frozen=True)
class _Move:
    """A hook that cuts or gathers the sequence."""

    name: str
    mesh: dist.ProcessMesh
    dim: str

    def __call__(self, _: nn.Module, args: tuple[Any, ...], *result: Any) -> Any:
        if result:
            return self._moved(result[0])
        return (*map(self._moved, args[:1]), *args[1:])

    def _moved(self, given: Any) -> Any:
        move = getattr(_go, self.name)
        if not isinstance(given, torch.Tensor):
            return given
        return _node.moved(lambda value: move(value, self.mesh, self.dim), given)


def parallelize(
    model: _Module,
    mesh: dist.ProcessMesh | None,
    plan: Plan | None = None,
    mesh_dim: str | int = "tp",
    device: Device | None = None,
) -> _Module:
    """Has a model run on meshcast, in place, with the parameters that the plan names sharded.

    ``plan`` is as for ``dist.parallelize``. With none, it is the model's own from transformers.
    The other parameters stay dense, as all do if ``mesh`` is None. A bad plan changes nothing.
    """
    op = "parallelize"
    if not isinstance(model, nn.Module):
        raise wrong_type(op, "model", "a torch.nn.Module", model)
    device = None if device is None else named_device(op, device)
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise wrong_type(op, name, "initialised; call the model once first", parameter)
    layouts: dict[int, Value] = {}
    hooks: Iterable[Callable[[], object]] = ()
    if mesh is not None or plan:
        layouts, hooks = _planned(model, mesh, plan, mesh_dim)  # type: ignore[arg-type]
    convert(model, layouts, device)
    for register in hooks:
        register()
    finish_placing(model)
    return model


def finish_placing(model: nn.Module) -> None:
    if dist.process_count() > 1 and hasattr(type(model), "save_pretrained"):
        # Its own would have every process write the same files.
        model.save_pretrained = functools.partial(save_pretrained, model)


def _planned(
    model: nn.Module, mesh: dist.ProcessMesh, plan: Plan | None, mesh_dim: str | int
) -> tuple[dict[int, Value], list[Callable[[], object]]]:
    """Returns each parameter's layout by its id, and what registers the plan's hooks."""
    op = "parallelize"
    dim_name(op, mesh, 0)
    if mesh_dim == "tp" and "tp" not in mesh.dim_names:
        if plan is None and (mesh.ndim > 1 or mesh.dim_names == ["dp"]):
            return {}, []
        mesh_dim = 0 if mesh.ndim == 1 else mesh_dim
    dim, entries = (
        dim_name(op, mesh, mesh_dim),
        plan_entries(op, own_plan(model) if plan is None else plan),
    )
    layouts = {id(p): stand_in(p) for p in model.parameters() if fits(p)}
    named = list(model.named_modules(remove_duplicate=False))

    def describe(name: str, module: nn.Module) -> _go.Module:
        own = [(key, layouts[id(p)]) for key, p in module._parameters.items() if id(p) in layouts]
        return _go.Module(name, _kind(module), named_tensors(own))

    duties = _go.parallelize([describe(*each) for each in named], mesh, dim, entries)
    hooks: list[Callable[[], object]] = []
    for (_, module), duty in zip(named, duties, strict=True):
        move = _Move("gather_sequence" if duty == "gather_input" else "cut_sequence", mesh, dim)
        if duty != "none":
            after = duty == "cut_product"
            register = module.register_forward_hook if after else module.register_forward_pre_hook
            hooks.append(functools.partial(register, move))
    return layouts, hooks
