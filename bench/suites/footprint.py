"""Importing and installing.

The wheel is built and installed. Each import, NumPy's included, is timed inside a fresh
interpreter, with the files in the page cache. meshcast leaves some modules until their first use,
or until exit, so a whole process that only imports is timed too.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..launch import ROOT
from ..row import Row

PIP = [sys.executable, "-m", "pip", "--quiet"]


def import_seconds(name: str, folder: str) -> tuple[float, float]:
    """Returns the time of the import, and of its whole process."""
    program = f"from time import perf_counter as now; t = now(); import {name}; print(now() - t)"
    environment = os.environ | {"PYTHONPATH": folder}
    start = time.perf_counter()
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment)
    return float(printed), time.perf_counter() - start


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
        ours, peers = np.min(rounds, axis=0).tolist()
        yield Row("`import`", ours[0], peers[0], "PyTorch", 0.1)
        yield Row("a process that only imports", ours[1], peers[1], "PyTorch", None)
