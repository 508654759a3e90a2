"""Trains the reference GPT with meshcast: python -m bench.gpt.ours MODE STEPS."""

import sys
from collections.abc import Callable
from typing import Any

import meshcast as mc
from meshcast import dist, nn
from meshcast.nn import functional

from ..memory import resident_bytes
from . import common
from .common import BATCH, HEADS, LAYERS, LENGTH, VOCABULARY, WIDTH


def attend(*inputs: mc.Tensor) -> mc.Tensor:
    heads = (x.reshape((-1, LENGTH, HEADS, WIDTH // HEADS)) for x in inputs)
    q, k, v = (mc.permute_dims(x, (0, 2, 1, 3)) for x in heads)
    mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    return mc.permute_dims(mixed, (0, 2, 1, 3)).reshape((-1, LENGTH, WIDTH))


def products_alone() -> Callable[[], None]:
    """Returns work that makes only a step's matrix products: each one and its two gradients."""
    rows, heads, size = (BATCH * LENGTH,), (BATCH * HEADS, LENGTH), WIDTH // HEADS
    layer = [(rows, WIDTH, WIDTH)] * 4 + [(rows, WIDTH, 4 * WIDTH), (rows, 4 * WIDTH, WIDTH)]
    layer += [(heads, size, LENGTH), (heads, LENGTH, size)]
    operands = [
        [mc.randn(shape) for shape in ((*m, k), (*m[:-1], k, n), (*m, n))]
        for m, k, n in [*layer * LAYERS, (rows, WIDTH, VOCABULARY)]
    ]

    def work() -> None:
        for x, w, seed in operands:
            kept = x @ w, seed @ w.mT, x.mT @ seed
            mc.sync()
            del kept

    return work


class Training:
    def __init__(
        self, mode: str, tensor_fusion: bool = True, layers: int = LAYERS, autocast: bool = False
    ) -> None:
        self.mode, self.autocast, self.mesh = mode, autocast, dist.ProcessMesh([0, 1], ["x"])
        self.model = common.model(nn, attend, layers)
        with mc.no_grad():
            for index, (name, p) in enumerate(self.model.named_parameters()):
                p.copy_(common.first_value(index, name, p.shape))
        self.optimizer = mc.optim.AdamW(self.model.parameters(), common.RATE)
        if mode.endswith("tensor"):
            plan = {f"blocks.*.{name}": dist.ColWiseParallel() for name in common.COLUMN_WISE}
            plan |= {f"blocks.*.{name}": dist.RowWiseParallel() for name in common.ROW_WISE}
            plan |= {"tokens": dist.RowWiseParallel(), "head": dist.ColWiseParallel()}
            dist.parallelize(self.model, self.mesh, plan, "x")
        elif mode.endswith("data"):
            dist.shard_optimizer(self.optimizer, dist.ShardingStage1("x", self.mesh, tensor_fusion))
        elif mode.endswith("stage_3"):
            dist.shard_optimizer(self.optimizer, dist.ShardingStage3("x", self.mesh))
        self.pipe = None
        if "pipeline" in mode:
            cuts, count = [f"blocks.{common.FIRST_BLOCKS}"], common.MICROBATCHES
            self.pipe = dist.pipeline(self.model, self.mesh, cuts, mesh_dim="x", microbatches=count)
        self.run: Callable[[Any, Any], mc.Tensor] = self.take_step
        if "compiled" in mode:
            self.run = mc.compile(self.take_step, train=True, strict=True)

    def loss_of(self, ids: Any, targets: Any) -> mc.Tensor:
        with mc.autocast(enabled=self.autocast):
            return functional.cross_entropy(self.model(ids, mc.arange(LENGTH)), targets)

    def take_step(self, ids: Any, targets: Any) -> mc.Tensor:
        if self.pipe is None:
            (loss := self.loss_of(ids, targets)).backward()
        else:
            loss = self.pipe.step(self.loss_of, ids, targets)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss

    def step(self, ids: Any, targets: Any) -> float:
        if self.mode.endswith(("data", "stage_3")):
            ((ids, targets),) = dist.shard_dataloader([(ids, targets)], self.mesh, "x")
        loss = self.run(ids, targets)
        mc.sync()
        return float(loss)


if __name__ == "__main__":
    baseline = resident_bytes()
    mc.set_num_threads(2 // dist.process_count())
    training = Training(sys.argv[1])
    common.measure(training.step, int(sys.argv[2]), baseline, dist.process_index() == 0)
