"""BERT-base's inputs and timing, and each side's tensor-parallel run."""

import json
import time
from collections.abc import Callable
from typing import Any

import numpy as np

BERT, GPT2 = "google-bert/bert-base-uncased", "openai-community/gpt2"
# Each shape of ids, and how often it runs. Every process must repeat a collective equally often.
REPETITIONS = {(8, 128): 6, (1, 32): 30}


def token_ids(shape: tuple[int, int]) -> Any:
    return np.random.default_rng(0).integers(1000, 30000, shape)


def measure(run: Callable[[Any], Any], speaks: bool) -> None:
    """Prints, for each shape, the fastest call and each sequence's first hidden state."""
    report = []
    for shape, count in REPETITIONS.items():
        ids, times = token_ids(shape), []
        for _ in range(count):
            start = time.perf_counter()
            states = run(ids)
            times.append(time.perf_counter() - start)
        report.append({"seconds": min(times), "states": states[:, 0].tolist()})
    if speaks:
        print(json.dumps(report))
