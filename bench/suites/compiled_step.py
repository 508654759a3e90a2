"""The reference GPT's step beside its own parts, on two cores.

Tensor memory is the peak of all tensors, weights and optimizer state included. A capture is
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


def eager_step() -> Iterator[Row]:
    fused, unfused = (
        mc.fusion(on)(partial(Training("dense").step, *BATCH)) for on in (True, False)
    )
    np.testing.assert_allclose([fused(), fused()], [unfused(), unfused()], rtol=1e-6)
    step, plain, products = best_times(*map(synced, (fused, unfused, products_alone())))
    yield Row("eager", step, products, "its matrix products alone", 1.15)
    yield Row("eager", step, plain, "fusion off", 1.0)
    yield Row("eager: tensor memory", *map(peak_bytes, (fused, unfused)), "fusion off", 1, "B")


def rows() -> Iterator[Row]:
    with threads(2):
        yield from eager_step()
        memory = tensor_memory("compiled"), tensor_memory("dense")
        steps = [partial(Training(mode).step, *BATCH) for mode in ("compiled", "dense")]
        np.testing.assert_allclose(*([step() for _ in range(3)] for step in steps), rtol=1e-5)
        compiled, eager, products = best_times(*map(synced, (*steps, products_alone())))
        yield Row("compiled", compiled, products, "its matrix products alone", 1.15)
        yield Row("compiled", compiled, eager, "eager", 1.0)
        yield Row("compiled: tensor memory", *memory, "eager", 0.85, "B")
        yield Row("a capture", capture_seconds(LAYERS), 1.0, "the limit", 1)
        deep, shallow = capture_seconds(32), capture_seconds(16)
        yield Row("a capture of 32 layers", deep, shallow, "16 layers", 2.2)
