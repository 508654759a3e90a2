"""A step at stage 3 beside FSDP2, on two processes of one thread.

The peer calls `fully_shard` on each layer and on the whole model, and has fused AdamW and gloo.
The reference GPT takes batches of 8 x 128. SmolLM2-135M is transformers' own on both sides, in
float32, and takes 4 x 128. Every loss must agree.
"""

import os
import sys
from collections.abc import Iterator
from functools import partial
from operator import itemgetter

from ..launch import gloo_job, job, launcher
from ..peers import untuned
from ..row import Row
from .training import command, in_turns, timed

TARGET = 0.8


def rows() -> Iterator[Row]:
    os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")
    peer, eager, compiled = in_turns(
        partial(gloo_job, command("peer", "stage_3")),
        partial(job, [*launcher(2), *command("ours", "stage_3")]),
        partial(job, [*launcher(2), *command("ours", "compiled_stage_3")]),
    )
    yield timed("the reference GPT", eager, peer, "FSDP2", TARGET)
    yield timed("the reference GPT, compiled", compiled, peer, "FSDP2", TARGET)
    smol = [sys.executable, "-m", "bench.stage_3_job"]
    # The tuned allocator is the faster, and the usual one takes less memory.
    peers, own = zip(
        *((gloo_job(each), job([*launcher(2), *each])) for each in (smol, untuned(smol))),
        strict=True,
    )
    fastest = (min(side, key=itemgetter("seconds")) for side in (own, peers))
    yield timed("SmolLM2 through meshcast.torch", *fastest, "FSDP2", TARGET)
    memory = own[1]["peak"], peers[1]["peak"]
    yield Row("SmolLM2: a process's peak memory", *memory, "FSDP2", None, "B")
