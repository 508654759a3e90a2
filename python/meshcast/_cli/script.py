"""Runs a script as ``python script.py`` would."""

from __future__ import annotations

import builtins
import os
import signal
import sys
import threading
import types
from pathlib import Path


def run_script(source: bytes, argv: list[str]) -> int:
    """Runs the source as ``__main__``, waits for its threads, and returns its exit status."""
    # runpy would put the old __main__ back while the script's threads still need theirs.
    module = types.ModuleType("__main__")
    path = os.path.abspath(argv[0])
    vars(module).update(__file__=path, __builtins__=builtins, __cached__=None)
    sys.modules["__main__"], sys.argv = module, argv
    if not sys.flags.safe_path:
        sys.path[0] = str(Path(path).resolve().parent)
    status = 0
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except SystemExit as stop:
        status = _exit_status(stop.code)
    except BaseException as error:
        below_here = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(below_here), below_here)
        status = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    # This is the interpreter's own wait, which also ends executors that were left open.
    threading._shutdown()  # type: ignore[attr-defined]
    return status


def _exit_status(code: object) -> int:
    if code is None or isinstance(code, int):
        return code or 0
    print(code, file=sys.stderr)
    return 1
