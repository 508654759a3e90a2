"""The sizes, data and timing that both sides share. It imports neither."""

import json
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ..memory import resident_bytes

LAYERS, WIDTH, HEADS, VOCABULARY, BATCH, LENGTH = 4, 256, 4, 8192, 8, 128
RATE = 1e-3
# Every side has compiled all that it needs within this many steps.
COLD_STEPS = 4
# In a pipeline, the first of two stages has so many blocks. The head outweighs two.
FIRST_BLOCKS, MICROBATCHES = 3, 4
# The products of forward and backward. Attention's are over the keys that a query sees.
STEP_FLOPS = 6 * BATCH * LENGTH * WIDTH * (LAYERS * (12 * WIDTH + LENGTH) + VOCABULARY)
COLUMN_WISE, ROW_WISE = ("q", "k", "v", "up"), ("out", "down")


def first_value(index: int, name: str, shape: tuple[int, ...]) -> Any:
    noise = 0.02 * np.random.default_rng(index).standard_normal(shape, np.float32)
    return noise + 1 if "norm" in name and name.endswith("weight") else noise


def batch_at(step: int) -> tuple[Any, Any]:
    """Draws ids with Zipf's law, so that there is something to learn."""
    ids = np.random.default_rng(step).zipf(1.2, (BATCH, LENGTH + 1)) % VOCABULARY
    return ids[:, :-1].copy(), ids[:, 1:].copy()


Step = Callable[[Any, Any], float]


def losses_and_times(step: Step, batches: Iterable[Any]) -> tuple[list[float], list[float]]:
    losses, times = [], []
    for batch in batches:
        start = time.perf_counter()
        losses.append(step(*batch))
        times.append(time.perf_counter() - start)
    return losses, times


def measure_from_cold(start: Callable[[], Step], steps: int, **counts: Callable[[], int]) -> None:
    """Prints the losses, the fastest step, the counts, and what starting cost besides steps."""
    began = time.perf_counter()
    step = start()
    setup = time.perf_counter() - began
    losses, times = losses_and_times(step, map(batch_at, range(steps)))
    cold = setup + sum(times[:COLD_STEPS]) - COLD_STEPS * statistics.median(times[COLD_STEPS:])
    report = {"losses": losses, "seconds": min(times), "cold": cold}
    print(json.dumps(report | {name: count() for name, count in counts.items()}))


def measure(step: Step, steps: int, baseline: int, speaks: bool) -> None:
    """Prints the losses, the fastest step, and the peak of resident memory above the baseline."""
    losses, times = losses_and_times(step, map(batch_at, range(steps)))
    if speaks:
        peak = resident_bytes("VmHWM") - baseline
        print(json.dumps({"losses": losses, "seconds": min(times), "peak": peak}))


def model(nn: Any, attend: Callable[..., Any], layers: int = LAYERS) -> Any:
    """Builds the model from either side's nn. attend takes q, k and v, with their heads merged."""

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
            self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
            self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

        def forward(self, x: Any) -> Any:
            h = self.norm1(x)
            x = x + self.out(attend(self.q(h), self.k(h), self.v(h)))
            return x + self.down(nn.functional.gelu(self.up(self.norm2(x))))

    class GPT(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.tokens = nn.Embedding(VOCABULARY, WIDTH)
            self.positions = nn.Embedding(LENGTH, WIDTH)
            self.blocks = nn.Sequential(*(Block() for _ in range(layers)))
            self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)

        def forward(self, ids: Any, positions: Any) -> Any:
            return self.head(self.norm(self.blocks(self.tokens(ids) + self.positions(positions))))

    return GPT()
