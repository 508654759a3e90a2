"""Finds the user's line that called meshcast, for traces and warnings."""

from __future__ import annotations

import sys
import warnings
from types import FrameType

from ._errors import ConversionWarning

_OURS = ("meshcast.", "numpy.", "contextlib.")


def _user_frame() -> tuple[FrameType, int]:
    frame, depth = sys._getframe(1), 1
    while frame.f_back and f"{frame.f_globals.get('__name__')}.".startswith(_OURS):
        frame, depth = frame.f_back, depth + 1
    return frame, depth


def site() -> tuple[bytes, int]:
    """Returns the file and the line."""
    frame, _ = _user_frame()
    return frame.f_code.co_filename.encode(errors="replace"), frame.f_lineno or 0


def warn(message: str, category: type[Warning] = ConversionWarning) -> None:
    """Shows a warning at the user's line."""
    warnings.warn(message, category, stacklevel=_user_frame()[1])
