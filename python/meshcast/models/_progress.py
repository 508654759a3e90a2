"""A progress bar, for a terminal."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator

from .. import dist

_WIDTH = 30


@contextlib.contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[int], None] | None]:
    """Gives a function that adds to the bytes that are done, or None if nobody would see it."""
    if dist.process_index() != 0 or sys.stderr is None or not sys.stderr.isatty():
        yield None
        return
    done, shown = 0, -1

    def advance(nbytes: int) -> None:
        nonlocal done, shown
        done += nbytes
        if (percent := 100 * done // max(total, 1)) != shown:
            shown, bar = percent, "#" * (percent * _WIDTH // 100)
            line = f"\r{label} [{bar:<{_WIDTH}}] {percent:3}% of {total / 1e6:,.0f} MB"
            print(line, end="", file=sys.stderr, flush=True)

    advance(0)
    try:
        yield advance
    finally:
        print(file=sys.stderr)
