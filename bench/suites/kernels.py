"""Float32 kernels on two threads, forward and backward."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

import meshcast as mc
from meshcast.nn import functional

from ..harness import Row, compare, random_pair, threads

WIDTH = 1024
ROUNDS = 9


def cases(count: int) -> Iterator[tuple[str, list[tuple[int, ...]], Callable[..., Any]]]:
    """Yields a name, the inputs' shapes, and a function of a library, its F and the inputs."""
    matrix, row = (count, WIDTH), (WIDTH,)
    ids = np.random.default_rng(0).integers(0, count, count)
    own_ids = {mc: mc.asarray(ids), torch: torch.tensor(ids)}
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
        lambda lib, _, x: x.T.clone() if lib is mc else x.T.contiguous(),
    )
    yield "embedding", [matrix], lambda lib, f, table: f.embedding(own_ids[lib], table)
    yield "attention", [heads] * 3, lambda _, f, *qkv: f.scaled_dot_product_attention(*qkv)


def both_ways(name: str, shapes: list[tuple[int, ...]], work: Callable[..., Any]) -> Iterator[Row]:
    inputs, peer_inputs = zip(*(random_pair(*s, seed=i) for i, s in enumerate(shapes)), strict=True)
    ours = partial(work, mc, functional, *inputs)
    peer = partial(work, torch, torch.nn.functional, *peer_inputs)
    yield compare(name, ours, peer, 1.5, rounds=ROUNDS)
    for x in inputs + peer_inputs:
        x.requires_grad = True
    result, peer_result = ours(), peer()
    seed, peer_seed = random_pair(*result.shape, seed=9)
    yield compare(
        f"{name}, backward",
        partial(mc.grad, [result], inputs, [seed], retain_graph=True),
        partial(torch.autograd.grad, [peer_result], peer_inputs, [peer_seed], retain_graph=True),
        1.5,
        rounds=ROUNDS,
    )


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
    yield Row("geometric mean", ours, peer, "PyTorch", 1.0)
