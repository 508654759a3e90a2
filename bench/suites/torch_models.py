"""transformers' own SmolLM2-135M through meshcast.torch, on two cores.

It runs in float32. A step trains every weight on 4 rows of 128 tokens, with AdamW's `fused=True`.
The tensor-parallel step has three processes of one thread, since DTensor needs the heads to divide;
both sides shard the vocabulary and never gather the logits. A token's time is that of `generate`
for 33 after a prompt of 8, less that for 1, over 32. The peers run with and without
`torch.compile`, and the faster counts. For a step it compiles each layer and a dense loss, and for
a token the whole model, with a static cache.
"""

import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import peaks
from ..launch import gloo_job, job, launcher
from ..row import Row
from ..torch_job import RANKS, STEP_FLOPS, WEIGHTS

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
    return gloo_job(command, RANKS) if "peer" in side else job([*launcher(RANKS), *command])


def least(runs: list[Any]) -> float:
    return min(each["seconds"] for each in runs)


def share(work: str, seconds: float) -> str:
    if work == "token":
        return peaks.reading(4 * WEIGHTS, seconds)
    return peaks.computing(STEP_FLOPS, seconds)


def rows() -> Iterator[Row]:
    os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")
    for work, (text, peer, targets) in WORKS.items():
        peers = {"peer": peer, "compiled_peer": f"{peer}, compiled"}
        runs: dict[str, list[Any]] = {side: [] for side in (*peers, *targets)}
        for _ in range(JOB_ROUNDS):
            for side, own in runs.items():
                own.append(run(side, work))
        wanted = runs["peer"][0]["results"]
        for own in runs.values():
            np.testing.assert_allclose(own[0]["results"], wanted, rtol=0, atol=1e-3)
        fastest = min((least(runs[side]), name) for side, name in peers.items())
        for side, target in targets.items():
            seconds = least(runs[side])
            yield Row(f"{text}, {side}", seconds, *fastest, target, of_peak=share(work, seconds))
