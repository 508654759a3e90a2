"""Threads and memory."""

from __future__ import annotations

import json

from . import _api


def set_num_threads(n: int) -> None:
    """Sets how many threads one op may use. No result depends on it."""
    _api.call("SetNumThreads", _api.integer("set_num_threads", "n", n))


def get_num_threads() -> int:
    """Returns how many threads one op may use."""
    return int(_api.call("NumThreads"))


def sync() -> None:
    """Computes every result that is still held, and raises any fault that a device has found."""
    _api.scoped("Sync")


def memory_stats(rank: int | None = None) -> dict[str, int]:
    """Returns ``live_bytes``, ``peak_bytes``, ``pooled_bytes`` and ``handles``.

    The bytes are those of tensor buffers of 4 KiB or more, on all devices, after a ``sync``.
    ``handles`` counts the Go objects that Python holds. Once XLA is in use, its share is in
    ``device_live_bytes``, ``device_peak_bytes`` and ``device_pooled_bytes``.

    With one of this process's ranks, the bytes are what that rank would hold on a device of its
    own, whichever device the tensors are on. Replicas and dense tensors count on every rank.
    """
    asked = () if rank is None else (_api.integer("memory_stats", "rank", rank),)
    sync()
    stats: dict[str, int] = json.loads(
        _api.call("RankMemoryStats" if asked else "MemoryStats", *asked)
    )
    return stats


def reset_peak_memory() -> None:
    """Starts ``peak_bytes`` again from the bytes that are live now."""
    _api.call("ResetPeakMemory")


def empty_cache() -> None:
    """Returns pooled buffers to the operating system, and a GPU's to its driver."""
    _api.scoped("EmptyCache")
