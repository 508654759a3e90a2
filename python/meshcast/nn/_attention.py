"""PyTorch's attention layer."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from .. import _api
from .._dtypes import bool as bool_
from .._errors import ArgumentValueError
from .._generated.main import arange, broadcast_to, concat, split, swapaxes, where
from .._tensor import as_optional_tensor, as_tensor
from . import functional as F
from . import init
from ._layers import Linear, filled_parameter
from ._module import Module

if TYPE_CHECKING:
    from .._types import DType, Tensor, TensorLike

_OP = "MultiheadAttention"


def _as_bias(name: str, mask: Tensor, dtype: DType, *shapes: tuple[int, ...]) -> Tensor:
    if mask.shape not in shapes:
        wanted = " or ".join(map(str, shapes))
        raise ArgumentValueError(f"{_OP}: {name} must have shape {wanted}, got {mask.shape}")
    if mask.dtype is not bool_ and not mask.dtype.name.endswith(("float16", "float32", "float64")):
        raise ArgumentValueError(f"{_OP}: {name} must hold bools or floats, got {mask.dtype.name}")
    return (where(mask, -math.inf, 0.0) if mask.dtype is bool_ else mask).astype(dtype)


class MultiheadAttention(Module):
    """Attention with its four projections. As in PyTorch, a mask is true where a key is hidden.

    Only with ``need_weights=False`` are the scores never held whole.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        *,
        dtype: DType | None = None,
    ) -> None:
        width = self.embed_dim = _api.integer(_OP, "embed_dim", embed_dim)
        self.num_heads = _api.integer(_OP, "num_heads", num_heads)
        if min(width, num_heads) < 1 or width % num_heads:
            raise ArgumentValueError(
                f"{_OP}: embed_dim must be a positive multiple of num_heads, "
                f"got {embed_dim} and {num_heads}"
            )
        self.head_dim, self.dropout = width // num_heads, _api.number(_OP, "dropout", dropout)
        self.kdim = width if kdim is None else _api.integer(_OP, "kdim", kdim)
        self.vdim = width if vdim is None else _api.integer(_OP, "vdim", vdim)
        self.add_zero_attn = _api.flag(_OP, "add_zero_attn", add_zero_attn)
        self.batch_first = _api.flag(_OP, "batch_first", batch_first)

        def zeros(*shape: int) -> Any:
            return filled_parameter(_OP, shape, 0.0, dtype)

        is_joint = self.kdim == self.vdim == width
        self.in_proj_weight = init.xavier_uniform_(zeros(3 * width, width)) if is_joint else None
        for name, inputs in ("q", width), ("k", self.kdim), ("v", self.vdim):
            weight = None if is_joint else init.xavier_uniform_(zeros(width, inputs))
            self.register_parameter(f"{name}_proj_weight", weight)
        self.in_proj_bias = zeros(3 * width) if _api.flag(_OP, "bias", bias) else None
        self.bias_k = self.bias_v = None
        if _api.flag(_OP, "add_bias_kv", add_bias_kv):
            self.bias_k, self.bias_v = (init.xavier_normal_(zeros(1, 1, width)) for _ in "kv")
        self.out_proj = Linear(width, width, bias, dtype=dtype)
        if self.out_proj.bias is not None:
            init.zeros_(self.out_proj.bias)

    def _heads(self, inputs: list[Tensor]) -> list[Tensor]:
        """Takes (batch, tokens, width), and gives (batch, heads, tokens, a head's width)."""
        weights: Any = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        if self.in_proj_weight is not None:
            weights = split(self.in_proj_weight, 3)
        biases = [None] * 3 if self.in_proj_bias is None else split(self.in_proj_bias, 3)
        heads: list[Tensor] = []
        for x, weight, bias, last in zip(
            inputs, weights, biases, [None, self.bias_k, self.bias_v], strict=True
        ):
            x = F.linear(x, weight, bias)
            if last is not None:
                x = concat([x, broadcast_to(last.astype(x.dtype), (len(x), 1, x.shape[2]))], 1)
            if heads and self.add_zero_attn:
                x = F.pad(x, (0, 0, 0, 1))
            heads.append(swapaxes(x.reshape((*x.shape[:2], self.num_heads, self.head_dim)), 1, 2))
        return heads

    def _bias(
        self, q: Tensor, keys: int, padding: Tensor | None, mask: Tensor | None
    ) -> Tensor | None:
        batch, heads, queries, _ = q.shape
        bias = None
        if mask is not None:
            shapes = (queries, keys), (batch * heads, queries, keys)
            bias = _as_bias("attn_mask", mask, q.dtype, *shapes)
            bias = bias if bias.ndim == 2 else bias.reshape((batch, heads, queries, keys))
        if padding is not None:
            more = _as_bias("key_padding_mask", padding, q.dtype, (batch, keys))[:, None, None]
            bias = more if bias is None else bias + more
        added = (self.bias_k is not None) + self.add_zero_attn
        return F.pad(bias, (0, added)) if bias is not None and added else bias

    def forward(
        self,
        query: TensorLike,
        key: TensorLike,
        value: TensorLike,
        key_padding_mask: TensorLike | None = None,
        need_weights: bool = True,
        attn_mask: TensorLike | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the result and the weights. ``is_causal`` stands for an absent ``attn_mask``."""
        given = {"query": query, "key": key, "value": value}
        inputs = [as_tensor(_OP, name, x) for name, x in given.items()]
        padding = as_optional_tensor(_OP, "key_padding_mask", key_padding_mask)
        mask = as_optional_tensor(_OP, "attn_mask", attn_mask)
        if {x.ndim for x in inputs} not in ({2}, {3}):
            shapes = [x.shape for x in inputs]
            raise ArgumentValueError(f"{_OP}: the inputs must all have 2 dims or 3, got {shapes}")
        is_batched = inputs[0].ndim == 3
        if not is_batched:
            inputs, padding = [x[None] for x in inputs], None if padding is None else padding[None]
        elif not self.batch_first:
            inputs = [swapaxes(x, 0, 1) for x in inputs]
        if len({len(x) for x in inputs}) > 1:
            raise ArgumentValueError(f"{_OP}: query, key and value must have one batch size")
        (q, k, v), keys = self._heads(inputs), inputs[1].shape[1]
        rate = self.dropout if self.training else 0.0
        if _api.flag(_OP, "is_causal", is_causal) and not need_weights and padding is None:
            # As in PyTorch, the hint wins over the mask here.
            mask = None
        elif is_causal and mask is None:
            mask = arange(q.shape[2])[:, None] < arange(keys)
        bias, weights = self._bias(q, keys, padding, mask), None
        if need_weights:
            scores = (q / math.sqrt(self.head_dim)) @ k.mT
            weights = F.dropout(F.softmax(scores if bias is None else scores + bias), rate)
            mixed, weights = weights @ v, weights.mean(1) if average_attn_weights else weights
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, bias, rate, is_causal and bias is None)
        result = self.out_proj(swapaxes(mixed, 1, 2).reshape((len(q), q.shape[2], self.embed_dim)))
        if not is_batched:
            return result[0], None if weights is None else weights[0]
        return result if self.batch_first else swapaxes(result, 0, 1), weights
