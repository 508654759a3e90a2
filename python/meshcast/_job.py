"""Joins the job that a launcher started, and leaves it at exit."""

from __future__ import annotations

import atexit
import functools
import os
import warnings
from typing import NoReturn

from . import _exit_status, _go_core
from ._errors import DistributedError, blamed


def join() -> None:
    """Raises if a launcher started this process but it could not join the others."""
    pid, exit_at_once = os.getpid(), os._exit

    def leave(status: int, now: bool) -> None:
        if os.getpid() == pid:
            _go_core.job_leave(status, now)

    try:
        job = _go_core.job_describe()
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
