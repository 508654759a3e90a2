"""Trains the reference GPT with Paddle: python -m bench.gpt.paddle_peer dense STEPS."""

import os
import sys
import warnings
from contextlib import redirect_stderr
from types import SimpleNamespace
from typing import Any

from ..memory import resident_bytes
from . import common
from .common import HEADS, LENGTH, VOCABULARY, WIDTH

# Paddle reads these as it loads, and takes one thread without them.
os.environ.update(OMP_NUM_THREADS="2", MKL_NUM_THREADS="2", FLAGS_paddle_num_threads="2")
with warnings.catch_warnings(action="ignore"), redirect_stderr(None):
    import paddle

NAMES = SimpleNamespace(
    **{name: getattr(paddle.nn, name) for name in ("Embedding", "LayerNorm", "Sequential")},
    Module=paddle.nn.Layer,
    Linear=lambda m, n, bias=None: paddle.nn.Linear(m, n, bias_attr=bias),
    functional=paddle.nn.functional,
)


def attend(*inputs: paddle.Tensor) -> paddle.Tensor:
    q, k, v = (x.reshape([-1, LENGTH, HEADS, WIDTH // HEADS]) for x in inputs)
    mixed = paddle.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    return mixed.reshape([-1, LENGTH, WIDTH])


def main(_: str, steps: str) -> None:
    baseline, model = resident_bytes(), common.model(NAMES, attend)
    for index, (name, p) in enumerate(model.named_parameters()):
        # Paddle's linear weights are [in, out].
        turned = p.ndim == 2 and not name.startswith(("tokens", "positions"))
        value = common.first_value(index, name, tuple(p.shape)[:: -1 if turned else 1])
        p.set_value(value.T.copy() if turned else value)
    optimizer = paddle.optimizer.AdamW(common.RATE, parameters=model.parameters())

    def step(*batch: Any) -> float:
        ids, targets = map(paddle.to_tensor, batch)
        logits = model(ids, paddle.arange(LENGTH)).reshape([-1, VOCABULARY])
        loss = paddle.nn.functional.cross_entropy(logits, targets.flatten())
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        return float(loss)

    common.measure(step, int(steps), baseline, True)


if __name__ == "__main__":
    main(*sys.argv[1:])
