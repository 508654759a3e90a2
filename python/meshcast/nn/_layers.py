"""The layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

from .. import _api, _go
from .._dtypes import DType, float32
from .._errors import ArgumentValueError, wrong_type
from .._nested import MAX_DIMS
from .._scope import no_grad
from . import functional as F
from ._module import Module
from ._parameter import Parameter
from ._quantize import Quantizable

if TYPE_CHECKING:
    from .._types import Tensor, TensorLike


def checked_dtype(op: str, dtype: DType | None) -> DType:
    """Checks a layer's dtype, which is float32 by default."""
    if not isinstance(dtype, DType | None):
        raise wrong_type(op, "dtype", "a dtype", dtype)
    return dtype or float32


def filled_parameter(op: str, shape: Sequence[int], value: float, dtype: DType | None) -> Parameter:
    """Returns a new parameter in which every element is the same."""
    return Parameter._adopt(_go.norm_weight(op, shape, value, checked_dtype(op, dtype)))


class Linear(Quantizable):
    """Computes ``input @ weight.T + bias``. Both start uniform within 1/sqrt(in_features)."""

    # A sequence-parallel plan sets this, to shard the product before the bias is added.
    _place_product: Callable[[Tensor], Tensor] | None = None

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, *, dtype: DType | None = None
    ) -> None:
        op = "Linear"
        self.in_features = _api.integer(op, "in_features", in_features)
        self.out_features = _api.integer(op, "out_features", out_features)
        settings = _api.flag(op, "bias", bias), checked_dtype(op, dtype)
        made = _go.linear_weights(self.in_features, self.out_features, *settings)
        self.weight = Parameter._adopt(made.weight)
        self.bias = None if made.bias is None else Parameter._adopt(made.bias)

    def forward(self, input: TensorLike) -> Tensor:
        """Maps the last axis of input."""
        if self._place_product is None:
            return self._product(input, self.bias)
        product = self._place_product(self._product(input, None))
        return product if self.bias is None else product + self.bias

    def _product(self, input: TensorLike, bias: Tensor | None) -> Tensor:
        if (coding := self._coding) is None:
            return F.linear(input, self.weight, bias)
        return _go.quantized_linear(input, self.weight_blocks, bias, coding.width, coding.dtype)

    def extra_repr(self) -> str:
        """Returns the settings that ``repr`` shows."""
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}"


class Embedding(Quantizable):
    """Looks up rows of a table, which starts standard normal.

    Row ``padding_idx`` starts as zeros and gets no gradient.
    """

    _is_table = True

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        dtype: DType | None = None,
    ) -> None:
        op = "Embedding"
        self.num_embeddings = rows = _api.integer(op, "num_embeddings", num_embeddings)
        self.embedding_dim = width = _api.integer(op, "embedding_dim", embedding_dim)
        if padding_idx is not None:
            if not -rows <= _api.integer(op, "padding_idx", padding_idx) < rows:
                raise ArgumentValueError(
                    f"{op}: padding_idx must be one of the {rows} rows, got {padding_idx}"
                )
            padding_idx %= rows
        self.padding_idx = padding_idx
        table = _go.embedding_weight(rows, width, checked_dtype(op, dtype))
        self.weight = Parameter._adopt(table)
        if padding_idx is not None:
            with no_grad():
                self.weight[padding_idx] = 0

    def forward(self, input: TensorLike) -> Tensor:
        """Returns a row for each id."""
        if (coding := self._coding) is not None:
            return _go.quantized_embedding(input, self.weight_blocks, coding.width, coding.dtype)
        return F.embedding(input, self.weight, padding_idx=self.padding_idx)

    def extra_repr(self) -> str:
        """Returns the settings that ``repr`` shows."""
        return f"{self.num_embeddings}, {self.embedding_dim}"


class _Norm(Module):
    def __init__(self, op: str, shape: Any, affine: bool, dtype: DType | None) -> None:
        lengths = shape if isinstance(shape, Sequence) else [shape]
        if len(list(islice(lengths, MAX_DIMS + 1))) > MAX_DIMS:
            raise ArgumentValueError(f"{op}: normalized_shape must have at most {MAX_DIMS} dims")
        self.normalized_shape = tuple(_api.integer(op, "normalized_shape", n) for n in lengths)
        self.elementwise_affine = _api.flag(op, "elementwise_affine", affine)
        self.weight = self._filled(op, 1.0, dtype) if affine else None

    def _filled(self, op: str, value: float, dtype: DType | None) -> Parameter:
        return filled_parameter(op, self.normalized_shape, value, dtype)

    def extra_repr(self) -> str:
        """Returns the settings that ``repr`` shows."""
        return f"{self.normalized_shape}, eps={self.eps}"


class LayerNorm(_Norm):
    """Gives the last axes mean 0 and variance 1, and then a gain and a bias."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        dtype: DType | None = None,
    ) -> None:
        op = "LayerNorm"
        super().__init__(op, normalized_shape, elementwise_affine, dtype)
        self.eps = _api.number(op, "eps", eps)
        with_bias = _api.flag(op, "bias", bias) and elementwise_affine
        self.bias = self._filled(op, 0.0, dtype) if with_bias else None

    def forward(self, input: TensorLike) -> Tensor:
        """Normalises input."""
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_Norm):
    """Divides the last axes by their root mean square, and then gives them a gain."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        dtype: DType | None = None,
    ) -> None:
        super().__init__("RMSNorm", normalized_shape, elementwise_affine, dtype)
        self.eps = None if eps is None else _api.number("RMSNorm", "eps", eps)

    def forward(self, input: TensorLike) -> Tensor:
        """Normalises input."""
        return F.rms_norm(input, self.normalized_shape, self.weight, self.eps)


class Dropout(Module):
    """In training, zeroes each element with probability p and scales up the rest."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = _api.number("Dropout", "p", p)
        if not 0 <= self.p <= 1:
            raise ArgumentValueError(f"Dropout: p must be in [0, 1], got {p}")

    def forward(self, input: TensorLike) -> Tensor:
        """Draws a mask, which is the same on every layout."""
        return F.dropout(input, self.p, self.training)

    def extra_repr(self) -> str:
        """Returns the settings that ``repr`` shows."""
        return f"p={self.p}"
