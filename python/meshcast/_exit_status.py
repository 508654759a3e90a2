"""Finds the status with which the interpreter is exiting, which it does not tell atexit functions.

mpi4py ends MPI before C's exit handlers run, and waits there for every other process. So where
it started MPI, a process that fails must end the job sooner.
"""

from __future__ import annotations

import ctypes
import functools
import gc
import sys
from typing import Any

_codes: list[object] = []


def status() -> int:
    """Returns the exit status. That of a SystemExit is known only after ``watch``."""
    if not _codes:
        # The interpreter keeps an uncaught exception here.
        return int(hasattr(sys, "last_value"))
    code = _codes[-1]
    return code & 0xFF if isinstance(code, int) else int(code is not None)


def watch() -> None:
    """Notes the code of the SystemExit that nothing catches, as the interpreter reads it."""
    [attributes] = gc.get_referents(vars(SystemExit))
    field = attributes["code"]

    def read(error: SystemExit) -> object:
        code = field.__get__(error)
        if sys._getframe().f_back is None:
            _codes.append(code)
        return code

    attributes["code"] = property(read, field.__set__, field.__delete__, field.__doc__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
    if sys.version_info < (3, 12):
        _make_exit_raise_an_object()


def _make_exit_raise_an_object() -> None:
    """Python 3.11 makes an exception object only for a handler."""
    bare_exit = sys.exit

    @functools.wraps(bare_exit)
    def exit_with_object(*code: Any) -> Any:
        try:
            bare_exit(*code)
        except SystemExit:
            raise

    sys.exit = exit_with_object
