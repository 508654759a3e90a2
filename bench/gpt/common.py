"""The sizes, data and timing that both sides share. It imports neither."""

import json
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from ..memory import resident_bytes

LAYERS, WIDTH, HEADS, VOCABULARY, BATCH, LENGTH = 4, 256, 4, 8192, 8, 128
RATE = 1e-3
COLUMN_WISE, ROW_WISE = ("q", "k", "v", "up"), ("out", "down")


def first_value(index: int, name: str, shape: tuple[int, ...]) -> Any:
    noise = 0.02 * np.random.default_rng(index).standard_normal(shape, np.float32)
    return noise + 1 if "norm" in name and name.endswith("weight") else noise


def batch_at(step: int) -> tuple[Any, Any]:
    """Draws ids with Zipf's law, so that there is something to learn."""
    ids = np.random.default_rng(step).zipf(1.2, (BATCH, LENGTH + 1)) % VOCABULARY
    return ids[:, :-1].copy(), ids[:, 1:].copy()


def measure(step: Callable[[Any, Any], float], steps: int, baseline: int, speaks: bool) -> None:
    """Prints the losses, the fastest step, and the peak of resident memory above the baseline."""
    losses, times = [], []
    for batch in map(batch_at, range(steps)):
        start = time.perf_counter()
        losses.append(step(*batch))
        times.append(time.perf_counter() - start)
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
