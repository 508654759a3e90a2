"""A training step of the reference GPT, on two cores.

The model has 4 pre-norm layers of width 256, a vocabulary of 8,192 and an untied head, and
takes batches of 8 x 128. Both sides start from the same weights, and every loss must agree.
The peer uses fused AdamW, and its parallel runs are two processes on gloo. MPIEXEC names the
launcher, if it is not on the path.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

import meshcast as mc

from ..gpt.common import batch_at
from ..gpt.ours import Training, products_alone
from ..harness import Row, best_times, peak_bytes, synced, threads

ROOT = Path(__file__).resolve().parents[2]
DENSE_STEPS, PARALLEL_STEPS, ROUNDS = 20, 10, 3


def job(*commands: list[str]) -> Any:
    """Runs the commands together, and returns what the first reports."""
    with ExitStack() as stack:
        processes = [subprocess.Popen(c, cwd=ROOT, stdout=subprocess.PIPE) for c in commands]
        for process in processes:
            stack.enter_context(process)
            stack.callback(process.terminate)
        outputs = [process.communicate(timeout=300)[0] for process in processes]
        if any(process.returncode for process in processes):
            raise RuntimeError(f"{shlex.join(commands[0])} failed")
    return json.loads(outputs[0].splitlines()[-1])


def command(side: str, mode: str, *more: object) -> list[str]:
    steps = DENSE_STEPS if mode == "dense" else PARALLEL_STEPS
    return [sys.executable, "-m", f"bench.gpt.{side}", mode, *map(str, (steps, *more))]


def timed(work: str, ours: Any, peer: Any, peer_name: str, target: float | None) -> Row:
    np.testing.assert_allclose(ours["losses"], peer["losses"], rtol=1e-4, err_msg=work)
    return Row(work, ours["seconds"], peer["seconds"], peer_name, target)


def in_turns(*sides: Callable[[], Any]) -> list[Any]:
    """Runs the sides' jobs in alternation, and returns each side's fastest."""
    rounds = [[side() for side in sides] for _ in range(ROUNDS)]
    return [min(runs, key=itemgetter("seconds")) for runs in zip(*rounds, strict=True)]


def parallel_peer(mode: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        return job(*(command("peer", mode, rank, Path(folder, "store")) for rank in (0, 1)))


def against_itself() -> Iterator[Row]:
    with threads(2):
        fused, unfused = (
            mc.fusion(on)(partial(Training("dense").step, *batch_at(0))) for on in (True, False)
        )
        np.testing.assert_allclose([fused(), fused()], [unfused(), unfused()], rtol=1e-6)
        step, plain, products = best_times(*map(synced, (fused, unfused, products_alone())))
        yield Row("dense, 2 threads", step, products, "its matrix products alone", 1.15)
        yield Row("dense, 2 threads", step, plain, "fusion off", 1.0)
        yield Row("dense: tensor memory", *map(peak_bytes, (fused, unfused)), "fusion off", 1, "B")


def rows() -> Iterator[Row]:
    ours, peer = in_turns(*(partial(job, command(side, "dense")) for side in ("ours", "peer")))
    yield timed("dense, 2 threads", ours, peer, "PyTorch", 0.9)
    yield Row(
        "dense: peak memory above the import's", ours["peak"], peer["peak"], "PyTorch", 0.8, "B"
    )
    launcher = [*shlex.split(os.environ.get("MPIEXEC", "mpiexec")), "-n", "2"]
    for mode, work, peer_name, targets in [
        ("tensor", "tensor-parallel", "DTensor", (0.7, 0.85)),
        ("data", "data-parallel with stage 1", "DDP", (0.95, 1.0)),
    ]:
        together, peer, apart = in_turns(
            partial(job, command("ours", mode)),
            partial(parallel_peer, mode),
            partial(job, [*launcher, *command("ours", mode)]),
        )
        yield timed(f"{work}, 2 ranks", together, peer, peer_name, targets[0])
        yield timed(f"{work}, 2 processes", apart, peer, peer_name, targets[1])
    yield from against_itself()
