"""The methods that say where a tensor lies."""

from __future__ import annotations

from typing import Self, cast

from . import _go_core
from ._device import Device, moved
from ._errors import wrong_type
from ._generated.methods import Methods
from ._generic import Tensor
from ._mesh import Placement, ProcessMesh, adopted_mesh, described_placement


class Placed(Methods[Tensor]):
    """A tensor is on a device, and may be on a mesh."""

    __slots__ = ()

    @property
    def device(self) -> Device:
        """The name of the device that has the tensor's elements, and runs the ops on it."""
        return _go_core.tensor_device(self)

    def to_device(self, device: Device, /, *, stream: None = None) -> Self:
        """Returns the tensor on a device, or itself if it is there. Gradients flow through it."""
        if stream is not None:
            raise wrong_type("to_device", "stream", "None", stream)
        return moved("to_device", self, device)

    def is_dist(self) -> bool:
        """Returns whether the tensor is on a mesh."""
        return self._is_dist

    @property
    def process_mesh(self) -> ProcessMesh | None:
        """The tensor's mesh, or None if it is dense."""
        handle = _go_core.tensor_mesh(self)
        return None if handle is None else adopted_mesh(handle)

    @property
    def placements(self) -> list[Placement] | None:
        """The placement on each mesh dim, or None if the tensor is dense."""
        return list(map(described_placement, _go_core.tensor_placements(self))) or None

    def local_shards(self) -> dict[int, Tensor]:
        """Returns the piece on each of this process's ranks, dense and detached."""
        return cast("dict[int, Tensor]", dict(_go_core.tensor_shards(self)))
