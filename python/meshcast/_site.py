"""Finds the user's line that called meshcast, for traces and warnings."""

from __future__ import annotations

import opcode
import sys
import warnings
from types import FrameType

import numpy as np

from ._errors import ConversionWarning

_OURS = ("meshcast.", "numpy.", "torch.", "contextlib.")
_BINARY_OP, _CACHE, _SWAP = (opcode.opmap[name] for name in ("BINARY_OP", "CACHE", "SWAP"))
# The arguments of BINARY_OP from += to ^=.
_AUGMENTED = range(13, 26)


def _user_frame() -> tuple[FrameType, int]:
    frame, depth = sys._getframe(1), 1
    while frame.f_back and f"{frame.f_globals.get('__name__')}.".startswith(_OURS):
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def site() -> tuple[bytes, int]:
    """Returns the file and the line."""
    frame, _ = _user_frame()
    return frame.f_code.co_filename.encode(errors="replace"), frame.f_lineno or 0


def warn_if_rebinding(left: object) -> None:
    """Warns of ``array += tensor``. NumPy leaves that to the tensor, just as ``array + tensor``."""
    if not isinstance(left, np.ndarray) or (frame := sys._getframe().f_back) is None:
        return
    code, at = frame.f_code.co_code, frame.f_lasti
    if code[at] != _BINARY_OP or code[at + 1] not in _AUGMENTED:
        return
    at = next(i for i in range(at + 2, len(code), 2) if code[i] != _CACHE)
    # In array[key] += tensor, the result is written back.
    if code[at] != _SWAP or code[at + 1] == 2:
        warn(
            "an augmented assignment of a tensor to a NumPy array leaves the array as it is, and "
            "binds its name to a new tensor; write array += x.numpy(), or array = array + x",
            RuntimeWarning,
        )


def warn(message: str, category: type[Warning] = ConversionWarning) -> None:
    """Shows a warning at the user's line."""
    warnings.warn(message, category, stacklevel=_user_frame()[1])
