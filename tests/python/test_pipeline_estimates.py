"""Estimates of pipelines, against real runs, the schedules' formulas and Megatron's figures."""

import dataclasses
import gc
import json
from collections import Counter

import numpy as np
import pytest
import train_gpt as gpt

import meshcast as mc
import pipekit
import plankit
from meshcast import dist, nn
from plankit import H100
from pykit import swept

# Only products take any time here.
IDEAL = dist.Cluster(1, 8, 1e12, 1e12, 1e30, 1e30, 1e30, 0)


def cut_gpt(shape, schedule="1f1b", microbatches=4, stage=1, rows=24):
    """Returns the step and its arguments."""
    mc.manual_seed(0)
    config, mesh = gpt.Config(256, 64, 128, 4, 4), pipekit.grid(*shape)
    model = dist.parallelize(gpt.GPT(config), mesh, gpt.TENSOR_PLAN)
    cuts = gpt.cuts_for(config, shape[0] * (1 + (schedule == "interleaved")))
    pipe = dist.pipeline(model, mesh, cuts, microbatches=microbatches, schedule=schedule)
    optimizer = mc.optim.AdamW(model.parameters())
    dist.shard_optimizer(optimizer, gpt.STAGES[stage]("dp", mesh) if stage else None)
    tokens = np.random.default_rng(0).integers(256, size=(2, rows, 64))
    batch = [dist.shard_tensor(each, mesh, {"dp": dist.Shard(0)}) for each in tokens]
    return plankit.stepping(model, optimizer, pipe), batch


@pytest.mark.parametrize(
    "case",
    [
        ((2, 2, 2), "1f1b", 4, 1),
        swept(((2, 2, 2), "1f1b", 12, 1)),
        ((2, 1, 2), "gpipe", 10, 0),
        ((2, 2, 1), "interleaved", 3, 3),
        ((2, 2, 1), "interleaved", 11, 3),
        ((4, 1, 1), "zero_bubble", 12, 0),
        ((1, 2, 1), "1f1b", 12, 2),
    ],
    ids=str,
)
def test_collectives_and_peak_are_those_of_a_real_step(case):
    gc.collect()
    ranks = range(0, np.prod(case[0]), np.prod(case[0][1:]))  # The first of each position.
    others = {rank: mc.memory_stats(rank=rank)["live_bytes"] for rank in ranks}
    step, batch = cut_gpt(*case)
    first = dist.estimate(step, *batch, cluster=H100)
    step(*batch)
    mc.sync()
    mc.reset_peak_memory()
    with mc.trace() as trace:
        step(*batch)
    peak = max(mc.memory_stats(rank=rank)["peak_bytes"] - others[rank] for rank in ranks)
    later = dist.estimate(step, *batch, cluster=H100)
    # Which block stage 3 gathers ahead depends on the order of the actions, which a sample changes.
    assert later.collectives == trace.collectives or case[2:] == (11, 3)
    for found in first, later:
        assert Counter(c[:3] for c in found.collectives) == Counter(
            c[:3] for c in trace.collectives
        )
        assert found.peak_bytes == pytest.approx(peak, rel=0.1)
        assert sum(found.memory.values()) == found.peak_bytes


def even_layers(schedule, microbatches, cluster=IDEAL, positions=4):
    """Estimates 16 like layers, with 1,024 rows a micro-batch."""
    with mc.default_device("meta"):
        model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(16)))
        start = nn.Parameter(mc.zeros(1024))
        x = mc.zeros((1024 * microbatches, 1), dtype=mc.float32)
    stages = positions * (1 + (schedule == "interleaved"))
    cuts = [str(i) for i in range(0, 16, 16 // stages)][1:]
    mesh = dist.ProcessMesh(list(range(positions)), ["pp"])
    pipe = dist.pipeline(model, mesh, cuts, microbatches=microbatches, schedule=schedule)
    return dist.estimate(pipe.step, lambda x: model(x + start).sum(), x, cluster=cluster)


@pytest.mark.parametrize("microbatches", [8, 12, 64])
@pytest.mark.parametrize(
    ("schedule", "bubble"), [("gpipe", 3), ("1f1b", 3), ("interleaved", 3 / 2), ("zero_bubble", 1)]
)
def test_the_time_follows_the_schedules_formula(schedule, bubble, microbatches):
    found, flops = even_layers(schedule, microbatches), 16 * 6 * 1024**3
    assert found.flops == pytest.approx(microbatches * flops, rel=0.002)
    assert found.seconds == pytest.approx((microbatches + bubble) * flops / 4 / 1e12, rel=0.02)


def test_sampled_micro_batches_cost_what_those_that_run_do():
    """Up to eight all run."""
    six, eight, many = (even_layers("1f1b", count, H100) for count in (6, 8, 30))
    for figure in (lambda e: e.seconds), (lambda e: e.flops), (lambda e: len(e.collectives)):
        each = (figure(eight) - figure(six)) / 2
        assert figure(many) == pytest.approx(figure(eight) + 22 * each, rel=0.01)


def test_only_gpipes_memory_grows_with_the_micro_batches():
    def growth(schedule):
        few, many = (even_layers(schedule, count).peak_bytes for count in (8, 40))
        return (many - few) / 32 / (4 << 20)

    assert growth("1f1b") == pytest.approx(0, abs=0.01)
    assert growth("gpipe") >= 4


def test_the_gradients_that_micro_batches_add_to_count_as_gradients():
    step, batch = cut_gpt((2, 1, 1), stage=0, microbatches=12)
    step(*batch)
    memory = dist.estimate(step, *batch, cluster=H100).memory
    assert memory["gradients"] == pytest.approx(memory["parameters"], rel=0.2)
    assert memory["optimizer_state"] == pytest.approx(2 * memory["parameters"], rel=0.01)


def test_only_a_send_between_nodes_takes_the_network():
    fast = dataclasses.replace(IDEAL, nodes=2, devices_per_node=2)
    slow = dataclasses.replace(fast, network_bandwidth=1e9)
    quick, found = (even_layers("gpipe", 1, cluster) for cluster in (fast, slow))
    assert found.seconds - quick.seconds == pytest.approx(2 * (4 << 20) / 1e9, rel=0.01)


def test_positions_in_one_process_take_turns():
    cluster = dist.Cluster.measure()
    cut, whole = (even_layers("1f1b", 12, cluster, positions) for positions in (4, 1))
    assert cut.seconds == pytest.approx(whole.seconds, rel=0.1)


def test_the_report_has_every_stage_and_the_page_stays_small(tmp_path):
    with mc.default_device("meta"):
        step, batch = cut_gpt((2, 2, 2), microbatches=512, rows=1024)
    found = dist.estimate(step, *batch, cluster=H100)
    by_module = found.seconds_by_module
    assert by_module["GPT.blocks.0.up"] == pytest.approx(by_module["GPT.blocks.3.up"])
    assert "2 positions" in found.summary()
    shares = [int(word[:-1]) for word in found.summary().split("share")[1].split() if "%" in word]
    assert 30 < sum(shares) <= 100
    for name in "step.json", "step.html":
        found.save(tmp_path / name)
    bars = json.loads((tmp_path / "step.json").read_text())["timeline"]
    ends = [0, *(bar["start"] + bar["seconds"] for bar in bars)]
    assert all(bar["start"] >= end - 1e-9 for bar, end in zip(bars, ends, strict=False))
    assert ends[-1] == pytest.approx(found.seconds, rel=0.05)
    assert len(found.collectives) > 10_000 > (tmp_path / "step.html").read_text().count("<rect")


@pytest.mark.parametrize("recomputes", [True, False])
@pytest.mark.parametrize(
    "name",
    [n if n == "GPT 175B" else swept(n) for n in plankit.MEGATRON],
)
def test_megatrons_published_steps(name, recomputes):
    run, recomputed, selective = plankit.MEGATRON[name]
    published = recomputed if recomputes else selective
    assert plankit.as_megatron(run, recomputes) == pytest.approx(published, rel=0.3)
