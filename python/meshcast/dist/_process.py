"""This process's place in a job that a launcher started."""

from __future__ import annotations

import atexit
import functools
import json
import os
import sys
from numbers import Real
from typing import NoReturn

from .. import _api
from .._errors import wrong_type


def join() -> None:
    """Raises if a launcher started this process but it could not join the others."""
    job = json.loads(_api.call("Job"))
    if not job["Library"]:
        return
    os.environ.update(job["Environment"])
    pid, exit_at_once = os.getpid(), os._exit

    def leave(status: int, now: bool) -> None:
        if os.getpid() == pid:
            _api.call("LeaveJob", status, now)

    # MPICH's launcher would kill the other processes, and report success.
    @functools.wraps(exit_at_once)
    def leave_and_exit(status: int) -> NoReturn:
        try:
            if status == 0:
                leave(0, True)
        finally:
            exit_at_once(status)

    os._exit = leave_and_exit
    # The interpreter keeps an uncaught exception in last_value.
    atexit.register(lambda: leave(int(hasattr(sys, "last_value")), False))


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
