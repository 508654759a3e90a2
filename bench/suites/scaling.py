"""Forward and backward at ten times the size, and on ten times the ranks."""

from collections.abc import Callable, Iterator
from typing import Any

import meshcast as mc
from meshcast import dist
from meshcast.nn import functional

from ..harness import Row, best_times, peak_bytes, synced, threads
from .kernels import cases

# 16M elements. With fewer, the ratio would mostly show the larger size leaving the cache.
COUNT = 16384
# Room for the timer's noise and for each rank's own working memory.
SLACK = 1.25


def step(
    shapes: list[tuple[int, ...]], work: Callable[..., Any], ranks: int = 0, axis: int = 0
) -> Callable[[], Any]:
    inputs = [mc.randn(shape) for shape in shapes]
    if ranks:
        mesh = dist.ProcessMesh(list(range(ranks)))
        cut = [dist.Shard(axis)]
        inputs = [dist.shard_tensor(x, mesh, cut) if x.ndim > 1 else x for x in inputs]
    for x in inputs:
        x.requires_grad = True

    def both_ways() -> Any:
        result = work(mc, functional, *inputs)
        return result, mc.grad([result], inputs, [result.detach()])

    return both_ways


def growth(
    name: str, small: Callable[[], Any], large: Callable[[], Any], work: int
) -> Iterator[Row]:
    before, after = best_times(synced(small), synced(large), rounds=3)
    yield Row(f"{name}: time", after, before, "a tenth", work * SLACK)
    yield Row(f"{name}: memory", peak_bytes(large), peak_bytes(small), "a tenth", work * SLACK, "B")


def rows() -> Iterator[Row]:
    with threads(2):
        for (name, *small), (_, *large) in zip(cases(COUNT), cases(10 * COUNT), strict=True):
            yield from growth(f"{name}, 160M elements", step(*small), step(*large), 10)
            # Cutting these by rows would give every rank an addend of the whole result.
            axis = int(name in ("sum of each column", "embedding"))
            yield from growth(f"{name}, 20 ranks", step(*small, 2, axis), step(*small, 20, axis), 1)
