"""A training step of the reference GPT, on two cores.

The model has 4 pre-norm layers of width 256, a vocabulary of 8,192 and an untied head, and
takes batches of 8 x 128. Both sides start from the same weights, and every loss must agree.
The peer uses fused AdamW, and its parallel runs are two processes on gloo. MPIEXEC names the
launcher, if it is not on the path.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

import meshcast as mc

from ..gpt.common import batch_at
from ..gpt.ours import Training, products_alone
from ..harness import Row, best_times, peak_bytes, synced, threads
from ..launch import gloo_job, job, launcher

DENSE_STEPS, PARALLEL_STEPS, ROUNDS = 20, 10, 3


def command(side: str, mode: str) -> list[str]:
    steps = DENSE_STEPS if mode in ("dense", "compiled") else PARALLEL_STEPS
    return [sys.executable, "-m", f"bench.gpt.{side}", mode, str(steps)]


def timed(work: str, ours: Any, peer: Any, peer_name: str, target: float | None) -> Row:
    np.testing.assert_allclose(ours["losses"], peer["losses"], rtol=1e-4, err_msg=work)
    return Row(work, ours["seconds"], peer["seconds"], peer_name, target)


def in_turns(*sides: Callable[[], Any]) -> list[Any]:
    """Runs the sides' jobs in alternation, and returns each side's fastest."""
    rounds = [[side() for side in sides] for _ in range(ROUNDS)]
    return [min(runs, key=itemgetter("seconds")) for runs in zip(*rounds, strict=True)]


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
    for mode, work, peer_name, targets in [
        ("tensor", "tensor-parallel", "DTensor", (0.7, 0.85)),
        ("data", "data-parallel with stage 1", "DDP", (0.95, 1.0)),
    ]:
        together, peer, apart = in_turns(
            partial(job, command("ours", mode)),
            partial(gloo_job, command("peer", mode)),
            partial(job, [*launcher(2), *command("ours", mode)]),
        )
        yield timed(f"{work}, 2 ranks", together, peer, peer_name, targets[0])
        yield timed(f"{work}, 2 processes", apart, peer, peer_name, targets[1])
    yield from against_itself()
