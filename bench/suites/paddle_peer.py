"""Beside Paddle.

Paddle runs its sharded additions as rank 0 of two, so it adds only its own half. It turns a dense
argument into a distributed one in place, so it converts once where meshcast converts every time.
"""

import warnings
from collections.abc import Iterator
from functools import partial
from timeit import Timer
from typing import Any

import numpy as np

import meshcast as mc
from meshcast import dist

from ..harness import Row, assert_agree, best_times
from ..launch import job
from .training import command, in_turns, timed


def additions() -> Iterator[Row]:
    with warnings.catch_warnings(action="ignore"):
        import paddle

    def operands(sharded: int, make: Any, spread: Any) -> dict[str, Any]:
        mesh, cut = spread.ProcessMesh([0, 1]), [spread.Shard(0)]
        return {
            name: spread.shard_tensor(make(x), mesh, cut) if index < sharded else make(x)
            for index, (name, x) in enumerate(zip("ab", values, strict=True))
        }

    values = np.random.default_rng(0).standard_normal((2, 8, 8), np.float32)
    for sharded, work in (0, "dense"), (2, "sharded on 2 ranks"), (1, "sharded plus dense"):
        ours = operands(sharded, mc.asarray, dist)
        peer = operands(sharded, paddle.to_tensor, paddle.distributed)
        got, want = ours["a"] + ours["b"], peer["a"] + peer["b"]
        assert_agree(got.local_shards()[0], (want._local_value() if sharded else want).numpy())
        times = best_times(*(Timer("kept = a + b", globals=side) for side in (ours, peer)))
        yield Row(f"`a + b` on 8x8, {work}", *times, "Paddle", None)


def rows() -> Iterator[Row]:
    sides = (partial(job, command(side, "dense")) for side in ("ours", "paddle_peer"))
    yield timed("a step of the reference GPT, dense", *in_turns(*sides), "Paddle", None)
    yield from additions()
