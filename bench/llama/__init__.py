"""What both sides of the Llama suite do. Each runs in a process of its own."""

import json
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

PROMPT, SHORT_PROMPT, NEW_TOKENS = 128, 8, 32
IDS = np.random.default_rng(0).integers(1000, 30000, (1, PROMPT))
# It takes ids and a number of new tokens.
Generate = Callable[[Any, int], Any]


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def prompt_times(generate: Generate, rounds: int) -> dict[str, float]:
    """Returns the best time of a token in a prompt whose length has come before, and has not."""

    def best(lengths: Iterable[int]) -> float:
        return min(seconds(partial(generate, IDS[:, :n], 1)) / n for n in lengths)

    generate(IDS, 1)
    return {"prompt": best([PROMPT] * rounds), "new length": best(range(PROMPT - rounds, PROMPT))}


def token_time(generate: Generate, rounds: int) -> dict[str, float]:
    def best(count: int) -> float:
        return min(seconds(partial(generate, IDS[:, :SHORT_PROMPT], count)) for _ in range(rounds))

    for _ in range(2):
        generate(IDS[:, :SHORT_PROMPT], 2)
    return {"new": (best(NEW_TOKENS + 1) - best(1)) / NEW_TOKENS}


def speeds(generate: Generate, rounds: int) -> dict[str, float]:
    return prompt_times(generate, rounds) | token_time(generate, rounds)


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
