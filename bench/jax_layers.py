"""The layers and the AdamW step of the JAX peers. Weights are a flat dict, with PyTorch's names."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import numpy as jnp

Weights = dict[str, jax.Array]
BETAS, EPS, DECAY = (0.9, 0.999), 1e-8, 0.01


def linear(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    """The matrix is (in, out), as Flax has it."""
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def norm(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    standard = jax.nn.standardize(x.astype(jnp.float32), epsilon=1e-5)
    return (standard * weights[f"{name}.weight"] + weights[f"{name}.bias"]).astype(x.dtype)


def attend(inputs: list[jax.Array], heads: int, implementation: Any = None) -> jax.Array:
    q, k, v = (x.reshape(*x.shape[:-1], heads, -1) for x in inputs)
    mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=implementation)
    return mixed.reshape(inputs[0].shape)


def cross_entropy(logits: jax.Array, targets: jax.Array) -> jax.Array:
    logits = logits.astype(jnp.float32)
    chosen = jnp.take_along_axis(logits, targets[..., None], -1)[..., 0]
    return (jax.nn.logsumexp(logits, -1) - chosen).mean()


def trainer(
    loss_of: Callable[..., jax.Array], first: dict[str, Any], rate: float
) -> Callable[[Any, Any], jax.Array]:
    """Returns what takes a step as one program, which is given the state's memory."""

    @partial(jax.jit, donate_argnums=0)
    def take_step(state: Any, ids: jax.Array, targets: jax.Array) -> tuple[Any, jax.Array]:
        weights, means, squares, count = state
        loss, grads = jax.value_and_grad(loss_of)(weights, ids, targets)
        (b1, b2), count = BETAS, count + 1
        means = jax.tree.map(lambda m, g: b1 * m + (1 - b1) * g, means, grads)
        squares = jax.tree.map(lambda s, g: b2 * s + (1 - b2) * g * g, squares, grads)
        of_mean, of_square = 1 / (1 - b1**count), 1 / (1 - b2**count)

        def moved(w: jax.Array, m: jax.Array, s: jax.Array) -> jax.Array:
            return w - rate * (m * of_mean / (jnp.sqrt(s * of_square) + EPS) + DECAY * w)

        return (jax.tree.map(moved, weights, means, squares), means, squares, count), loss

    weights = jax.device_put(first)
    state = weights, *(jax.tree.map(jnp.zeros_like, weights) for _ in BETAS), jnp.zeros(())

    def step(ids: Any, targets: Any) -> jax.Array:
        nonlocal state
        state, loss = take_step(state, ids, targets)
        return loss

    return step
