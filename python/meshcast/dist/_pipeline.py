"""Cuts a model into stages."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Literal, NoReturn

from .. import _api, _go, _replay
from .._errors import ArgumentTypeError, wrong_type
from .._mesh import ProcessMesh, dim_name
from ._batches import require_bounded
from ._front import Front, front_of
from ._step import STEP

Schedule = Literal["gpipe", "1f1b", "interleaved", "zero_bubble"]


class Pipeline(_replay.KnownByIdentity):
    """A model that ``dist.pipeline`` has cut into stages."""

    _front: Front
    _handle: _api.Handle
    _summary: str

    def __init__(self) -> None:
        raise ArgumentTypeError("Pipeline: make one with dist.pipeline")

    def step(self, loss_fn: Callable[..., Any], *batch: Any) -> Any:
        """Returns ``loss_fn(*batch)``, and adds its gradients to each ``.grad``.

        The batch is cut on axis 0, and the function runs on each piece. If the pipeline is exact,
        it first runs on the whole batch, with no values for what depends on the weights.
        Under ``no_grad`` there is no backward pass. A step that fails changes no gradient.
        """
        if not callable(loss_fn):
            raise wrong_type(STEP, "loss_fn", "callable", loss_fn)
        require_bounded(STEP, batch)
        _replay.tell_watcher(self._front.model)
        return self._front.step_type(self._handle, loss_fn, batch).run()

    def __reduce__(self) -> NoReturn:
        raise ArgumentTypeError("Pipeline: copy the model, and call dist.pipeline on the copy")

    def __repr__(self) -> str:
        return f"Pipeline({self._summary})"


def _first_called(module: Any) -> Any:
    """A list of modules is never called itself."""
    kinds = {kind.__name__ for kind in type(module).__mro__}
    first = next(iter(module.children()), None)
    is_list = kinds & {"ModuleList", "ModuleDict"} and "forward" not in vars(type(module))
    return _first_called(first) if is_list and first is not None else module


def pipeline(
    model: Any,
    mesh: ProcessMesh | None,
    split_at: Iterable[str],
    *,
    mesh_dim: str | int = "pp",
    microbatches: int = 1,
    schedule: Schedule = "1f1b",
    exact: bool = True,
) -> Pipeline:
    """Cuts a model into stages, and moves each one's parameters to its part of the mesh, in place.

    ``split_at`` names the module that starts each stage after the first. With none, a step only
    accumulates gradients. Call this after ``parallelize``, and before ``shard_optimizer``.
    With ``exact``, a loss that micro-batches would change raises an error.
    A bad cut changes nothing.
    """
    op = "pipeline"
    front = front_of(op, model)
    if isinstance(split_at, str) or not isinstance(split_at, Iterable):
        raise wrong_type(op, "split_at", "a list of names", split_at)
    names = [_api.text(op, "each of split_at", name) for name in split_at]
    if not isinstance(mesh, ProcessMesh) and (names or mesh is not None):
        raise wrong_type(op, "mesh", "a ProcessMesh", mesh)
    options = _go.PipelineOptions(
        names,
        dim_name(op, mesh, mesh_dim) if names and mesh is not None else "",
        _api.text(op, "schedule", schedule),
        _api.integer(op, "microbatches", microbatches),
        _api.flag(op, "exact", exact),
    )
    made = Pipeline.__new__(Pipeline)
    made._front = front
    made._handle = front.step_type.cut(front.model, mesh, options)
    modules = dict(front.model.named_modules(remove_duplicate=False))
    for stage, name in enumerate(names, 1):
        hook = front.step_type.hook(made._handle, stage)
        _first_called(modules[name]).register_forward_pre_hook(hook)
    made._summary = f"split_at={names}, microbatches={microbatches}, schedule={schedule!r}"
    return made
