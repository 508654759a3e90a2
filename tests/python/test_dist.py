"""Meshes, placing, mixing dense with distributed, and traces."""

import sys
import threading

import numpy as np
import pytest

import meshcast as mc
from meshcast import dist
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

X, W = values(5, 4), values(4, 3, seed=1)


def test_meshes_describe_themselves():
    assert (GRID.shape, GRID.process_ids, GRID.dim_names) == ([2, 2], [0, 1, 2, 3], ["dp", "tp"])
    assert (GRID[0], GRID[1], GRID.get_dim_size("tp")) == (LINE, OTHER, 2)
    assert GRID.get_mesh_with_dim("tp", 1).process_ids == [1, 3]
    assert len({dist.Shard(0), S0, S1, dist.Replicate(), R, P}) == 4


def test_ranks_hold_uneven_and_empty_chunks():
    x = dist.shard_tensor(X, dist.ProcessMesh([3, 2, 1, 0]), [S0])
    pieces = {rank: piece.tolist() for rank, piece in x.local_shards().items()}
    assert pieces == {3: X[:2].tolist(), 2: X[2:4].tolist(), 1: X[4:].tolist(), 0: []}


def test_shard_tensor_makes_a_leaf_and_takes_placements_by_name():
    x = dist.shard_tensor(leaf(X) * 2, GRID, {"tp": S1})
    assert (x.process_mesh, x.placements, x.is_leaf, x.requires_grad) == (GRID, [R, S1], True, True)
    assert not on_line(leaf(X), requires_grad=False).requires_grad


@pytest.mark.parametrize("source", GRID_LAYOUTS, ids=str)
def test_reshard_keeps_value_and_gradient(source):
    for mesh, target in [*((GRID, layout) for layout in GRID_LAYOUTS), (OTHER, [S1])]:
        x = dist.shard_tensor(X, GRID, source, requires_grad=True)
        y = dist.reshard(x, mesh, target)
        assert (y.process_mesh, y.placements) == (mesh, target)
        assert_close(dist.unshard_dtensor(y), X)
        y.backward(X + 1)
        assert_close(x.grad, X + 1)


@pytest.mark.parametrize(
    ("source", "target", "moved"),
    [
        (S0, R, ["all_gather"]),
        (S0, S1, ["all_to_all"]),
        (P, R, ["all_reduce"]),
        (P, S0, ["reduce_scatter"]),
        (R, S0, []),
    ],
)
def test_reshard_uses_the_one_collective_it_needs(source, target, moved):
    x = on_line(X, source)
    with mc.trace() as trace:
        dist.reshard(x, LINE, [target])
    assert kinds(trace) == moved


def test_a_dense_weight_is_converted_and_its_gradient_is_dense():
    x, w = on_line(X), leaf(W)
    with mc.trace() as trace:
        y, line = x @ w, sys._getframe().f_lineno
    site = f"{__file__}:{line}"
    assert trace.conversions == [("matmul", "x2", LINE, site)]
    assert (kinds(trace), trace.launches, y.placements) == ([], 1, [S0])
    assert f"test_dist.py:{line}" in trace.summary()
    with mc.trace() as trace:
        y.backward(np.ones((5, 3), "float32"))
        assert_close(w.grad, X.T @ np.ones((5, 3)))
    assert [(c.kind, c.mesh_dim, c.nbytes) for c in trace.collectives] == [("all_reduce", "x", 48)]
    assert not w.is_dist()
    assert not w.grad.is_dist()


def test_traces_nest_and_stay_on_their_thread():
    x = on_line(X)
    with mc.trace() as outer:
        x + X
        with mc.trace() as inner:
            x * X
            thread = threading.Thread(target=lambda: x - X)
            thread.start()
            thread.join()
    x / X
    assert [c.op for c in outer.conversions] == ["add", "multiply"]
    assert [c.op for c in inner.conversions] == ["multiply"]


def test_conversion_policies():
    x, w = on_line(X), mc.asarray(W)
    with mc.conversion_policy("warn"), pytest.warns(mc.ConversionWarning, match="x2") as caught:
        x @ w
    assert caught[0].filename == __file__
    with mc.conversion_policy("error"):
        assert_close(x * 2, X * 2)
        with refused(mc.ConversionError, "matmul", "x2", unchanged=[x, w]):
            x @ w
    assert_close(x @ w, X @ W)
