"""transformers' own SmolLM2-135M through meshcast.torch, on two cores.

It runs in float32. A step trains every weight on 4 rows of 128 tokens, with AdamW's `fused=True`.
The tensor-parallel step has three processes of one thread, since DTensor needs the heads to divide;
both sides shard the vocabulary and never gather the logits. A token's time is that of `generate`
for 33 after a prompt of 8, less that for 1, over 32.
"""

import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..launch import gloo_job, job, launcher
from ..row import Row
from ..torch_job import RANKS

JOB_ROUNDS = 2
WORKS = {
    "dense": ("a step, dense", "PyTorch", {"eager": 1.05, "compiled": 1.05}),
    "parallel": ("a step, tensor-parallel", "DTensor", {"eager": 0.7, "compiled": 0.7}),
    "token": ("a new token", "transformers", {"eager": None, "compiled": 0.7}),
}


def run(side: str, work: str) -> Any:
    command = [sys.executable, "-m", "bench.torch_job", side, work]
    if work != "parallel":
        return job(command)
    return gloo_job(command, RANKS) if side == "peer" else job([*launcher(RANKS), *command])


def rows() -> Iterator[Row]:
    os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")
    for work, (text, peer, targets) in WORKS.items():
        rounds = [{side: run(side, work) for side in ("peer", *targets)} for _ in range(JOB_ROUNDS)]
        for side, target in targets.items():
            found, wanted = (rounds[0][each]["results"] for each in (side, "peer"))
            np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-3)
            ours, theirs = (
                min(each[name]["seconds"] for each in rounds) for name in (side, "peer")
            )
            yield Row(f"{text}, {side}", ours, theirs, peer, target)
