"""The GPT-2 decoder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .. import _api, dist, nn
from .._compile import Compiled
from .._dtypes import int64
from .._errors import ArgumentValueError, CheckpointError, wrong_type
from .._generated.main import arange, concat, split, where
from .._scope import no_grad
from ..nn import functional as F
from ._base import Pretrained, as_ids, merge_heads, require_positions, split_heads
from ._config import ACTIVATIONS, Settings
from ._sampling import Sampler
from ._weights import Naming, Weights, linear_of

if TYPE_CHECKING:
    from .._random import Generator
    from .._types import Tensor, TensorLike

_NAMING = Naming("transformer.", "wpe.weight", "h.")


def _linears(weights: Weights, name: str, inputs: int, outputs: int, count: int) -> list[nn.Linear]:
    """The checkpoint has a weight as (in, out), and those of q, k and v side by side."""
    joins_residual = name.endswith(".c_proj")
    joined = weights.take(f"{name}.weight", inputs, count * outputs, joins_residual=joins_residual)
    matrices, biases = (
        split(joined, count, axis=1),
        split(weights.bias(name, count * outputs), count),
    )
    return [linear_of(w.T.clone(), b.clone()) for w, b in zip(matrices, biases, strict=True)]


class GPT2Layer(nn.Module):
    """Causal attention and a feed-forward pair, each after a norm and inside a residual."""

    def __init__(self, settings: Settings, weights: Weights, name: str) -> None:
        width, hidden = settings.width, settings.hidden
        self.heads, self.attention_dropout = settings.heads, settings.attention_dropout
        self.attention_norm = weights.norm(f"{name}.ln_1", width, settings.eps)
        self.query, self.key, self.value = _linears(weights, f"{name}.attn.c_attn", width, width, 3)
        [self.out] = _linears(weights, f"{name}.attn.c_proj", width, width, 1)
        self.feed_forward_norm = weights.norm(f"{name}.ln_2", width, settings.eps)
        [self.up] = _linears(weights, f"{name}.mlp.c_fc", width, hidden, 1)
        [self.down] = _linears(weights, f"{name}.mlp.c_proj", hidden, width, 1)
        self.activation = ACTIVATIONS[settings.activation]()
        self.dropout = nn.Dropout(settings.dropout)

    def forward(self, x: Tensor, cache: nn.KVCache | None) -> Any:
        h = self.attention_norm(x)
        q, k, v = (split_heads(part(h), self.heads) for part in (self.query, self.key, self.value))
        if cache is None:
            rate = self.attention_dropout if self.training else 0.0
            mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=rate, is_causal=True)
        else:
            mixed = cache.attend(q, k, v)
        x = x + self.dropout(self.out(merge_heads(mixed)))
        return x + self.dropout(self.down(self.activation(self.up(self.feed_forward_norm(x)))))


class GPT2(Pretrained):
    """GPT-2 with its language-model head.

    ``config`` has the keys of a Hugging Face config.json, and ``weights`` those of its
    checkpoint. Without weights it starts random.
    """

    _model_type = "gpt2"
    _compiled_step: Compiled | None = None

    def __init__(
        self, config: Mapping[str, Any], weights: Mapping[str, TensorLike] | None = None
    ) -> None:
        settings = self._read("GPT2", config)
        source = Weights("GPT2", settings, _NAMING, weights)
        table = settings.vocabulary, settings.width
        self.config = dict(config)
        if settings.is_tied:
            _merge_tied(source, table)
        self.tokens = source.embedding("wte", *table)
        self.positions = source.embedding("wpe", settings.positions, settings.width)
        self.dropout = nn.Dropout(settings.embedding_dropout)
        self.layers = nn.ModuleList(
            GPT2Layer(settings, source, f"h.{i}") for i in range(settings.layers)
        )
        self.norm = source.norm("ln_f", settings.width, settings.eps)
        head = self.tokens.weight if settings.is_tied else source.take("lm_head.weight", *table)
        self.head = linear_of(head, None)
        # Old checkpoints hold each layer's causal mask.
        source.refuse_unused(r"lm_head\..*|h\.(?!\d+\.attn\.(masked_)?bias$).*")
        source.place(self)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_compiled_step"}

    def tensor_parallel_plan(self) -> dict[str, dist.ParallelStyle]:
        """Returns the plan for ``dist.parallelize``: heads, hidden units and the vocabulary."""
        return super().tensor_parallel_plan() | {"head": dist.ColWiseParallel()}

    def forward(
        self, input_ids: TensorLike | list[list[int]], caches: Sequence[nn.KVCache] | None = None
    ) -> Tensor:
        """Returns logits, (batch, tokens, vocabulary).

        Given a cache for each layer, the tokens follow those in the caches, and join them.
        """
        if caches is not None:
            if not isinstance(caches, Sequence) or any(type(c) is not nn.KVCache for c in caches):
                raise wrong_type("GPT2", "caches", "a list of KVCache", caches)
            if len(caches) != len(self.layers) or len({*caches}) != len(caches):
                raise ArgumentValueError(
                    f"GPT2: caches must have a cache of its own for each of the "
                    f"{len(self.layers)} layers, got {len({*caches})} in a list of {len(caches)}"
                )
        hidden = self._hidden(as_ids("GPT2", "input_ids", input_ids), caches)
        logits: Tensor = self.head(self.norm(hidden))
        return logits

    def _hidden(self, ids: Tensor, caches: Sequence[nn.KVCache] | None) -> Any:
        tokens, limit = ids.shape[1], self.positions.num_embeddings
        require_positions("GPT2", tokens, self.positions)
        places = arange(tokens) if caches is None else caches[0].positions(tokens, limit)
        x = self.dropout(self.tokens(ids) + self.positions(places))
        for i, layer in enumerate(self.layers):
            x = layer(x, None if caches is None else caches[i])
        return x

    def _next_logits(self, ids: Tensor, caches: Sequence[nn.KVCache]) -> Any:
        return self.head(self.norm(self._hidden(ids, caches)[:, -1]))

    def generate(
        self,
        input_ids: TensorLike | list[list[int]],
        max_new_tokens: int,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        generator: Generator | None = None,
        eos_token_id: int | None = None,
        compile: bool = True,
    ) -> Tensor:
        """Returns the prompts, which have one length, followed by the new tokens.

        It is greedy unless temperature is above 0. Then it draws from the top_k likeliest
        tokens, and of those, the fewest that have top_p of the probability. A row repeats
        eos_token_id once it has given it, and generation stops when every row has.
        """
        op = "generate"
        ids = as_ids(op, "input_ids", input_ids).astype(int64)
        if (count := _api.integer(op, "max_new_tokens", max_new_tokens)) < 0:
            raise ArgumentValueError(f"{op}: max_new_tokens must not be negative, got {count}")
        require_positions(op, ids.shape[1] + count, self.positions)
        choose = Sampler(temperature, top_k, top_p, generator)
        end = None if eos_token_id is None else _api.integer(op, "eos_token_id", eos_token_id)
        step: Any = self._next_logits
        if _api.flag(op, "compile", compile):
            self._compiled_step = self._compiled_step or Compiled(step)
            step = self._compiled_step._for_loop()
        parts, caches = [ids], [nn.KVCache() for _ in self.layers]
        with no_grad():
            for _ in range(count):
                chosen = choose(step(parts[-1], caches))
                if end is not None and len(parts) > 1:
                    chosen = where(parts[-1] == end, end, chosen)
                parts.append(chosen)
                if end is not None and (chosen == end).all():
                    break
            return _joined(parts)


def _joined(parts: list[Tensor]) -> Tensor:
    """Joins tokens on the host, since a device would compile a program for each number of them."""
    device = parts[-1].device
    if device in ("cpu", "meta"):
        return concat(parts, axis=1)
    return concat([part.to_device("cpu") for part in parts], axis=1).to_device(device)


def _merge_tied(source: Weights, table: tuple[int, int]) -> None:
    """A checkpoint may hold the tied table under either name, or under both."""
    if "lm_head.weight" not in source.unused:
        return
    head = source.take("lm_head.weight", *table)
    tokens = source.unused.setdefault("wte.weight", head)
    if tokens.shape == table and (tokens != head).any():
        raise CheckpointError(
            f"{source.op}: lm_head.weight differs from wte.weight, "
            "but the config's tie_word_embeddings is not false"
        )
