"""Float32 matrix products."""

from collections.abc import Iterator
from functools import partial
from operator import matmul

from ..harness import Row, compare, random_pair, threads

SIZES = [(256, 256, 256), (1024, 1024, 1024), (128, 768, 3072), (1, 768, 3072)]


def rows() -> Iterator[Row]:
    for m, k, n in SIZES:
        (a, peer_a), (b, peer_b) = random_pair(m, k), random_pair(k, n, seed=1)
        for count, label in (1, "1 thread"), (2, "2 threads"):
            with threads(count):
                ours, peer = partial(matmul, a, b), partial(matmul, peer_a, peer_b)
                yield compare(f"{m}x{k}x{n}, {label}", ours, peer, 1.1)
