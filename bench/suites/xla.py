"""The reference GPT's compiled step on XLA's CPU plugin, on two cores.

The peer is the same model and AdamW under ``jax.jit``, with its state donated. Each side starts
with an empty cache on the disk. Compiling is all the time that placing the weights and the first
four steps take beyond four steady steps, so it includes tracing and writing the cache.
"""

import sys
import tempfile
from collections.abc import Iterator
from typing import Any

from ..launch import job
from ..row import Row
from .training import ROUNDS, STEPS, timed


def runs(side: str, count: int) -> list[Any]:
    """Runs a side's script several times on one cache, which starts empty."""
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", f"bench.gpt.{side}", str(STEPS), cache]
        return [job(command) for _ in range(count)]


def rows() -> Iterator[Row]:
    rounds = [(*runs("on_xla", 2), *runs("jax_peer", 1)) for _ in range(ROUNDS)]
    ours, again, peer = zip(*rounds, strict=True)
    fastest = (min(side, key=lambda run: run["seconds"]) for side in (ours, peer))
    yield timed("a step", *fastest, "`jax.jit`", 1.1)
    cold = (min(run["cold"] for run in side) for side in (ours, peer))
    yield Row("compiling", *cold, "`jax.jit`", 1.5)
    compiled = (max(run["compiled"] for run in side) for side in (again, ours))
    yield Row("programs that a second run compiles", *compiled, "the first run", 0, "")
