"""The cost of one small op from Python.

DTensor runs as rank 0 of a process group of two that never communicates, so it adds only
its own half. meshcast adds both. Small ops are never deferred, so nothing is synced.
"""

from collections.abc import Iterator
from timeit import Timer
from typing import Any

import torch.distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.experimental import implicit_replication
from torch.testing._internal.distributed.fake_pg import FakeStore

from meshcast import dist

from ..harness import Row, assert_agree, best_times, random_pair


def addition(work: str, ours: Any, peer: Any, peer_name: str, target: float) -> Row:
    got, want = ours[0] + ours[1], peer[0] + peer[1]
    assert_agree(got.local_shards()[0], want.to_local() if got.is_dist() else want)
    timers = [Timer("kept = a + b", globals={"a": a, "b": b}) for a, b in (ours, peer)]
    ours_time, peer_time = best_times(*timers, rounds=30)
    return Row(work, ours_time, peer_time, peer_name, target)


def rows() -> Iterator[Row]:
    (a, peer_a), (b, peer_b) = random_pair(8, 8), random_pair(8, 8, seed=1)
    yield addition("`a + b` on 8x8, dense", (a, b), (peer_a, peer_b), "PyTorch", 0.5)

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    mesh, peer_mesh = dist.ProcessMesh([0, 1]), init_device_mesh("cpu", (2,))
    ours = [dist.shard_tensor(t, mesh, [dist.Shard(0)]) for t in (a, b)]
    peer = [DTensor.from_local(t[:4].clone(), peer_mesh, [Shard(0)]) for t in (peer_a, peer_b)]
    yield addition("the same, sharded on 2 ranks", ours, peer, "DTensor", 0.15)
    with implicit_replication():
        yield addition(
            "the same, sharded plus dense", (ours[0], b), (peer[0], peer_b), "DTensor", 0.03
        )
    torch.distributed.destroy_process_group()
