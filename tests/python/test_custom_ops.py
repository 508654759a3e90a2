"""Ops written in Python, and their checker."""

import numpy as np
import pytest

import meshcast as mc
from pykit import S0, S1, P, R, assert_close, kinds, leaf, on_line, refused, values

X, W = values(5, 4), values(4, seed=1)


@mc.custom_op("row_scale", signature="bh,h->bh", split="bh")
def row_scale(x, w, *, gain=1.0):
    return np.asarray(x) * np.asarray(w) * gain


@row_scale.register_backward
def _(grad, x, w, *, gain=1.0):
    return row_scale(grad, w, gain=gain), (grad * x).sum(axis=0) * gain


@pytest.mark.parametrize("placement", [S0, S1, R])
def test_a_rule_keeps_the_layout_and_gives_gradients(placement):
    x, w = on_line(leaf(X), placement), leaf(W)
    with mc.trace() as trace:
        y = row_scale(w=w, x=x, gain=2.0)
    assert [(c.op, c.argument) for c in trace.conversions] == [("row_scale", "w")]
    assert (kinds(trace), y.placements) == ([], [placement])
    assert_close(y, 2 * X * W)
    y.backward(X)
    assert_close(x.grad, 2 * X * W)
    assert_close(w.grad, 2 * (X * X).sum(0))


def test_without_a_signature_inputs_are_gathered():
    cumsum = mc.custom_op("cumsum")(lambda x: np.cumsum(x.numpy(), 0))
    with mc.trace() as trace:
        y = cumsum(on_line(X))
    assert ([(c.kind, c.no_rule) for c in trace.collectives]) == [("all_gather", True)]
    assert y.placements == [R]
    assert_close(y, X.cumsum(0))


def test_summed_labels_leading_dims_and_several_outputs():
    @mc.custom_op("moments", "...h->...,...", summed="h")
    def moments(x):
        return x.sum(-1), (x * x).sum(-1)

    moments.register_backward(lambda g, x: g[0].reshape((-1, 1)) + 2 * x * g[1].reshape((-1, 1)))
    with mc.trace() as trace:
        first, second = moments(on_line(X, S1))
    assert (kinds(trace), first.placements, second.placements) == ([], [P], [P])
    assert_close(first, X.sum(1))
    assert_close(second, (X * X).sum(1))
    mc.testing.check_op(moments, X)


def test_infer_gives_shapes_and_dtypes():
    argmax = mc.custom_op("argmax", "bh->b", split="b", infer=lambda x: (x.shape[:1], mc.int64))
    y = argmax(lambda x: x.numpy().argmax(1))(on_line(X))
    assert (y.dtype, y.placements, y.tolist()) == (mc.int64, [S0], X.argmax(1).tolist())


def test_a_flat_gradient_goes_to_the_tensor_in_its_position():
    middle = mc.custom_op("middle")(lambda pair, other: pair[1] * 1)
    middle.register_backward(lambda grad, pair, other: (None, grad, None))
    a, b, c = leaf(X), leaf(X), leaf(X)
    middle([a, b], c).backward(X)
    assert_close(b.grad, X)
    assert a.grad is c.grad is None


def test_wrong_calls_and_kernels_are_refused():
    x = on_line(X)
    with refused(ValueError, "row_scale", "w", unchanged=[x]):
        row_scale(x, mc.ones(3))
    with refused(TypeError, "row_scale", "'w'"):
        row_scale(x)
    with refused(ValueError, "short", unchanged=[x]):
        mc.custom_op("short", "bh->bh", split="b")(lambda x: x.numpy()[:1])(x)
    with refused(TypeError, "silent", "result"):
        mc.custom_op("silent")(lambda x: None)(x)
    with pytest.raises(KeyError, match="mine"):
        mc.custom_op("failing", "bh->bh", split="b")(lambda x: {}["mine"])(x)


def test_check_op_passes_a_right_op():
    x, w = leaf(X), leaf(W)
    mc.testing.check_op(row_scale, x, w=w, gain=2.0)
    assert x.grad is w.grad is None


def test_check_op_catches_a_wrong_rule():
    cumsum = mc.custom_op("cumsum", "bh->bh", split="bh")(lambda x: np.cumsum(x.numpy(), 0))
    with pytest.raises(AssertionError, match=r"cumsum: with .*Shard\(0\).*result 0"):
        mc.testing.check_op(cumsum, X)


def test_check_op_catches_a_wrong_gradient():
    square = mc.custom_op("square", "h->h", split="h")(lambda x: x * x)
    square.register_backward(lambda grad, x: grad * x)
    with pytest.raises(AssertionError, match=r"square: .*gradient"):
        mc.testing.check_op(square, W)


def test_check_op_shows_why_a_kernel_failed():
    rigid = mc.custom_op("rigid", "h->h", split="h")(lambda x: x.numpy().reshape(4))
    with pytest.raises(AssertionError, match="rigid") as caught:
        mc.testing.check_op(rigid, W)
    assert "cannot reshape" in str(caught.value.__cause__)
    with pytest.raises(ValueError, match="cannot reshape"):
        mc.testing.check_op(rigid, mc.ones(3))
