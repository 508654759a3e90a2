"""The sizes, weights, inputs and timing that all sides share. It imports none of them."""

import itertools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..memory import resident_bytes

DEVICE = os.environ.get("MESHCAST_TEST_DEVICE", "cuda")
# A rehearsal runs the same code on the CPU, with tiny sizes.
REHEARSAL = DEVICE != "cuda"

LAYERS, WIDTH, HEADS = (1, 128, 2) if REHEARSAL else (12, 768, 12)
GPT2_VOCABULARY, BERT_VOCABULARY = (257, 122) if REHEARSAL else (50257, 30522)
GPT2_POSITIONS, BERT_POSITIONS = (32, 16) if REHEARSAL else (1024, 512)
TRAINING_BATCH, BERT_BATCH = ((2, 32), (2, 16)) if REHEARSAL else ((16, 1024), (8, 128))
PROMPT, NEW_TOKENS = 8, 16 if REHEARSAL else 64
RATE = 1e-4
WARM_UP, ROUNDS, REPETITIONS = 4, 5, 8


def drawn(shapes: dict[str, tuple[int, ...]]) -> dict[str, Any]:
    """Returns float32 weights from one seed. Those of norms are near 1."""
    source = np.random.default_rng(0)
    return {
        name: 0.02 * source.standard_normal(shape, np.float32)
        + np.float32(len(shape) == 1 and name.endswith("weight"))
        for name, shape in shapes.items()
    }


def with_biases(layers: dict[str, tuple[int, ...]], outputs: int) -> dict[str, tuple[int, ...]]:
    """Names each layer's weight, and a bias as long as the axis of its outputs."""
    weights = {f"{name}.weight": shape for name, shape in layers.items()}
    return weights | {f"{name}.bias": (shape[outputs],) for name, shape in layers.items()}


def gpt2_weights() -> dict[str, Any]:
    """Has the names of the published checkpoint, whose matrices are (in, out)."""
    block = {"ln_1": (WIDTH,), "attn.c_attn": (WIDTH, 3 * WIDTH), "attn.c_proj": (WIDTH, WIDTH)}
    block |= {"ln_2": (WIDTH,), "mlp.c_fc": (WIDTH, 4 * WIDTH), "mlp.c_proj": (4 * WIDTH, WIDTH)}
    layers = {f"h.{i}.{name}": shape for i in range(LAYERS) for name, shape in block.items()}
    tables = {"wte.weight": (GPT2_VOCABULARY, WIDTH), "wpe.weight": (GPT2_POSITIONS, WIDTH)}
    return drawn(tables | with_biases(layers | {"ln_f": (WIDTH,)}, -1))


def bert_weights() -> dict[str, Any]:
    """Has the names of the published checkpoint, whose matrices are (out, in)."""
    block = {f"attention.self.{name}": (WIDTH, WIDTH) for name in ("query", "key", "value")}
    block |= {"attention.output.dense": (WIDTH, WIDTH), "attention.output.LayerNorm": (WIDTH,)}
    block |= {"intermediate.dense": (4 * WIDTH, WIDTH), "output.dense": (WIDTH, 4 * WIDTH)}
    block |= {"output.LayerNorm": (WIDTH,)}
    layers = {f"encoder.layer.{i}.{name}": block[name] for i in range(LAYERS) for name in block}
    rows = {"word": BERT_VOCABULARY, "position": BERT_POSITIONS, "token_type": 2}
    tables = {f"embeddings.{name}_embeddings.weight": (rows[name], WIDTH) for name in rows}
    return drawn(tables | with_biases(layers | {"embeddings.LayerNorm": (WIDTH,)}, 0))


def token_ids(shape: tuple[int, int], vocabulary: int, seed: int = 0) -> Any:
    """Draws ids with Zipf's law, so that there is something to learn."""
    return np.random.default_rng(seed).zipf(1.2, shape) % vocabulary


def seconds_each(work: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    """Times rounds of calls. The host may run ahead within a round, and waits at its end."""
    wait([work() for _ in range(WARM_UP)])
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        wait([work() for _ in range(REPETITIONS)])
        times.append((time.perf_counter() - start) / REPETITIONS)
    return statistics.median(times)


def training_report(
    step: Callable[[Any, Any], Any], place: Callable[[Any], Any], wait: Callable[[Any], Any]
) -> dict[str, Any]:
    """Trains on batches that are on the device already. The result is the first losses."""
    rows, length = TRAINING_BATCH
    whole = (token_ids((rows, length + 1), GPT2_VOCABULARY, seed) for seed in range(REPETITIONS))
    batches = [(place(ids[:, :-1].copy()), place(ids[:, 1:].copy())) for ids in whole]
    losses = [float(step(*batch)) for batch in batches]
    endless = itertools.cycle(batches)
    return {"result": losses, "seconds": seconds_each(lambda: step(*next(endless)), wait)}


def token_report(generate: Callable[[Any, int], list[int]]) -> dict[str, Any]:
    """A token's time is that of generating many, less that of generating one, over the rest."""
    prompt = token_ids((1, PROMPT), GPT2_VOCABULARY)
    long, short = (
        seconds_each(partial(generate, prompt, count), len) for count in (NEW_TOKENS + 1, 1)
    )
    return {"result": generate(prompt, NEW_TOKENS + 1), "seconds": (long - short) / NEW_TOKENS}


def peak_bytes(on_card: Callable[[], int]) -> int:
    return resident_bytes("VmHWM") if REHEARSAL else on_card()


def serve(*works: Callable[[], dict[str, Any]]) -> None:
    """Runs the work that the command line names, and prints its report."""
    print(json.dumps({work.__name__: work for work in works}[sys.argv[1]]()))
