"""Times meshcast and a peer in alternating rounds, and reports the ratio."""

from __future__ import annotations

import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

import meshcast as mc

from .row import Row

# A round is long enough to include the collectors' work.
ROUND_SECONDS = 0.04
ROUNDS = 15
# Long enough for one side's threads to stop spinning before the other starts.
PAUSE_SECONDS = 0.012


def best_times(*timers: timeit.Timer, rounds: int = ROUNDS) -> list[float]:
    """Returns each side's time for one repetition, in its best round."""
    counts = []
    for timer in timers:
        timer.timeit(2)
        count = 1
        while (seconds := timer.timeit(count)) < ROUND_SECONDS / 4:
            count *= 4
        counts.append(max(1, round(count * ROUND_SECONDS / seconds)))
    best = [float("inf")] * len(timers)
    for _ in range(rounds):
        for side, (timer, count) in enumerate(zip(timers, counts, strict=True)):
            time.sleep(PAUSE_SECONDS)
            best[side] = min(best[side], timer.timeit(count) / count)
    return best


def synced(work: Callable[[], Any]) -> timeit.Timer:
    """Times meshcast work, which keeps its result and syncs after each repetition."""
    return timeit.Timer("kept = work(); sync()", globals={"work": work, "sync": mc.sync})


def eager(work: Callable[[], Any]) -> timeit.Timer:
    """Times a peer's work, which keeps its result."""
    return timeit.Timer("kept = work()", globals={"work": work})


def assert_agree(ours: Any, peer: Any, tolerance: float = 1e-4) -> None:
    """Checks two results, or sequences of them, relative to the largest magnitude."""
    if isinstance(ours, tuple | list):
        for pair in zip(ours, peer, strict=True):
            assert_agree(*pair, tolerance=tolerance)
        return
    want = np.asarray(peer.detach() if isinstance(peer, torch.Tensor) else peer)
    bound = tolerance * np.abs(want).max(initial=0)
    np.testing.assert_allclose(np.asarray(ours), want, rtol=0, atol=bound, strict=True)


def compare(
    work: str,
    ours: Callable[[], Any],
    peers: dict[str, Callable[[], Any]],
    target: float | None,
    rounds: int = ROUNDS,
) -> Row:
    """Checks that all sides compute the same thing, and then times ours beside the fastest peer."""
    for peer in peers.values():
        assert_agree(ours(), peer())
    own, *others = best_times(synced(ours), *map(eager, peers.values()), rounds=rounds)
    return Row(work, own, *min(zip(others, peers, strict=True)), target)


def jitted(function: Callable[..., Any], *operands: Any) -> Callable[[], Any]:
    """Returns work that runs a function under jax.jit on copies of tensors, and waits for it."""
    import jax

    compiled = jax.jit(function)
    placed = jax.tree.map(lambda x: jax.numpy.array(np.asarray(x)), operands)
    return lambda: jax.block_until_ready(compiled(*placed))


def random_pair(*shape: int, seed: int = 0) -> tuple[mc.Tensor, torch.Tensor]:
    """Returns the same float32 values for each side, in memory that the side allocated."""
    values = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return mc.asarray(values), torch.tensor(values)


@contextmanager
def threads(count: int) -> Iterator[None]:
    """Gives both sides the same number of threads."""
    before = mc.get_num_threads(), torch.get_num_threads()
    mc.set_num_threads(count)
    torch.set_num_threads(count)
    try:
        yield
    finally:
        mc.set_num_threads(before[0])
        torch.set_num_threads(before[1])


def peak_bytes(work: Callable[[], Any]) -> int:
    """Returns the most tensor memory that meshcast work holds, beyond what is live before it."""
    mc.sync()
    mc.reset_peak_memory()
    before = mc.memory_stats()["live_bytes"]
    synced(work).timeit(1)
    return mc.memory_stats()["peak_bytes"] - before
