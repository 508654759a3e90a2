"""Pipelines give the dense run's losses and gradients, and move only what crosses a cut."""

import collections
import copy
import functools
import json
import threading

import numpy as np
import pytest
import train_gpt as gpt

import meshcast as mc
import pipekit
import trainkit
from meshcast import dist, nn
from meshcast.nn import functional as F
from pykit import XLA, swept, values


def line(size):
    return dist.ProcessMesh(list(range(size)), ["pp"])


def grads(model):
    return {name: p.grad.numpy() for name, p in model.named_parameters() if p.grad is not None}


def assert_same_grads(model, dense, tolerance=2e-5):
    got, want = grads(model), grads(dense)
    assert got.keys() == want.keys()
    for name, grad in want.items():
        np.testing.assert_allclose(got[name], grad, rtol=tolerance, atol=tolerance, err_msg=name)


def layers(count=4, width=6):
    mc.manual_seed(0)
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(count)))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("schedule", gpt.SCHEDULES)
def test_every_schedule_gives_the_dense_losses_on_2x2x2(schedule, compiled):
    pipekit.check((2, 2, 2), schedule, compiled=compiled)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"shape": (2, 2, 2), "plan": gpt.SEQUENCE_PLAN, "stage": 2},
        {"shape": (2, 2, 2), "plan": gpt.SEQUENCE_PLAN, "stage": 3, "schedule": "interleaved"},
        {"shape": (2, 3, 1), "plan": None, "stage": 3, "schedule": "zero_bubble"},
        {"shape": (3, 1, 2), "stage": 0, "microbatches": 7},
        {"shape": (4, 2, 1), "stage": 0, "microbatches": 50, "plan": None},
        {"shape": (1, 2, 2), "stage": 3},
        {"shape": (1, 2, 1), "schedule": "interleaved"},
        {"shape": (2, 1, 1), "microbatches": 1},
    ],
    ids=lambda options: " ".join(str(v) for k, v in options.items() if k != "plan"),
)
def test_it_composes_with_the_other_ways_to_shard(options, compiled):
    pipekit.check(compiled=compiled, **options)


@pytest.mark.parametrize("schedule", [s if s == "gpipe" else swept(s) for s in gpt.SCHEDULES])
def test_xla_gives_the_dense_losses(schedule):
    shape = (2, 2, 2) if schedule == "1f1b" else (2, 1, 1)
    with mc.default_device(XLA):
        pipekit.check(shape, schedule, compiled=schedule != "gpipe")


@pytest.mark.parametrize("schedule", gpt.SCHEDULES)
@pytest.mark.parametrize("region", ["each block", "all blocks"])
def test_recompute_may_lie_within_a_stage_or_span_a_cut(schedule, region):
    model, *rest = pipekit.build((2, 1, 2), schedule)
    for module in model.blocks if region == "each block" else [model.blocks]:
        module.forward = functools.partial(mc.recompute, module.forward)
    np.testing.assert_allclose(pipekit.train(model, *rest), pipekit.dense_losses(), rtol=2e-5)


def test_a_checkpoint_resumes_under_another_cut(tmp_path):
    model, optimizer, pipe, batches = pipekit.build((2, 2, 1), "interleaved", stage=3)
    losses = pipekit.train(model, optimizer, pipe, batches[:2])
    dist.save_state_dict({"model": model, "optimizer": optimizer}, tmp_path / "run")
    model, optimizer, pipe, batches = pipekit.build((3, 1, 2), "zero_bubble", microbatches=4)
    dist.load_state_dict({"model": model, "optimizer": optimizer}, tmp_path / "run")
    losses += [float(gpt.take_step(model, optimizer, *batch, pipe)) for batch in batches[2:]]
    np.testing.assert_allclose(losses, pipekit.dense_losses(), rtol=2e-5)


def test_parameters_lie_on_their_stages_and_a_tied_one_on_its_first():
    model, *_ = pipekit.build((2, 1, 2), "interleaved")
    ranks = {name: p.process_mesh.process_ids for name, p in model.named_parameters()}
    assert model.head.weight is model.tokens.weight
    names = "tokens", "blocks.0.norm1", "blocks.0.up", "blocks.1.attention.q", "blocks.1.up", "norm"
    assert [ranks[f"{name}.weight"][0] for name in names] == [0, 0, 2, 0, 2, 2]


def test_only_activations_their_gradients_and_once_a_tied_weight_cross_a_cut():
    model, _, pipe, batches = pipekit.build((2, 1, 1), plan=None, stage=0)
    for _ in range(2):
        with mc.trace() as t:
            pipe.step(functools.partial(gpt.loss_of, model), *batches[0])
        row, table = 4 * 7 * 16, 4 * 37 * 16
        moved = collections.Counter((c.kind, c.nbytes) for c in t.collectives)
        assert moved == {("send_recv", n): k for n, k in {3 * row: 2, 2 * row: 4, table: 2}.items()}


def test_data_parallel_gradients_are_summed_once_a_stage_however_many_micro_batches():
    def reductions(microbatches):
        model, _, pipe, batches = pipekit.build((2, 2, 1), plan=None, microbatches=microbatches)
        with mc.trace() as t:
            pipe.step(functools.partial(gpt.loss_of, model), *batches[0])
        return trainkit.counts(t)["reduce_scatter", "dp"]

    assert reductions(1) == reductions(3) == 2


class Skipping(nn.Module):
    """Has a skip over a stage, a number from the first, a write in place and a late parameter."""

    def __init__(self):
        super().__init__()
        mc.manual_seed(0)
        self.a, self.b, self.c = (nn.Linear(6, 6) for _ in range(3))
        self.gain = nn.Linear(6, 6)

    def forward(self, x):
        first = mc.tanh(self.a(x)) * self.gain.bias
        penalty, h = (first * first).mean(), first * 1
        h += self.b(first)
        return (self.c(h) * first.T.T).sum() / x.shape[0] + 0.5 * penalty


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "zero_bubble"])
def test_anything_may_cross_any_number_of_cuts(schedule):
    model, dense = Skipping(), Skipping()
    pipe = dist.pipeline(model, line(3), ["b", "c"], microbatches=4, schedule=schedule)
    x, dense_x = (mc.asarray(values(9, 6), requires_grad=True) for _ in range(2))
    for _ in range(2):
        want = dense(dense_x)
        want.backward()
        assert pipe.step(model, x).item() == pytest.approx(want.item(), rel=1e-5)
    assert_same_grads(model, dense)
    np.testing.assert_allclose(x.grad.numpy(), dense_x.grad.numpy(), rtol=1e-4, atol=1e-6)


def test_the_model_still_runs_outside_a_step():
    model, _, pipe, batches = pipekit.build((2, 2, 2), stage=0)
    dense, _, _, plain = pipekit.build()
    losses = [gpt.loss_of(m.eval(), *batch[0]) for m, batch in ((model, batches), (dense, plain))]
    for loss in losses:
        loss.backward()
    assert_same_grads(model, dense)
    with mc.no_grad():
        alone = pipe.step(functools.partial(gpt.loss_of, model), *batches[0])
    assert [losses[0].item(), alone.item()] == pytest.approx([losses[1].item()] * 2, rel=1e-5)
    assert_same_grads(model, dense)


def test_a_hook_sees_the_whole_gradient_once():
    model, seen = layers(), []
    pipe = dist.pipeline(model, line(2), ["2"], microbatches=3)
    model[0].bias.register_hook(lambda grad: seen.append(grad.numpy()))
    pipe.step(lambda x: model(x).mean(), values(7, 6))
    np.testing.assert_array_equal(seen, [model[0].bias.grad.numpy()])


@pytest.mark.parametrize(("schedule", "grows"), [("gpipe", True), ("1f1b", False)])
def test_only_gpipe_holds_more_activations_for_more_micro_batches(schedule, grows):
    def peak(microbatches):
        model = nn.Sequential(
            nn.Linear(2, 64), *(nn.Sequential(nn.Tanh(), nn.Linear(64, 64)) for _ in "1234")
        )
        pipe = dist.pipeline(model, line(2), ["3"], microbatches=microbatches, schedule=schedule)
        x = mc.asarray(values(256 * microbatches, 2))
        mc.sync()
        before = mc.memory_stats()["live_bytes"]
        mc.reset_peak_memory()
        pipe.step(lambda x: model(x).mean(), x)
        return mc.memory_stats()["peak_bytes"] - before

    ratio = peak(16) / peak(4)
    assert ratio > 3 if grows else ratio < 1.05


def test_a_trace_lists_and_draws_the_schedule(tmp_path):
    model = layers()
    pipe = dist.pipeline(model, line(2), ["2"], microbatches=3)
    with mc.trace() as t:
        pipe.step(lambda x: model(x).mean(), values(6, 6))
    last = [(a.kind[0], a.microbatch) for a in t.schedule if a.position == 1]
    assert last == [("f", 0), ("b", 0), ("f", 1), ("b", 1), ("f", 2), ("b", 2)]
    assert t.summary().splitlines()[-2:] == [
        "position 0: F0 F1 .  .  B0 -  F2 B1 -  .  B2 -",
        "position 1: .  F0 B0 -  F1 B1 -  F2 B2 -",
    ]
    t.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event.get("cat") == "schedule" for event in events) == 12


@pytest.mark.parametrize(
    ("split_at", "options", "error", "words"),
    [
        (["9"], {}, ValueError, '"9", but the model has no module'),
        (["2", "1"], {"schedule": "interleaved"}, ValueError, '"1" after "2"'),
        (["2", "2"], {}, ValueError, '"2" twice'),
        (["1", "2"], {}, ValueError, "3 stages, but the mesh dim has 2"),
        (["1", "2"], {"schedule": "interleaved"}, ValueError, "multiple of the 2"),
        (["2"], {"schedule": "fast"}, ValueError, "schedule must be one of"),
        (["2"], {"mesh_dim": "dp"}, ValueError, "dp"),
        (["2"], {"microbatches": 0}, ValueError, "between 1 and 4096"),
        ("2", {}, TypeError, "a list of names"),
    ],
)
def test_a_bad_cut_is_refused_and_changes_nothing(split_at, options, error, words):
    model = layers()
    with pytest.raises(error, match=words):
        dist.pipeline(model, line(2), split_at, **options)
    assert not any(p.is_dist() for p in model.parameters())
    assert not any(module._pre_hooks for module in model.modules())


def test_a_model_is_cut_once_and_before_its_optimizer_is_sharded():
    model, *_ = pipekit.build((2, 1, 1), stage=0)
    with pytest.raises(ValueError, match="on another stage already"):
        dist.pipeline(model, pipekit.grid(2, 1, 1), ["norm"])
    model, mesh = layers(), pipekit.grid(2, 2, 1)
    optimizer = dist.shard_optimizer(
        mc.optim.SGD(model.parameters()), dist.ShardingStage1("dp", mesh)
    )
    with pytest.raises(ValueError, match="before shard_optimizer"):
        dist.pipeline(model, mesh, ["2"])
    assert optimizer.param_groups[0]["params"][0].process_mesh == mesh


def test_the_same_cut_may_have_another_schedule():
    model, optimizer, _, batches = pipekit.build((2, 2, 1), stage=3)
    cuts = gpt.cuts_for(trainkit.CONFIG, 2)
    pipe = dist.pipeline(model, pipekit.grid(2, 2, 1), cuts, microbatches=2, schedule="gpipe")
    losses = pipekit.train(model, optimizer, pipe, batches)
    np.testing.assert_allclose(losses, pipekit.dense_losses(), rtol=2e-5)


def test_a_cut_that_the_function_skips_or_passes_out_of_order_is_named():
    model = layers()
    pipe = dist.pipeline(model, line(3), ["1", "3"], microbatches=2)
    with pytest.raises(ValueError, match='"3", but loss_fn never called'):
        pipe.step(lambda x: model[1](x).sum(), values(4, 6))
    with pytest.raises(ValueError, match='"3" after "1", but loss_fn calls it first'):
        pipe.step(lambda x: model[1](model[3](x)).sum(), values(4, 6))


@pytest.mark.parametrize(
    ("loss_fn", "batch", "words"),
    [
        (lambda model, x: model(x), [values(4, 6)], "one floating-point number"),
        (lambda model, x: model(x).sum().item(), [values(4, 6)], "must be a tensor"),
        (lambda model, x: model(x).sum().detach(), [values(4, 6)], "does not require a gradient"),
        (lambda model, x, y: model(x).sum(), [values(4, 6), values(3)], "4 and 3 rows"),
        (lambda model, x: model(x).sum(), [values(0, 6)], "one or more rows"),
        (lambda model: model, [], "one or more rows"),
    ],
)
def test_a_bad_step_is_refused(loss_fn, batch, words):
    model = layers()
    pipe = dist.pipeline(model, line(2), ["2"], microbatches=2)
    with pytest.raises(mc.Error, match=words):
        pipe.step(functools.partial(loss_fn, model), *batch)
    assert not grads(model)


@pytest.mark.parametrize("schedule", gpt.SCHEDULES)
@pytest.mark.parametrize("cause", ["exception", "bad id", "hook"])
def test_an_error_in_one_micro_batch_leaves_the_gradients_as_they_were(schedule, cause):
    model, _, pipe, batches = pipekit.build((2, 2, 1), schedule, plan=None)
    ids, targets = (each.numpy().copy() for each in batches[0])
    pipe.step(functools.partial(gpt.loss_of, model), ids, targets)
    before, calls, threads = grads(model), [], threading.active_count()

    def loss_fn(ids, targets):
        calls.append(len(ids))
        is_last, loss = len(calls) == 4, gpt.loss_of(model, ids, targets)
        if is_last and cause == "hook":
            loss.register_hook(lambda _: 1 / 0)
        return loss if not is_last or cause != "exception" else 1 / 0

    ids[6, 0] += 99 * (cause == "bad id")
    with pytest.raises(IndexError if cause == "bad id" else ZeroDivisionError):
        pipe.step(loss_fn, ids, targets)
    assert threading.active_count() == threads
    np.testing.assert_equal(grads(model), before)
    assert np.isfinite(pipe.step(functools.partial(gpt.loss_of, model), *batches[1]).item())


def test_a_step_frees_what_it_held():
    model = layers(width=64)
    pipe = dist.pipeline(model, line(2), ["2"], microbatches=4, schedule="zero_bubble")
    x, live = mc.asarray(values(256, 64)), []
    for _ in range(3):
        pipe.step(lambda x: F.dropout(model(x)).mean(), x)
        mc.sync()
        live.append(mc.memory_stats()["live_bytes"])
    assert live[0] == live[2]


def test_a_copy_of_the_model_is_no_part_of_the_pipeline():
    model = layers()
    pipe = dist.pipeline(model, line(2), ["2"], microbatches=2)
    teacher = copy.deepcopy(model).requires_grad_(False)
    loss = pipe.step(lambda x: F.mse_loss(teacher(x), model(x)), values(4, 6))
    assert loss.item() == 0


def test_experts_run_in_a_pipeline_but_their_balancing_loss_is_refused():
    mc.manual_seed(0)
    dense, mesh = nn.Sequential(nn.MoE(6, 8, 5, 2), nn.MoE(6, 8, 5, 2)), pipekit.grid(2, 2, 1)
    model, x = copy.deepcopy(dense), values(7, 3, 6)
    dist.parallelize(model, mesh, {"?": dist.ExpertParallel()}, "dp")
    pipe = dist.pipeline(model, mesh, ["1"], microbatches=3, schedule="zero_bubble")
    placed = dist.shard_tensor(x, mesh, {"dp": dist.Shard(0)})
    with mc.trace() as t:
        pipe.step(lambda x: (model(x) * 100).mean(), placed)
    (dense(x) * 100).mean().backward()
    assert_same_grads(model, dense)
    assert "all_to_all" in {each.kind for each in t.collectives}
    with pytest.raises(ValueError, match="mixes the rows"):
        pipe.step(lambda x: model(x).mean() + F.load_balancing_loss([model[0].gate(x)]), placed)


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_sharded_sequence_runs_in_a_pipeline(ranks):
    model, optimizer, pipe, _ = pipekit.build((2, ranks, 1), plan=None, stage=0)
    cut = functools.partial(
        dist.shard_tensor, mesh=pipekit.grid(2, ranks, 1), placements={"dp": dist.Shard(1)}
    )
    losses = pipekit.train(model, optimizer, pipe, [map(cut, each) for each in pipekit.batches()])
    np.testing.assert_allclose(losses, pipekit.dense_losses(), rtol=2e-5)
