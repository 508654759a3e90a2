"""Float32 kernels on two threads, forward and backward.

The peer is the faster of PyTorch and `jax.jit`. The share of the peak counts each operand and
result once, and is given only where they are too large for the cache.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
import torch

import meshcast as mc
from meshcast.nn import functional

from .. import peaks, processor
from ..harness import Row, compare, jitted, random_pair, threads

WIDTH = 1024
ROUNDS = 6
CACHED_BYTES = 32 << 20
JAX_FUNCTIONS = SimpleNamespace(
    gelu=partial(jax.nn.gelu, approximate=False),
    softmax=jax.nn.softmax,
    layer_norm=lambda x, _, weight, bias: jax.nn.standardize(x, epsilon=1e-5) * weight + bias,
    embedding=lambda ids, table: table[ids],
    scaled_dot_product_attention=lambda q, k, v: jax.nn.softmax(q @ k.mT / q.shape[-1] ** 0.5) @ v,
)


def cases(count: int) -> Iterator[tuple[str, list[tuple[int, ...]], Callable[..., Any]]]:
    """Yields a name, the inputs' shapes, and a function of a library, its F and the inputs."""
    matrix, row = (count, WIDTH), (WIDTH,)
    ids = np.random.default_rng(0).integers(0, count, count)
    own_ids = {mc: mc.asarray(ids), torch: torch.tensor(ids), jax.numpy: ids}
    heads = (count // 64, 4, 256, 64)
    yield "exp", [matrix], lambda lib, _, x: lib.exp(x)
    yield "tanh", [matrix], lambda lib, _, x: lib.tanh(x)
    yield "GELU", [matrix], lambda _, f, x: f.gelu(x)
    yield "softmax", [matrix], lambda _, f, x: f.softmax(x, -1)
    yield "layer norm", [matrix, row, row], lambda _, f, x, w, b: f.layer_norm(x, row, w, b)
    yield "sum of each column", [matrix], lambda _, __, x: x.sum(0)
    yield "sum of each row", [matrix], lambda _, __, x: x.sum(1)
    yield "add a row", [matrix, row], lambda _, __, x, y: x + y
    yield "add a column", [matrix, (count, 1)], lambda _, __, x, y: x + y
    yield (
        "transposed copy",
        [matrix],
        lambda lib, _, x: x.T.contiguous() if lib is torch else x.T.clone() if lib is mc else x.T,
    )
    yield "embedding", [matrix], lambda lib, f, table: f.embedding(own_ids[lib], table)
    yield "attention", [heads] * 3, lambda _, f, *qkv: f.scaled_dot_product_attention(*qkv)


def both_peers(in_torch: Callable[[], Any], *in_jax: Any) -> dict[str, Callable[[], Any]]:
    return {"PyTorch": in_torch} | ({} if processor.is_capped() else {"`jax.jit`": jitted(*in_jax)})


def both_ways(name: str, shapes: list[tuple[int, ...]], work: Callable[..., Any]) -> Iterator[Row]:
    inputs, peer_inputs = zip(*(random_pair(*s, seed=i) for i, s in enumerate(shapes)), strict=True)
    ours = partial(work, mc, functional, *inputs)
    peer = partial(work, torch, torch.nn.functional, *peer_inputs)
    in_jax = partial(work, jax.numpy, JAX_FUNCTIONS)
    row = compare(name, ours, both_peers(peer, in_jax, *inputs), 1.5, ROUNDS)
    nbytes = 4 * (sum(map(math.prod, shapes)) + ours().size)
    if len(shapes[0]) == 4:
        operations = 4 * math.prod(shapes[0]) * shapes[0][2]
        row = replace(row, of_peak=peaks.computing(operations, row.ours))
    elif nbytes > CACHED_BYTES:
        row = replace(row, of_peak=peaks.reading(nbytes, row.ours))
    yield row
    pull_back = jax.vjp(in_jax, *(jax.numpy.array(x.numpy()) for x in inputs))[1]
    for x in inputs + peer_inputs:
        x.requires_grad = True
    result, peer_result = ours(), peer()
    seed, peer_seed = random_pair(*result.shape, seed=9)
    in_torch = partial(
        torch.autograd.grad, [peer_result], peer_inputs, [peer_seed], retain_graph=True
    )
    peers = both_peers(in_torch, lambda pull_back, seed: pull_back(seed), pull_back, seed)
    backward = partial(mc.grad, [result], inputs, [seed], retain_graph=True)
    yield compare(f"{name}, backward", backward, peers, 1.5, ROUNDS)


def rows() -> Iterator[Row]:
    measured = []
    with threads(2):
        for millions in 1, 16:
            for name, shapes, work in cases((millions << 20) // WIDTH):
                for row in both_ways(f"{name}, {millions}M", shapes, work):
                    measured.append(row)
                    yield row
    ours = math.exp(np.mean([math.log(row.ours) for row in measured]))
    peer = math.exp(np.mean([math.log(row.peer) for row in measured]))
    yield Row("geometric mean", ours, peer, "the faster", 1.0)
