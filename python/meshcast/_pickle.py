"""Makes copies of tensors, for pickle and the copy module. Each is a new leaf."""

from __future__ import annotations

from typing import Any, cast

from numpy.typing import NDArray

from . import _c
from ._converting import converted
from ._device import Device, moved
from ._generic import DType, Placements, Tensor
from ._mesh import ProcessMesh

_shard_tensor = _c.op("shard_tensor")


def as_leaf(kind: type[Tensor], fresh: Any, requires_grad: bool) -> Tensor:
    """Gives a tensor that nobody else has a class, and says whether it requires a gradient."""
    fresh.requires_grad = requires_grad
    fresh.__class__ = kind
    return cast(Tensor, fresh)


def restore(
    kind: type[Tensor],
    values: NDArray[Any],
    dtype: DType,
    layout: tuple[ProcessMesh, Placements] | None,
    requires_grad: bool,
) -> Tensor:
    """Returns a pickled tensor. Pickles name this function, so its arguments must not change."""
    dense = converted("pickle", "the values", values, dtype)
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
