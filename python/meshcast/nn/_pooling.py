"""The pooling functions whose Python signature is not the list of their record's parameters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from .._api import flag
from .._errors import Error, renamed
from .._tensor import as_tensor, tensor_op, tuple_op

if TYPE_CHECKING:
    from .._types import Ints, Tensor, TensorLike

# None stands for the input's own length.
OutputSize: TypeAlias = int | Sequence[int | None]

_KINDS = [f"{kind}_pool{dims}d" for kind in ("max", "adaptive_max") for dims in (1, 2)]
_PLAIN = {op: tensor_op(op) for op in [*_KINDS, "adaptive_avg_pool1d", "adaptive_avg_pool2d"]}
_WITH_INDICES = {op: tuple_op(f"{op}_with_indices") for op in _KINDS}


def _maxima(op: str, return_indices: bool, *args: Any) -> Any:
    if not flag(op, "return_indices", return_indices):
        return _PLAIN[op](*args)
    try:
        return _WITH_INDICES[op](*args)
    except Error as error:
        raise renamed(error, op) from None


def _filled_in(op: str, input: TensorLike, size: OutputSize) -> Any:
    if not isinstance(size, list | tuple) or not any(n is None for n in size):
        return size
    lengths = as_tensor(op, "input", input).shape[-len(size) :]
    return [own if n is None else n for n, own in zip(size, lengths, strict=False)]


def max_pool1d(
    input: TensorLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Returns the largest element of each window, and if asked, where each lies."""
    settings = kernel_size, stride, padding, dilation, ceil_mode
    return _maxima("max_pool1d", return_indices, input, *settings)


def max_pool2d(
    input: TensorLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Returns the largest element of each window, and if asked, its index in a flattened image."""
    settings = kernel_size, stride, padding, dilation, ceil_mode
    return _maxima("max_pool2d", return_indices, input, *settings)


def adaptive_max_pool1d(
    input: TensorLike, output_size: OutputSize, return_indices: bool = False
) -> Any:
    """Is ``max_pool1d`` with so many windows, which cover input evenly."""
    op = "adaptive_max_pool1d"
    return _maxima(op, return_indices, input, _filled_in(op, input, output_size))


def adaptive_max_pool2d(
    input: TensorLike, output_size: OutputSize, return_indices: bool = False
) -> Any:
    """Is ``max_pool2d`` with so many windows, which cover input evenly."""
    op = "adaptive_max_pool2d"
    return _maxima(op, return_indices, input, _filled_in(op, input, output_size))


def adaptive_avg_pool1d(input: TensorLike, output_size: OutputSize) -> Tensor:
    """Returns the means of so many windows, which cover input evenly."""
    op = "adaptive_avg_pool1d"
    return _PLAIN[op](input, _filled_in(op, input, output_size))


def adaptive_avg_pool2d(input: TensorLike, output_size: OutputSize) -> Tensor:
    """Returns the means of so many windows, which cover input evenly."""
    op = "adaptive_avg_pool2d"
    return _PLAIN[op](input, _filled_in(op, input, output_size))
