"""What both sides of the Llama suite do. Each runs in a process of its own."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

PROMPT, SHORT_PROMPT, NEW_TOKENS = 128, 8, 32


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def speeds(generate: Callable[[Any, int], Any], rounds: int) -> dict[str, float]:
    """Returns the best times of a prompt token and of a new token."""
    ids = np.random.default_rng(0).integers(1000, 30000, (1, PROMPT))
    short = ids[:, :SHORT_PROMPT]
    calls = [(ids, 1), (short, NEW_TOKENS + 1), (short, 1)]
    runs = [[seconds(lambda c=call: generate(*c)) for call in calls] for _ in range(rounds + 2)]
    prompt, long, first = np.min(runs[2:], axis=0)
    lengths = range(PROMPT - rounds, PROMPT)
    return {
        "new length": min(seconds(lambda n=n: generate(ids[:, :n], 1)) / n for n in lengths),
        "prompt": prompt / PROMPT,
        "new": (long - first) / NEW_TOKENS,
    }


def quality(logits_of: Callable[[Any], Any], text: Path) -> dict[str, Any]:
    """Returns the mean loss on rows of tokens, and some of the last logits."""
    losses = []
    for row in np.load(text):
        logits = logits_of(row)[:-1]
        peaks = logits.max(1)
        totals = np.log(np.exp(logits - peaks[:, None]).sum(1, dtype=np.float64)) + peaks
        losses.append((totals - logits[np.arange(len(logits)), row[1:]]).mean())
    return {"loss": np.mean(losses), "logits": logits[-1, :4000].tolist()}


def report(figures: dict[str, Any]) -> None:
    print(json.dumps(figures))
