"""Trains the reference GPT under jax.jit: python -m bench.gpt.jax_peer STEPS [CACHE]."""

import sys
from typing import Any

import jax

from ..jax_layers import Weights, attend, cross_entropy, linear, norm, trainer
from . import common
from .common import HEADS, LAYERS, LENGTH, VOCABULARY, WIDTH


def first_weights() -> dict[str, Any]:
    """Draws them in the order, and with the shapes, of common.model's parameters."""
    block = {"norm1": (WIDTH,), "norm2": (WIDTH,)}
    block |= dict.fromkeys(("q", "k", "v", "out"), (WIDTH, WIDTH))
    block |= {"up": (4 * WIDTH, WIDTH), "down": (WIDTH, 4 * WIDTH)}
    layers = {f"blocks.{i}.{name}": shape for i in range(LAYERS) for name, shape in block.items()}
    shapes = {"tokens": (VOCABULARY, WIDTH), "positions": (LENGTH, WIDTH)}
    for name, shape in (layers | {"norm": (WIDTH,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    shapes["head.weight"] = VOCABULARY, WIDTH
    drawn = {name: common.first_value(i, name, shapes[name]) for i, name in enumerate(shapes)}
    return {name: w.T.copy() if name.endswith("weight") else w for name, w in drawn.items()}


def loss_of(weights: Weights, ids: jax.Array, targets: jax.Array) -> jax.Array:
    x = weights["tokens"][ids] + weights["positions"]
    for block in (f"blocks.{i}" for i in range(LAYERS)):
        h = norm(weights, f"{block}.norm1", x)
        mixed = attend([linear(weights, f"{block}.{part}", h) for part in "qkv"], HEADS)
        x += linear(weights, f"{block}.out", mixed)
        h = linear(weights, f"{block}.up", norm(weights, f"{block}.norm2", x))
        x += linear(weights, f"{block}.down", jax.nn.gelu(h, approximate=False))
    return cross_entropy(norm(weights, "norm", x) @ weights["head.weight"], targets)


def main(steps: str, cache: str = "") -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_compilation_cache_dir", cache or None)
    first = first_weights()
    jax.devices()

    def start() -> common.Step:
        step = trainer(loss_of, first, common.RATE)
        # A program's results are all ready at once, so this waits for the update too.
        return lambda ids, targets: float(step(ids, targets))

    common.measure_from_cold(start, int(steps))


if __name__ == "__main__":
    main(*sys.argv[1:])
