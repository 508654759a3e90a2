"""The BERT encoder."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .. import nn
from .._errors import ArgumentValueError
from .._generated.main import arange
from ..nn import functional as F
from ._base import Pretrained, as_ids, as_rows, merge_heads, require_positions, split_heads
from ._config import ACTIVATIONS, Settings
from ._weights import Weights

if TYPE_CHECKING:
    from .._types import Tensor, TensorLike


class BertLayer(nn.Module):
    """Attention and a feed-forward pair, each followed by its residual and a norm."""

    def __init__(self, settings: Settings, weights: Weights, name: str) -> None:
        self.heads, self.attention_dropout = settings.heads, settings.attention_dropout
        for part in "query", "key", "value", "out":
            self.add_module(part, weights.linear(f"{name}.{part}"))
        self.attention_norm = weights.layer_norm(f"{name}.attention_norm")
        self.up, self.down = weights.linear(f"{name}.up"), weights.linear(f"{name}.down")
        self.feed_forward_norm = weights.layer_norm(f"{name}.feed_forward_norm")
        self.activation = ACTIVATIONS[settings.activation]()
        self.dropout = nn.Dropout(settings.dropout)

    def forward(self, x: Tensor, allowed: Tensor | None) -> Any:
        q, k, v = (split_heads(part(x), self.heads) for part in (self.query, self.key, self.value))
        rate = self.attention_dropout if self.training else 0.0
        mixed = F.scaled_dot_product_attention(q, k, v, allowed, rate)
        x = self.attention_norm(x + self.dropout(self.out(merge_heads(mixed))))
        return self.feed_forward_norm(x + self.dropout(self.down(self.activation(self.up(x)))))


class Bert(Pretrained):
    """The BERT encoder, without a pooler or a task's head.

    ``config`` has the keys of a Hugging Face config.json, and ``weights`` those of its
    checkpoint. Without weights it starts random.
    """

    _family = "bert"

    def __init__(
        self, config: Mapping[str, Any], weights: Mapping[str, TensorLike] | None = None
    ) -> None:
        source = self._begin("Bert", config, weights)
        settings = source.settings
        self.tokens = source.embedding("tokens", settings.padding)
        self.positions = source.embedding("positions")
        self.token_types = source.embedding("token_types")
        self.norm = source.layer_norm("norm")
        self.dropout = nn.Dropout(settings.embedding_dropout)
        self.layers = nn.ModuleList(
            BertLayer(settings, source, f"layers.{i}") for i in range(settings.layers)
        )
        source.place(self)

    def forward(
        self,
        input_ids: TensorLike | list[list[int]],
        attention_mask: TensorLike | list[list[int]] | None = None,
        token_type_ids: TensorLike | list[list[int]] | None = None,
    ) -> Tensor:
        """Returns the last hidden state, (batch, tokens, width). The mask is 0 at padding."""
        ids = as_ids("Bert", "input_ids", input_ids)
        require_positions("Bert", ids.shape[1], self.positions)
        allowed = None
        if attention_mask is not None:
            allowed = (_shaped_like(ids, "attention_mask", attention_mask) != 0)[:, None, None]
        if token_type_ids is None:
            types = self.token_types(arange(1))
        else:
            types = self.token_types(_shaped_like(ids, "token_type_ids", token_type_ids))
        places = types + self.positions(arange(ids.shape[1]))
        x: Tensor = self.dropout(self.norm(self.tokens(ids) + places))
        for layer in self.layers:
            x = layer(x, allowed)
        return x


def _shaped_like(ids: Tensor, name: str, value: object) -> Tensor:
    if (tensor := as_rows("Bert", name, value)).shape != ids.shape:
        raise ArgumentValueError(
            f"Bert: {name} must have the shape of input_ids, {ids.shape}, got {tensor.shape}"
        )
    return tensor
