"""Saves and loads 1 GiB with each side, in each process of a job."""

from __future__ import annotations

import json
import shutil
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

import meshcast as mc
from meshcast import dist

from .job import largest
from .memory import resident_bytes

COUNT, SHAPE = 64, (4096, 1024)
ROUNDS = 5


def block(seed: int) -> Any:
    """Returns this process's rows of one tensor."""
    shape = (SHAPE[0] // dist.process_count(), SHAPE[1])
    return np.random.default_rng([seed, dist.process_index()]).random(shape, np.float32)


class Ours:
    def __init__(self) -> None:
        self.mesh = dist.ProcessMesh(list(range(dist.process_count())))

    def tensor(self, rows: Any) -> Any:
        return dist.dtensor_from_local(mc.asarray(rows), self.mesh, [dist.Shard(0)])

    def rows(self, tensor: Any) -> Any:
        return np.split(tensor.numpy(), dist.process_count())[dist.process_index()]

    save, load = staticmethod(dist.save_state_dict), staticmethod(dist.load_state_dict)


class Peer:
    def __init__(self, folder: Path) -> None:
        place = {"rank": dist.process_index(), "world_size": dist.process_count()}
        torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/store", **place)
        torch.set_num_threads(mc.get_num_threads())
        self.mesh = init_device_mesh("cpu", (dist.process_count(),))

    def tensor(self, rows: Any) -> Any:
        return DTensor.from_local(torch.tensor(rows), self.mesh, [Shard(0)])

    def rows(self, tensor: Any) -> Any:
        return tensor.to_local().numpy()

    def save(self, state: dict[str, Any], path: Path) -> None:
        writer = dcp.FileSystemWriter(path, sync_files=True, thread_count=mc.get_num_threads())
        dcp.save(state, storage_writer=writer)

    def load(self, state: dict[str, Any], path: Path) -> None:
        dcp.load(state, checkpoint_id=path)


def cost(work: Callable[[], Any], touched_bytes: int = 0) -> tuple[float, int]:
    """Returns the seconds until every process is done, and the most that this one's memory grew."""
    # A program saves or loads with no freed blocks of the right size at hand.
    mc.empty_cache()
    np.ones(touched_bytes, np.uint8)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    dist.barrier()
    before, start = resident_bytes(), time.perf_counter()
    work()
    dist.barrier()
    return time.perf_counter() - start, resident_bytes("VmHWM") - before


def measure(folder: Path) -> dict[str, Any]:
    sides, path = (Ours(), Peer(folder)), folder / "checkpoint"
    states = [{str(i): side.tensor(block(i)) for i in range(COUNT)} for side in sides]
    saves: tuple[list[Any], list[Any]] = [], []
    loads: tuple[list[Any], list[Any]] = [], []
    warm_loads: tuple[list[Any], list[Any]] = [], []
    held = COUNT * block(0).nbytes
    for _ in range(ROUNDS):
        for side, state, saved, cold, warm in zip(
            sides, states, saves, loads, warm_loads, strict=True
        ):
            saved.append(cost(partial(side.save, state, path)))
            for times, touched_bytes in (cold, 0), (warm, held):
                blank = {key: side.tensor(np.ones_like(side.rows(t))) for key, t in state.items()}
                times.append(cost(partial(side.load, blank, path), touched_bytes))
                assert all(np.array_equal(side.rows(blank[k]), side.rows(state[k])) for k in state)
                del blank
            dist.barrier()
            if dist.process_index() == 0:
                shutil.rmtree(path)
    torch.distributed.destroy_process_group()
    return {
        "save": [min(seconds for seconds, _ in side) for side in saves],
        "load": [min(seconds for seconds, _ in side) for side in loads],
        "load with warm pages": [min(seconds for seconds, _ in side) for side in warm_loads],
        "extra": largest(max(grown for _, grown in saves[0])),
        "held": held,
    }


if __name__ == "__main__":
    result = measure(Path(sys.argv[2]))
    if dist.process_index() == 0:
        print(json.dumps(result))
