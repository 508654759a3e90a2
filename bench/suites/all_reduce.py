"""All-reduce of a fresh pending sum, in one process and over MPI."""

from collections.abc import Iterator

from ..harness import Row
from ..job import SIZES, measure


def rows() -> Iterator[Row]:
    peer, alone, apart = measure("gloo", 2), measure("all_reduce", 1), measure("all_reduce", 2)
    for size in SIZES:
        yield Row(f"{size}, 2 ranks in one process", alone[size], peer[size], "gloo", 0.2)
    for size in SIZES:
        target = 0.7 if size == "64 MiB" else 0.5
        yield Row(f"{size}, 2 processes", apart[size], peer[size], "gloo", target)
    # On two cores, waits that spun would make these a hundred times slower.
    peer, crowded = measure("gloo", 4), measure("all_reduce", 4)
    for size in SIZES:
        yield Row(f"{size}, 4 processes", crowded[size], peer[size], "gloo", None)
