"""JAX's side: python3 -m bench.gpu.jax_peer WORK."""

from typing import Any

import jax
from jax import numpy as jnp

from ..jax_layers import Weights, attend, cross_entropy, linear, norm, trainer
from . import common
from .common import HEADS, LAYERS, REHEARSAL


def loss_of(exact: Weights, ids: jax.Array, targets: jax.Array) -> jax.Array:
    weights = jax.tree.map(lambda w: w.astype(jnp.bfloat16), exact)
    x = weights["wte.weight"][ids] + weights["wpe.weight"]
    for block in (f"h.{i}" for i in range(LAYERS)):
        qkv = linear(weights, f"{block}.attn.c_attn", norm(weights, f"{block}.ln_1", x))
        mixed = attend(jnp.split(qkv, 3, -1), HEADS, None if REHEARSAL else "cudnn")
        x += linear(weights, f"{block}.attn.c_proj", mixed)
        h = linear(weights, f"{block}.mlp.c_fc", norm(weights, f"{block}.ln_2", x))
        x += linear(weights, f"{block}.mlp.c_proj", jax.nn.gelu(h))
    return cross_entropy(norm(weights, "ln_f", x) @ weights["wte.weight"].T, targets)


def training() -> dict[str, Any]:
    step = trainer(loss_of, common.gpt2_weights(), common.RATE)
    report = common.training_report(step, jax.device_put, jax.block_until_ready)
    stats = jax.devices()[0].memory_stats()
    return report | {"peak": common.peak_bytes(lambda: stats["peak_bytes_in_use"])}


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu" if REHEARSAL else "cuda")
    common.serve(training)
