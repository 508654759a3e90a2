"""The modules that pool, resize and pad."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from . import functional as F
from ._module import Module

if TYPE_CHECKING:
    from .._types import Floats, Ints, Tensor, TensorLike
    from ._pooling import OutputSize


class _MaxPool(Module):
    _function: ClassVar[Callable[..., Any]]

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel_size = kernel_size
        self.stride = stride
        self.padding = padding
        self.dilation = dilation
        self.return_indices = return_indices
        self.ceil_mode = ceil_mode

    def forward(self, input: TensorLike) -> Any:
        """Applies the function."""
        return type(self)._function(
            input,
            self.kernel_size,
            self.stride,
            self.padding,
            self.dilation,
            self.ceil_mode,
            self.return_indices,
        )


class MaxPool1d(_MaxPool):
    """Is ``F.max_pool1d`` as a module."""

    _function = F.max_pool1d


class MaxPool2d(_MaxPool):
    """Is ``F.max_pool2d`` as a module."""

    _function = F.max_pool2d


class AvgPool1d(Module):
    """Is ``F.avg_pool1d`` as a module."""

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        self.kernel_size = kernel_size
        self.stride = stride
        self.padding = padding
        self.ceil_mode = ceil_mode
        self.count_include_pad = count_include_pad

    def forward(self, input: TensorLike) -> Tensor:
        """Applies the function."""
        return F.avg_pool1d(
            input,
            self.kernel_size,
            self.stride,
            self.padding,
            self.ceil_mode,
            self.count_include_pad,
        )


class _AdaptiveMaxPool(Module):
    _function: ClassVar[Callable[..., Any]]

    def __init__(self, output_size: OutputSize, return_indices: bool = False) -> None:
        self.output_size = output_size
        self.return_indices = return_indices

    def forward(self, input: TensorLike) -> Any:
        """Applies the function."""
        return type(self)._function(input, self.output_size, self.return_indices)


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """Is ``F.adaptive_max_pool1d`` as a module."""

    _function = F.adaptive_max_pool1d


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """Is ``F.adaptive_max_pool2d`` as a module."""

    _function = F.adaptive_max_pool2d


class _AdaptiveAvgPool(Module):
    _function: ClassVar[Callable[..., Tensor]]

    def __init__(self, output_size: OutputSize) -> None:
        self.output_size = output_size

    def forward(self, input: TensorLike) -> Tensor:
        """Applies the function."""
        return type(self)._function(input, self.output_size)


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """Is ``F.adaptive_avg_pool1d`` as a module."""

    _function = F.adaptive_avg_pool1d


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """Is ``F.adaptive_avg_pool2d`` as a module."""

    _function = F.adaptive_avg_pool2d


class AvgPool2d(Module):
    """Is ``F.avg_pool2d`` as a module."""

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        self.kernel_size = kernel_size
        self.stride = stride
        self.padding = padding
        self.ceil_mode = ceil_mode
        self.count_include_pad = count_include_pad
        self.divisor_override = divisor_override

    def forward(self, input: TensorLike) -> Tensor:
        """Applies the function."""
        return F.avg_pool2d(
            input,
            self.kernel_size,
            self.stride,
            self.padding,
            self.ceil_mode,
            self.count_include_pad,
            self.divisor_override,
        )


class Upsample(Module):
    """Is ``F.interpolate`` as a module."""

    def __init__(
        self,
        size: Ints | None = None,
        scale_factor: Floats | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        self.size = size
        self.scale_factor = scale_factor
        self.mode = mode
        self.align_corners = align_corners
        self.recompute_scale_factor = recompute_scale_factor

    def forward(self, input: TensorLike) -> Tensor:
        """Applies the function."""
        return F.interpolate(
            input,
            self.size,
            self.scale_factor,
            self.mode,
            self.align_corners,
            self.recompute_scale_factor,
        )


class _Padding(Module):
    _dims: ClassVar[int]
    _mode: ClassVar[str]

    def __init__(self, padding: Ints) -> None:
        self.padding = (padding,) * 2 * self._dims if isinstance(padding, int) else padding

    def forward(self, input: TensorLike) -> Tensor:
        """Applies ``F.pad``."""
        return F.pad(input, self.padding, self._mode)


class ZeroPad1d(_Padding):
    """Pads a sequence with zeros."""

    _dims, _mode = 1, "constant"


class ZeroPad2d(_Padding):
    """Pads an image with zeros."""

    _dims, _mode = 2, "constant"


class ReflectionPad1d(_Padding):
    """Pads a sequence with its mirror image."""

    _dims, _mode = 1, "reflect"


class ReflectionPad2d(_Padding):
    """Pads an image with its mirror image."""

    _dims, _mode = 2, "reflect"


class ReplicationPad1d(_Padding):
    """Pads a sequence with copies of its edge."""

    _dims, _mode = 1, "replicate"


class ReplicationPad2d(_Padding):
    """Pads an image with copies of its edge."""

    _dims, _mode = 2, "replicate"
