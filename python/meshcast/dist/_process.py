"""This process's place in a job that a launcher started."""

from __future__ import annotations

import atexit
import functools
import json
import os
import warnings
from numbers import Real
from typing import NoReturn

from .. import _api
from .._errors import DistributedError, wrong_type
from . import _exit_status


def join() -> None:
    """Raises if a launcher started this process but it could not join the others."""
    pid, exit_at_once = os.getpid(), os._exit

    def leave(status: int, now: bool) -> None:
        if os.getpid() == pid:
            _api.call("LeaveJob", status, now)

    try:
        job = json.loads(_api.call("Job"))
    except DistributedError:
        atexit.register(leave, 1, False)
        raise
    if job["Warning"]:
        # The level is that of the import statement.
        warnings.warn(job["Warning"], RuntimeWarning, stacklevel=3)
    if not job["Library"]:
        return
    os.environ.update(job["Environment"])

    # MPICH's launcher would kill the other processes, and report success.
    @functools.wraps(exit_at_once)
    def leave_and_exit(status: int) -> NoReturn:
        try:
            if status == 0:
                leave(0, True)
        finally:
            exit_at_once(status)

    os._exit = leave_and_exit
    if job["Shared"]:
        _exit_status.watch()
        atexit.register(lambda: leave(_exit_status.status(), False))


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
