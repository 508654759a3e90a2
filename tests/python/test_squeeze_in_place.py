"""squeeze_ and unsqueeze_ change a tensor's shape, and nothing else about it."""

import numpy as np
import pytest

import meshcast as mc
from meshcast import dist, nn
from pykit import GRID, GRID_LAYOUTS, LINE, S0, XLA, assert_close, leaf, on_line, refused, values

CHANGES = {
    "squeeze all": ("squeeze", ()),
    "squeeze one": ("squeeze", (1,)),
    "unsqueeze first": ("unsqueeze", (0,)),
    "unsqueeze last": ("unsqueeze", (-1,)),
}


def change(x, name):
    method, args = CHANGES[name]
    return getattr(x, method + "_")(*args)


def changed(array, name):
    method, args = CHANGES[name]
    return {"squeeze": np.squeeze, "unsqueeze": np.expand_dims}[method](array, *args)


def moves(trace):
    return [(c.kind, c.mesh_dim, c.nbytes) for c in trace.collectives]


@pytest.mark.parametrize("device", ["cpu", "meta", XLA])
@pytest.mark.parametrize("name", CHANGES)
def test_every_layout_gets_the_shape_the_values_and_the_gradient(name, device):
    data = values(5, 1, 3, 1)
    weights, (method, args) = changed(values(5, 1, 3, 1, seed=1), name), CHANGES[name]
    for layout in [None, *GRID_LAYOUTS[:: 3 if device == XLA else 1]]:
        w = mc.asarray(data, device=device).requires_grad_()
        x, twin = (2 * w if layout is None else dist.reshard(2 * w, GRID, layout) for _ in "ab")
        with mc.trace() as expected:
            want = getattr(twin, method)(*args)
        with mc.trace() as trace:
            assert change(x, name) is x
        assert (x.shape, x.placements, x.device) == (weights.shape, want.placements, device)
        assert moves(trace) == moves(expected)
        (x * mc.asarray(weights, device=device)).sum().backward()
        assert w.grad.shape == data.shape
        if device != "meta":
            assert_close(x, 2 * changed(data, name))
            assert_close(w.grad, 2 * weights.reshape(data.shape))


def test_a_sharded_axis_moves_along_and_no_data_does():
    x = on_line(values(5, 3))
    with mc.trace() as trace:
        assert x.unsqueeze_(0).placements == [dist.Shard(1)]
        assert x.squeeze_(0).placements == [S0]
    assert (trace.collectives, trace.launches) == ([], 0)


def test_a_view_accepts_them_and_no_other_tensor_changes():
    array = values(4, 3)
    base = mc.asarray(array, copy=False)
    w = leaf(values(3))
    row = base[1]
    loss = (row * w).sum()
    assert (row.unsqueeze_(1).shape, base.shape) == ((3, 1), (4, 3))
    loss.backward()
    assert_close(w.grad, array[1])
    assert np.shares_memory(base.unsqueeze_(0).numpy(), array)
    with refused(ValueError, "add_", "view"):
        row.add_(1)
    base[0].unsqueeze_(0)


@pytest.mark.parametrize("place", [leaf, lambda data: on_line(data, requires_grad=True)])
def test_a_leaf_changes_under_no_grad_with_its_gradient_and_its_earlier_graphs(place):
    data = values(5)
    w = place(data)
    (w * 3).sum().backward()
    earlier = (w * w).sum()
    with refused(RuntimeError, "unsqueeze_", "no_grad", unchanged=[w]):
        w.unsqueeze_(1)
    with mc.no_grad():
        w.unsqueeze_(1)
    assert (w.is_leaf, w.requires_grad, w.grad.shape) == (True, True, (5, 1))
    (earlier + (w * 4).sum()).backward()
    assert_close(w.grad, (7 + 2 * data)[:, None])
    assert w.grad.placements == w.placements


def test_a_result_that_changes_under_no_grad_keeps_its_gradient():
    w = leaf(values(5))
    y = w * 2
    with mc.no_grad():
        y.unsqueeze_(1)
    (y * mc.arange(3.0)).sum().backward()
    assert w.grad.tolist() == [6.0] * 5


@pytest.mark.parametrize("stage", [None, dist.ShardingStage1, dist.ShardingStage3])
def test_training_goes_on_after_a_parameter_changes(stage):
    def train(changes):
        w = nn.Parameter(dist.shard_tensor(values(6), LINE, [dist.Replicate()]))
        optimizer = mc.optim.Adam([w], lr=0.1)
        optimizer = dist.shard_optimizer(optimizer, stage and stage("x", LINE))
        for step in range(3):
            if changes and step == 1:
                with mc.no_grad():
                    w.unsqueeze_(0)
            optimizer.zero_grad()
            ((w * on_line(values(4, 6, seed=1))) ** 2).sum().backward()
            optimizer.step()
        return w.detach()

    assert_close(train(True), train(False).numpy()[None])


def test_a_bad_axis_is_refused():
    x = on_line(values(5, 1))
    with refused(ValueError, "squeeze_", "length 1", unchanged=[x]):
        x.squeeze_(0)
    with refused(IndexError, "unsqueeze_", "axis", unchanged=[x]):
        x.unsqueeze_(3)


@pytest.mark.parametrize("device", ["cpu", XLA])
def test_a_compiled_function_changes_its_own_tensors_and_its_arguments(device):
    inner = mc.compile(lambda x: (x + 1).unsqueeze_(1).mul_(2).unsqueeze_(0).squeeze_(2))
    outer = mc.compile(lambda x: x.unsqueeze_(1).add_(1).sum(axis=1))
    for seed in range(3):
        data = values(5, seed=seed)
        x = on_line(mc.asarray(data, device=device))
        with mc.no_grad():
            assert_close(inner(x), 2 * (data + 1)[None])
            assert_close(outer(x), data + 1)
        assert_close(x, data[:, None] + 1)


def test_a_compiled_step_changes_its_own_tensors_and_its_arguments():
    w = leaf(np.ones(5, np.float32))

    def step(x):
        w.grad = None
        ((w * 2).unsqueeze_(1) * x.unsqueeze_(1)).sum().backward()

    compiled = mc.compile(step, train=True)
    for seed in range(3):
        x = on_line(values(5, seed=seed))
        compiled(x)
        assert_close(w.grad, 2 * values(5, seed=seed))
        assert_close(x, values(5, seed=seed)[:, None])
