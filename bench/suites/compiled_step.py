"""The reference GPT's step as one program, on two cores.

The peer compiles its forward pass and loss as one graph, and so its backward pass, and uses fused
AdamW. Tensor memory is the peak of all tensors, weights and optimizer state included. A capture is
the whole first call, which also takes a step.
"""

import gc
import time
from collections.abc import Iterator
from functools import partial

import numpy as np

import meshcast as mc

from ..gpt.common import LAYERS, batch_at
from ..gpt.ours import Training, products_alone
from ..harness import Row, best_times, peak_bytes, synced, threads
from ..launch import job
from .training import command, in_turns, timed

BATCH = batch_at(0)


def tensor_memory(mode: str) -> int:
    gc.collect()
    before = mc.memory_stats()["live_bytes"]
    step = partial(Training(mode).step, *BATCH)
    step()
    return mc.memory_stats()["live_bytes"] - before + peak_bytes(step)


def capture_seconds(layers: int) -> float:
    def once() -> float:
        training = Training("compiled", layers=layers)
        start = time.perf_counter()
        training.step(*BATCH)
        return time.perf_counter() - start

    return min(once() for _ in range(3))


def rows() -> Iterator[Row]:
    ours, peer = in_turns(*(partial(job, command(side, "compiled")) for side in ("ours", "peer")))
    yield timed("a step", ours, peer, "`torch.compile`", 0.65)
    with threads(2):
        memory = tensor_memory("compiled"), tensor_memory("dense")
        steps = [partial(Training(mode).step, *BATCH) for mode in ("compiled", "dense")]
        np.testing.assert_allclose(*([step() for _ in range(3)] for step in steps), rtol=1e-5)
        compiled, eager, products = best_times(*map(synced, (*steps, products_alone())))
        yield Row("a step", compiled, products, "its matrix products alone", 1.15)
        yield Row("a step", compiled, eager, "eager", 1.0)
        yield Row("tensor memory", *memory, "eager", 0.85, "B")
        yield Row("a capture", capture_seconds(LAYERS), 1.0, "the limit", 1)
        deep, shallow = capture_seconds(32), capture_seconds(16)
        yield Row("a capture of 32 layers", deep, shallow, "16 layers", 2.2)
