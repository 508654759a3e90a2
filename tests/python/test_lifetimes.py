"""Handles, buffers and Python objects are given back."""

import contextlib
import gc
import sys

import numpy as np
import pytest

import meshcast as mc
from pykit import S1, leaf, on_line, values

X = values(64, 64)


class Square(mc.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


double = mc.custom_op("double", "bh->bh", split="bh")(lambda x: x.numpy() * 2)
double.register_backward(lambda grad, x: double(grad))
failing = mc.custom_op("failing", "bh->bh", split="bh")(lambda x: 1 / 0)


def train():
    w = leaf(X)
    w.register_hook(lambda grad: grad * 2)
    with mc.trace():
        double(Square.apply(on_line(X) @ w)).sum().backward()


def abandon_a_graph():
    double(Square.apply(mc.tanh(on_line(leaf(X)))))


def share_memory():
    np.asarray(mc.asarray(X, copy=False) + X)
    on_line(X, S1).local_shards()


def fail():
    with contextlib.suppress(ZeroDivisionError):
        failing(on_line(X))
    with contextlib.suppress(mc.Error):
        mc.concat([on_line(X), X, object()])


def held():
    gc.collect()
    mc.sync()
    stats = mc.memory_stats()
    return stats["handles"], stats["live_bytes"], sys.getrefcount(X)


@pytest.mark.parametrize("work", [train, abandon_a_graph, share_memory, fail])
def test_everything_returns_to_its_baseline(work):
    work()
    baseline = held()
    for _ in range(3):
        work()
    assert held() == baseline


def test_live_bytes_follow_a_tensor():
    baseline = held()[1]
    x = mc.asarray(X)
    assert held()[1] == baseline + X.nbytes
    del x
    assert held()[1] == baseline
