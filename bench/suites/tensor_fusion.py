"""Stage 1 with tensor fusion against without, for the reference GPT on two ranks."""

from collections.abc import Iterator
from functools import partial

import meshcast as mc

from ..gpt.common import batch_at
from ..gpt.ours import Training
from ..harness import Row, best_times, peak_bytes, synced, threads


def rows() -> Iterator[Row]:
    with threads(2):
        steps = [partial(Training("data", fused).step, *batch_at(0)) for fused in (True, False)]
        assert [steps[0]() for _ in range(2)] == [steps[1]() for _ in range(2)]
        yield Row("time of a step", *best_times(*map(synced, steps)), "unfused", None)
        moved = []
        for step in steps:
            with mc.trace() as trace:
                step()
            moved.append([collective.nbytes for collective in trace.collectives])
        yield Row("collectives", *map(len, moved), "unfused", None, "")
        yield Row("bytes moved", *map(sum, moved), "unfused", None, "B")
        yield Row("peak memory above the state's", *map(peak_bytes, steps), "unfused", None, "B")
