"""Hands file names to Go."""

from __future__ import annotations

import os

from ._errors import ArgumentValueError, wrong_type


def encoded_path(op: str, path: object) -> bytes:
    """Returns a path's bytes, because a file's name need not be valid text."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise wrong_type(op, "path", "a string or a path", path)
    try:
        encoded = os.fsencode(path)
    except UnicodeError:
        encoded = b""
    if not encoded or b"\0" in encoded:
        raise ArgumentValueError(f"{op}: path must be the name of a file, got {path!r}")
    return encoded
