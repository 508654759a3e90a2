"""NaN, infinities and minus zero give one answer on every layout and device."""

import math

import numpy as np
import pytest

import meshcast as mc
from arraykit import THREE
from meshcast import dist
from meshcast.nn import functional as F
from pykit import GRID, LINE, S0, S1, XLA, P, R, on_line, values

on_devices = pytest.mark.parametrize("device", ["cpu", XLA])
inf, nan = math.inf, math.nan


@on_devices
def test_a_nan_in_a_hidden_value_reaches_every_query(device):
    q = mc.ones((1, 1, 4, 1), device=device)
    v = mc.asarray([1, 1, 1, nan], device=device).reshape(q.shape)
    for query in q, on_line(q, dist.Shard(2)):
        assert F.scaled_dot_product_attention(query, q, v, is_causal=True).isnan().all()


@pytest.mark.parametrize("special", [nan, inf])
@pytest.mark.parametrize("row", [0, 60, 99])
@pytest.mark.parametrize("operand", ["query", "key", "value", "grad"])
def test_causal_attention_does_not_depend_on_blocks_or_shards(operand, row, special):
    names = ["query", "key", "value", "grad"]
    arrays = {name: values(100, 2, seed=seed) for seed, name in enumerate(names)}
    arrays[operand][row, 0] = special

    def run(place, **masking):
        q, k, v = (mc.asarray(arrays[name], requires_grad=True) for name in names[:3])
        out = F.scaled_dot_product_attention(place(q), k, v, **masking)
        return [t.numpy() for t in (out, *mc.autograd.grad(out, [q, k, v], arrays["grad"]))]

    # With a mask, no key is skipped.
    want = run(lambda q: q, attn_mask=np.tri(100, dtype=bool))
    for place in lambda q: q, lambda q: dist.reshard(q, THREE, [S0]):
        for got, expected in zip(run(place, is_causal=True), want, strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5)


@on_devices
@pytest.mark.parametrize("dtype", [mc.float32, mc.float16], ids=str)
def test_minus_zero_survives_a_pending_sum(dtype, device):
    table = mc.asarray([[-0.0, 0.0], [0.0, -0.0], [-0.0, -0.0]], dtype, device=device)
    rows, order = on_line(table), mc.arange(3, device=device)
    for result in (
        dist.reshard(on_line(table, R), LINE, [P]),
        dist.reshard(rows, LINE, [P]),
        dist.shard_tensor(table, GRID, [P, S0])[::-1][::-1],
        dist.reshard(dist.shard_tensor(table, GRID, [P, P]), GRID, [S1, S0]),
        F.embedding(order, rows),
        rows[order],
    ):
        assert result.numpy().tobytes() == table.numpy().tobytes()


@on_devices
def test_zeros_in_sums_and_products_have_numpys_signs(device):
    array = np.full((2, 2), -0.0, "float32")
    x = mc.asarray(array, device=device)
    for placed in x, on_line(x), on_line(x, S1):
        for axis in 0, 1:
            assert not np.signbit(placed.sum(axis=axis).numpy()).any()
            got = mc.cumulative_prod(placed, axis=axis).numpy()
            assert got.tobytes() == np.cumprod(array, axis).tobytes()


@on_devices
@pytest.mark.parametrize(
    ("factors", "seed", "want"),
    [
        ([1, inf, 2, 3], [1, 1, 1, 1], [inf, 9, inf, inf]),
        ([1, 2, 3, inf], [1, 1, 1, 1], [inf, inf, inf, 6]),
        ([2, -inf, 2, 3], [1, 1, 1, -1], [inf, -6, inf, inf]),
        ([inf, 2, 1, -3], [1, 1, 1, 1], [-1, -inf, -inf, inf]),
    ],
)
def test_the_gradient_of_a_cumulative_product_with_an_infinite_factor(factors, seed, want, device):
    x = mc.asarray(factors, mc.float32, requires_grad=True, device=device)
    for placed in x, dist.reshard(x, LINE, [S0]), dist.reshard(x, GRID, [S0, S0]):
        (grad,) = mc.autograd.grad(mc.cumulative_prod(placed), x, np.float32(seed))
        assert grad.tolist() == want
