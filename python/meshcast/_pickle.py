"""Makes copies of tensors, for pickle and the copy module. Each is a new leaf."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from . import _c
from ._asarray import from_foreign
from ._device import Device, moved

if TYPE_CHECKING:
    from ._types import DType, Placements, ProcessMesh, Tensor

_shard_tensor = _c.op("shard_tensor")


def as_leaf(kind: type[Tensor], fresh: Tensor, requires_grad: bool) -> Tensor:
    """Gives a tensor that nobody else has a class, and says whether it requires a gradient."""
    fresh.requires_grad = requires_grad
    fresh.__class__ = kind
    return fresh


def restore(
    kind: type[Tensor],
    values: NDArray[Any],
    dtype: DType,
    layout: tuple[ProcessMesh, Placements] | None,
    requires_grad: bool,
) -> Tensor:
    """Returns a pickled tensor. Pickles name this function, so its arguments must not change."""
    dense = from_foreign("pickle", "the values", values, dtype)
    return as_leaf(kind, _shard_tensor(dense, *layout) if layout else dense, requires_grad)


def restore_on(
    device: Device,
    kind: type[Tensor],
    values: NDArray[Any],
    dtype: DType,
    layout: tuple[ProcessMesh, Placements] | None,
    requires_grad: bool,
) -> Tensor:
    """Is restore for a tensor that was not on the CPU. Pickles name this function too."""
    on_host = restore(kind, values, dtype, layout, False)
    return as_leaf(kind, moved("pickle", on_host, device), requires_grad)
