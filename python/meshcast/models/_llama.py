"""The decoders of the Llama family. Their modules have the names that transformers gives them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import nn
from .._asarray import asarray
from .._dtypes import float32
from .._errors import ArgumentValueError
from .._generated.main import concat, cos, rand_like, sin, split, swapaxes
from ..nn import functional as F
from ..nn._experts import Experts, Router
from ._base import merge_heads
from ._config import ACTIVATIONS, Settings
from ._decoder import Decoder, places_of, visible_keys
from ._weights import Weights

if TYPE_CHECKING:
    from .._types import Tensor, TensorLike


class Context(NamedTuple):
    """What a layer needs to know of the tokens, besides their states."""

    # These two are (1 or batch, 1, tokens, half a head).
    cosines: Tensor
    sines: Tensor
    # With a cache this is the padding mask, and otherwise which earlier keys a query sees.
    mask: Tensor | None
    cache: nn.KVCache | None

    def rotated(self, x: Tensor) -> Tensor:
        first, second = split(x, 2, axis=-1)
        turned = (
            first * self.cosines - second * self.sines,
            second * self.cosines + first * self.sines,
        )
        return concat(turned, axis=-1)


class LlamaAttention(nn.Module):
    """Causal attention with rotary positions, in which a key head serves a group of query heads."""

    def __init__(self, settings: Settings, weights: Weights, name: str, window: int) -> None:
        self.head_width, self.window = settings.head_width, window
        self.attention_dropout = settings.attention_dropout
        for part in "q_proj", "k_proj", "v_proj", "o_proj":
            self.add_module(part, weights.linear(f"{name}.{part}"))
        for part in "q_norm", "k_norm":
            norm = weights.rms_norm(f"{name}.{part}") if settings.has_head_norms else None
            self.add_module(part, norm)

    def _heads(self, x: Tensor, norm: nn.Module | None = None) -> Tensor:
        batch, tokens, width = x.shape
        x = x.reshape((batch, tokens, width // self.head_width, self.head_width))
        return swapaxes(x if norm is None else norm(x), 1, 2)

    def forward(self, x: Tensor, context: Context) -> Any:
        q = context.rotated(self._heads(self.q_proj(x), self.q_norm))
        k = context.rotated(self._heads(self.k_proj(x), self.k_norm))
        v, mask = self._heads(self.v_proj(x)), context.mask
        if context.cache is not None:
            mixed = context.cache.attend(q, k, v, mask=mask, window=self.window or None)
        else:
            rate = self.attention_dropout if self.training else 0.0
            mixed = F.scaled_dot_product_attention(q, k, v, mask, rate, True, enable_gqa=True)
        return self.o_proj(merge_heads(mixed))


class LlamaFeedForward(nn.Module):
    """A gated pair."""

    def __init__(self, settings: Settings, weights: Weights, name: str) -> None:
        for part in "gate_proj", "up_proj", "down_proj":
            self.add_module(part, weights.linear(f"{name}.{part}"))
        self.act_fn = ACTIVATIONS[settings.activation]()

    def forward(self, x: Tensor) -> Any:
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class LlamaMixture(nn.MoE):
    """Mixtral's experts, in the place of a gated pair."""

    def __init__(self, settings: Settings, weights: Weights, name: str) -> None:
        self.width, self.hidden = settings.width, settings.hidden
        self.num_experts, self.top_k = settings.experts, settings.experts_per_token
        parts = "gate.weight", "experts.gate_up_proj", "experts.down_proj"
        gate, gate_up, down = (nn.Parameter(weights.take(f"{name}.{part}")) for part in parts)
        self.gate, self.experts = Router(gate), Experts(gate_up, down, settings.activation)


class LlamaLayer(nn.Module):
    """Attention and a gated pair or experts, each after a norm and inside a residual."""

    # In training, noise scales the input of the experts by up to this much.
    jitter = 0.0

    def __init__(self, settings: Settings, weights: Weights, name: str, window: int) -> None:
        self.self_attn = LlamaAttention(settings, weights, f"{name}.self_attn", window)
        make = LlamaMixture if settings.experts else LlamaFeedForward
        self.mlp, self.jitter = make(settings, weights, f"{name}.mlp"), settings.jitter
        self.input_layernorm = weights.rms_norm(f"{name}.input_layernorm")
        self.post_attention_layernorm = weights.rms_norm(f"{name}.post_attention_layernorm")

    def forward(self, x: Tensor, context: Context, output_router_logits: bool = False) -> Any:
        x = x + self.self_attn(self.input_layernorm(x), context)
        normed = self.post_attention_layernorm(x)
        if self.training and self.jitter:
            normed = normed * (rand_like(normed) * (2 * self.jitter) + (1 - self.jitter))
        if not output_router_logits:
            return x + self.mlp(normed)
        mixed, router_logits = self.mlp(normed, True)
        return x + mixed, router_logits


class LlamaStack(nn.Module):
    """The table, the layers and the last norm. A call stops before that norm."""

    def __init__(self, settings: Settings, weights: Weights) -> None:
        # These are no buffer, since a cast of the model must not round them.
        self.frequencies, self.gain = tuple(settings.frequencies), settings.rotary_gain
        self.embed_tokens = weights.embedding("model.embed_tokens", settings.padding)
        self.layers = nn.ModuleList(
            LlamaLayer(settings, weights, f"model.layers.{i}", window)
            for i, window in enumerate(settings.windows)
        )
        self.norm = weights.rms_norm("model.norm")

    def forward(
        self,
        ids: Tensor,
        caches: Sequence[nn.KVCache] | None,
        mask: Tensor | None,
        output_router_logits: bool = False,
    ) -> Any:
        x, tokens = self.embed_tokens(ids), ids.shape[1]
        places = (
            places_of(tokens, mask) if caches is None else caches[0].positions(tokens, mask=mask)
        )
        angles = places.reshape((-1, 1, tokens, 1)).astype(float32) * asarray(
            self.frequencies, float32
        )
        cosines, sines = ((turn(angles) * self.gain).astype(x.dtype) for turn in (cos, sin))
        windows = [layer.self_attn.window for layer in self.layers]
        masks = {
            window: visible_keys(tokens, mask, window) if caches is None else mask
            for window in dict.fromkeys(windows)
        }
        router_logits = []
        for i, layer in enumerate(self.layers):
            cache = None if caches is None else caches[i]
            context = Context(cosines, sines, masks[windows[i]], cache)
            if output_router_logits:
                x, own = layer(x, context, True)
                router_logits.append(own)
            else:
                x = layer(x, context)
        return (x, router_logits) if output_router_logits else x


class Llama(Decoder):
    """A Llama, Mistral, Mixtral, Qwen2 or Qwen3 with its language-model head.

    ``config`` has the keys of a Hugging Face config.json, and ``weights`` those of its
    checkpoint. Without weights it starts random.
    """

    _family = "llama"

    def __init__(
        self, config: Mapping[str, Any], weights: Mapping[str, TensorLike] | None = None
    ) -> None:
        source = self._begin("Llama", config, weights)
        self.model = LlamaStack(source.settings, source)
        self.lm_head = source.head("lm_head", self.model.embed_tokens)
        source.place(self)

    @property
    def layers(self) -> nn.ModuleList:
        """The same as ``model.layers``."""
        return self.model.layers

    def _has_experts(self) -> bool:
        return any(isinstance(layer.mlp, nn.MoE) for layer in self.layers)

    def forward(
        self,
        input_ids: TensorLike | list[list[int]],
        attention_mask: TensorLike | list[list[int]] | None = None,
        caches: Sequence[nn.KVCache] | None = None,
    ) -> Tensor:
        """Returns logits, (batch, tokens, vocabulary). The mask is 0 at padding.

        Given a cache for each layer, the tokens follow those in the caches, and join them.
        """
        return self._forward("Llama", input_ids, attention_mask, caches)

    def with_router_logits(
        self,
        input_ids: TensorLike | list[list[int]],
        attention_mask: TensorLike | list[list[int]] | None = None,
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns a Mixtral's logits, and each layer's scores for ``F.load_balancing_loss``."""
        op = "with_router_logits"
        if not self._has_experts():
            raise ArgumentValueError(f"{op}: the model has no experts")
        hidden, scores = self.model(*self._checked(op, input_ids, attention_mask, None), True)
        return self._logits(hidden), scores

    def _hidden(self, ids: Tensor, caches: Sequence[nn.KVCache] | None, mask: Tensor | None) -> Any:
        return self.model(ids, caches, mask)

    def _windows(self) -> list[int]:
        return [layer.self_attn.window for layer in self.layers]

    def _logits(self, hidden: Tensor) -> Any:
        return self.lm_head(self.model.norm(hidden))
