"""Measures the most that this machine can compute and read, with the vectors that are in use."""

import ctypes
import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np

from .processor import vector_bytes

ROUNDS, STEPS = 20, 4_000_000
# Far more than a last-level cache holds.
MEMORY_BYTES = 1 << 30


@cache
def loops() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        built, source = Path(folder, "peaks.so"), Path(__file__).with_suffix(".c")
        flags = ["-O2", "-march=native", "-ffp-contract=fast", f"-DVECTOR_BYTES={vector_bytes()}"]
        # Tuned for an old AMD processor, GCC would split each multiply-add in two.
        flags += ["-mtune=skylake-avx512"] * (os.uname().machine == "x86_64")
        compiler = os.environ.get("CC", "cc")
        subprocess.check_call([compiler, *flags, "-shared", "-fPIC", "-o", built, source])
        library = ctypes.CDLL(str(built))
    library.multiply_add.restype, library.read_all.restype = ctypes.c_double, ctypes.c_float
    library.multiply_add.argtypes = ctypes.c_long, ctypes.c_float, ctypes.c_void_p
    library.read_all.argtypes = ctypes.c_void_p, ctypes.c_size_t
    return library


def best_rate(work: Callable[[int], float], threads: int) -> float:
    """Runs work, which returns how much it did, on a core for each thread at once."""
    cores, together = sorted(os.sched_getaffinity(0)), threading.Barrier(threads)

    def rounds(thread: int) -> list[tuple[float, float, float]]:
        os.sched_setaffinity(0, [cores[thread % len(cores)]])
        timed = []
        for _ in range(ROUNDS):
            together.wait()
            timed.append((time.perf_counter(), work(thread), time.perf_counter()))
        return timed

    with ThreadPoolExecutor(threads) as pool:
        by_thread = list(pool.map(rounds, range(threads)))
    every = (zip(*each, strict=True) for each in zip(*by_thread, strict=True))
    return max(sum(done) / (max(ends) - min(starts)) for starts, done, ends in every)


@cache
def flops(threads: int = 2) -> float:
    """Returns the rate of float32 multiply-adds in registers, which count as two each."""
    run = loops().multiply_add
    return best_rate(lambda _: run(STEPS, 0.5, ctypes.byref(ctypes.c_float())), threads)


@cache
def bandwidth(threads: int = 2) -> float:
    """Returns the bytes a second at which main memory is read."""
    run, share = loops().read_all, MEMORY_BYTES // threads // 64 * 64
    memory = np.ones((MEMORY_BYTES + 64) // 4, np.float32)
    first = -(-memory.ctypes.data // 64) * 64

    def read(thread: int) -> float:
        run(first + thread * share, share)
        return share

    return best_rate(read, threads)


def computing(operations: float, seconds: float, threads: int = 2) -> str:
    """Words the share of the peak at which some floating-point operations ran."""
    return f"{operations / seconds / flops(threads):.0%} of FLOP/s"


def reading(nbytes: float, seconds: float, threads: int = 2) -> str:
    """Words the share of the peak at which some bytes were read or written."""
    return f"{nbytes / seconds / bandwidth(threads):.0%} of bandwidth"
