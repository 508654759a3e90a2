"""The settings of a sharded optimizer. Its three levels are in ``dist``."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

from .. import _api, _go
from .._errors import ArgumentValueError, Error, blamed
from .._mesh import ProcessMesh, dim_name


@dataclass(frozen=True)
class Stage:
    """How an optimizer shares its work among the ranks of one mesh dim.

    With ``tensor_fusion``, parameters share their collectives, in buckets of up to ``bucket_mb``
    MiB. ``balanced_save_load`` lets a checkpoint move data to even out the ranks' files.
    """

    mesh_dim: str | int
    mesh: ProcessMesh
    tensor_fusion: bool = True
    bucket_mb: float = 64
    balanced_save_load: bool = True

    _level: ClassVar[int] = 0

    def __post_init__(self) -> None:
        described = self._described()
        try:
            _go.stage_check(described)
        except Error as error:
            raise blamed(error, type(self).__name__) from None

    def _described(self) -> _go.Stage:
        op = type(self).__name__
        if not math.isfinite(size := _api.number(op, "bucket_mb", self.bucket_mb)):
            raise ArgumentValueError(f"{op}: bucket_mb must be finite and above 0, got {size}")
        return _go.Stage(
            self._level,
            self.mesh,
            dim_name(op, self.mesh, self.mesh_dim),
            _api.flag(op, "tensor_fusion", self.tensor_fusion),
            size,
            _api.flag(op, "balanced_save_load", self.balanced_save_load),
        )
