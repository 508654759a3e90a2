"""A training step of the reference GPT under autocast to bfloat16, on two cores.

Activations are the tensor memory that is live between forward and backward. Every loss must
follow that of PyTorch under its own autocast, within 1%.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

import meshcast as mc
from meshcast.nn import functional

from ..gpt import peer
from ..gpt.common import LENGTH, batch_at
from ..gpt.ours import Training
from ..harness import Row, best_times, synced, threads

STEPS = 6


def activations(training: Training) -> int:
    ids, targets = batch_at(0)
    mc.sync()
    before = mc.memory_stats()["live_bytes"]
    with mc.autocast(enabled=training.autocast):
        loss = functional.cross_entropy(training.model(ids, mc.arange(LENGTH)), targets)
    float(loss)
    return mc.memory_stats()["live_bytes"] - before


def rows() -> Iterator[Row]:
    with threads(2):
        peer_step = peer.stepper("dense", autocast=True)
        want = [peer_step(*batch_at(i)) for i in range(STEPS)]
        for mode, work in ("dense", "eager"), ("compiled", "compiled"):
            sides = [Training(mode, autocast=on) for on in (True, False)]
            losses = [[side.step(*batch_at(i)) for i in range(STEPS)] for side in sides]
            np.testing.assert_allclose(losses[0], want, rtol=0.01)
            times = best_times(*(synced(partial(side.step, *batch_at(0))) for side in sides))
            yield Row(f"{work}: time", times[0], times[1], "float32", 1.15)
        held = [activations(Training("dense", autocast=on)) for on in (True, False)]
        yield Row("activations", held[0], held[1], "float32", 0.65, "B")
