"""Runs users' functions on pieces of tensors, or twice, and builds tensors from pieces."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from . import _api, _go
from ._arguments import ANY_ARGUMENTS, Arguments, signature_of
from ._asarray import from_foreign
from ._errors import ArgumentValueError, wrong_type
from ._mesh import Placement, ProcessMesh
from ._tensor import Tensor, as_tensor

if TYPE_CHECKING:
    from ._types import Ints, Placements, TensorLike

_Result = TypeVar("_Result")


def _tensors_in(container: Any) -> list[Tensor]:
    """Returns the tensors in a value, however deep in lists, tuples, dicts and dataclasses."""
    found, seen = [container], {id(container)}
    for value in found:
        items: Iterable[Any] = ()
        if isinstance(value, list | tuple | dict):
            items = value.values() if isinstance(value, dict) else value
        elif dataclasses.is_dataclass(value):
            items = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        new = {id(item): item for item in items if id(item) not in seen}
        found.extend(new.values())
        seen.update(new)
    return [value for value in found if isinstance(value, Tensor)]


def _is_own_creator(fn: Callable[..., Any]) -> bool:
    while isinstance(fn, functools.partial):
        fn = fn.func
    is_ours = inspect.isfunction(fn) and fn.__module__ == f"{__package__}._generated.main"
    return is_ours and "requires_grad" in inspect.signature(fn).parameters


def dtensor_from_fn(
    fn: Callable[..., Any], mesh: ProcessMesh, placements: Placements, /, *args: Any, **kwargs: Any
) -> Tensor:
    """Returns ``fn(*args, **kwargs)`` as a new leaf on the mesh.

    One of meshcast's own creators, such as ``mc.randn``, builds only this process's
    shards. Any other function builds the whole value first.
    """
    if not callable(fn):
        raise wrong_type("dtensor_from_fn", "fn", "callable", fn)

    def create(_: object) -> list[Tensor]:
        made = fn(*args, **kwargs)
        is_ours = isinstance(made, Tensor)
        return [made if is_ours else from_foreign("dtensor_from_fn", "the result of fn", made)]

    return _go.tensor_from_function(_api.callback(create), _is_own_creator(fn), mesh, placements)


def dtensor_from_local(
    shards: Mapping[int, TensorLike] | TensorLike,
    mesh: ProcessMesh,
    placements: Placements,
    shape: Ints | None = None,
) -> Tensor:
    """Returns the tensor whose pieces are the given dense ones. Gradients flow through it.

    ``shards`` maps ranks to pieces, and a process uses its own entries. One tensor serves
    where the process has one rank. Pieces that break the chunk rule, and replicas that
    differ, are refused. Of replicas, the one at coordinate 0 gets the gradient.
    """
    op = "dtensor_from_local"
    if not isinstance(mesh, ProcessMesh):
        raise wrong_type(op, "mesh", "a mesh", mesh)
    if not isinstance(shards, Mapping):
        piece = as_tensor(op, "shards", shards)
        ranks = list(_go.mesh_ranks_here(mesh))
        if len(ranks) > 1:
            raise ArgumentValueError(
                f"{op}: shards must be a dict by rank, since this process holds ranks {ranks}"
            )
        shards = {(ranks or mesh.process_ids)[0]: piece}
    pieces = {
        _api.integer(op, "each key of shards", rank): as_tensor(op, f"shards[{rank}]", piece)
        for rank, piece in shards.items()
    }
    listed = [_go.RankShard(rank, piece) for rank, piece in pieces.items()]
    return _go.tensor_from_local(listed, mesh, placements, shape)


def _one_for_each(name: str, given: Any) -> list[Any]:
    """Returns a list of layouts, also if given just one."""
    if isinstance(given, dict):
        return [given]
    if not isinstance(given, list | tuple) or not given:
        raise wrong_type("local_map", name, "a list with placements for each tensor", given)
    return [given] if isinstance(given[0], Placement) else list(given)


def local_map(
    fn: Callable[..., Any],
    out_placements: Sequence[Placements] | Placements,
    in_placements: Sequence[Placements | None] | Placements | None = None,
) -> Callable[..., Any]:
    """Returns a function that runs fn on each rank's dense pieces of its tensor arguments.

    ``out_placements`` says, for each result, how the ranks' pieces make a tensor.
    ``in_placements`` has, for each tensor argument, a layout to move it to first, or None.
    Pending sums are reduced first. fn must not close over a tensor that requires a
    gradient, nor draw from the default generator.
    """
    signature = signature_of("local_map", "fn", fn)
    outs = _one_for_each("out_placements", out_placements)
    ins = [] if in_placements is None else _one_for_each("in_placements", in_placements)

    @functools.wraps(fn, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        arguments = Arguments("local_map", signature)
        inputs, single = arguments.take(args, kwargs), len(outs) == 1

        def run(pieces: tuple[Tensor, ...]) -> list[Tensor]:
            nonlocal single
            returned = arguments.call(fn, pieces)
            single = not isinstance(returned, tuple | list)
            results = [returned] if single else returned
            return [as_tensor("local_map", "each result of fn", result) for result in results]

        layouts = ins
        if len(ins) == len(args) != len(inputs):
            # As in PyTorch, an argument that is no tensor may have an entry too.
            pairs = zip(ins, args, strict=True)
            layouts = [p for p, arg in pairs if p or isinstance(arg, Tensor | np.ndarray)]
        named = list(map(_go.NamedTensor, arguments.names, inputs))
        results = _go.local_map(_api.callback(run), named, layouts, outs)
        return results[0] if single else results

    return mapped


def recompute(fn: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result:
    """Returns ``fn(*args, **kwargs)``, and keeps only the arguments for backward.

    Backward runs fn again, with the same random numbers. The tensors that fn closes
    over, such as a module's parameters, get their gradients too.
    """
    if not callable(fn):
        raise wrong_type("recompute", "fn", "callable", fn)
    arguments = Arguments("recompute", ANY_ARGUMENTS)
    inputs = arguments.take(args, kwargs)
    first: list[_Result] | None = []

    def run(tensors: tuple[Tensor, ...]) -> list[Tensor]:
        returned = arguments.call(fn, tensors)
        if first is not None:
            first.append(returned)
        return _tensors_in(returned)

    _go.recompute(_api.callback(run), inputs)
    # The graph keeps run, which must not keep the graph.
    (result,), first = first or [], None
    return result
