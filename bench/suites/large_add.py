"""Large results in a loop, beside the faster of PyTorch and JAX."""

import operator
from collections.abc import Iterator

from ..harness import Row, compare, jitted, random_pair, synced, threads
from ..memory import resident_bytes


def rows() -> Iterator[Row]:
    (a, peer_a), (b, peer_b) = random_pair(4 << 20), random_pair(4 << 20, seed=1)
    with threads(2):
        peers = {"PyTorch": lambda: peer_a + peer_b, "`jax.jit`": jitted(operator.add, a, b)}
        yield compare("`a + b` on 16 MB", lambda: a + b, peers, 1.1)
        # By then the collector has begun to reuse the memory of small objects.
        synced(lambda: a + b).timeit(10_000)
        before = resident_bytes()
        synced(lambda: a + b).timeit(10_000)
        yield Row(
            "resident memory after 10,000 more", resident_bytes(), before, "before", 1.01, "B"
        )
