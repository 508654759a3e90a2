"""Sharded optimizers."""

from __future__ import annotations

import itertools
from typing import TypeVar

from .. import _site
from .._errors import wrong_type
from .._mesh import Replicate
from .._tensor import Tensor
from ..nn._module import models_with
from ..optim import Optimizer
from ..optim._stage import Stage

_Optimizer = TypeVar("_Optimizer", bound=Optimizer)


class ShardingStage1(Stage):
    """Shards the optimizer's state: a step is one reduce-scatter and one all-gather a bucket."""

    _level = 1


class ShardingStage2(Stage):
    """Is stage 1 that also frees each bucket's whole gradients while backward still runs."""

    _level = 2


class ShardingStage3(Stage):
    """Is stage 2 that also shards the parameters, and gathers a block of them at a time."""

    _level = 3


def _warn_of_frozen_parameters(optimizer: Optimizer, stage: Stage) -> None:
    dim = stage.mesh.dim_names.index(stage._described().mesh_dim)

    def is_whole(p: Tensor) -> bool:
        placements = p.placements
        if not placements or (mesh := p.process_mesh) is None:
            return True
        # A pipeline's stage has the same dims.
        return mesh.dim_names == stage.mesh.dim_names and placements[dim] == Replicate()

    own = {id(p): p for p in itertools.chain(*optimizer._parameters)}
    others: dict[int, str] = {}
    for name, p in itertools.chain(*models_with(own.values())):
        if id(p) not in own and p.ndim and not p.requires_grad and is_whole(p):
            others.setdefault(id(p), name)
    if names := list(others.values()):
        _site.warn(
            f"shard_optimizer: stage 3 shards only the optimizer's parameters, so {len(names)} "
            f"frozen ones stay whole, such as {names[0]}; give it those too: they take no step",
            RuntimeWarning,
        )


def shard_optimizer(optimizer: _Optimizer, stage: Stage | None = None) -> _Optimizer:
    """Has the optimizer follow a stage, and returns it. Dense parameters are placed on the mesh.

    With no stage, each parameter's state has the parameter's own layout, as it does anyway.
    """
    if not isinstance(optimizer, Optimizer):
        raise wrong_type("shard_optimizer", "optimizer", "an optimizer", optimizer)
    if not isinstance(stage, Stage | None):
        raise wrong_type("shard_optimizer", "stage", "a ShardingStage1, 2 or 3, or None", stage)
    if stage is not None:
        if stage._level == 3:
            _warn_of_frozen_parameters(optimizer, stage)
        optimizer._shard(stage)
    return optimizer
