"""The environment in which the peers are fastest on this machine, and the cap at AVX2."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

from . import processor

OPENBLAS = Path(sys.prefix, "lib", "libopenblas.so.0")
AVX2_LLAMA = Path(sys.prefix, "avx2")
# glibc then keeps freed memory, in huge pages, so that a large result does not fault in new ones.
KEEPING_ALLOCATOR = ":".join(
    f"glibc.malloc.{each}" for each in ("mmap_max=0", f"trim_threshold={1 << 34}", "hugetlb=1")
)
CAPS = {
    "MESHCAST_KERNELS": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "LD_LIBRARY_PATH": str(AVX2_LLAMA),
}
PROBE = """
import timeit, torch
torch.set_num_threads(2)
x, weight = torch.ones(1024, 512), torch.ones(1024, 512)
print(min(timeit.repeat(lambda: x @ weight.T, number=1, repeat=40)))
"""


def openblas(capped: bool) -> dict[str, str]:
    """Returns what puts OpenBLAS's products in place of MKL's."""
    variables = {"LD_PRELOAD": str(OPENBLAS)}
    if processor.has_avx512():
        # On a virtual machine it may otherwise choose AVX2 where there is AVX-512.
        variables["OPENBLAS_CORETYPE"] = "Haswell" if capped else "SkylakeX"
    return variables


@cache
def fastest(capped: bool) -> dict[str, str]:
    """Returns the variables for a suite, with whichever BLAS gives PyTorch the faster product."""
    # The loader would skip a missing library, and the peer would then be named wrongly.
    for needed in [OPENBLAS, AVX2_LLAMA] if capped else [OPENBLAS]:
        if not needed.exists():
            sys.exit(f"{needed} is missing; delete {sys.prefix}, and make bench installs it again")
    shared = {"GLIBC_TUNABLES": KEEPING_ALLOCATOR}
    if capped:
        shared |= CAPS

    def seconds(variables: dict[str, str]) -> float:
        command = [sys.executable, "-c", PROBE]
        return float(subprocess.check_output(command, env=os.environ | variables))

    return min(shared, shared | openblas(capped), key=seconds)


def blas() -> str:
    """Names the library that makes PyTorch's products in this process."""
    return "OpenBLAS" if os.environ.get("LD_PRELOAD") == str(OPENBLAS) else "MKL"


def untuned(command: list[str]) -> list[str]:
    """Returns a command with the usual allocator, under which a peer takes least memory."""
    return ["env", "-u", "GLIBC_TUNABLES", *command]
