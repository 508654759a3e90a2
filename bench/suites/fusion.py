"""Deferred fusion, on 16M float32 elements.

Each program is written once, from elementary ops, and runs on meshcast with fusion on and
off, on PyTorch eagerly and compiled, and under jax.jit. Every side waits for its results after each
repetition and keeps them. The sharded runs split the rows over 2 ranks.
"""

import math
import statistics
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import meshcast as mc
from meshcast import dist

from ..harness import Row, assert_agree, best_times, eager, synced, threads

SHAPE = (16384, 1024)
COMPILERS = "torch.compile", "jax.jit"
State = dict[str, Any]


def chain(xp: ModuleType, s: State) -> State:
    y = s["x"] + 1
    return {"first": y, "second": y + 4}


def fills(xp: ModuleType, s: State) -> State:
    y = s["y"]
    for value in range(10):
        y = jnp.full_like(y, value) if xp is jnp else y.fill_(value)
    return {"y": y}


def sum_of_squares(xp: ModuleType, s: State) -> State:
    total = s["total"]
    total += (s["x"] * s["x"]).sum()
    return {"total": total}


def saxpy(xp: ModuleType, s: State) -> State:
    y = s["y"]
    for _ in range(3):
        y = 0.5 * s["x"] + y
    return {"y": y}


def gradient(xp: ModuleType, s: State) -> State:
    def loss(x: Any) -> Any:
        return (xp.sin(x) * s["y"]).sum()

    if xp is jnp:
        return {"grad": jax.grad(loss)(s["x"])}
    leaf = s["x"].detach().requires_grad_()
    return {"grad": xp.autograd.grad(loss(leaf), leaf)[0]}


def tanh_gelu(xp: ModuleType, s: State) -> State:
    x = s["x"]
    return {"out": 0.5 * x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))}


def adam(xp: ModuleType, s: State) -> State:
    m = 0.9 * s["m"] + 0.1 * s["x"]
    v = 0.999 * s["v"] + 0.001 * s["x"] * s["x"]
    return {"m": m, "v": v, "y": s["y"] - 1e-3 * (m / 0.1) / (xp.sqrt(v / 0.001) + 1e-8)}


def layer_norm(xp: ModuleType, s: State) -> State:
    centred = s["x"] - s["x"].mean(axis=-1, keepdims=True)
    variance = (centred * centred).mean(axis=-1, keepdims=True)
    return {"out": centred / xp.sqrt(variance + 1e-5) * s["gain"] + s["gain"]}


PROGRAMS = {
    "`y = x + 1; z = y + 4`": chain,
    "ten fills": fills,
    "`total += (x * x).sum()`": sum_of_squares,
    "`y = a * x + y` three times": saxpy,
    "gradient of `(sin(x) * y).sum()`": gradient,
    "tanh-GELU": tanh_gelu,
    "Adam update": adam,
    "layer norm": layer_norm,
}


def inputs() -> State:
    rng = np.random.default_rng(0)
    x, y = (rng.standard_normal(SHAPE, np.float32) for _ in range(2))
    return {"x": x, "y": y, "m": y, "v": y * y, "gain": x[0], "total": np.zeros((), np.float32)}


def stepper(step: Callable[[State], State], state: State) -> Callable[[], list[Any]]:
    """Returns one repetition, whose results replace the last one's."""

    def repeat() -> list[Any]:
        results = step(state)
        state.update(results)
        return [results[name] for name in sorted(results)]

    return repeat


def ours(program: Any, values: State, sharded: bool, fused: bool) -> Callable[[], list[Any]]:
    mesh = dist.ProcessMesh([0, 1])
    state = {
        name: dist.shard_tensor(v, mesh, [dist.Shard(0)])
        if sharded and v.ndim == 2
        else mc.asarray(v)
        for name, v in values.items()
    }
    return mc.fusion(fused)(stepper(lambda s: program(mc, s), state))


def measure(program: Any, values: State) -> dict[Any, float]:
    """Returns the time of each side, and meshcast's launches."""
    torch.compiler.reset()
    jitted = jax.jit(lambda s: program(jnp, s))
    peers = {
        "PyTorch": stepper(lambda s: program(torch, s), jax.tree.map(torch.tensor, values)),
        "torch.compile": stepper(
            torch.compile(lambda s: program(torch, s)), jax.tree.map(torch.tensor, values)
        ),
        "jax.jit": stepper(
            lambda s: jax.block_until_ready(jitted(s)), jax.tree.map(jnp.array, values)
        ),
    }
    modes = [(sharded, fused) for sharded in (False, True) for fused in (True, False)]
    sides = {mode: ours(program, values, *mode) for mode in modes}
    want = peers["PyTorch"]()
    for name in COMPILERS:
        assert_agree(peers[name](), want)
    measured: dict[Any, float] = {}
    for mode, side in sides.items():
        with mc.trace() as trace:
            got = side()
        assert_agree(got, want)
        measured["launches", *mode] = trace.launches
    del got, want
    timers = [*map(synced, sides.values()), *map(eager, peers.values())]
    measured |= zip([*sides, *peers], best_times(*timers, rounds=4), strict=True)
    return measured | {"compiled": min(measured[name] for name in COMPILERS)}


def rows() -> Iterator[Row]:
    values = inputs()
    with threads(2):
        results = {work: measure(program, values) for work, program in PROGRAMS.items()}
    for sharded, layout in (False, "dense"), (True, "sharded"):
        on, off = (sharded, True), (sharded, False)
        for work, measured in results.items():
            yield Row(f"{work}, {layout}", measured[on], measured[off], "fusion off", 1)

        def mean(key: Any) -> float:
            return statistics.geometric_mean(measured[key] for measured in results.values())

        work = f"**geometric mean, {layout}**"
        launches = mean(("launches", *on)), mean(("launches", *off))
        yield Row(f"{work}, launches", *launches, "fusion off", round(1 / 4.1, 4), "")
        yield Row(work, mean(on), mean(off), "fusion off", 1 / 2)
        yield Row(work, mean(on), mean("PyTorch"), "PyTorch", 1 / 2.5)
        yield Row(work, mean(on), mean("compiled"), "the faster compiler", 1.25)
