"""Threads and memory."""

from __future__ import annotations

from . import _api, _go
from ._errors import ArgumentValueError


def set_num_threads(n: int) -> None:
    """Sets how many threads one op may use. No result depends on it."""
    if abs(count := _api.integer("set_num_threads", "n", n)) >= 2**31:
        raise ArgumentValueError(f"set_num_threads: n must fit in 32 bits, got {count}")
    _go.set_num_threads(count)


def get_num_threads() -> int:
    """Returns how many threads one op may use."""
    return _go.num_threads()


def sync() -> None:
    """Computes every result that is still held, and raises any fault that a device has found."""
    _go.sync()


def memory_stats(rank: int | None = None) -> dict[str, int]:
    """Returns ``live_bytes``, ``peak_bytes``, ``pooled_bytes``, ``cached_bytes`` and ``handles``.

    The first three count tensor buffers of 4 KiB or more, on all devices, after a ``sync``.
    ``cached_bytes`` is an upper estimate of the plans, layouts and XLA programs that are kept.
    ``handles`` counts the Go objects that Python holds. Once XLA is in use, its share is in
    ``device_live_bytes``, ``device_peak_bytes`` and ``device_pooled_bytes``.

    With one of this process's ranks, the bytes are what that rank would hold on a device of its
    own, whichever device the tensors are on. Replicas and dense tensors count on every rank.
    """
    asked = None if rank is None else _api.integer("memory_stats", "rank", rank)
    sync()
    stats = (_go.memory_stats() if asked is None else _go.rank_memory_stats(asked))._asdict()
    uses_xla = stats.pop("uses_xla")
    return {key: stats[key] for key in sorted(stats) if uses_xla or not key.startswith("device_")}


def reset_peak_memory() -> None:
    """Starts ``peak_bytes`` again from the bytes that are live now."""
    _go.reset_peak_memory()


def empty_cache() -> None:
    """Drops what is cached, and returns pooled buffers to the system or a GPU's driver."""
    _go.empty_cache()
