"""Tensors from pieces and from functions, local_map, recompute and mesh slices."""

import gc
import weakref

import numpy as np
import pytest

import meshcast as mc
from meshcast import dist
from meshcast.nn import functional as F
from pykit import (
    GRID,
    GRID_LAYOUTS,
    LINE,
    OTHER,
    S0,
    S1,
    P,
    R,
    assert_close,
    kinds,
    leaf,
    on_line,
    refused,
    values,
)

CREATORS = [(mc.randn, (5, 3)), (mc.ones, (5, 3)), (mc.eye, 5), (lambda n: mc.rand(n) * 2, (5, 3))]


@pytest.mark.parametrize(("fn", "shape"), [*CREATORS, (np.ones, (5, 3))])
def test_from_fn_gives_the_dense_value(fn, shape):
    for layout in GRID_LAYOUTS:
        mc.manual_seed(1)
        with mc.trace() as t, mc.conversion_policy("error"):
            x = dist.dtensor_from_fn(fn, GRID, layout, shape)
        mc.manual_seed(1)
        assert (x.tolist(), x.placements, kinds(t)) == (fn(shape).tolist(), layout, [])


def test_a_creator_builds_only_shards():
    mc.reset_peak_memory()
    before = mc.memory_stats()["live_bytes"]
    w = dist.dtensor_from_fn(mc.ones, LINE, [S1], (1024, 1024), requires_grad=True)
    mc.sync()
    assert mc.memory_stats()["peak_bytes"] - before < 1.1 * 4 * w.size
    w.sum().backward()
    assert (w.is_leaf, w.grad.placements, mc.ones(2).is_dist()) == (True, [S1], False)
    with refused(ValueError, "dtensor_from_fn", "Shard(1)"):
        dist.dtensor_from_fn(mc.ones, LINE, [S1], 4)


@pytest.mark.parametrize("layout", GRID_LAYOUTS, ids=str)
def test_pieces_make_the_tensor_again(layout):
    array, weights = values(5, 3), values(5, 3, seed=1)
    x = dist.shard_tensor(array, GRID, layout)
    pieces = {rank: leaf(piece) for rank, piece in x.local_shards().items()}
    with mc.trace() as t:
        again = dist.dtensor_from_local(pieces, GRID, layout)
    assert (again.placements, kinds(t)) == (layout, [])
    assert_close(again, array)
    again.backward(weights)
    wanted = dist.shard_tensor(weights, GRID, [R if p == P else p for p in layout]).local_shards()
    for rank, piece in pieces.items():
        if any(p == R and at for p, at in zip(layout, divmod(rank, 2), strict=True)):
            assert piece.grad is None
        else:
            assert_close(piece.grad, wanted[rank].numpy())


def test_pieces_are_checked():
    def join(first, second, placement=S0, **options):
        return dist.dtensor_from_local({0: first, 1: second}, LINE, [placement], **options)

    op, one = "dtensor_from_local", mc.ones(1)
    assert join(mc.ones(4), np.ones(3, "float32")).shape == (7,)
    assert join(mc.asarray(3.0), mc.asarray(4.0), P).item() == 7
    assert dist.dtensor_from_local(one, LINE[1], [S0], shape=(1,)).process_mesh.process_ids == [1]
    with refused(ValueError, op, "(1, 3)", "(2, 2)"):
        join(one, mc.ones(3))
    with refused(ValueError, op, "(1, 1)", "(2, 1)"):
        join(one, one, shape=(3,))
    with refused(ValueError, op, "replicas"):
        join(one, one * 2, R)
    with refused(TypeError, op, "int64"):
        join(one, mc.arange(1))
    with refused(TypeError, op, "dense"):
        join(one, on_line(one))
    with refused(ValueError, op, "rank 1"):
        dist.dtensor_from_local({0: one}, LINE, [S0])
    with refused(ValueError, op, "dict"):
        dist.dtensor_from_local(one, LINE, [R])


@pytest.mark.parametrize(
    "make", [leaf, lambda w: on_line(w, R, True), lambda w: on_line(w, P, True)]
)
def test_local_map_sums_a_replicated_inputs_gradient(make):
    x, w = on_line(mc.arange(12.0)), make(mc.ones(1))
    dist.local_map(mc.multiply, [[S0]])(x, w).sum().backward()
    assert w.grad.tolist() == [66]


def test_local_map_has_the_dense_gradients():
    def layer(x, w, gain):
        return mc.tanh(x @ w) * gain, (x * x).sum(), w * w

    x, w = values(5, 3, dtype="float64"), values(3, 4, dtype="float64")
    mapped = dist.local_map(layer, [[S0, S1], [P, R], [R, S1]], [[S0, R], {"tp": S1}])
    found = []
    for fn, place in (layer, leaf), (mapped, lambda a: dist.shard_tensor(a, GRID, [S1, P], True)):
        inputs = place(x), leaf(w)
        results = fn(*inputs, gain=2)
        first = mc.grad(sum((r * r).sum() for r in results), inputs, create_graph=True)
        found.append([*results, *first, *mc.grad(sum((g * g).sum() for g in first), inputs)])
    for want, got in zip(*found, strict=True):
        assert_close(got, want.numpy())


def test_local_map_moves_nothing_by_itself():
    x = on_line(values(5, 2), requires_grad=True)
    with mc.trace() as t:
        y = dist.local_map(lambda piece: np.asarray(piece) * 2, [S0])(x)
        dist.local_map(mc.exp, [S0])(x).backward(y)
    assert kinds(t) == []
    assert_close(x.grad, 2 * x.numpy() * np.exp(x.numpy()))


def test_local_map_refuses_what_would_depend_on_the_layout():
    def noisy(piece):
        with mc.no_grad():
            return mc.rand(piece.shape)

    x, w = on_line(values(4)), leaf(values(1))
    with refused(RuntimeError, "local_map", "closes over"):
        dist.local_map(lambda piece: piece * w, [[S0]])(x)
    for fn in noisy, F.dropout:
        with refused(ValueError, "local_map", "default generator"):
            dist.local_map(fn, [[S0]])(x)
    with refused(ValueError, "local_map", "replicas"):
        dist.local_map(mc.sum, [[R]])(x)
    with refused(ValueError, "local_map", "out_placements"):
        dist.local_map(lambda piece: (piece, piece), [[S0]])(x)
    with refused(mc.MeshError, "local_map"):
        dist.local_map(mc.add, [[S0]])(x, dist.reshard(x, OTHER, [S0]))


def test_recompute_with_a_dense_argument():
    x, w = mc.arange(12.0), on_line(values(12), requires_grad=True)
    mc.recompute(lambda a, b: a * b, x, w).sum().backward()
    assert (w.grad.tolist(), w.grad.placements) == (x.tolist(), [S0])


def test_recompute_replays_draws_and_reaches_closures():
    def run(wrap):
        mc.manual_seed(3)
        own, w = mc.Generator(4), on_line(values(6, 6), S1, True)

        def block(x, *, gain):
            inner = wrap(lambda h: F.dropout(mc.tanh(h @ w)), x)
            return {"y": mc.exp(inner * mc.rand((5, 6), generator=own) * gain)}

        x = mc.asarray(values(5, 6))
        loss = wrap(block, x, gain=0.5)["y"].sum()
        x += 1
        (first,) = mc.grad(loss, w, create_graph=True)
        (loss + (first * first).sum()).backward()
        return [t.tolist() for t in (first, w.grad, mc.rand(2), mc.rand(2, generator=own))]

    assert run(mc.recompute) == run(lambda fn, *args, **kwargs: fn(*args, **kwargs))


def test_recompute_keeps_only_its_arguments():
    def block(x):
        for _ in range(8):
            x = mc.tanh(x * x)
        return x

    x = leaf(values(256, 256))
    before = mc.memory_stats()["live_bytes"]
    y = mc.recompute(block, x)
    mc.sync()
    assert mc.memory_stats()["live_bytes"] - before < 1.5 * 4 * x.size
    y.sum().backward()
    del y
    x.grad = None
    assert mc.memory_stats()["live_bytes"] == before


def test_recompute_notices_a_closure_that_changed():
    x, scale = leaf(values(3)), mc.ones(3)
    y = mc.recompute(lambda a: a * scale, x).sum()
    scale.mul_(2)
    with refused(RuntimeError, "recompute", "closes over", unchanged=[x]):
        y.backward()


def test_recompute_notices_a_change_that_its_result_hides():
    x, a = leaf(np.ones((1, 1))), [leaf(np.full((1, 1), gain)) for gain in (1.0, 5.0)]
    b = [leaf(np.zeros((1, 1))) for _ in a]
    y = x
    for i in range(2):
        y = mc.recompute(lambda h: h + h @ a[i] @ b[i], y)  # noqa: B023
    with refused(RuntimeError, "recompute", "closes over", unchanged=[x]):
        y.sum().backward()
    y, b[1].grad = x, None
    for i in range(2):
        y = mc.recompute(lambda h, i: h + h @ a[i] @ b[i], y, i)
    y.sum().backward()
    assert [each.grad.item() for each in b] == [1, 5]


def test_recompute_gives_each_tensor_its_own_gradient_when_only_the_name_moved():
    biases, y = [leaf(np.zeros(2)) for _ in range(2)], leaf(np.ones(2))
    for i in range(2):
        y = mc.recompute(lambda h: (h + biases[i]) * 3, y)  # noqa: B023
    y.sum().backward()
    assert [each.grad.tolist() for each in biases] == [[9, 9], [3, 3]]


def test_recompute_notices_a_number_that_only_the_gradient_shows():
    x = y = leaf(np.zeros(2))
    for gain in 2.0, 5.0:
        y = mc.recompute(lambda h: h * gain, y)  # noqa: B023
    try:
        y.sum().backward()
    except mc.Error:
        assert x.grad is None
    else:
        assert x.grad.tolist() == [10, 10]


def test_a_cycle_through_recompute_is_collected():
    class Block:
        def forward(self, x):
            return x * x

    block = Block()
    block.last = mc.recompute(block.forward, leaf(values(3)))
    alive = weakref.ref(block)
    del block
    gc.collect()
    assert alive() is None


def test_a_tensor_passes_between_slices_of_a_mesh():
    first, second = GRID[0], GRID.get_mesh_with_dim("tp", -1)
    assert (first.process_ids, first.dim_names, second.process_ids) == ([0, 1], ["tp"], [1, 3])
    x = dist.shard_tensor(values(5), first, [S0], True)
    (dist.reshard(x[1:], second, [S0]) * 2).sum().backward()
    assert (x.grad.tolist(), x.grad.process_mesh) == ([0, 2, 2, 2, 2], first)
    with refused(IndexError, "get_mesh_with_dim"):
        GRID[2]
