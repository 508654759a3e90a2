"""Builds the example's GPT through meta: python -m bench.meta_job step|build."""

import json
import sys
import time

import numpy as np
from examples import train_gpt as gpt

import meshcast as mc
from meshcast import dist

from .memory import resident_bytes


def placed(config: gpt.Config, dp: int, tp: int) -> tuple[gpt.GPT, dist.ProcessMesh]:
    mesh = dist.ProcessMesh(np.arange(dp * tp).reshape(dp, tp), ["dp", "tp"])
    with mc.default_device("meta"):
        model = gpt.GPT(config)
    dist.parallelize(model, mesh, gpt.TENSOR_PLAN)
    return model, mesh


def traced_step(config: gpt.Config, dp: int, tp: int, device: str) -> list[tuple[object, ...]]:
    """Returns a step's collectives, without their sizes."""
    model, mesh = placed(config, dp, tp)
    if device != "meta":
        model.materialize()
    # With a bucket for each parameter, their number does not depend on their sizes.
    stage = dist.ShardingStage1("dp", mesh, tensor_fusion=False)
    optimizer = dist.shard_optimizer(gpt.make_optimizer(model, 1e-4), stage)
    batch = np.zeros((dp, config.length), np.int64)
    ((ids, targets),) = dist.shard_dataloader([(batch, batch)], mesh, "dp")
    with mc.trace() as trace:
        gpt.take_step(model, optimizer, ids, targets)
    return [(c.kind, c.mesh_dim, c.op, c.site) for c in trace.collectives]


def step() -> dict[str, float]:
    start = time.perf_counter()
    large = traced_step(gpt.Config(50_257, 2048, 8192, heads=64, layers=80), 64, 8, "meta")
    result = {"seconds": time.perf_counter() - start, "peak": resident_bytes("VmHWM")}
    if large != traced_step(gpt.Config(67, 8, 32, heads=4, layers=80), 2, 2, "cpu"):
        sys.exit("the step on meta does not make the collectives of a real one")
    return result


def build() -> dict[str, float]:
    baseline = resident_bytes()
    model, _ = placed(gpt.Config(32_000, 128, 768, heads=12, layers=4), 1, 3)
    held = 0
    for p in model.materialize().parameters():
        held += sum(piece.size * 4 for piece in p.local_shards().values())
    mc.sync()
    return {"peak": resident_bytes("VmHWM") - baseline, "held": held}


if __name__ == "__main__":
    report = {"step": step, "build": build}[sys.argv[1]]()
    if dist.process_index() == 0:
        print(json.dumps(report))
