"""Estimates, against real runs, formulas and published figures."""

import copy
import dataclasses
import gc
import json
import threading

import numpy as np
import pytest

import meshcast as mc
import plankit
from meshcast import dist, nn
from plankit import H100, build, by_hand

ROW = dist.ProcessMesh([0, 1], ["dp"])


def estimate(step, *args):
    return dist.estimate(step, *args, cluster=H100)


def live_bytes():
    gc.collect()
    return mc.memory_stats(rank=0)["live_bytes"]


@pytest.mark.parametrize(("name", "layout"), plankit.RUNS, ids=str)
def test_collectives_and_peak_are_those_of_a_real_step(name, layout):
    others = live_bytes()
    step, batch = by_hand(*build(name), *layout)
    found = dist.estimate(step, *batch)
    step(*batch)
    with mc.trace() as trace:
        peak = plankit.peak_of(step, batch, others)
    assert found.collectives == trace.collectives
    assert found.peak_bytes == pytest.approx(peak, rel=0.1)
    assert sum(found.memory.values()) == found.peak_bytes
    assert estimate(step, *batch).collectives == trace.collectives


@pytest.mark.parametrize("stage", [1, 3])
def test_a_compiled_step_is_priced_by_its_program(stage):
    step, batch = by_hand(*build("llama", 0.25), 2, 2, stage)
    fast = mc.compile(step, train=True, strict=True)
    found = estimate(fast, *batch)
    assert fast.captures == 0
    fast(*batch)
    with mc.trace() as trace:
        fast(*batch)
    assert [each[:3] for each in found.collectives] == [each[:3] for each in trace.collectives]


def test_a_model_on_meta_has_the_real_ones_estimate_and_can_still_be_built():
    real = build("gpt", 0.25)
    with mc.default_device("meta"):
        model, batch = build("gpt", 0.25)
    wanted, found = (
        estimate(step, *args) for step, args in (by_hand(*real, 2, 2), by_hand(model, batch, 2, 2))
    )
    assert (found.seconds, found.peak_bytes) == (wanted.seconds, wanted.peak_bytes)
    assert np.array_equal(model.materialize().tokens.weight, real[0].tokens.weight)


@pytest.mark.parametrize("name", ["gpt", "resnet"])
@pytest.mark.parametrize("kind", ["AdamW", "Muon", "SGD"])
@pytest.mark.parametrize("compiles", [False, True])
def test_a_run_with_estimates_between_its_steps_is_the_run_without(name, kind, compiles):
    def run(between):
        model, batch = build(name, 0.125)
        matrices = [p for p in model.parameters() if p.ndim == 2]
        optimizer = getattr(mc.optim, kind)(matrices, lr=0.01)
        dist.shard_layer(model, ROW)
        dist.shard_optimizer(optimizer, dist.ShardingStage2("dp", ROW))
        schedule, losses = mc.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), []

        def step():
            loss = plankit.stepping(model, optimizer)(*batch)
            schedule.step()
            return loss

        step = mc.compile(step, train=True) if compiles else step
        for _ in range(3):
            between(step)
            losses.append(float(step()))
        between(step)
        tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters())]
        return losses, [each.numpy().tobytes() for each in tensors]

    assert run(estimate) == run(lambda _: None)


def test_a_step_that_fails_changes_nothing_and_other_threads_compute_meanwhile():
    weight, seen = nn.Parameter(mc.ones(4)), []

    def step():
        with mc.no_grad():
            weight.add_(1)
        other = threading.Thread(target=lambda: seen.append(float(mc.ones(3).sum())))
        other.start()
        other.join()
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        estimate(step)
    assert (weight.tolist(), seen) == ([1] * 4, [3])


def test_a_module_forgets_what_it_kept_from_an_estimate():
    class Lazy(nn.Module):
        table = None

        def forward(self, x):
            self.table = mc.arange(3.0) if self.table is None else self.table
            return x + self.table

    estimate(model := Lazy(), x := mc.ones(3))
    assert model(x).tolist() == [1, 2, 3]


def test_a_bucket_of_stage_3_counts_whole_gradients():
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(4)))
    optimizer = mc.optim.SGD(model.parameters(), lr=0.1)
    dist.shard_optimizer(optimizer, dist.ShardingStage3("dp", ROW, bucket_mb=2))
    with mc.trace() as trace:
        model(dist.shard_tensor(mc.ones((2, 512)), ROW, [dist.Shard(0)])).sum().backward()
    assert [c.nbytes for c in trace.collectives if c.kind == "reduce_scatter"] == [2 << 20] * 2


def test_a_value_that_is_read_is_zero_and_the_summary_says_so():
    x, seen = mc.ones(4), []
    assert "read 1 values" in estimate(lambda: seen.append(float(x.sum()))).summary()
    assert seen == [0]


def test_no_array_is_read_as_zeros():
    with pytest.raises(mc.DeviceError, match="an estimate has no values"):
        estimate(mc.ones(4).numpy)


def test_modes_rates_and_groups_are_put_back():
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout())
    optimizer = mc.optim.SGD(model.parameters(), lr=0.5)

    def step():
        model.eval().register_forward_hook(lambda *_: 0)
        optimizer.param_groups[0]["lr"] = 9
        optimizer.add_param_group({"params": [nn.Parameter(mc.ones(1))]})

    with pytest.raises(ValueError, match="cannot add a group"):
        estimate(step)
    assert model[1].training
    assert model(mc.ones(2)).shape == (2,)
    optimizer.add_param_group({"params": [nn.Parameter(mc.ones(1))]})
    assert [group["lr"] for group in optimizer.param_groups] == [0.5, 0.5]


def test_a_cache_is_refused():
    cache, x = nn.KVCache(), mc.ones((1, 1, 2, 4))
    with pytest.raises(ValueError, match="KVCache"):
        estimate(cache.attend, x, x, x)


def test_a_product_and_a_sum_cost_what_their_formulas_say():
    cluster, n = dist.Cluster(2, 4, 1e9, 1e12, 1e11, 1e10, 1e9, 1e-6), 4096
    x = mc.zeros((n, n), device="meta")
    product = dist.estimate(mc.matmul, x, x, cluster=cluster)
    assert (product.flops, product.seconds) == (2 * n**3, pytest.approx(2 * n**3 / 1e12))
    assert dist.estimate(mc.add, x, x.T, cluster=cluster).seconds >= 2 * 4 * n * n / 1e11
    mesh = dist.ProcessMesh(np.arange(8).reshape(2, 4), ["across", "within"])
    for dim, ranks, bandwidth in ("across", 2, 1e9), ("within", 4, 1e10):
        cut = dist.shard_tensor(x, mesh, {dim: dist.Shard(0)})
        found = dist.estimate(dist.reshard, cut, mesh, {}, cluster=cluster)
        ring = 4 * n * n * (ranks - 1) / ranks / bandwidth + 1e-6 * np.log2(ranks)
        assert found.seconds_by_collective == {f"all_gather on {dim}": pytest.approx(ring)}


def test_time_is_split_by_module_and_gradients_are_summed_during_backward():
    with mc.default_device("meta"):
        step, batch = by_hand(*build("gpt", 8), 4, 1, 1)
    found = estimate(step, *batch)
    by_module = found.seconds_by_module
    assert by_module["GPT.blocks.0.up"] > by_module["GPT.blocks.0.norm2"] > 0
    assert sum(by_module.values()) < found.seconds
    assert found.seconds < 0.99 * sum([*by_module.values(), *found.seconds_by_collective.values()])


@pytest.mark.parametrize("stage", range(4))
def test_memory_follows_zeros_formula(stage):
    """A weight has 2 bytes, and its float32 copy and moments 12.

    A gradient is summed in 4. With no stage, the sum's 2 lie beside those until the step ends.
    """
    ranks, width, layers = 64, 4096, 448
    with mc.default_device("meta"):
        model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers)))
        batch = mc.zeros((ranks, width), dtype=mc.bfloat16), mc.zeros(ranks, dtype=mc.int64)
    step, batch = by_hand(model.to(mc.bfloat16), batch, ranks, 1, stage)
    found = dist.estimate(step, *batch, cluster=dist.Cluster.preset("a100", 8))
    weight, gradient, state = 2, 4 if stage else 6, 12
    whole, shared = [
        (weight + gradient + state, 0),
        (weight + gradient, state),
        (weight, gradient + state),
        (0, weight + gradient + state),
    ][stage]
    assert found.peak_bytes == pytest.approx(layers * width**2 * (whole + shared / ranks), rel=0.05)


@pytest.mark.parametrize("name", plankit.TORCHTITAN)
def test_torchtitans_published_steps(name):
    found, published = plankit.as_torchtitan(*plankit.TORCHTITAN[name])
    assert found == pytest.approx(published, rel=0.3)


def test_this_machine_is_measured_once():
    first = dist.Cluster.measure()
    assert dist.Cluster.measure() == first == copy.deepcopy(first)
    step, batch = by_hand(*build("gpt", 0.25), 2, 2, 1)
    found = dist.estimate(step, *batch)
    assert found.cluster == first
    assert found.seconds > estimate(step, *batch).flops / first.flops / 2


@pytest.mark.parametrize(
    "change",
    [
        {"nodes": 0},
        {"nodes": 1.5},
        {"memory": 0},
        {"flops": float("nan")},
        {"latency": -1},
        {"link_bandwidth": "fast"},
        {"rates": [1]},
    ],
    ids=str,
)
def test_a_bad_figure_is_named(change):
    with pytest.raises(mc.Error, match=next(iter(change))):
        dataclasses.replace(H100, **change)


def test_bad_arguments():
    with pytest.raises(ValueError, match="a100"):
        dist.Cluster.preset("b200")
    with pytest.raises(TypeError, match="step"):
        dist.estimate(3)
    with pytest.raises(TypeError, match="cluster"):
        dist.estimate(print, cluster="h100")
    x = dist.shard_tensor(mc.ones((9, 1024)), dist.ProcessMesh(list(range(9))), [dist.Shard(0)])
    with pytest.raises(ValueError, match="9 ranks, but the cluster has 8"):
        estimate(mc.exp, x)


def test_it_is_saved_as_json_or_as_a_page(tmp_path):
    step, batch = by_hand(*build("gpt", 0.25), 2, 2, 1)
    found = estimate(step, *batch)
    for name in "step.json", "step.html":
        found.save(tmp_path / name)
    assert json.loads((tmp_path / "step.json").read_text())["seconds"] == found.seconds
    assert "all_reduce on tp" in (tmp_path / "step.html").read_text()
    with pytest.raises(OSError, match="no such"):
        found.save(tmp_path / "none" / "step.json")
