"""Models that no process holds whole.

The first rows build an 80-layer GPT of width 8,192 on `meta`, place it on a 64x8 mesh with stage 1,
and trace a step, whose collectives must be those of a narrow twin that really runs. The last builds
a GPT through `meta` in three processes, and gives the first one's resident memory.
"""

import sys
from collections.abc import Iterator

from ..launch import job, launcher
from ..row import Row

COMMAND = [sys.executable, "-m", "bench.meta_job"]


def rows() -> Iterator[Row]:
    step, built = job([*COMMAND, "step"]), job([*launcher(3), *COMMAND, "build"])
    yield Row("a step on 512 ranks: time", step["seconds"], 30, "the limit", 1)
    yield Row("a step on 512 ranks: peak memory", step["peak"], 1e9, "1 GB", 1, "B")
    work = "building on 3 processes: peak above the import's"
    yield Row(work, built["peak"], built["held"], "its own shards", 1.3, "B")
