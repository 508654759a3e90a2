"""The GPT-2 decoder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .. import nn
from ..nn import functional as F
from ._base import merge_heads, require_positions, split_heads
from ._config import ACTIVATIONS, Settings
from ._decoder import Decoder, places_of, visible_keys
from ._weights import Weights

if TYPE_CHECKING:
    from .._types import Tensor, TensorLike


class GPT2Layer(nn.Module):
    """Causal attention and a feed-forward pair, each after a norm and inside a residual."""

    def __init__(self, settings: Settings, weights: Weights, name: str) -> None:
        self.heads, self.attention_dropout = settings.heads, settings.attention_dropout
        self.attention_norm = weights.layer_norm(f"{name}.attention_norm")
        for part in "query", "key", "value", "out":
            self.add_module(part, weights.linear(f"{name}.{part}"))
        self.feed_forward_norm = weights.layer_norm(f"{name}.feed_forward_norm")
        self.up, self.down = weights.linear(f"{name}.up"), weights.linear(f"{name}.down")
        self.activation = ACTIVATIONS[settings.activation]()
        self.dropout = nn.Dropout(settings.dropout)

    def forward(self, x: Tensor, cache: nn.KVCache | None, mask: Tensor | None = None) -> Any:
        """With a cache the mask is that of the padding, and otherwise of the keys to be seen."""
        h = self.attention_norm(x)
        q, k, v = (split_heads(part(h), self.heads) for part in (self.query, self.key, self.value))
        if cache is None:
            rate = self.attention_dropout if self.training else 0.0
            mixed = F.scaled_dot_product_attention(q, k, v, mask, rate, is_causal=True)
        else:
            mixed = cache.attend(q, k, v, mask=mask)
        x = x + self.dropout(self.out(merge_heads(mixed)))
        return x + self.dropout(self.down(self.activation(self.up(self.feed_forward_norm(x)))))


class GPT2(Decoder):
    """GPT-2 with its language-model head.

    ``config`` has the keys of a Hugging Face config.json, and ``weights`` those of its
    checkpoint. Without weights it starts random.
    """

    _family = "gpt2"

    def __init__(
        self, config: Mapping[str, Any], weights: Mapping[str, TensorLike] | None = None
    ) -> None:
        source = self._begin("GPT2", config, weights)
        settings = source.settings
        self.tokens, self.positions = source.embedding("tokens"), source.embedding("positions")
        self.dropout = nn.Dropout(settings.embedding_dropout)
        self.layers = nn.ModuleList(
            GPT2Layer(settings, source, f"layers.{i}") for i in range(settings.layers)
        )
        self.norm = source.layer_norm("norm")
        self.head = source.head("head", self.tokens)
        source.place(self)

    def forward(
        self,
        input_ids: TensorLike | list[list[int]],
        caches: Sequence[nn.KVCache] | None = None,
        attention_mask: TensorLike | list[list[int]] | None = None,
    ) -> Tensor:
        """Returns logits, (batch, tokens, vocabulary). The mask is 0 at padding.

        Given a cache for each layer, the tokens follow those in the caches, and join them.
        """
        return self._forward("GPT2", input_ids, attention_mask, caches)

    def _require_length(self, op: str, tokens: int) -> None:
        require_positions(op, tokens, self.positions)

    def _hidden(self, ids: Tensor, caches: Sequence[nn.KVCache] | None, mask: Tensor | None) -> Any:
        self._require_length("GPT2", tokens := ids.shape[1])
        if caches is not None:
            places = caches[0].positions(tokens, self.positions.num_embeddings, mask)
        else:
            places, mask = places_of(tokens, mask), visible_keys(tokens, mask)
        x = self.dropout(self.tokens(ids) + self.positions(places))
        for i, layer in enumerate(self.layers):
            cache = None if caches is None else caches[i]
            # A layer's replacement or hook may take only the first two.
            x = layer(x, cache) if mask is None else layer(x, cache, mask)
        return x

    def _logits(self, hidden: Tensor) -> Any:
        return self.head(self.norm(hidden))
