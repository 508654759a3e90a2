"""Plans that Go chooses, and their use on a model."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Self, TypeVar

import numpy as np

from .. import _api, _go
from .._asarray import asarray
from .._errors import ArgumentTypeError, ArgumentValueError, wrong_type
from .._files import PathLike
from .._mesh import Placement, ProcessMesh, described_mesh, described_placement
from .._paths import encoded_path
from .._tensor import Tensor
from ..nn._module import named_tensors
from ..optim._stage import Stage
from ._batches import mapped, require_bounded, tensors_in
from ._cluster import Cluster, described
from ._estimate import Estimate, Names, dry_run, undone
from ._front import Front, Reshard, front_for, front_of
from ._pipeline import Pipeline
from ._pipeline import pipeline as cut
from ._stage import ShardingStage1, ShardingStage2, ShardingStage3

_Optimizer = TypeVar("_Optimizer")
_STAGES = {1: ShardingStage1, 2: ShardingStage2, 3: ShardingStage3}


def _placements(layout: _go.PlanLayout) -> list[Placement]:
    return list(map(described_placement, layout.placements))


class Plan:
    """How a model, its batches and its optimizer lie on a mesh. ``auto_plan`` makes one."""

    _planned: _go.Planned
    _contents: _go.PlanContents
    # The pipeline of the model that it was last applied to.
    _pipe: Pipeline | None = None

    def __init__(self) -> None:
        raise ArgumentTypeError("Plan: call dist.auto_plan or Plan.load to get one")

    @classmethod
    def _of(cls, text: str, estimate: str = "") -> Self:
        made = cls.__new__(cls)
        made._planned, made._contents = _go.Planned(text, estimate), _go.plan_describe(text)
        return made

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Reads what ``save`` wrote, and a person may have edited. It has no estimate."""
        return cls._of(_go.plan_load(encoded_path("Plan.load", path)))

    @property
    def mesh(self) -> ProcessMesh:
        """The mesh that all lies on."""
        return self._mesh

    @functools.cached_property
    def _mesh(self) -> ProcessMesh:
        return described_mesh(self._contents.mesh)

    @property
    def placements(self) -> dict[str, list[Placement]]:
        """Those of each parameter, by name. Stage 3 cuts them further."""
        return {each.name: _placements(each) for each in self._contents.parameters}

    @property
    def stage(self) -> int:
        """The optimizer's stage along the first mesh dim that is not a pipeline's, or 0."""
        return self._contents.stage

    @property
    def recompute(self) -> list[str]:
        """The names of the modules that backward runs again."""
        return list(self._contents.recompute)

    @property
    def reshards(self) -> dict[str, list[Placement]]:
        """The placements that a module's first argument is given, by the module's name."""
        return {each.name: _placements(each) for each in self._contents.reshards}

    @property
    def split_at(self) -> list[str]:
        """The modules that start a pipeline's later stages, which lie along the dim ``"pp"``."""
        return list(self._pipeline.split_at)

    @property
    def microbatches(self) -> int:
        """How many pieces ``step`` cuts a batch into."""
        return self._pipeline.microbatches

    @property
    def schedule(self) -> str | None:
        """The pipeline's schedule, or None if a batch runs whole."""
        return self._pipeline.schedule or None

    @property
    def _pipeline(self) -> _go.PipelineOptions:
        return self._contents.pipeline or _go.PipelineOptions(microbatches=1)

    @property
    def estimate(self) -> Estimate | None:
        """The cost of a step with AdamW under the plan, or of a forward pass."""
        return Estimate._of(self._planned.estimate) if self._planned.estimate else None

    def summary(self) -> str:
        """Says what was chosen and why, and how the usual recipes compare."""
        return _go.plan_summary(self._planned)

    def save(self, path: PathLike) -> None:
        """Writes a page if the path ends in ``.html``, and otherwise JSON for ``load``."""
        _go.plan_save(self._planned, encoded_path("save", path))

    def apply(self, model: Any, optimizer: _Optimizer = None) -> _Optimizer:  # type: ignore[assignment]
        """Places a model and its optimizer, and returns that. A misfit plan changes nothing."""
        front, mesh = front_of("Plan.apply", model), self.mesh
        stage = None if optimizer is None else self._stage_for(front, optimizer)
        if not (self.split_at and self._pipe and self._pipe._front.model is model):
            front.place(self._planned.plan)
            moves = {name: Reshard(type(front), mesh, (*to,)) for name, to in self.reshards.items()}
            front.mark(moves, self.recompute)
            if self.schedule is not None:
                options: Any = {"microbatches": self.microbatches, "schedule": self.schedule}
                self._pipe = cut(model, mesh, self.split_at, **options)
        if stage is not None:
            front.shard_optimizer(optimizer, stage)
        return optimizer

    def step(self, loss_fn: Callable[..., Any], *batch: Any) -> Any:
        """Places a batch, returns ``loss_fn(*batch)``, and adds its gradients to each ``.grad``.

        Any pipeline is that of the model which ``apply`` was last given. Under ``no_grad`` there
        is no backward pass.
        """
        op = "Plan.step"
        if not callable(loss_fn):
            raise wrong_type(op, "loss_fn", "callable", loss_fn)
        if self._pipe is not None:
            return self._pipe.step(loss_fn, *self.shard_batch(*batch))
        if self.schedule is not None:
            raise ArgumentValueError(f"{op}: the plan has a pipeline; apply it to the model first")
        front = front_for(loss := loss_fn(*self.shard_batch(*batch)))
        if not front.is_tensor(loss):
            raise wrong_type(op, "the result of loss_fn", "a tensor", loss)
        if front.is_grad_enabled():
            loss.backward()
        return loss.detach()

    def _stage_for(self, front: Front, optimizer: Any) -> Stage | None:
        """Returns the stage that the optimizer has yet to be given."""
        op, own = "Plan.apply", set(map(id, front.model.parameters()))
        if not isinstance(optimizer, front.optimizer_type):
            raise wrong_type(op, "optimizer", "the model's optimizer or None", optimizer)
        if not any(id(p) in own for group in optimizer.param_groups for p in group["params"]):
            raise ArgumentValueError(f"{op}: the optimizer has none of the model's parameters")
        names, dim = self.mesh.dim_names, self._contents.stage_dim
        wanted = _STAGES[self.stage](names.index(dim), self.mesh) if self.stage else None
        if (has := front.stage_of(optimizer)) not in (None, wanted):
            raise ArgumentValueError(f"{op}: the optimizer has another stage; make a new one")
        return None if has else wanted

    def shard_batch(self, *batch: Any) -> tuple[Any, ...]:
        """Returns the batch with its tensors placed. Every process must have the same one."""
        require_bounded("shard_batch", batch)
        inputs, mesh = list(map(_placements, self._contents.inputs)), self.mesh
        if (count := len(tensors_in(batch))) != len(inputs):
            raise ArgumentValueError(
                f"shard_batch: the plan is for a batch of {len(inputs)} tensors, got {count}"
            )
        layouts = iter(inputs)
        return tuple(mapped(batch, lambda each: front_for(each).shard(each, mesh, next(layouts))))

    def __reduce__(self) -> tuple[Any, ...]:
        return self._of, tuple(self._planned)

    def __repr__(self) -> str:
        return f"Plan({self.summary().splitlines()[0]})"


class _Search:
    """The user's code, as Go's search calls it."""

    def __init__(self, front: Front, loss_fn: Callable[..., Any], batch: Any, cluster: str) -> None:
        self.front, self.loss_fn, self.batch, self.cluster = front, loss_fn, batch, cluster
        self.names = Names(front.model)

    def forward(self, _: object) -> list[Tensor]:
        front = self.front
        with front.keeping(self.loss_fn) as has_changed, undone(self.names), front.recording():
            found = self.loss_fn(*self.batch)
            if has_changed():
                _go.plan_note_impure()
        if not (results := tensors_in(found)):
            raise wrong_type("auto_plan", "the result of loss_fn", "a tensor", found)
        return list(map(self.front.value_of, results))

    def judge(self, given: tuple[Tensor, ...]) -> list[Tensor]:
        plan = Plan._of(given[0].numpy().tobytes().decode())
        try:
            with self.front.afresh(), self.front.keeping(self.loss_fn):
                text = dry_run(lambda: self._step(plan), self.cluster, self.names)
        except Exception as error:
            # The code has run on the whole batch, so it is micro-batches that it cannot take.
            if plan.schedule is None:
                raise
            text = _go.plan_refusal(str(error).partition("; pass exact")[0] or repr(error))
        return [asarray(np.frombuffer(text.encode(), np.uint8), device="cpu")]

    def _step(self, plan: Plan) -> object:
        front, trains = self.front, not plan._contents.inference
        optimizer = front.adamw(list(front.model.parameters())) if trains else None
        plan.apply(front.model, optimizer)
        front.model.zero_grad()
        batch = plan.shard_batch(*self.batch)
        _go.estimate_restart()
        with front.grad_mode(trains):
            if optimizer is None:
                return self.loss_fn(*batch)
            loss = plan.step(self.loss_fn, *batch)
            optimizer.step()
        return loss


def search(
    model: Any,
    loss_fn: Callable[..., Any],
    batch: tuple[Any, ...],
    mesh: ProcessMesh | None,
    options: _go.PlanOptions,
    pipeline: bool | None,
    progress: Callable[[int, int], object] | None = None,
) -> Plan:
    """Is ``auto_plan``, with its options checked."""
    front = front_of("auto_plan", model)

    def report(given: tuple[Tensor, ...]) -> tuple[()]:
        if progress is not None:
            progress(*given[0].numpy().tolist())
        return ()

    with front.on_trial(batch) as stand_ins:
        code = _Search(front, loss_fn, stand_ins, options.cluster)
        named = list(model.named_parameters())
        problem = (
            named_tensors((name, front.value_of(each)) for name, each in named),
            list(map(front.value_of, tensors_in(stand_ins))),
            mesh,
            _api.callback(code.forward),
            _api.callback(code.judge),
            _api.callback(report),
            options._replace(trained=[each.requires_grad for _, each in named]),
        )
        if pipeline is False:
            return Plan._of(*_go.plan_search(*problem))
        return Plan._of(*_go.plan_search_pipelines(*problem, pipeline is True))


def auto_plan(
    model: Any,
    loss_fn: Callable[..., Any],
    *batch: Any,
    mesh: ProcessMesh | None = None,
    ranks: int | None = None,
    cluster: Cluster | None = None,
    memory: float | None = None,
    train: bool | None = None,
    time_limit: float = 60,
    pipeline: bool | None = None,
) -> Plan:
    """Returns the quickest plan that fits in ``memory`` bytes a rank. It changes nothing.

    ``loss_fn(*batch)`` calls the model. The plan is for training with AdamW if that returns one
    number, and otherwise for inference, unless ``train`` says which. With no mesh, it chooses one
    of so many ``ranks``, or of the whole cluster, which is this machine by default. Layouts that
    tensors have already are kept. After ``time_limit`` seconds it returns the best so far.

    ``pipeline`` allows stages and micro-batches, which ``Plan.step`` runs. By default they are
    allowed if the mesh has a dim ``"pp"``, or with no mesh, if the model outgrows one node.
    """
    op = "auto_plan"
    front_of(op, model)
    if not callable(loss_fn):
        raise wrong_type(op, "loss_fn", "callable", loss_fn)
    require_bounded(op, batch)
    if not isinstance(mesh, ProcessMesh | None):
        raise wrong_type(op, "mesh", "a ProcessMesh or None", mesh)
    trains = None if train is None else _api.flag(op, "train", train)
    pipes = None if pipeline is None else _api.flag(op, "pipeline", pipeline)
    options = _go.PlanOptions(
        ranks=0 if ranks is None else int(_positive("ranks", _api.integer(op, "ranks", ranks))),
        memory=0 if memory is None else _positive("memory", memory),
        time_limit=_positive("time_limit", time_limit),
        training=trains is True,
        inference=trains is False,
        cluster=described(op, cluster),
    )
    return search(model, loss_fn, batch, mesh, options, pipes)


def _positive(name: str, given: object) -> float:
    if not (number := _api.number("auto_plan", name, given)) > 0:
        raise ArgumentValueError(f"auto_plan: {name} must be above 0, got {given}")
    return number
