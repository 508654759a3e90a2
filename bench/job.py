"""Measurements that run in each process of a job: ``python -m bench.job TASK``."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import meshcast as mc
from meshcast import dist
from meshcast.nn import functional as F

from .launch import launcher
from .memory import resident_bytes

SIZES = {"4 B": 4, "4 KiB": 4 << 10, "1 MiB": 1 << 20, "64 MiB": 64 << 20}


def measure(task: str, processes: int, module: str = __name__, **variables: str) -> Any:
    """Runs a task under the launcher that MPIEXEC names, and returns process 0's result."""
    with tempfile.TemporaryDirectory() as folder:
        start = launcher(processes) if processes > 1 else []
        command = [*start, sys.executable, "-m", module, task, folder]
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", **variables}
        return json.loads(subprocess.check_output(command, env=environment, timeout=300))


def best_time(work: Callable[[], Any], repetitions: int, rounds: int = 9) -> float:
    """Every process must repeat a collective equally often, so the counts are fixed."""
    times = []
    for _ in range(rounds):
        dist.barrier()
        start = time.perf_counter()
        for _ in range(repetitions):
            work()
        times.append((time.perf_counter() - start) / repetitions)
    return min(times)


def repetitions_for(size: int) -> int:
    return max(min(100, (32 << 20) // size), 2)


def all_reduce(_: str) -> dict[str, float]:
    ranks = max(dist.process_count(), 2)
    mesh, times = dist.ProcessMesh(list(range(ranks))), {}
    for name, size in SIZES.items():
        addends = np.ones((ranks, 1, size // 4), np.float32)
        pending = dist.shard_tensor(addends, mesh, [dist.Shard(0)]).sum(axis=0)

        def work(pending: mc.Tensor = pending) -> mc.Tensor:
            # A tensor keeps its sum, but a view of it is a fresh pending sum.
            return dist.reshard(pending.reshape((-1,)), mesh, [dist.Replicate()])

        work()
        with mc.trace() as trace:
            assert (work().numpy() == ranks).all()
        assert [c.kind for c in trace.collectives] == ["all_reduce"]
        times[name] = best_time(work, repetitions_for(size))
    return times


def gloo(folder: str) -> dict[str, float]:
    import torch
    import torch.distributed as peer

    torch.set_num_threads(1)
    place = {"rank": dist.process_index(), "world_size": dist.process_count()}
    peer.init_process_group("gloo", init_method=f"file://{folder}/store", **place)
    times = {}
    for name, size in SIZES.items():
        data = torch.zeros(size // 4)
        times[name] = best_time(lambda data=data: peer.all_reduce(data), repetitions_for(size))
    peer.destroy_process_group()
    return times


def largest(value: int) -> int:
    mesh = dist.ProcessMesh(list(range(dist.process_count())))
    return int(dist.dtensor_from_local(mc.asarray([value]), mesh, [dist.Shard(0)]).max())


def memory(_: str) -> list[int]:
    """Returns a tensor's size, and the most that making it added to any process's peak."""
    mesh, before = dist.ProcessMesh(list(range(dist.process_count()))), resident_bytes("VmHWM")
    x = dist.dtensor_from_fn(mc.randn, mesh, [dist.Shard(0)], (8192, 8192))
    mc.sync()
    return [4 * x.size, largest(resident_bytes("VmHWM") - before)]


def training_step(_: str) -> float:
    """Trains dense weights on a sharded batch, which gives the checks most to do."""
    mc.manual_seed(0)
    mesh, width, vocabulary = dist.ProcessMesh(list(range(dist.process_count()))), 256, 8192
    blocks = [
        mc.nn.Sequential(
            mc.nn.LayerNorm(width),
            mc.nn.Linear(width, 4 * width),
            mc.nn.GELU(),
            mc.nn.Linear(4 * width, width),
        )
        for _ in range(6)
    ]
    ends = mc.nn.Embedding(vocabulary, width), mc.nn.Linear(width, vocabulary)
    model = mc.nn.Sequential(ends[0], *blocks, ends[1])
    optimizer = mc.optim.AdamW(model.parameters())
    ids = dist.shard_tensor(mc.randint(0, vocabulary, (8, 128)), mesh, [dist.Shard(0)])

    def step() -> None:
        F.cross_entropy(model(ids), ids).backward()
        optimizer.step()
        optimizer.zero_grad()
        mc.sync()

    return best_time(step, 1, rounds=12)


if __name__ == "__main__":
    tasks = {task.__name__: task for task in (all_reduce, gloo, memory, training_step)}
    result = tasks[sys.argv[1]](sys.argv[2])
    if dist.process_index() == 0:
        print(json.dumps(result))
