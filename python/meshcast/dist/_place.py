"""Puts tensors on meshes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .. import _c
from .._asarray import from_foreign
from .._device import new_leaf
from .._tensor import Tensor

if TYPE_CHECKING:
    from .._types import Placements, ProcessMesh

_shard_tensor = _c.op("shard_tensor")


def shard_tensor(
    data: Any, mesh: ProcessMesh, placements: Placements, requires_grad: bool | None = None
) -> Tensor:
    """Returns a new leaf on the mesh, whose global value is data.

    ``placements`` has an entry for each mesh dim, or is a dict by name with the rest
    replicated. The leaf requires a gradient if data does, unless told otherwise.
    """
    if not isinstance(data, Tensor):
        data = from_foreign("shard_tensor", "data", data)
    if requires_grad is None:
        requires_grad = data.requires_grad
    return new_leaf("shard_tensor", _shard_tensor(data, mesh, placements), None, requires_grad)
