"""Importing and installing.

The wheel is built and installed. Each import, NumPy's included, is timed inside a fresh
interpreter, with the files in the page cache.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..launch import ROOT
from ..row import Row

PIP = [sys.executable, "-m", "pip", "--quiet"]


def import_seconds(name: str, folder: str) -> float:
    program = f"from time import perf_counter as now; t = now(); import {name}; print(now() - t)"
    environment = os.environ | {"PYTHONPATH": folder}
    return float(subprocess.check_output([sys.executable, "-c", program], env=environment))


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.check_call([*PIP, "wheel", "--no-deps", "--wheel-dir", folder, ROOT])
        (wheel,) = Path(folder).iterdir()
        yield Row("the wheel", wheel.stat().st_size, 15e6, "15 MB", 1, "B")
        subprocess.check_call(
            [*PIP, "install", "--no-deps", "--root-user-action=ignore", "--target", folder, wheel]
        )
        rounds = [
            [import_seconds(name, folder) for name in ("meshcast", "torch")] for _ in range(9)
        ]
        yield Row("`import`", *map(min, zip(*rounds, strict=True)), "PyTorch", 0.1)
