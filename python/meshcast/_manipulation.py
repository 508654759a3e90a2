"""The manipulation functions whose arguments are spread out, as no op's are."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ._tensor import tuple_op

if TYPE_CHECKING:
    from ._types import Tensor, TensorLike

_broadcast_arrays = tuple_op("broadcast_arrays")


def broadcast_arrays(*arrays: TensorLike) -> tuple[Tensor, ...]:
    """Returns each tensor repeated to the shape that they all broadcast to."""
    return tuple(_broadcast_arrays(arrays))
