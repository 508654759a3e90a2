"""Trains the reference GPT, compiled, on xla_cpu: python -m bench.gpt.on_xla STEPS CACHE."""

import os
import sys

import meshcast as mc

from . import common
from .ours import Training


def main(steps: str, cache: str) -> None:
    os.environ["MESHCAST_CACHE_DIR"] = cache
    training = Training("compiled")

    def start() -> common.Step:
        training.model.to(device="xla_cpu")
        return training.step

    def compiled() -> int:
        return int(mc._go.count_programs().compiled)

    with mc.default_device("xla_cpu"):
        common.measure_from_cold(start, int(steps), compiled=compiled)


if __name__ == "__main__":
    main(*sys.argv[1:])
