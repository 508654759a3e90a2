"""Float32 matrix products.

The peer is the fastest of PyTorch, `jax.jit` and ONNX Runtime. Only PyTorch's products can be held
to AVX2. The large products also stand beside the time that they would take at the peak.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from operator import matmul
from typing import Any

import torch

from .. import peaks, processor
from ..exporting import exported
from ..harness import Row, compare, jitted, random_pair, threads

SIZES = [(256, 256, 256), (128, 768, 3072), (1, 768, 3072)]
LARGE = [(1024, 1024, 1024), (2048, 2048, 2048)]
LEAST_SHARE = 0.9


class Product(torch.nn.Module):
    def forward(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return a @ b


def peers_for(a: torch.Tensor, b: torch.Tensor, count: int) -> dict[str, Callable[[], Any]]:
    peers: dict[str, Callable[[], Any]] = {"PyTorch": partial(matmul, a, b)}
    if not processor.is_capped():
        session = exported(Product(), {"a": a, "b": b}, count)
        peers["ONNX Runtime"] = lambda: session.run(None, {"a": a.numpy(), "b": b.numpy()})[0]
        # JAX always takes every core.
        peers |= {"`jax.jit`": jitted(matmul, a, b)} if count == 2 else {}
    return peers


def rows() -> Iterator[Row]:
    for m, k, n in SIZES + LARGE:
        (a, peer_a), (b, peer_b) = random_pair(m, k), random_pair(k, n, seed=1)
        for count, label in (1, "1 thread"), (2, "2 threads"):
            work, operations = f"{m}x{k}x{n}, {label}", 2 * m * k * n
            with threads(count):
                row = compare(work, partial(matmul, a, b), peers_for(peer_a, peer_b, count), 1.1)
            yield replace(row, of_peak=peaks.computing(operations, row.ours, count) * (m > 1))
            if (m, k, n) in LARGE:
                at_peak = operations / peaks.flops(count)
                yield Row(work, row.ours, at_peak, "the peak", round(1 / LEAST_SHARE, 3))
