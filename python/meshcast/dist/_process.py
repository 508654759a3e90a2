"""This process's place in a job that a launcher started."""

from __future__ import annotations

import atexit
import functools
import os
import warnings
from numbers import Real
from typing import NoReturn

from .. import _go
from .._errors import DistributedError, blamed, wrong_type
from . import _exit_status


def join() -> None:
    """Raises if a launcher started this process but it could not join the others."""
    pid, exit_at_once = os.getpid(), os._exit

    def leave(status: int, now: bool) -> None:
        if os.getpid() == pid:
            _go.job_leave(status, now)

    try:
        job = _go.job_describe()
    except DistributedError as error:
        atexit.register(leave, 1, False)
        raise blamed(error, "import meshcast") from None
    if job.warning:
        # The level is that of the import statement.
        warnings.warn(job.warning, RuntimeWarning, stacklevel=3)
    if not job.library:
        return
    os.environ.update(job.environment)

    # MPICH's launcher would kill the other processes, and report success.
    @functools.wraps(exit_at_once)
    def leave_and_exit(status: int) -> NoReturn:
        try:
            if status == 0:
                leave(0, True)
        finally:
            exit_at_once(status)

    os._exit = leave_and_exit
    if job.shared:
        _exit_status.watch()
        atexit.register(lambda: leave(_exit_status.status(), False))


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
