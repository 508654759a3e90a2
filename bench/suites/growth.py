"""Ten times the ranks, layers, parts or parameters.

Each row is the processor time of work that has not been planned before, beside the same work at a
tenth of the size. A tensor's size stays the same while the ranks grow.
"""

import gc
import itertools
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import meshcast as mc
from meshcast import dist, nn
from meshcast.models import Bert

from ..row import Row

# A case takes a size, does what is not measured, and returns what is.
Work = Callable[[], Any]
Case = Callable[[int], Work]

TARGET = 15
ROUNDS = 3
RANKS, LAYERS, PARTS = (41, 410, 4096), (20, 200), (200, 2000)
R, S0, S1, P = dist.Replicate(), dist.Shard(0), dist.Shard(1), dist.Partial()
STAGES = {1: dist.ShardingStage1, 2: dist.ShardingStage2, 3: dist.ShardingStage3}


def mesh_of(*shape: int, first: int = 0) -> dist.ProcessMesh:
    return dist.ProcessMesh(first + np.arange(math.prod(shape)).reshape(shape))


def placed(ranks: int, placement: Any, shape: tuple[int, ...] = (512, 512)) -> mc.Tensor:
    return dist.shard_tensor(mc.ones(shape), mesh_of(ranks), [placement])


def on_ranks(work: Callable[[mc.Tensor], Any], placement: Any = S0, device: str = "cpu") -> Case:
    def case(ranks: int) -> Work:
        with mc.default_device(device):
            shape = (2**20, 2**20) if device == "meta" else (512, 512)
            return partial(work, placed(ranks, placement, shape))

    return case


def every_other(ranks: int) -> Work:
    mesh = mesh_of(*[8] * round(math.log(ranks, 8)))
    x = dist.shard_tensor(mc.arange(120), mesh, [S0] * mesh.ndim)
    return lambda: x[1::2]


def every_reshard(ranks: int) -> Work:
    sources = [placed(ranks, placement, (64, 64)) for placement in (R, S0, S1, P)]
    mesh = sources[0].process_mesh
    return lambda: [dist.reshard(x, mesh, [to]) for x in sources for to in (S1, S0, R, P)]


def to_another_mesh(ranks: int) -> Work:
    sources = [placed(ranks, placement) for placement in (R, S0)]
    mesh = mesh_of(ranks, first=1)
    return lambda: [dist.reshard(x, mesh, [to]) for x in sources for to in (R, S0, S1)]


def write_every_other(x: mc.Tensor) -> None:
    x[1::2] = x[::2] + 1


def mlp(layers: int) -> nn.Sequential:
    return nn.Sequential(*(nn.Linear(16, 16) for _ in range(layers)))


def training(stage: int, ranks: int, layers: int) -> tuple[Work, dict[str, Any]]:
    """Returns a step, and the state that it changes."""
    model, mesh = mlp(layers), mesh_of(ranks)
    optimizer = mc.optim.AdamW(model.parameters())
    optimizer = dist.shard_optimizer(optimizer, STAGES[stage]("d0", mesh))
    x = dist.shard_tensor(mc.ones((ranks, 16)), mesh, [S0])

    def step() -> None:
        model(x).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return step, {"model": model, "optimizer": optimizer}


def step(stage: int, ranks: int, layers: int = 2) -> Work:
    return training(stage, ranks, layers)[0]


def save_and_load(ranks: int, layers: int = 2) -> Work:
    take_step, state = training(3, ranks, layers)
    take_step()

    def work() -> None:
        with tempfile.TemporaryDirectory() as folder:
            dist.save_state_dict(state, f"{folder}/checkpoint")
            dist.load_state_dict(state, f"{folder}/checkpoint")

    return work


def state_dicts(layers: int) -> Work:
    take_step, state = training(1, 2, layers)
    take_step()
    return lambda: [each.load_state_dict(each.state_dict()) for each in state.values()]


def traced_step(layers: int) -> Work:
    take_step = step(3, 2, layers)

    def work() -> Any:
        with mc.trace() as trace:
            take_step()
        return trace.collectives, trace.summary()

    return work


def parallelize(layers: int) -> Work:
    model, styles = mlp(layers), (dist.ColWiseParallel(), dist.RowWiseParallel())
    plan = {str(layer): styles[layer % 2] for layer in range(layers)}
    return partial(dist.parallelize, model, mesh_of(2), plan, "d0")


def capture(layers: int) -> Work:
    sizes = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = Bert(sizes | {"num_hidden_layers": layers}).eval()
    return mc.no_grad()(partial(mc.compile(model), mc.zeros((1, 4), dtype=mc.int64)))


def join(op: Callable[..., mc.Tensor], parts: int) -> Work:
    pieces = [placed(2, S0, (4, 4)).requires_grad_() for _ in range(parts)]
    return lambda: op(pieces).sum().backward()


def cut(op: Callable[[mc.Tensor], Any], parts: int) -> Work:
    x = placed(2, S0, (parts, 64)).requires_grad_()
    return lambda: sum(part.sum() for part in op(x)).backward()


def chain(ops: int) -> Work:
    w = placed(2, S0, (4, 4)).requires_grad_()
    return lambda: sum(itertools.repeat(w, ops), w).sum().backward()


CASES: list[tuple[str, Case, tuple[int, ...], str]] = [
    ("x[1::2] on meshes of 8x8x8 and up", every_other, (512, 4096), "ranks"),
    ("reshards between all layouts", every_reshard, RANKS, "ranks"),
    ("reshards to another mesh", to_another_mesh, RANKS, "ranks"),
    ("flattening columns", on_ranks(lambda x: x.reshape(-1), S1), RANKS, "ranks"),
    ("flattening columns on meta", on_ranks(lambda x: x.reshape(-1), S1, "meta"), RANKS, "ranks"),
    ("flip, roll and concat", on_ranks(lambda x: mc.concat([mc.flip(x), mc.roll(x, 3, axis=0)])),
     RANKS, "ranks"),
    ("a write to a slice", on_ranks(write_every_other), RANKS, "ranks"),
    *((f"a stage {n} step", partial(step, n), RANKS, "ranks") for n in STAGES),
    ("saving and loading", save_and_load, RANKS, "ranks"),
    ("capturing BERT", capture, LAYERS, "layers"),
    *((f"a stage {n} step", partial(step, n, 2), PARTS, "layers") for n in STAGES),
    ("a traced step", traced_step, PARTS, "layers"),
    ("parallelize", parallelize, PARTS, "layers"),
    ("state dicts", state_dicts, PARTS, "layers"),
    ("saving and loading", partial(save_and_load, 2), PARTS, "layers"),
    ("concat and backward", partial(join, mc.concat), PARTS, "parts"),
    ("stack and backward", partial(join, mc.stack), PARTS, "parts"),
    ("split and backward", partial(cut, lambda x: mc.split(x, len(x))), PARTS, "parts"),
    ("unstack and backward", partial(cut, mc.unstack), PARTS, "parts"),
    ("a chain and backward", chain, (2000, 20_000), "ops"),
]  # fmt: skip


def seconds(case: Case, size: int) -> float:
    best = math.inf
    for _ in range(ROUNDS):
        work = case(size)
        gc.collect()
        mc.empty_cache()
        start = time.process_time()
        kept = work()
        mc.sync()
        best = min(best, time.process_time() - start)
        del kept
    return best


def rows() -> Iterator[Row]:
    # A second thread's waiting would count as work.
    mc.set_num_threads(1)
    for name, case, sizes, unit in CASES:
        times = [(size, seconds(case, size)) for size in sizes]
        for (few, before), (many, after) in itertools.pairwise(times):
            target = round(TARGET * many / few / 10)
            yield Row(f"{name}, {many:,} {unit}", after, before, f"{few:,} {unit}", target)
