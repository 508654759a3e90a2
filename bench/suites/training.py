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
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from ..harness import Row

ROOT = Path(__file__).resolve().parents[2]
DENSE_STEPS, PARALLEL_STEPS = 20, 10


def job(*commands: list[str]) -> Any:
    """Runs the commands together, and returns what the first reports."""
    with ExitStack() as stack:
        processes = [subprocess.Popen(c, cwd=ROOT, stdout=subprocess.PIPE) for c in commands]
        for process in processes:
            stack.enter_context(process)
            stack.callback(process.terminate)
        outputs = [process.communicate(timeout=600)[0] for process in processes]
        if any(process.returncode for process in processes):
            raise RuntimeError(f"{shlex.join(commands[0])} failed")
    return json.loads(outputs[0].splitlines()[-1])


def command(side: str, mode: str, *more: object) -> list[str]:
    steps = DENSE_STEPS if mode == "dense" else PARALLEL_STEPS
    return [sys.executable, "-m", f"bench.gpt.{side}", mode, *map(str, (steps, *more))]


def timed(work: str, ours: Any, peer: Any, peer_name: str, target: float) -> Row:
    np.testing.assert_allclose(ours["losses"], peer["losses"], rtol=1e-4, err_msg=work)
    return Row(work, ours["seconds"], peer["seconds"], peer_name, target)


def rows() -> Iterator[Row]:
    ours, peer = job(command("ours", "dense")), job(command("peer", "dense"))
    yield timed("dense, 2 threads", ours, peer, "PyTorch", 0.9)
    yield Row(
        "dense: peak memory above the import's", ours["peak"], peer["peak"], "PyTorch", 0.8, "B"
    )
    launcher = [*shlex.split(os.environ.get("MPIEXEC", "mpiexec")), "-n", "2"]
    for mode, work, peer_name, targets in [
        ("tensor", "tensor-parallel", "DTensor", (0.7, 0.85)),
        ("data", "data-parallel with stage 1", "DDP", (0.95, 1.0)),
    ]:
        together = job(command("ours", mode))
        with tempfile.TemporaryDirectory() as folder:
            peer = job(*(command("peer", mode, rank, Path(folder, "store")) for rank in (0, 1)))
        yield timed(f"{work}, 2 ranks", together, peer, peer_name, targets[0])
        apart = job([*launcher, *command("ours", mode)])
        yield timed(f"{work}, 2 processes", apart, peer, peer_name, targets[1])
