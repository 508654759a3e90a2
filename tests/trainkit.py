"""A tiny GPT whose vocabulary, batch and length divide evenly by nothing, and ways to train it."""

import collections
import functools

import numpy as np
import train_gpt as gpt

import meshcast as mc
from meshcast import dist

CONFIG = gpt.Config(vocabulary=37, length=7, width=16, heads=4, layers=2, dropout=0.1)
TOKENS = np.arange(500) * 5 % CONFIG.vocabulary
BATCH, STEPS = 5, 20


def grid(dp, tp):
    return dist.ProcessMesh(np.arange(dp * tp).reshape(dp, tp), ["dp", "tp"])


def build(shape=None, plan=None, stage=None, **settings):
    """Returns the model, its optimizer, which is made first, and the batches."""
    mc.manual_seed(0)
    model = gpt.GPT(CONFIG)
    optimizer = gpt.make_optimizer(model, 0.01)
    batches = [gpt.batch_at(step, TOKENS, BATCH, CONFIG.length) for step in range(STEPS)]
    if shape is not None:
        mesh = grid(*shape)
        batches = list(dist.shard_dataloader(batches, mesh, "dp"))
        if plan:
            dist.parallelize(model, mesh, plan)
        if stage:
            optimizer = dist.shard_optimizer(optimizer, gpt.STAGES[stage]("dp", mesh, **settings))
    return model, optimizer, batches


def train(model, optimizer, batches, step=gpt.take_step):
    """Returns the losses. Dropout depends on the step alone, so that runs may interleave."""
    losses = []
    for batch in batches:
        mc.manual_seed(optimizer.state[model.tokens.weight]["step"].item())
        losses.append(float(step(model, optimizer, *batch)))
    return losses


def snapshot(model, optimizer, grads=True):
    """Copies each parameter, with its optimizer state and its gradient."""
    return {
        name: (
            p.tolist(),
            {key: value.tolist() for key, value in optimizer.state[p].items()},
            p.grad.tolist() if grads and p.grad is not None else None,
        )
        for name, p in model.named_parameters()
    }


@functools.cache
def dense_losses():
    return train(*build())


def counts(trace):
    """Counts a trace's collectives by kind and mesh dim."""
    return dict(collections.Counter((c.kind, c.mesh_dim) for c in trace.collectives))


LAYOUTS = {
    "data": {"shape": (2, 1)},
    "tensor": {"shape": (1, 2), "plan": gpt.TENSOR_PLAN},
    "sequence": {"shape": (1, 2), "plan": gpt.SEQUENCE_PLAN},
    "2x2": {"shape": (2, 2), "plan": gpt.TENSOR_PLAN},
    "stage1": {"shape": (2, 1), "stage": 1},
    "stage2": {"shape": (2, 1), "stage": 2, "bucket_mb": 0.004},
    "stage3": {"shape": (2, 1), "stage": 3, "bucket_mb": 0.004},
    "stage1 unfused": {"shape": (2, 1), "stage": 1, "tensor_fusion": False},
    "stage1 on 3": {"shape": (3, 1), "stage": 1, "bucket_mb": 0.004},
    "2x2 stage1": {"shape": (2, 2), "plan": gpt.TENSOR_PLAN, "stage": 1},
    "2x2 sequence stage2": {"shape": (2, 2), "plan": gpt.SEQUENCE_PLAN, "stage": 2},
    "2x2 sequence stage3": {"shape": (2, 2), "plan": gpt.SEQUENCE_PLAN, "stage": 3},
}
