"""Convolutions, and the norms that go with them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from .. import _api
from .._dtypes import int64
from .._errors import ArgumentValueError, wrong_type
from .._generated.main import ones, zeros
from .._tensor import as_tensor
from . import functional as F
from . import init
from ._layers import checked_dtype, filled_parameter
from ._module import Module

if TYPE_CHECKING:
    from .._types import DType, Ints, Tensor, TensorLike


def _per_axis(op: str, name: str, value: Ints, dims: int, least: int) -> tuple[int, ...]:
    given = value if isinstance(value, Sequence) else [value] * dims
    if len(given) != dims or min(_api.integer(op, name, n) for n in given) < least:
        raise ArgumentValueError(
            f"{op}: {name} must be one integer or {dims}, at least {least}, got {value!r:.80}"
        )
    return tuple(map(int, given))


class _Convolution(Module):
    _dims: ClassVar[int]
    _function: ClassVar[Callable[..., Tensor]]
    padding: tuple[int, ...] | str

    def _build(
        self,
        channels: tuple[int, int],
        settings: dict[str, Ints],
        groups: int,
        bias: bool,
        dtype: Any,
    ) -> None:
        """Takes the channels in the order of the weight's axes."""
        op = type(self).__name__
        for name, value in settings.items():
            setattr(self, name, _per_axis(op, name, value, self._dims, int("padding" not in name)))
        self.groups = _api.integer(op, "groups", groups)
        if groups < 1 or any(_api.integer(op, "channels", n) < 1 or n % groups for n in channels):
            raise ArgumentValueError(
                f"{op}: in_channels and out_channels must be positive multiples of groups, "
                f"got {self.in_channels}, {self.out_channels} and {groups}"
            )
        shape = (channels[0], channels[1] // groups, *self.kernel_size)
        bound, has_bias = 1 / math.sqrt(math.prod(shape[1:])), _api.flag(op, "bias", bias)
        self.weight = init.uniform_(filled_parameter(op, shape, 0.0, dtype), -bound, bound)
        self.bias = filled_parameter(op, (self.out_channels,), 0.0, dtype) if has_bias else None
        if self.bias is not None:
            init.uniform_(self.bias, -bound, bound)

    def extra_repr(self) -> str:
        """Returns the settings that ``repr`` shows."""
        names = "kernel_size", "stride", "padding", "dilation", "groups"
        settings = ", ".join(f"{name}={getattr(self, name)}" for name in names)
        return f"{self.in_channels}, {self.out_channels}, {settings}, bias={self.bias is not None}"


class _Plain(_Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        dtype: DType | None = None,
    ) -> None:
        op, modes = type(self).__name__, ("zeros", "reflect", "replicate", "circular")
        if _api.text(op, "padding_mode", padding_mode) not in modes:
            raise ArgumentValueError(f"{op}: padding_mode must be one of {modes}")
        self.in_channels, self.out_channels = in_channels, out_channels
        self.padding_mode = padding_mode
        settings = {"kernel_size": kernel_size, "stride": stride, "dilation": dilation}
        if not isinstance(padding, str):
            settings["padding"] = padding
        elif padding in ("same", "valid"):
            self.padding = padding
        else:
            raise ArgumentValueError(f'{op}: padding must be integers, "same" or "valid"')
        self._build((out_channels, in_channels), settings, groups, bias, dtype)
        if self.padding == "same" and max(self.stride) > 1:
            raise ArgumentValueError(f'{op}: padding "same" needs a stride of 1, got {stride}')

    def forward(self, input: TensorLike) -> Tensor:
        """Maps the channels of each window of input."""
        padding: Any = self.padding
        if self.padding_mode != "zeros" and padding != "valid":
            spans = [d * (k - 1) for k, d in zip(self.kernel_size, self.dilation, strict=True)]
            totals = spans if padding == "same" else [2 * n for n in padding]
            widths = [width for n in reversed(totals) for width in (n // 2, n - n // 2)]
            input, padding = F.pad(input, widths, self.padding_mode), 0
        settings = self.stride, padding, self.dilation, self.groups
        return type(self)._function(input, self.weight, self.bias, *settings)


class _Transposed(_Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Ints = 1,
        *,
        dtype: DType | None = None,
    ) -> None:
        self.in_channels, self.out_channels = in_channels, out_channels
        settings = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
        settings |= {"output_padding": output_padding, "dilation": dilation}
        self._build((in_channels, out_channels), settings, groups, bias, dtype)

    def forward(self, input: TensorLike, output_size: Sequence[int] | None = None) -> Tensor:
        """Spreads each position of input over a window. output_size stands for output_padding."""
        op, more = type(self).__name__, self.output_padding
        if output_size is not None:
            space = as_tensor(op, "input", input).shape[-self._dims :]
            try:
                last = output_size[-self._dims :]
            except (TypeError, KeyError):
                raise wrong_type(op, "output_size", "a list of lengths", output_size) from None
            wanted = _per_axis(op, "output_size", last, self._dims, 1)
            axes = wanted, space, self.stride, self.padding, self.dilation, self.kernel_size
            more = [
                out - ((n - 1) * s - 2 * p + d * (k - 1) + 1)
                for out, n, s, p, d, k in zip(*axes, strict=False)
            ]
        settings = self.stride, self.padding, more, self.groups, self.dilation
        return type(self)._function(input, self.weight, self.bias, *settings)


class Conv1d(_Plain):
    """Is ``F.conv1d`` as a layer. Its parameters start uniform within 1/sqrt(a window's inputs)."""

    _dims, _function = 1, F.conv1d


class Conv2d(_Plain):
    """Is ``F.conv2d`` as a layer. Its parameters start uniform within 1/sqrt(a window's inputs)."""

    _dims, _function = 2, F.conv2d


class ConvTranspose1d(_Transposed):
    """Is ``F.conv_transpose1d`` as a layer."""

    _dims, _function = 1, F.conv_transpose1d


class ConvTranspose2d(_Transposed):
    """Is ``F.conv_transpose2d`` as a layer."""

    _dims, _function = 2, F.conv_transpose2d


class _ChannelNorm(Module):
    def _weigh(self, channels: int, eps: float, affine: bool, dtype: DType | None) -> None:
        op = type(self).__name__
        self.eps, self.affine = _api.number(op, "eps", eps), _api.flag(op, "affine", affine)
        self.weight = filled_parameter(op, (channels,), 1.0, dtype) if affine else None
        self.bias = filled_parameter(op, (channels,), 0.0, dtype) if affine else None


class _BatchNorm(_ChannelNorm):
    _ndims: ClassVar[tuple[int, ...]]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        dtype: DType | None = None,
    ) -> None:
        op = type(self).__name__
        if _api.integer(op, "num_features", num_features) < 0:
            raise ArgumentValueError(f"{op}: num_features must not be negative")
        self.num_features = num_features
        self.momentum = None if momentum is None else _api.number(op, "momentum", momentum)
        self.track_running_stats = _api.flag(op, "track_running_stats", track_running_stats)
        self._weigh(num_features, eps, affine, dtype)
        dtype, on = checked_dtype(op, dtype), track_running_stats
        self.register_buffer("running_mean", zeros(num_features, dtype=dtype) if on else None)
        self.register_buffer("running_var", ones(num_features, dtype=dtype) if on else None)
        self.register_buffer("num_batches_tracked", zeros((), dtype=int64) if on else None)

    def reset_running_stats(self) -> None:
        """Forgets the batches so far."""
        if self.running_mean is not None:
            self.running_mean.zero_()
            self.running_var.fill_(1)
            self.num_batches_tracked.zero_()

    def forward(self, input: TensorLike) -> Tensor:
        """Normalises input, in training by its own statistics."""
        op = type(self).__name__
        if (input := as_tensor(op, "input", input)).ndim not in self._ndims:
            dims = " or ".join(map(str, self._ndims))
            raise ArgumentValueError(f"{op}: input must have {dims} dims, got shape {input.shape}")
        running = [self.running_mean, self.running_var, self.num_batches_tracked]
        *statistics, count = (
            [None] * 3 if self.training and not self.track_running_stats else running
        )
        of_batch = self.training or self.running_mean is None
        settings = self.weight, self.bias, of_batch, self.momentum, self.eps
        return F.batch_norm(
            input, statistics[0], statistics[1], *settings, num_batches_tracked=count
        )

    def extra_repr(self) -> str:
        """Returns the settings that ``repr`` shows."""
        return f"{self.num_features}, eps={self.eps}, momentum={self.momentum}"


class BatchNorm1d(_BatchNorm):
    """Is ``F.batch_norm`` for (batch, channels) or (batch, channels, length), across all ranks."""

    _ndims = 2, 3


class BatchNorm2d(_BatchNorm):
    """Is ``F.batch_norm`` for (batch, channels, height, width), across all ranks."""

    _ndims = (4,)


class GroupNorm(_ChannelNorm):
    """Is ``F.group_norm`` as a layer."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        dtype: DType | None = None,
    ) -> None:
        op = "GroupNorm"
        self.num_groups = _api.integer(op, "num_groups", num_groups)
        self.num_channels = _api.integer(op, "num_channels", num_channels)
        if num_groups < 1 or num_channels % num_groups:
            raise ArgumentValueError(
                f"{op}: num_groups must be positive and divide {num_channels}, got {num_groups}"
            )
        self._weigh(num_channels, eps, affine, dtype)

    def forward(self, input: TensorLike) -> Tensor:
        """Normalises input."""
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        """Returns the settings that ``repr`` shows."""
        return f"{self.num_groups}, {self.num_channels}, eps={self.eps}"
