"""A mixture of experts.

One dense float32 layer on two threads, beside the faster of the two ways in which transformers runs
Mixtral's block. Sizes are tokens x width x hidden units, and how many of the experts a token takes.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers
from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

import meshcast as mc
from meshcast import nn

from .. import peaks
from ..harness import Row, assert_agree, best_times, eager, random_pair, synced, threads

# Tokens, width, hidden units, experts, and those that a token takes.
SIZES = [
    (1024, 512, 1024, 8, 2),
    (512, 512, 256, 64, 8),
    (256, 128, 256, 8, 2),
    (1, 1024, 3584, 8, 2),
]


def peer_of(moe: nn.MoE, implementation: str) -> MixtralSparseMoeBlock:
    config = transformers.MixtralConfig(
        hidden_size=moe.width,
        intermediate_size=moe.hidden,
        num_local_experts=moe.num_experts,
        num_experts_per_tok=moe.top_k,
        experts_implementation=implementation,
    )
    block = MixtralSparseMoeBlock(config)
    block.load_state_dict({name: torch.tensor(p.numpy()) for name, p in moe.state_dict().items()})
    return block


def infer(library: Any, layer: Any, x: Any) -> Any:
    with library.no_grad():
        return layer(x)


def train(grad: Any, layer: Any, x: Any) -> Any:
    return grad([layer(x)], [x, *layer.parameters()], [x.detach()])


def rows() -> Iterator[Row]:
    for tokens, width, hidden, experts, top_k in SIZES:
        mc.manual_seed(0)
        moe = nn.MoE(width, hidden, experts, top_k)
        peers = [peer_of(moe, name) for name in ("grouped_mm", "eager")]
        x, peer_x = (each.requires_grad_() for each in random_pair(1, tokens, width))
        passes = {"forward": (partial(infer, mc), partial(infer, torch))}
        if tokens > 1:
            passes["and backward"] = partial(train, mc.grad), partial(train, torch.autograd.grad)
        for name, (run, peer_run) in passes.items():
            ours, others = partial(run, moe, x), [partial(peer_run, p, peer_x) for p in peers]
            with threads(2):
                for other in others:
                    assert_agree(ours(), other())
                own, *theirs = best_times(synced(ours), *map(eager, others), rounds=5)
            work = f"{tokens} x {width} x {hidden}, {top_k} of {experts}: {name}"
            weights = 3 * width * hidden * top_k
            share = (
                peaks.computing((2 if name == "forward" else 6) * tokens * weights, own)
                if tokens > 1
                else peaks.reading(4 * weights, own)
            )
            yield Row(work, own, min(theirs), "transformers", 0.8, of_peak=share)
