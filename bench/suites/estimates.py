"""Estimates beside real runs, and the time to plan, on two cores.

A real time is the median of 15 steps, in five turns with the other runs. The machine's speed
drifts, so `Cluster.measure()` takes a turn too, and an estimate is the median of five. A run is
named by its model, its mesh of data x tensor ranks, and its stage. In one process, replicas share
their work, and the plan for the tables gains by replicating. The last rows are estimates for the
`a100` preset, beside the figures in torchtitan's `docs/performance.md`, and Megatron's pipelined
steps in table 5 of Korthikanti et al. (2022), as Calculon quotes it.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import meshcast as mc
from meshcast import dist

from ..row import Row

_ROOT = Path(__file__).parents[2]
sys.path += [str(_ROOT / "tests"), str(_ROOT / "examples")]
import plankit  # noqa: E402

Run = tuple[Callable[..., Any], tuple[Any, ...]]


def _medians(runs: list[Run], before_turn: Callable[[], object] = lambda: None) -> list[float]:
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(5):
        before_turn()
        for own, (step, batch) in zip(times, runs, strict=True):
            for is_warm in (False, True, True, True):
                start = time.perf_counter()
                step(*batch)
                mc.sync()
                own += [time.perf_counter() - start] * is_warm
    return list(map(statistics.median, times))


def _errors() -> Iterator[Row]:
    runs = [plankit.by_hand(*plankit.build(name), *layout) for name, layout in plankit.RUNS]
    clusters: list[dist.Cluster] = []
    real = _medians(runs, lambda: clusters.append(dist.Cluster.measure(refresh=True)))
    found = [
        statistics.median(dist.estimate(step, *batch, cluster=each).seconds for each in clusters)
        for step, batch in runs
    ]
    for (name, (data, tensor, stage)), ours, measured in zip(
        plankit.RUNS, found, real, strict=True
    ):
        yield Row(f"{name}, {data}x{tensor}, stage {stage}", ours, measured, "real", None)
    worst = max(abs(ours / measured - 1) for ours, measured in zip(found, real, strict=True))
    yield Row("the worst error", 100 * worst, 25, "the limit", 1, "%")
    places = range(len(runs))
    pairs = [(i, j) for i in places for j in places if real[i] > 1.25 * real[j]]
    wrong = sum(found[i] <= found[j] for i, j in pairs)
    yield Row("runs ranked wrongly", wrong, len(pairs), "pairs over 25% apart", 0, "")


def _gain(cluster: dist.Cluster) -> Iterator[Row]:
    model, batch = plankit.build("tables")
    plan = dist.auto_plan(model, plankit.loss_of(model), *batch, ranks=4, cluster=cluster)
    layouts = [(4, 1, 0), (4, 1, 1), (4, 1, 3), (1, 4, 0), (2, 2, 0), (2, 2, 1)]
    runs = [plankit.by_plan(model, batch, plan)]
    runs += [plankit.by_hand(*plankit.build("tables"), *layout) for layout in layouts]
    losses = [float(step(*batch)) for step, batch in runs]
    assert max(losses) - min(losses) < 1e-4
    ours, *others = _medians(runs)
    yield Row("a real step of tables under its plan", ours, min(others), "the best recipe", 1)


def _planning() -> Iterator[Row]:
    cases = [
        ("8B", plankit.LLAMA3_8B, 8, 512, 4096, 5),
        ("70B", plankit.LLAMA3_70B, 64, 512, 4096, 30),
        ("405B", plankit.LLAMA3_405B, 2048, 2048, 8192, 60),
    ]
    for name, config, nodes, batch, length, limit in cases:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            command = [sys.executable, "-m", "meshcast", "plan", folder, f"--nodes={nodes}"]
            start, quiet = time.perf_counter(), subprocess.DEVNULL
            options = [f"--batch={batch}", f"--length={length}"]
            child = subprocess.Popen([*command, *options], stdout=quiet, stderr=quiet)
            _, status, usage = os.wait4(child.pid, 0)
        assert status == 0
        work = f"planning Llama 3 {name} on {8 * nodes:,} ranks"
        yield Row(work, time.perf_counter() - start, limit, "the limit", 1)
        yield Row(f"{work}: memory", usage.ru_maxrss * 1024, 2e9, "the limit", 1, "B")


def rows() -> Iterator[Row]:
    yield from _planning()
    mc.set_num_threads(2)
    yield from _errors()
    yield from _gain(dist.Cluster.measure())
    for name, published in plankit.TORCHTITAN.items():
        yield Row(f"{name}, on 64 A100s", *plankit.as_torchtitan(*published), "torchtitan", None)
    for name, (run, *published) in plankit.MEGATRON.items():
        for how, seconds in zip(("all recomputed", "sequence parallel"), published, strict=True):
            found = plankit.as_megatron(run, recomputes=how == "all recomputed")
            yield Row(f"{name}, {how}, on {8 * run[3]} A100s", found, seconds, "Megatron", None)
