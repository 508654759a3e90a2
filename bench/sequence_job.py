"""Attention on a sharded sequence. Run as a job, it times that beside gathering the keys."""

import gc
import json
import sys
from collections.abc import Callable
from functools import partial

import numpy as np

import meshcast as mc
from meshcast import dist
from meshcast.nn import functional as F

from .job import best_time

HEADS, WIDTH = 16, 64
KEY_HEADS = {"16 key heads, by a swap": 16, "one key head, by a ring": 1}
Attention = Callable[[mc.Tensor, mc.Tensor, mc.Tensor], mc.Tensor]


def attend(q: mc.Tensor, k: mc.Tensor, v: mc.Tensor) -> mc.Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def gather_and_attend(q: mc.Tensor, k: mc.Tensor, v: mc.Tensor) -> mc.Tensor:
    mesh = q.process_mesh
    assert mesh is not None
    return attend(q, *(dist.reshard(x, mesh, [dist.Replicate()]) for x in (k, v)))


def operands(ranks: int, key_heads: int, tokens: int) -> list[mc.Tensor]:
    """Returns the query, the key, the value and the result's gradient."""
    mc.manual_seed(0)
    mesh = dist.ProcessMesh(list(range(ranks)))
    shapes = [(1, heads, tokens, WIDTH) for heads in (HEADS, key_heads, key_heads, HEADS)]
    return [dist.shard_tensor(mc.randn(shape), mesh, [dist.Shard(2)], True) for shape in shapes]


def both_ways(attention: Attention, given: list[mc.Tensor]) -> list[mc.Tensor]:
    result = attention(*given[:3])
    found = [result, *mc.grad(result, given[:3], given[3])]
    mc.sync()
    return found


def peak_bytes(attention: Attention, ranks: int, key_heads: int) -> int:
    gc.collect()
    before = [mc.memory_stats(rank=rank)["live_bytes"] for rank in range(ranks)]
    with mc.default_device("meta"):
        given = operands(ranks, key_heads, 32_768)
    mc.reset_peak_memory()
    both_ways(attention, given)
    return max(mc.memory_stats(rank=rank)["peak_bytes"] - held for rank, held in enumerate(before))


def times(key_heads: int) -> list[float]:
    given = operands(2, key_heads, 4096)
    runs = [partial(both_ways, attention, given) for attention in (attend, gather_and_attend)]
    for ours, peer in zip(*(run() for run in runs), strict=True):
        if not np.allclose(ours.numpy(), peer.numpy(), atol=1e-3):
            sys.exit("the two ways disagree")
    # The ways take turns, since the machine's speed drifts by more than they differ.
    turns = [[best_time(run, 1, rounds=1) for run in runs] for _ in range(4)]
    return list(map(min, zip(*turns, strict=True)))


if __name__ == "__main__":
    report = {way: times(key_heads) for way, key_heads in KEY_HEADS.items()}
    if dist.process_index() == 0:
        print(json.dumps(report))
