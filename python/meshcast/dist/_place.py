"""Puts tensors on meshes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .._asarray import from_foreign
from .._device import from_host, new_leaf
from .._tensor import Tensor, tensor_op

if TYPE_CHECKING:
    from .._types import Placements, ProcessMesh

_shard_tensor = tensor_op("shard_tensor")


def shard_tensor(
    data: Any, mesh: ProcessMesh, placements: Placements, requires_grad: bool | None = None
) -> Tensor:
    """Returns a new leaf on the mesh, whose global value is data.

    ``placements`` has an entry for each mesh dim, or is a dict by name with the rest
    replicated. The leaf requires a gradient if data does, unless told otherwise.
    """
    op = "shard_tensor"
    given = data if isinstance(data, Tensor) else from_foreign(op, "data", data)
    placed = _shard_tensor(given, mesh, placements)
    if given is not data and given.device == "cpu":
        placed = from_host(op, placed, None)
    return new_leaf(op, placed, given.requires_grad if requires_grad is None else requires_grad)
