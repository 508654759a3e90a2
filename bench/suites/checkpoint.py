"""A checkpoint of 1 GiB, synced to disk and loaded from the page cache.

It goes in the temporary folder, so point TMPDIR at a disk if /tmp is in memory. A hypervisor
may take free pages back, and is then slow to give them again. For warm pages, each side fills and
frees 1 GiB just before it loads.
"""

from collections.abc import Iterator

from ..harness import Row
from ..job import measure

PEER = "torch.distributed.checkpoint"


def rows() -> Iterator[Row]:
    for processes, where in (1, "1 process"), (2, "2 processes"):
        found = measure("checkpoint", processes, module="bench.checkpoint_job")
        for action in "save", "load", "load with warm pages":
            yield Row(f"{action}, {where}", *found[action], PEER, 1)
        memory = found["extra"], found["held"]
        yield Row(f"extra memory of a save, {where}", *memory, "a process's state", 0.1, "B")
