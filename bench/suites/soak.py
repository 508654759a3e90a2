"""Resident memory over long runs.

A compiled BERT of two layers serves calls of 1 to 128 tokens, chosen at random. Then an 8x8x8 mesh
gets tensors that never repeat a shape. Memory is read after every hundredth of a run, and the most
that the last nine tenths take stands beside the most that the first took.
"""

import random
from collections.abc import Callable, Iterator

import numpy as np

import meshcast as mc
from meshcast import dist
from meshcast.models import Bert

from ..memory import resident_bytes
from ..row import Row

CALLS, LONGEST, SHAPES = 50_000, 128, 10_000
FLAT = 1.05


def soak(name: str, count: int, work: Callable[[int], None]) -> Row:
    mc.empty_cache()
    readings = []
    for turn in range(count):
        work(turn)
        if (turn + 1) % (count // 100) == 0:
            readings.append(resident_bytes())
    first, rest = max(readings[:10]), max(readings[10:])
    return Row(f"{count:,} {name}", rest, first, "the first tenth", FLAT, "B")


def compiled_calls() -> Row:
    sizes = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 64}
    model = Bert(sizes | {"num_hidden_layers": 2, "num_attention_heads": 2}).eval()
    served, draw = mc.compile(model), random.Random(0)

    @mc.no_grad()
    def call(turn: int) -> None:
        ids = mc.asarray([draw.choices(range(256), k=draw.randint(1, LONGEST))])
        states = served(ids).numpy()
        if turn % 1000 == 0:
            np.testing.assert_allclose(states, model(ids).numpy(), atol=1e-5)

    return soak("compiled calls of random length", CALLS, call)


def distinct_shapes() -> Row:
    mesh = dist.ProcessMesh(np.arange(512).reshape(8, 8, 8))
    placements = [dist.Shard(0), dist.Shard(0), dist.Shard(1)]
    shapes = [(1 + turn // 100, 1 + turn % 100) for turn in range(SHAPES)]
    random.Random(0).shuffle(shapes)

    def make(turn: int) -> None:
        x = dist.shard_tensor(mc.ones(shapes[turn]), mesh, placements)
        assert (x + 1).sum().item() == 2 * x.size

    return soak("distinct shapes on 512 ranks", SHAPES, make)


def rows() -> Iterator[Row]:
    yield compiled_calls()
    yield distinct_shapes()
