"""Cross entropy, forward and backward.

The first rows have 512 tokens and 50,257 classes, on two ranks. The head has 4,096 tokens of width
512 and 128,000 classes, and its memory is what it holds beyond its inputs and their gradients.
The dense peer is the faster of PyTorch and `torch.compile`.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

import meshcast as mc
from meshcast import dist
from meshcast.nn import functional

from .. import peaks
from ..harness import (
    Row,
    assert_agree,
    best_times,
    compare,
    peak_bytes,
    random_pair,
    synced,
    threads,
)

ROWS, CLASSES = 512, 50_257


def head(mesh: dist.ProcessMesh | None) -> Iterator[Row]:
    tokens, width, classes = 4096, 512, 128_000
    x, weight = random_pair(tokens, width)[0], random_pair(classes, width, seed=1)[0] / width**0.5
    if mesh is not None:
        weight = dist.shard_tensor(weight, mesh, [dist.Shard(0)])
    leaves = [x.requires_grad_(), weight.requires_grad_()]
    target = mc.asarray(np.random.default_rng(0).integers(0, classes, tokens))

    def with_gradients(loss: mc.Tensor) -> tuple[mc.Tensor, ...]:
        return loss.detach(), *mc.grad([loss], leaves)

    def fused() -> tuple[mc.Tensor, ...]:
        return with_gradients(functional.linear_cross_entropy(x, weight, target))

    def apart() -> tuple[mc.Tensor, ...]:
        return with_gradients(functional.cross_entropy(functional.linear(x, weight), target))

    assert_agree(fused(), apart())
    work = "head and loss, " + ("dense" if mesh is None else "vocabulary-parallel")
    ours, plain = map(min, once_each(fused, apart), once_each(fused, apart))
    share = peaks.computing(6 * tokens * width * classes, ours)
    yield Row(f"{work}: time", ours, plain, "as two ops", 1.15, of_peak=share)
    extra = peak_bytes(fused) - 4 * (x.size + weight.size)
    yield Row(f"{work}: peak memory", extra, 4 * tokens * classes, "the logits", 0.1, "B")


def once_each(*sides: Callable[[], object]) -> list[float]:
    return [synced(side).timeit(1) for side in sides]


def rows() -> Iterator[Row]:
    dense, peer = random_pair(ROWS, CLASSES)
    dense.requires_grad = peer.requires_grad = True
    ids = np.random.default_rng(0).integers(0, CLASSES, ROWS)
    target, peer_target = mc.asarray(ids), torch.tensor(ids)
    mesh = dist.ProcessMesh([0, 1])
    sharded = dist.shard_tensor(dense, mesh, [dist.Shard(1)])

    def step(logits: mc.Tensor, leaf: mc.Tensor) -> tuple[mc.Tensor, ...]:
        loss = functional.cross_entropy(logits, target)
        return loss.detach(), *mc.grad([loss], [leaf])

    def parallel() -> tuple[mc.Tensor, ...]:
        return step(sharded, sharded)

    def gathering() -> tuple[mc.Tensor, ...]:
        return step(dist.reshard(sharded, mesh, [dist.Replicate()]), sharded)

    def peer_step(loss_of: Callable[..., torch.Tensor]) -> tuple[torch.Tensor, ...]:
        loss = loss_of(peer, peer_target)
        return loss, *torch.autograd.grad([loss], [peer])

    peers = {
        "PyTorch": partial(peer_step, torch.nn.functional.cross_entropy),
        "`torch.compile`": partial(peer_step, torch.compile(torch.nn.functional.cross_entropy)),
    }

    with threads(2):
        assert_agree(parallel(), gathering())
        ours, gathered = best_times(synced(parallel), synced(gathering))
        yield Row("vocabulary-parallel: time", ours, gathered, "gathering", 1.0)
        moved = []
        for work in parallel, gathering:
            with mc.trace() as trace:
                work()
            moved.append(sum(collective.nbytes for collective in trace.collectives))
        yield Row("bytes moved", moved[0], moved[1], "gathering", 1.0, "B")
        yield Row("peak memory", peak_bytes(parallel), peak_bytes(gathering), "gathering", 1.0, "B")
        yield compare("dense: time", lambda: step(dense, dense), peers, 1.0, rounds=5)
        yield from head(None)
        yield from head(mesh)
