"""Places a model's parameters on a mesh."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from .. import _api, _go
from .._errors import wrong_type
from .._mesh import ProcessMesh, dim_name
from .._tensor import Tensor, as_tensor
from ..nn import Embedding, Linear, Module, Parameter
from ..nn._experts import Experts
from ..nn._module import named_tensors

_Module = TypeVar("_Module", bound=Module)


class ParallelStyle:
    """The base of what a plan can say about a module."""


@dataclass(frozen=True)
class ColWiseParallel(ParallelStyle):
    """Shards a Linear's output features, or an Embedding's columns."""


@dataclass(frozen=True)
class RowWiseParallel(ParallelStyle):
    """Shards a Linear's input features, or an Embedding's vocabulary."""


@dataclass(frozen=True)
class SequenceParallel(ParallelStyle):
    """Runs a norm or a dropout on shards of the sequence, which is the last axis but one.

    The plan's column-wise Linear layers then gather it, and the row-wise ones scatter it.
    """


@dataclass(frozen=True)
class ExpertParallel(ParallelStyle):
    """Shards the experts of an MoE, which need not divide among the ranks.

    Tokens that are sharded on the same mesh dim travel to their experts and back.
    """


_STYLES: dict[type, _go.Style] = {
    ColWiseParallel: "col_wise",
    RowWiseParallel: "row_wise",
    SequenceParallel: "sequence",
    ExpertParallel: "expert",
}


@dataclass(frozen=True)
class Cut:
    """Moves tensors along a mesh dim."""

    function: Callable[[Tensor, ProcessMesh, str], Tensor]
    mesh: ProcessMesh
    dim: str

    def __call__(self, value: Any) -> Any:
        if not isinstance(value, Tensor | np.ndarray):
            return value
        x = as_tensor("shard_dataloader", "each array", value)
        return self.function(x, self.mesh, self.dim)

    def first_argument(self, module: Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*map(self, args[:1]), *args[1:])


def plan_entries(op: str, plan: object) -> list[_go.PlanEntry]:
    """Checks a plan, and lists it for Go."""
    if not isinstance(plan, Mapping):
        raise wrong_type(op, "plan", "a dict from patterns to styles", plan)
    entries = []
    for pattern, style in plan.items():
        if type(style) not in _STYLES:
            expected = (
                "ColWiseParallel(), RowWiseParallel(), SequenceParallel() or ExpertParallel()"
            )
            raise wrong_type(op, f"plan[{pattern!r}]", expected, style)
        entries.append(_go.PlanEntry(_api.text(op, "each pattern", pattern), _STYLES[type(style)]))
    return entries


def plan_of(entries: Iterable[_go.PlanEntry]) -> dict[str, ParallelStyle]:
    """Returns the plan that Go listed."""
    kinds = {name: kind for kind, name in _STYLES.items()}
    return {pattern: kinds[style]() for pattern, style in entries}


def _describe(name: str, module: Module) -> _go.Module:
    kind = next(
        (kind for kind in (Linear, Embedding, Experts) if isinstance(module, kind)), type(module)
    )
    own = [*module._own_blocks(), *module.named_parameters(recurse=False, remove_duplicate=False)]
    # A user's class that is only called so may have its experts on any axis, or in a list.
    is_namesake = kind is not Experts and kind.__name__ == "Experts"
    return _go.Module(name, repr(kind) if is_namesake else kind.__name__, named_tensors(own))


def parallelize(
    module: _Module,
    mesh: ProcessMesh,
    plan: Mapping[str, ParallelStyle],
    mesh_dim: str | int = "tp",
) -> _Module:
    """Shards the parameters of the modules that the plan names, in place, and returns module.

    The plan's keys are glob patterns of dotted names, in which ``*`` also matches dots.
    Ties, and every reference to a parameter, stay good. A bad plan changes nothing.
    """
    op = "parallelize"
    if not isinstance(module, Module):
        raise wrong_type(op, "module", "a Module", module)
    cut = Cut(_go.cut_sequence, mesh, dim_name(op, mesh, mesh_dim))
    entries = plan_entries(op, plan)
    named = list(module.named_modules(remove_duplicate=False))
    duties = _go.parallelize([_describe(*entry) for entry in named], mesh, cut.dim, entries)
    moves = {"cut_input": cut, "gather_input": Cut(_go.gather_sequence, mesh, cut.dim)}
    for (_, member), duty in zip(named, duties, strict=True):
        if duty == "cut_product":
            member._place_product = cut
        elif duty != "none":
            member.register_forward_pre_hook(moves[duty].first_argument)
    return module


def shard_layer(
    module: _Module,
    mesh: ProcessMesh,
    shard_fn: Callable[[str, Module, ProcessMesh], object] | None = None,
) -> _Module:
    """Puts every parameter and buffer on the mesh, in place, and returns module.

    ``shard_fn(name, module, mesh)`` is called for each module, and may assign a placed tensor to
    a parameter: ``module.weight = dist.shard_tensor(module.weight, ...)``. The parameter takes its
    value and layout, so ties and references stay good. What is left dense is replicated.
    """
    op = "shard_layer"
    if not isinstance(module, Module):
        raise wrong_type(op, "module", "a Module", module)
    dim_name(op, mesh, 0)
    if shard_fn is not None:
        if not callable(shard_fn):
            raise wrong_type(op, "shard_fn", "callable", shard_fn)
        _run_shard_fn(module, mesh, shard_fn)
    tensors = [*module.parameters(), *module.buffers()]
    _go.tensors_replicate(tensors, mesh)
    return module


def _run_shard_fn(root: Module, mesh: ProcessMesh, shard_fn: Callable[..., object]) -> None:
    named = list(root.named_modules())
    places = [
        (f"{path}.{name}".lstrip("."), module, name, parameter)
        for path, module in named
        for name, parameter in module._members(Parameter)
    ]
    try:
        for _, module in named:
            module._placing = True
        for path, module in named:
            shard_fn(path, module, mesh)
        placed = [(path, old, vars(module).get(name)) for path, module, name, old in places]
    finally:
        for _, module in named:
            vars(module).pop("_placing", None)
        for _, module, name, old in places:
            vars(module)[name] = old
    changed = [
        (path, old, as_tensor("shard_layer", path, new))
        for path, old, new in placed
        if new is not old
    ]
    targets = named_tensors((path, old) for path, old, _ in changed)
    _go.tensors_adopt(targets, [new for _, _, new in changed])
