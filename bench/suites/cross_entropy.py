"""Cross entropy over 50,257 classes on two ranks, forward and backward."""

from collections.abc import Iterator

import numpy as np
import torch

import meshcast as mc
from meshcast import dist
from meshcast.nn import functional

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

    def peer_step() -> tuple[torch.Tensor, ...]:
        loss = torch.nn.functional.cross_entropy(peer, peer_target)
        return loss, *torch.autograd.grad([loss], [peer])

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
        yield compare("dense: time", lambda: step(dense, dense), peer_step, 1.0, rounds=5)
