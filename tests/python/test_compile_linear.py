"""A large weight outside a fused layer is packed, and changes neither result nor traffic."""

import numpy as np
import pytest

import meshcast as mc
from meshcast import dist
from meshcast.nn import functional as F
from pykit import GRID, LINE, S0, S1, P, R

OUTPUTS, INPUTS = 4099, 257
SPELLINGS = {
    "linear": lambda x, w, b: F.linear(x, w, b),
    "matmul": lambda x, w, b: x @ w.T + b,
}


@pytest.fixture(scope="module")
def weights():
    rng = np.random.default_rng(0)
    # Small integers, whose sums are exact in any order.
    return [rng.integers(-4, 5, shape).astype(np.float32) for shape in [(OUTPUTS, INPUTS), OUTPUTS]]


def rows(*shape):
    return np.random.default_rng(1).integers(-4, 5, (*shape, INPUTS)).astype(np.float32)


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("shape", [(), (0,), (1,), (2, 16), (151,)])
def test_a_dense_weight_is_packed_and_followed(weights, spelling, shape):
    (w, b), x = map(mc.asarray, weights), rows(*shape)
    compiled = mc.compile(lambda x: SPELLINGS[spelling](x, w, b))
    compiled(x + 1)
    np.testing.assert_array_equal(compiled(x), x @ weights[0].T + weights[1], strict=True)
    assert compiled.op_counts()["packed_linear"] == 1
    w *= 2
    np.testing.assert_array_equal(compiled(x), 2 * x @ weights[0].T + weights[1], strict=True)


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(
    ("mesh", "of_x", "of_weight", "is_packed"),
    [
        (LINE, [R], [R], True),
        (LINE, [R], [S0], True),
        (LINE, [S0], [R], True),
        (GRID, [S0, R], [R, S0], True),
        (GRID, [R, R], [S0, S0], True),
        (LINE, [S0], [S0], False),
        (LINE, [S1], [S1], False),
        (LINE, [P], [R], False),
        (LINE, [R], None, False),
    ],
)
def test_a_sharded_weight_is_packed_only_if_nothing_moves(
    weights, spelling, mesh, of_x, of_weight, is_packed
):
    (w, b), x = map(mc.asarray, weights), dist.shard_tensor(rows(7), mesh, of_x)
    if of_weight:
        w = dist.shard_tensor(w, mesh, of_weight)
        b = dist.shard_tensor(b, mesh, [p if p == S0 else R for p in of_weight])
    compiled, runs = mc.compile(lambda x: SPELLINGS[spelling](x, w, b)), []
    compiled(x)
    for function in compiled, lambda x: SPELLINGS[spelling](x, w, b):
        with mc.trace() as t:
            y = function(x)
        runs.append((y.placements, [c.kind for c in t.collectives]))
        np.testing.assert_array_equal(y, rows(7) @ weights[0].T + weights[1])
    assert runs[0] == runs[1]
    assert ("packed_linear" in compiled.op_counts()) == is_packed


def test_other_dtypes_keep_their_precision(weights):
    w, x = mc.asarray(weights[0]), rows(3).astype(np.float64) + 2.0**-30
    compiled = mc.compile(lambda x: F.linear(x, w))
    compiled(x)
    np.testing.assert_array_equal(compiled(x), x @ weights[0].T, strict=True)
