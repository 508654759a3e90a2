"""The ops whose Python signature is not the list of their record's parameters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _api
from ._device import moved
from ._errors import ArgumentValueError, Error, renamed
from ._foreign import explains_keywords, takes_dim
from ._nested import MAX_DIMS
from ._tensor import Tensor, tensor_op, tuple_op

if TYPE_CHECKING:
    from ._types import Device, DType, Ints, Operand, TensorLike

_allclose = tensor_op("allclose")
_median, _median_along = tensor_op("median"), tuple_op("median_along")
_diagonal = tensor_op("diagonal")
_astype = tensor_op("astype")
_einsum = tensor_op("einsum")
_meshgrid = tuple_op("meshgrid")
_tensordot = tensor_op("tensordot")


def astype(
    x: TensorLike, dtype: DType, *, copy: bool = True, device: Device | None = None
) -> Tensor:
    """Returns x with another dtype, or with ``copy=False`` x itself if it has that dtype.

    Floats become integers by truncation. They stop at the ends of the range, and NaN gives 0.
    """
    if not _api.flag("astype", "copy", copy) and isinstance(x, Tensor) and x.dtype is dtype:
        return moved("astype", x, device)
    return moved("astype", _astype(x, dtype), device)


def einsum(subscripts: str, *operands: TensorLike) -> Tensor:
    """Returns the sum of products that subscripts such as ``"bij,bjk->bik"`` describe."""
    return _einsum(subscripts, operands)


def meshgrid(*arrays: TensorLike, indexing: str = "xy") -> tuple[Tensor, ...]:
    """Returns each vector repeated over the grid that all of them span.

    Unless indexing is ``"ij"``, the first two axes are exchanged.
    """
    return _meshgrid(arrays, indexing)


@explains_keywords
def tensordot(x1: TensorLike, x2: TensorLike, axes: int | Sequence[Ints] = 2) -> Tensor:
    """Returns the sum of products over pairs of axes. The other axes of x1 come first.

    ``axes`` counts the last axes of x1 and the first of x2, or lists the axes of each.
    """
    if not isinstance(axes, tuple | list):
        count = _api.integer("tensordot", "axes", axes)
        axes = (range(-count, 0), range(count)) if 0 <= count <= MAX_DIMS else axes
    if not isinstance(axes, tuple | list) or len(axes) != 2:
        raise ArgumentValueError(
            f"tensordot: axes must be a count of axes or a pair of lists, got {axes!r:.80}"
        )
    try:
        return _tensordot(x1, x2, *axes)
    except Error as error:
        raise renamed(error, "tensordot", axes1="axes[0]", axes2="axes[1]") from None


def allclose(
    input: Operand,
    other: Operand,
    rtol: float = 1e-05,
    atol: float = 1e-08,
    equal_nan: bool = False,
) -> bool:
    """Returns whether input is everywhere within ``atol + rtol * abs(other)`` of other."""
    return bool(_allclose(input, other, rtol, atol, equal_nan))


class MedianResult(NamedTuple):
    """What median returns for an axis."""

    values: Tensor
    indices: Tensor


@takes_dim
def median(input: TensorLike, axis: int | None = None, keepdims: bool = False) -> Any:
    """Returns the lower of the middle elements, or a NaN. With an axis, indices come too."""
    if axis is not None:
        return MedianResult._make(_median_along(input, axis, keepdims))
    if _api.flag("median", "keepdims", keepdims):
        raise ArgumentValueError("median: keepdims needs an axis")
    return _median(input)


def diagonal(x: TensorLike, /, *, offset: int = 0) -> Tensor:
    """Returns a diagonal of each matrix in the last two axes."""
    return _diagonal(x, offset, -2, -1)
