"""A step at stage 3 beside FSDP2, on two processes of one thread.

The peer calls `fully_shard` on each layer and on the whole model, and has fused AdamW and gloo. It
runs with and without `torch.compile` on each layer and on the loss, and the faster counts. The
reference GPT takes batches of 8 x 128. SmolLM2-135M is transformers' own on both sides, in float32,
and takes 4 x 128. Every loss must agree.
"""

import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from .. import peaks
from ..launch import gloo_job, job, launcher
from ..peers import untuned
from ..row import Row
from ..torch_job import STEP_FLOPS
from .training import beside_the_fastest, command, in_turns, reference_step

TARGET = 0.8
PEERS = {"FSDP2": "stage_3", "FSDP2, compiled": "compiled_stage_3"}


def smol() -> Iterator[Row]:
    script = [sys.executable, "-m", "bench.stage_3_job"]
    *others, ours = in_turns(
        *(partial(gloo_job, [*script, side]) for side in ("peer", "compiled_peer")),
        partial(job, [*launcher(2), *script, "ours"]),
    )
    peers = dict(zip(PEERS, others, strict=True))
    row = beside_the_fastest("SmolLM2 through meshcast.torch", ours, peers, TARGET)
    yield replace(row, of_peak=peaks.computing(STEP_FLOPS, row.ours))
    plain = untuned(script)
    memory = job([*launcher(2), *plain, "ours"])["peak"], gloo_job([*plain, "peer"])["peak"]
    yield Row("SmolLM2: a process's peak memory", *memory, "FSDP2", None, "B")


def rows() -> Iterator[Row]:
    os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")
    *others, eager, compiled = in_turns(
        *(partial(gloo_job, command("peer", mode)) for mode in PEERS.values()),
        partial(job, [*launcher(2), *command("ours", "stage_3")]),
        partial(job, [*launcher(2), *command("ours", "compiled_stage_3")]),
    )
    peers = dict(zip(PEERS, others, strict=True))
    yield reference_step("the reference GPT", eager, peers, TARGET)
    yield reference_step("the reference GPT, compiled", compiled, peers, TARGET)
    yield from smol()
