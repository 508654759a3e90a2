"""Mixes that users of other distributed tensors report as broken, with their exact answers."""

import numpy as np

import meshcast as mc
from meshcast import nn
from pykit import S0, R, leaf, on_line

COUNT, ONES = np.arange(12.0), np.ones(12)


def holds(tensor, values, placements):
    return (tensor.tolist(), tensor.placements) == (list(values), placements)


def test_concat_of_sharded_and_dense():
    assert mc.concat([on_line(COUNT), mc.asarray(ONES)]).tolist() == [*COUNT, *ONES]


def test_a_dense_target_stays_dense():
    assert holds(mc.zeros(12).copy_(on_line(COUNT)), COUNT, None)


def test_a_replicated_seed_for_a_dense_graph():
    x = leaf(ONES)
    with mc.trace() as t:
        (x * leaf(COUNT)).backward(on_line(ONES, R))
    assert holds(x.grad, COUNT, None)
    assert [c.op for c in t.conversions] == ["backward"]


def test_backward_adds_to_a_gradient_that_was_set_dense():
    w = on_line(COUNT, requires_grad=True)
    w.grad = mc.asarray(ONES)
    w.sum().backward()
    assert holds(w.grad, ONES * 2, [S0])


def test_a_hook_returns_a_dense_tensor():
    w = on_line(ONES, requires_grad=True)
    w.register_hook(lambda grad: mc.asarray(COUNT))
    w.sum().backward()
    assert holds(w.grad, COUNT, [S0])


def test_a_sharded_weight_loads_dense_values():
    model = nn.Module()
    model.w = nn.Parameter(on_line(ONES))
    model.load_state_dict({"w": mc.asarray(COUNT + 1)})
    assert holds(model.w, COUNT + 1, [S0])


def test_one_adamw_step_over_a_sharded_and_a_dense_parameter():
    sharded, dense = nn.Parameter(on_line(COUNT)), nn.Parameter(COUNT)
    (sharded - dense).sum().backward()
    mc.optim.AdamW([sharded, dense], lr=0.5, eps=0, weight_decay=0.25).step()
    # The first step decays the weight, and moves it by lr against the gradient's sign.
    np.testing.assert_allclose(sharded.numpy(), COUNT * 0.875 - 0.5, rtol=1e-12)
    np.testing.assert_allclose(dense.numpy(), COUNT * 0.875 + 0.5, rtol=1e-12)
    assert (sharded.placements, dense.placements) == ([S0], None)
