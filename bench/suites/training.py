"""A training step of the reference GPT, on two cores.

The model has 4 pre-norm layers of width 256, a vocabulary of 8,192 and an untied head, and
takes batches of 8 x 128. All sides start from the same weights, and every loss must agree.
The dense peer is the fastest of PyTorch, `torch.compile` and `jax.jit`. A parallel peer is two
processes on gloo, with or without `torch.compile`, whichever is faster. PyTorch uses fused AdamW.
Our data-parallel runs are at stage 1. MPIEXEC names the launcher, if it is not on the path.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from .. import peaks, processor
from ..gpt.common import STEP_FLOPS
from ..launch import gloo_job, job, launcher
from ..peers import untuned
from ..row import Row

STEPS, ROUNDS = 16, 2
# The targets for eager and compiled steps, on two ranks in one process and on two processes.
PARALLEL = {
    "tensor": ("tensor-parallel", "DTensor", (0.7, 0.85), (0.5, 0.5)),
    "data": ("data-parallel", "DDP", (0.95, 1.0), (0.8, 0.8)),
}


def command(side: str, mode: str) -> list[str]:
    return [sys.executable, "-m", f"bench.gpt.{side}", mode, str(STEPS)]


def timed(work: str, ours: Any, peer: Any, peer_name: str, target: float | None) -> Row:
    np.testing.assert_allclose(ours["losses"], peer["losses"], rtol=1e-4, err_msg=work)
    return Row(work, ours["seconds"], peer["seconds"], peer_name, target)


def in_turns(*sides: Callable[[], Any]) -> list[Any]:
    """Runs the sides' jobs in alternation, and returns each side's fastest."""
    rounds = [[side() for side in sides] for _ in range(ROUNDS)]
    return [min(runs, key=itemgetter("seconds")) for runs in zip(*rounds, strict=True)]


def beside_the_fastest(work: str, ours: Any, peers: dict[str, Any], target: float) -> Row:
    every = [timed(work, ours, peer, name, target) for name, peer in peers.items()]
    return min(every, key=attrgetter("peer"))


def reference_step(work: str, ours: Any, peers: dict[str, Any], target: float) -> Row:
    fastest = beside_the_fastest(work, ours, peers, target)
    return replace(fastest, of_peak=peaks.computing(STEP_FLOPS, fastest.ours))


def dense() -> Iterator[Row]:
    commands = {
        "PyTorch": command("peer", "dense"),
        "`torch.compile`": command("peer", "compiled_dense"),
    }
    if not processor.is_capped():
        commands["`jax.jit`"] = [sys.executable, "-m", "bench.gpt.jax_peer", str(STEPS)]
    own = command("ours", "dense"), command("ours", "compiled")
    eager, compiled, *others = in_turns(*(partial(job, c) for c in (*own, *commands.values())))
    peers = dict(zip(commands, others, strict=True))
    yield reference_step("dense, eager", eager, peers, 0.9)
    yield reference_step("dense, compiled", compiled, peers, 0.65)
    if not processor.is_capped():
        memory = (job(untuned(command(side, "dense")))["peak"] for side in ("ours", "peer"))
        yield Row("dense: peak memory above the import's", *memory, "PyTorch", 0.8, "B")


def parallel(mode: str) -> Iterator[Row]:
    work, peer_name, *targets = PARALLEL[mode]
    modes, sides = {"eager": mode, "compiled": f"compiled_{mode}"}, {}
    for (how, each), (together, apart) in zip(modes.items(), targets, strict=True):
        sides[f"{work}, {how}, 2 ranks", together] = command("ours", each)
        sides[f"{work}, {how}, 2 processes", apart] = [*launcher(2), *command("ours", each)]
    plain, compiled, *ours = in_turns(
        *(partial(gloo_job, command("peer", each)) for each in modes.values()),
        *(partial(job, each) for each in sides.values()),
    )
    peers = {peer_name: plain, f"{peer_name}, compiled": compiled}
    for (text, target), run in zip(sides, ours, strict=True):
        yield reference_step(text, run, peers, target)


def rows() -> Iterator[Row]:
    yield from dense()
    for mode in PARALLEL:
        yield from parallel(mode)
