"""This process's place in a job that a launcher started."""

from __future__ import annotations

from numbers import Real

from .. import _go
from .._errors import wrong_type


def process_index() -> int:
    """Returns this process's number in the job, which is 0 without a launcher."""
    return _go.process_index()


def process_count() -> int:
    """Returns the number of processes in the job, which is 1 without a launcher."""
    return _go.process_count()


def barrier() -> None:
    """Returns once every process has called it, from any line."""
    _go.barrier()


def set_timeout(seconds: float) -> None:
    """Sets how long a collective waits for another process. It starts at 600 seconds."""
    given: object = seconds
    if isinstance(given, bool) or not isinstance(given, Real):
        raise wrong_type("set_timeout", "seconds", "a number", seconds)
    _go.set_timeout(float(max(min(seconds, 1e18), -1e18)))
