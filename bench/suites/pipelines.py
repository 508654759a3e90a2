"""Pipelines, with a process of one thread for each position.

The reference GPT is cut before its last block, and takes 4 micro-batches of 2 x 128. The peer is
`torch.distributed.pipelining` on gloo: the fastest of its 1F1B and GPipe, each with and without
`torch.compile`. Every loss must agree. For the idle shares, 4 positions sleep through 8
micro-batches: the time shown for a forward, and as long for each of the two gradients. The target
is the formula's share and 3 points.
"""

import sys
from collections.abc import Iterator
from functools import partial

from ..launch import gloo_job, job, launcher
from ..pipeline_job import MICROBATCHES, POSITIONS, STAGES_EACH
from ..row import Row
from .training import command, in_turns, reference_step

TARGET, POINTS = 0.85, 3
PEERS = {
    "PyTorch's 1F1B": "1f1b",
    "PyTorch's GPipe": "gpipe",
    "PyTorch's 1F1B, compiled": "compiled_1f1b",
    "PyTorch's GPipe, compiled": "compiled_gpipe",
}


def idle_shares(milliseconds: int) -> Iterator[Row]:
    sleeper = [sys.executable, "-m", "bench.pipeline_job", str(milliseconds / 1000)]
    for schedule, share in job([*launcher(POSITIONS), *sleeper]).items():
        turns = MICROBATCHES * (3 if schedule == "zero_bubble" else STAGES_EACH[schedule])
        formula = 100 * (POSITIONS - 1) / (turns + POSITIONS - 1)
        work, target = f"idle share, {schedule}, {milliseconds} ms", round(1 + POINTS / formula, 2)
        yield Row(work, 100 * share, formula, "its formula", target, "%")


def rows() -> Iterator[Row]:
    *others, eager, compiled = in_turns(
        *(partial(gloo_job, command("peer", mode)) for mode in PEERS.values()),
        partial(job, [*launcher(2), *command("ours", "pipeline")]),
        partial(job, [*launcher(2), *command("ours", "compiled_pipeline")]),
    )
    peers = dict(zip(PEERS, others, strict=True))
    yield reference_step("the reference GPT, 1F1B", eager, peers, TARGET)
    yield reference_step("the reference GPT, 1F1B, compiled", compiled, peers, TARGET)
    for milliseconds in 200, 40:
        yield from idle_shares(milliseconds)
