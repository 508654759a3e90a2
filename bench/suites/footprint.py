"""Importing and installing.

Each import is timed inside a fresh interpreter, with the files in the page cache.
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..row import Row

ROOT = Path(__file__).resolve().parents[2]


def import_seconds(name: str) -> float:
    program = f"from time import perf_counter as now; t = now(); import {name}; print(now() - t)"
    return float(subprocess.check_output([sys.executable, "-c", program]))


def rows() -> Iterator[Row]:
    rounds = [[import_seconds(name) for name in ("meshcast", "torch")] for _ in range(7)]
    yield Row("`import`", *map(min, zip(*rounds, strict=True)), "PyTorch", 0.1)
    with tempfile.TemporaryDirectory() as folder:
        build = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, ROOT]
        subprocess.check_call(build)
        (wheel,) = Path(folder).iterdir()
        yield Row("the wheel", wheel.stat().st_size, 15e6, "15 MB", 1, "B")
