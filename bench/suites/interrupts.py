"""The time from Ctrl-C to KeyboardInterrupt.

Each op is interrupted five times, and the slowest counts.
"""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import meshcast as mc
from meshcast import dist
from meshcast.nn import functional

from ..row import Row


def delay(work: Callable[[], Any], after: float) -> float:
    sent = []

    def interrupt() -> None:
        sent.append(time.perf_counter())
        os.kill(os.getpid(), signal.SIGINT)

    try:
        threading.Timer(after, interrupt).start()
        while True:
            kept = work()
            mc.sync()
            del kept
    except KeyboardInterrupt:
        return time.perf_counter() - sent[0]


def rows() -> Iterator[Row]:
    # A script's background job starts with Ctrl-C ignored, and no op here would ever stop.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    x, heads = mc.randn((8192, 8192)), mc.randn((1, 4, 32768, 64))
    sharded = dist.shard_tensor(x, dist.ProcessMesh([0, 1]), [dist.Shard(0)])
    for name, work in {
        "matrix product, 8192 a side": lambda: x @ x,
        "the same, sharded": lambda: sharded @ sharded,
        "sort of 64M": lambda: mc.sort(x.reshape((-1,))),
        "selection from 64M by a mask": lambda: x[x > 0],
        "fused elementwise ops on 64M": lambda: mc.sin(x) ** x,
        "attention over 32,768 tokens": lambda: functional.scaled_dot_product_attention(
            *[heads] * 3
        ),
    }.items():
        slowest = max(delay(work, 0.1 + 0.13 * turn) for turn in range(5))
        yield Row(name, slowest, 0.2, "the limit", 1)
