"""Autocast chooses dtypes, keeps parameters in float32, and holds wherever forward code runs."""

import threading

import numpy as np
import pytest

import meshcast as mc
from meshcast import dist, nn
from meshcast.nn import functional as F
from pykit import LINE, XLA, leaf, refused, values


@pytest.mark.parametrize("dtype", [mc.bfloat16, mc.float16])
def test_products_are_narrow_and_sums_are_wide(dtype):
    x = mc.asarray(values(4, 4))
    half = x.astype(dtype)
    with mc.autocast(dtype):
        narrow = [x @ x, F.linear(x, x, x[0]), mc.einsum("ij,jk->ik", x, x), F.gelu(half)]
        narrow += [F.conv1d(x, x[..., None]), F.scaled_dot_product_attention(*[x[None, None]] * 3)]
        wide = [half.sum(), F.softmax(half, -1), F.layer_norm(half, (4,)), half + x, mc.exp(half)]
        wide += [F.cross_entropy(half, mc.arange(4)), F.linear_cross_entropy(x, x, mc.arange(4))]
        kept = [x.astype(mc.float64) @ x.astype(mc.float64), mc.arange(3) @ mc.arange(3)]
        with mc.autocast(enabled=False):
            kept.append(x @ x)
    assert ({y.dtype for y in narrow}, {y.dtype for y in wide}) == ({dtype}, {mc.float32})
    assert [y.dtype for y in [*kept, x @ x]] == [mc.float64, mc.int64, mc.float32, mc.float32]
    assert narrow[0].tolist() == (half @ half).tolist()
    assert narrow[1].tolist() == F.linear(half, half, half[0]).tolist()


def test_it_belongs_to_one_thread():
    seen = []
    with mc.autocast():
        (other := threading.Thread(target=lambda: seen.append(mc.is_autocast_enabled()))).start()
        other.join()
        assert (seen, mc.is_autocast_enabled()) == ([False], True)
    with refused(TypeError, "autocast", "bfloat16"):
        mc.autocast(mc.float32)


def story(run=lambda model, x: model(x), wrap=lambda step: step, plan=None, stage=None):
    mc.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8), nn.LayerNorm(8))
    optimizer, x = mc.optim.AdamW(model.parameters(), 0.02), mc.asarray(values(12, 8))
    if plan:
        dist.parallelize(model, LINE, plan, "x")
    if stage:
        dist.shard_optimizer(optimizer, stage("x", LINE))
        x = dist.shard_tensor(x, LINE, [dist.Shard(0)])

    @wrap
    def step(x):
        optimizer.zero_grad()
        with mc.autocast():
            loss = F.cross_entropy(run(model, x), mc.arange(12) % 8)
        loss.backward()
        optimizer.step()
        return loss

    losses = [float(step(x)) for _ in range(5)]
    assert {t.dtype for p in model.parameters() for t in (p, p.grad)} == {mc.float32}
    return losses


def compiled(step):
    return mc.compile(step, train=True, strict=True)


@pytest.mark.parametrize("device", ["cpu", XLA])
@pytest.mark.parametrize(
    "options",
    [
        {"run": mc.recompute},
        {"wrap": compiled},
        {"plan": {"0": dist.ColWiseParallel(), "2": dist.RowWiseParallel()}, "wrap": compiled},
        {"stage": dist.ShardingStage3},
    ],
)
def test_training_goes_as_it_does_dense_and_eager(options, device):
    want = story()
    with mc.default_device(device):
        np.testing.assert_allclose(story(**options), want, rtol=3e-3)


def test_a_compiled_function_follows_the_callers_setting():
    layer, x = nn.Linear(8, 8), mc.asarray(values(3, 8))
    function = mc.compile(layer)
    for enabled in True, False, True, False:
        with mc.no_grad(), mc.autocast(enabled=enabled):
            got, want = function(x), layer(x)
        assert (got.dtype, got.tolist()) == (want.dtype, want.tolist())


def test_backward_keeps_narrow_activations_and_no_copy_of_a_weight():
    layers, x = nn.Sequential(*(nn.Linear(256, 256) for _ in range(8))), leaf(values(256, 256))

    def held(enabled):
        mc.sync()
        before = mc.memory_stats()["live_bytes"]
        with mc.autocast(enabled=enabled):
            float((y := layers(x)).sum())
        return mc.memory_stats()["live_bytes"] - before, y.dtype

    assert held(True)[0] < 0.6 * held(False)[0]
