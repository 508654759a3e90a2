"""What a job of several processes costs in memory and in checks."""

from collections.abc import Iterator

from ..harness import Row
from ..job import measure


def rows() -> Iterator[Row]:
    rounds = [[measure("training_step", 2, MESHCAST_CHECKS=on) for on in "10"] for _ in range(3)]
    checked, unchecked = map(min, zip(*rounds, strict=True))
    yield Row("a training step on 2 processes, with checks", checked, unchecked, "without", 1.03)
    size, grown = measure("memory", 4)
    yield Row("`dtensor_from_fn`, in each of 4 processes", grown, size, "the tensor", 0.3, "B")
