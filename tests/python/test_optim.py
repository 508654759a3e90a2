"""The optimizers, their state, the schedule and clipping."""

import math

import numpy as np
import pytest

import meshcast as mc
from meshcast import dist, nn
from meshcast.nn.utils import clip_grad_norm_
from meshcast.optim import SGD, Adam, AdamW, WarmupCosineLR
from pykit import GRID, GRID_LAYOUTS, LINE, OTHER, S0, P, R, kinds, on_line, refused, values


def reference(algorithm, w, grads, options):
    """The published update rules, in float64."""
    o, w = options, w.astype("float64")
    mean = square = largest = 0
    for step, g in enumerate(grads, 1):
        g = -g if o["maximize"] else g
        if algorithm is AdamW:
            w = w * (1 - o["lr"] * o["weight_decay"])
        else:
            g = g + o["weight_decay"] * w
        if algorithm is SGD:
            mean = g if step == 1 else o["momentum"] * mean + (1 - o["dampening"]) * g
            w = w - o["lr"] * (g + o["momentum"] * mean if o["nesterov"] else mean)
            continue
        b1, b2 = o["betas"]
        mean, square = b1 * mean + (1 - b1) * g, b2 * square + (1 - b2) * g * g
        largest = np.maximum(largest, square) if o["amsgrad"] else square
        w = w - o["lr"] * mean / (1 - b1**step) / (np.sqrt(largest / (1 - b2**step)) + o["eps"])
    return w


SETTINGS = [
    (SGD, {"weight_decay": 0.1}),
    (SGD, {"momentum": 0.9, "dampening": 0.2, "maximize": True}),
    (SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    (Adam, {"weight_decay": 0.1, "maximize": True}),
    (Adam, {"amsgrad": True, "betas": (0.5, 0.6)}),
    (AdamW, {"eps": 0.1}),
]
SHAPES = [(), (1,), (0, 3), (5, 7), (3, 2, 5), (33, 65)]


def run(optimizer, params, grads):
    for step in zip(*grads, strict=True):
        for p, g in zip(params, step, strict=True):
            p.grad = mc.asarray(g, p.dtype)
        optimizer.step()


@pytest.mark.parametrize(("algorithm", "options"), SETTINGS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("stage", [None, dist.ShardingStage1, dist.ShardingStage3])
def test_updates_follow_the_published_rules(algorithm, options, dtype, stage):
    starts = [values(*shape, dtype=dtype) for shape in SHAPES for _ in range(2)]
    params = [nn.Parameter(start) for start in starts]
    params[7] = nn.Parameter(dist.shard_tensor(starts[7], GRID, [R, S0]))
    params[9] = nn.Parameter(dist.shard_tensor(starts[9], GRID, [S0, R]))
    optimizer = algorithm(params, lr=0.05, **options)
    optimizer = dist.shard_optimizer(optimizer, stage and stage("dp", GRID))
    grads = [[values(*w.shape, seed=s, dtype=dtype) for s in range(1, 5)] for w in starts]
    run(optimizer, params, grads)
    for p, start, given in zip(params, starts, grads, strict=True):
        want = reference(algorithm, start, [g.astype("float64") for g in given], optimizer.defaults)
        np.testing.assert_allclose(p.numpy(), want, atol=2e-5 if dtype == "float32" else 1e-12)


@pytest.mark.parametrize("shape", [(2, 3), (3, 2)])
@pytest.mark.parametrize("dim", ["a", "b"])
@pytest.mark.parametrize("stage", [dist.ShardingStage1, dist.ShardingStage3])
def test_buckets_take_any_layout_of_parameter_and_gradient(shape, dim, stage):
    mesh = dist.ProcessMesh(np.arange(6).reshape(shape), ["a", "b"])
    pairs = [(own, other) for own in GRID_LAYOUTS if P not in own for other in GRID_LAYOUTS]
    params = [nn.Parameter(dist.shard_tensor(values(5, 2), mesh, own)) for own, _ in pairs]
    optimizer = dist.shard_optimizer(SGD(params, lr=1), stage(dim, mesh))
    for seed, (p, (_, other)) in enumerate(zip(params, pairs, strict=True)):
        p.grad = dist.shard_tensor(values(5, 2, seed=seed), mesh, other)
    optimizer.step()
    for seed, p in enumerate(params):
        np.testing.assert_allclose(p.numpy(), values(5, 2) - values(5, 2, seed=seed), atol=1e-6)


def test_a_step_is_one_launch_and_takes_no_memory():
    params = [nn.Parameter(values(256, 256)) for _ in range(3)]
    optimizer = AdamW(params)
    run(optimizer, params, [[values(256, 256)]] * 3)
    mc.reset_peak_memory()
    live = mc.memory_stats()["live_bytes"]
    with mc.trace() as trace:
        optimizer.step()
    assert (trace.launches, mc.memory_stats()["peak_bytes"]) == (1, live)


@pytest.mark.parametrize("dtype", [mc.float16, mc.bfloat16])
@pytest.mark.parametrize("stage", [None, dist.ShardingStage1])
def test_master_weights_keep_small_steps_and_follow_a_write(dtype, stage):
    p = nn.Parameter(mc.ones(2500, dtype=dtype))
    optimizer = dist.shard_optimizer(SGD([p], lr=2**-13), stage and stage("x", LINE))
    run(optimizer, [p], [[np.ones(2500)] * 128])
    assert (p.dtype, set(p.tolist())) == (dtype, {1 - 2**-6})
    assert optimizer.state[p]["master_weight"].dtype is mc.float32
    nn.init.constant_(p, 3)
    optimizer.step()
    assert set(optimizer.state[p]["master_weight"].tolist()) == {3 - 2**-13}


def test_groups_have_options_of_their_own_which_may_change():
    a, b = nn.Parameter(mc.zeros(1)), nn.Parameter(mc.zeros(1))
    optimizer = SGD([{"params": [a], "lr": 2}, {"params": [("b", b)]}], lr=1)
    run(optimizer, [a, b], [[[1.0]]] * 2)
    optimizer.param_groups[1]["lr"] = 10
    assert optimizer.step(lambda: "loss") == "loss"
    assert (a.item(), b.item(), optimizer.param_groups[1]["param_names"]) == (-4, -11, ["b"])
    optimizer.zero_grad(set_to_none=False)
    assert a.grad.item() == 0
    optimizer.zero_grad()
    assert a.grad is None


def test_the_state_dict_is_live_and_complete_before_any_step():
    p = nn.Parameter(values(4, 3))
    optimizer = dist.shard_optimizer(Adam([p]), dist.ShardingStage1("x", LINE))
    state = optimizer.state_dict()["state"][0]
    assert list(state) == ["step", "exp_avg", "exp_avg_sq"]
    assert (state["exp_avg"].shape, state["exp_avg"].placements) == ((4, 3), [S0])
    state["step"].fill_(6)
    state["exp_avg"].fill_(1)
    run(optimizer, [p], [[np.zeros((4, 3))]])
    assert state["step"].item() == 7
    np.testing.assert_allclose(state["exp_avg"].numpy(), 0.9)


def training(stage, lr=0.1):
    params = [nn.Parameter(values(5, 3))]
    optimizer = dist.shard_optimizer(AdamW(params, lr), stage)
    return params, optimizer, WarmupCosineLR(optimizer, 2, 9)


def test_the_schedule_warms_up_and_then_follows_a_cosine():
    optimizer = SGD([nn.Parameter(mc.zeros(1))], lr=2)
    schedule, rates = WarmupCosineLR(optimizer, 2, 6, min_ratio=0.5), []
    for _ in range(8):
        rates.append(optimizer.param_groups[0]["lr"])
        schedule.step()
    assert rates == pytest.approx([1, 2, 2, 1.5 + 0.125**0.5, 1.5, 1.5 - 0.125**0.5, 1, 1])
    with refused(ValueError, "WarmupCosineLR", "warmup_steps"):
        WarmupCosineLR(optimizer, 7, 6)


def test_bad_arguments_are_refused():
    p, q = nn.Parameter(mc.zeros(2)), nn.Parameter(dist.shard_tensor(mc.zeros(2), OTHER, [R]))
    for builtin, words, params, options in [
        (ValueError, "twice", [p, p], {}),
        (ValueError, "twice", [{"params": [p]}, {"params": [p]}], {}),
        (ValueError, "empty", [], {}),
        (ValueError, "leaf", [p * 2], {}),
        (TypeError, "ordered", p, {}),
        (TypeError, "params[1]", [p, 3], {}),
        (ValueError, "lr", [p], {"lr": -1}),
        (ValueError, "lr", [p], {"lr": math.nan}),
        (TypeError, "lr", [p], {"lr": "1"}),
        (ValueError, "betas[1]", [p], {"betas": (0.9, 1)}),
    ]:
        with refused(builtin, "AdamW", words):
            AdamW(params, **options)
    with refused(mc.MeshError, "shard_optimizer", "parameter 1", unchanged=[p, q]):
        dist.shard_optimizer(SGD([p, q]), dist.ShardingStage1("x", LINE))
    with refused(ValueError, "ShardingStage1", '"x"', "dp"):
        dist.ShardingStage1("dp", LINE)
    with refused(ValueError, "ShardingStage2", "bucket_mb"):
        dist.ShardingStage2("x", LINE, bucket_mb=0)


def test_a_failed_load_keeps_the_state():
    params = [nn.Parameter(values(2)), nn.Parameter(values(3))]
    optimizer = Adam(params)
    run(optimizer, params, [[values(2)], [values(3)]])
    other = Adam([nn.Parameter(values(2)), nn.Parameter(values(4))], lr=5)
    live = optimizer.state[params[0]].values()
    with refused(ValueError, "load_state_dict", "state.1.exp_avg", "(3,)", unchanged=live):
        optimizer.load_state_dict(other.state_dict())
    assert optimizer.param_groups[0]["lr"] == 1e-3


def with_grad(data, grad):
    p = nn.Parameter(data)
    p.grad = grad
    return p


def test_clipping_spans_meshes():
    count = np.arange(4, dtype="float32")
    placed = [on_line(count), dist.shard_tensor(count, OTHER, [S0])]
    params = [with_grad(g, g) for g in placed]
    assert clip_grad_norm_(params, 1).item() == pytest.approx(28**0.5)
    np.testing.assert_allclose(params[1].grad.numpy(), count / 28**0.5, rtol=1e-6)


@pytest.mark.parametrize("order", [1, 2, 3.5, math.inf])
def test_clipping_counts_every_layout_once(order):
    grads = [values(5, 3, seed=seed) for seed in range(len(GRID_LAYOUTS) + 1)]
    placed = [dist.shard_tensor(g, GRID, at) for g, at in zip(grads, GRID_LAYOUTS, strict=False)]
    params = [with_grad(g, g) for g in [*placed, grads[-1]]]
    want = np.linalg.norm(np.ravel(grads), order)
    got = clip_grad_norm_([*params, params[0], nn.Parameter(mc.ones(1))], 0.5, order)
    assert (got.item(), got.is_dist()) == (pytest.approx(want), False)
    for p, g in zip(params, grads, strict=True):
        np.testing.assert_allclose(p.grad.numpy(), g * 0.5 / want, rtol=1e-5)


def test_clipping_leaves_small_gradients_and_can_refuse_nan():
    p = with_grad(on_line(values(4), R), np.float32([3e30, 4e30, 0, 0]))
    with mc.trace() as trace:
        assert clip_grad_norm_(p, math.inf).item() == pytest.approx(5e30)
    assert (kinds(trace), p.grad.tolist()[1]) == ([], pytest.approx(4e30))
    p.grad = np.float32([1, math.nan, 0, 0])
    with refused(RuntimeError, "clip_grad_norm_", "NaN"):
        clip_grad_norm_(p, 1, error_if_nonfinite=True)
    assert p.grad.tolist()[0] == 1
    with refused(ValueError, "clip_grad_norm_", "max_norm"):
        clip_grad_norm_(p, -1)
