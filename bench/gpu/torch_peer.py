"""PyTorch's side: python3 -m bench.gpu.torch_peer WORK."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from . import common
from .common import HEADS, LAYERS, REHEARSAL, WIDTH

DEVICE = "cpu" if REHEARSAL else "cuda"
# The second replays CUDA graphs. max-autotune alone would take most of the ten minutes.
MODES = "eager", "reduce-overhead"

Weights = dict[str, Tensor]
Attention = Callable[[int, Tensor, Tensor, Tensor], Tensor]


def placed(drawn: dict[str, Any], dtype: torch.dtype) -> Weights:
    """Gives GPT-2's matrices the layout of nn.Linear. Their addresses stay, as a module's do."""
    weights = {
        name: torch.tensor((w.T if ".c_" in name else w).copy(), dtype=dtype, device=DEVICE)
        for name, w in drawn.items()
    }
    return {name: torch.nn.Parameter(w) for name, w in weights.items()}


def wait(_: object) -> None:
    if not REHEARSAL:
        torch.cuda.synchronize()


def linear(weights: Weights, name: str, x: Tensor) -> Tensor:
    return functional.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])


def norm(weights: Weights, name: str, x: Tensor, eps: float = 1e-5) -> Tensor:
    return functional.layer_norm(
        x, (WIDTH,), weights[f"{name}.weight"], weights[f"{name}.bias"], eps
    )


def split_heads(x: Tensor) -> Tensor:
    return x.unflatten(-1, (HEADS, -1)).transpose(1, 2)


def gpt2_hidden(weights: Weights, x: Tensor, attend: Attention) -> Tensor:
    for i in range(LAYERS):
        qkv = linear(weights, f"h.{i}.attn.c_attn", norm(weights, f"h.{i}.ln_1", x))
        mixed = attend(i, *map(split_heads, qkv.chunk(3, -1)))
        x = x + linear(weights, f"h.{i}.attn.c_proj", mixed.transpose(1, 2).flatten(2))
        h = linear(weights, f"h.{i}.mlp.c_fc", norm(weights, f"h.{i}.ln_2", x))
        x = x + linear(weights, f"h.{i}.mlp.c_proj", functional.gelu(h, approximate="tanh"))
    return norm(weights, "ln_f", x)


def training() -> dict[str, Any]:
    weights = placed(common.gpt2_weights(), torch.float32)
    optimizer = torch.optim.AdamW(weights.values(), common.RATE, fused=True)

    def attend(_: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    @torch.compile(fullgraph=True)
    def loss_of(ids: Tensor, targets: Tensor) -> Tensor:
        x = functional.embedding(ids, weights["wte.weight"]) + weights["wpe.weight"]
        hidden = gpt2_hidden(weights, x.bfloat16(), attend)
        logits = functional.linear(hidden, weights["wte.weight"])
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def step(ids: Tensor, targets: Tensor) -> Tensor:
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = loss_of(ids, targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    report = common.training_report(step, partial(torch.tensor, device=DEVICE), wait)
    return report | {"peak": common.peak_bytes(torch.cuda.max_memory_allocated)}


def in_best_mode(function: Any, measure: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
    reports = []
    for mode in MODES:
        run = function if mode == "eager" else torch.compile(function, mode=mode, fullgraph=True)
        with torch.no_grad():
            reports.append(measure(run) | {"mode": mode})
    return min(reports, key=lambda report: report["seconds"])


def bert() -> dict[str, Any]:
    weights = placed(common.bert_weights(), torch.bfloat16)
    words, positions, types = (
        weights[f"embeddings.{name}_embeddings.weight"]
        for name in ("word", "position", "token_type")
    )
    ids = torch.tensor(common.token_ids(common.BERT_BATCH, common.BERT_VOCABULARY), device=DEVICE)

    def output(name: str, x: Tensor, h: Tensor) -> Tensor:
        return norm(weights, f"{name}.LayerNorm", x + linear(weights, f"{name}.dense", h), 1e-12)

    def forward(ids: Tensor) -> Tensor:
        x = functional.embedding(ids, words) + (types[0] + positions[: ids.shape[1]])
        x = norm(weights, "embeddings.LayerNorm", x, 1e-12)
        for i in range(LAYERS):
            layer, parts = f"encoder.layer.{i}", ("query", "key", "value")
            qkv = [split_heads(linear(weights, f"{layer}.attention.self.{p}", x)) for p in parts]
            mixed = functional.scaled_dot_product_attention(*qkv).transpose(1, 2).flatten(2)
            x = output(f"{layer}.attention.output", x, mixed)
            h = functional.gelu(linear(weights, f"{layer}.intermediate.dense", x))
            x = output(f"{layer}.output", x, h)
        return x

    def measure(run: Callable[[Tensor], Tensor]) -> dict[str, Any]:
        seconds = common.seconds_each(lambda: wait(run(ids)), wait)
        return {"result": run(ids)[:, 0].tolist(), "seconds": seconds}

    return in_best_mode(forward, measure)


def token() -> dict[str, Any]:
    """Decodes with a cache of a fixed size, so that one CUDA graph serves every token."""
    weights, room = placed(common.gpt2_weights(), torch.float32), common.PROMPT + common.NEW_TOKENS
    shape = 1, HEADS, room, WIDTH // HEADS
    caches = [[torch.zeros(shape, device=DEVICE) for _ in "kv"] for _ in range(LAYERS)]
    for pair in caches:
        for cache in pair:
            torch._dynamo.mark_static_address(cache)
    every_place = torch.arange(room, device=DEVICE)

    def choose(ids: Tensor, places: Tensor) -> Tensor:
        seen = every_place <= places[:, None]

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            keys, values = caches[layer]
            keys[:, :, places], values[:, :, places] = k, v
            return functional.scaled_dot_product_attention(q, keys, values, seen)

        x = weights["wte.weight"][ids] + weights["wpe.weight"][places]
        last = gpt2_hidden(weights, x, attend)[:, -1]
        return functional.linear(last, weights["wte.weight"]).argmax(-1, keepdim=True)

    def generate(run: Callable[..., Tensor], prompt: Any, count: int) -> list[int]:
        parts = [torch.tensor(prompt, device=DEVICE)]
        parts.append(choose(parts[0], every_place[: common.PROMPT]))
        for place in range(common.PROMPT, common.PROMPT + count - 1):
            # The next replay overwrites a graph's result.
            parts.append(run(parts[-1], every_place[place : place + 1]).clone())
        return torch.cat(parts, 1)[0].tolist()

    return in_best_mode(choose, lambda run: common.token_report(partial(generate, run)))


if __name__ == "__main__":
    common.serve(training, bert, token)
