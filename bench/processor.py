"""What the processor is, and which of its vectors a run may use."""

import os
import platform
from functools import cache
from pathlib import Path


@cache
def facts() -> dict[str, str]:
    lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    return {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}


def name() -> str:
    family = f" (family {facts()['cpu family']})" if "cpu family" in facts() else ""
    return facts().get("model name", platform.machine()) + family


def is_capped() -> bool:
    """Says whether this run is held to AVX2."""
    return os.environ.get("MESHCAST_KERNELS") == "avx2"


def has_avx512() -> bool:
    return "avx512f" in facts().get("flags", "").split()


def vector_bytes() -> int:
    if has_avx512() and not is_capped():
        return 64
    return 32 if "avx2" in facts().get("flags", "").split() else 16
