"""This process's place in a job that a launcher started."""

from __future__ import annotations

import atexit
import json
import os
import sys
from numbers import Real

from .. import _api
from .._errors import wrong_type


def join() -> None:
    """Raises if a launcher started this process but it could not join the others."""
    job = json.loads(_api.call("Job"))
    if job["Library"]:
        os.environ.update(job["Environment"])
        atexit.register(_leave, os.getpid())


def _leave(pid: int) -> None:
    if os.getpid() == pid:
        # The interpreter keeps an uncaught exception there.
        _api.call("LeaveJob", int(hasattr(sys, "last_value")))


def process_index() -> int:
    """Returns this process's number in the job, which is 0 without a launcher."""
    return int(_api.call("ProcessIndex"))


def process_count() -> int:
    """Returns the number of processes in the job, which is 1 without a launcher."""
    return int(_api.call("ProcessCount"))


def barrier() -> None:
    """Returns once every process has called it, from any line."""
    _api.scoped("Barrier")


def set_timeout(seconds: float) -> None:
    """Sets how long a collective waits for another process. It starts at 600 seconds."""
    given: object = seconds
    if isinstance(given, bool) or not isinstance(given, Real):
        raise wrong_type("set_timeout", "seconds", "a number", seconds)
    _api.call("SetTimeout", float(max(min(seconds, 1e18), -1e18)))
