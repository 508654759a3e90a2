"""mc.compile(train=True) against the eager step: values, collectives, state and failures."""

import collections
import functools
import random

import numpy as np
import pytest
import train_gpt as gpt

import meshcast as mc
from meshcast import dist, nn
from meshcast.nn import functional as F
from pykit import LINE, S0, S1, values
from trainkit import CONFIG, LAYOUTS, build, dense_losses, snapshot, train

X, Y = values(6, 4), values(6, 3, seed=1)


def compiled(step):
    return mc.compile(step, train=True, strict=True)


def small(make_optimizer=mc.optim.AdamW):
    mc.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Dropout(0.25), nn.Linear(8, 3))
    return model, make_optimizer(model.parameters(), lr=0.05)


def fit(model, optimizer, x, y):
    optimizer.zero_grad()
    loss = F.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    return loss


def both_ways(story, *, captures=1, strict=True):
    """Runs story(wrap) eagerly and compiled, and expects the same return. Gives the Compiled."""
    made = []

    def wrap(step):
        made.append(mc.compile(step, train=True, strict=strict))
        return made[-1]

    want = story(lambda step: step), mc.rand((3,)).tolist()
    np.testing.assert_equal((story(wrap), mc.rand((3,)).tolist()), want)
    assert sum(each.captures for each in made) == captures
    return made[-1]


def fitting(step=fit, between=lambda index, model, optimizer: None, **options):
    def story(wrap):
        (model, optimizer), run, losses = small(**options), wrap(step), []
        for index in range(5):
            losses.append(run(model, optimizer, mc.asarray(X + index), mc.asarray(Y)).item())
            between(index, model, optimizer)
        return losses, snapshot(model, optimizer)

    return story


def collectives(trace):
    return collections.Counter((c.kind, c.mesh_dim, c.nbytes) for c in trace.collectives)


@pytest.mark.parametrize("layout", [None, *LAYOUTS])
def test_every_layout_has_the_eager_losses_state_and_collectives(layout):
    step, seen = compiled(gpt.take_step), []
    for run in gpt.take_step, step:
        model, optimizer, batches = build(**LAYOUTS.get(layout, {}))
        losses = train(model, optimizer, batches[:-1], run)
        with mc.trace() as trace:
            losses += train(model, optimizer, batches[-1:], run)
        np.testing.assert_allclose(losses, dense_losses(), rtol=1e-4)
        seen.append((snapshot(model, optimizer), collectives(trace)))
    np.testing.assert_equal(*seen)
    assert (step.captures, step.eager_calls) == (1, 0)


@pytest.mark.parametrize("layout", [None, "2x2 sequence stage3"])
def test_recompute_draws_the_same_dropout(layout):
    model, optimizer, batches = build(**LAYOUTS.get(layout, {}))
    for block in model.blocks:
        block.forward = functools.partial(mc.recompute, block.forward)
    step = compiled(gpt.take_step)
    np.testing.assert_allclose(train(model, optimizer, batches, step), dense_losses(), rtol=1e-4)
    assert step.captures == 1


def test_compiled_and_eager_steps_mix():
    model, optimizer, batches = build(**LAYOUTS["2x2 stage1"])
    step, losses = compiled(gpt.take_step), []
    for index, batch in enumerate(batches):
        losses += train(model, optimizer, [batch], gpt.take_step if index % 3 == 0 else step)
    np.testing.assert_allclose(losses, dense_losses(), rtol=1e-4)
    assert step.captures == 1


def test_a_loaded_checkpoint_needs_no_new_capture(tmp_path):
    model, optimizer, batches = build(**LAYOUTS["stage2"])
    step, state = compiled(gpt.take_step), {"model": model, "optimizer": optimizer}
    train(model, optimizer, batches[:5], step)
    dist.save_state_dict(state, tmp_path)
    train(model, optimizer, batches[5:9], step)
    dist.load_state_dict(state, tmp_path)
    losses = train(model, optimizer, batches[5:], step)
    np.testing.assert_allclose(losses, dense_losses()[5:], rtol=1e-4)
    assert step.captures == 1


@pytest.mark.parametrize(
    "make", [mc.optim.AdamW, mc.optim.SGD, functools.partial(mc.optim.SGD, momentum=0.9)]
)
def test_options_and_weights_are_read_at_each_call(make):
    def between(index, model, optimizer):
        optimizer.param_groups[0]["lr"] *= 0.5
        with mc.no_grad():
            model[0].weight.mul_(0.9)

    both_ways(fitting(between=between, make_optimizer=make))


def test_a_schedule_advances_inside_the_step():
    def story(wrap):
        model, optimizer = small()
        schedule = mc.optim.WarmupCosineLR(optimizer, 2, 6)

        @wrap
        def step(x, y):
            loss = fit(model, optimizer, x, y)
            schedule.step()
            return loss

        losses = [step(mc.asarray(X), mc.asarray(Y)).item() for _ in range(7)]
        return losses, schedule.state_dict(), optimizer.param_groups[0]["lr"]

    both_ways(story)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_gradients_accumulate_across_calls(stage):
    def story(wrap):
        model, optimizer, batches = build((2, 1), stage=stage)

        @wrap
        def accumulate(ids, targets):
            with optimizer.no_sync():
                F.cross_entropy(model(ids), targets).backward()

        @wrap
        def finish(ids, targets):
            F.cross_entropy(model(ids), targets).backward()
            optimizer.step()
            optimizer.zero_grad()

        for index, batch in enumerate(batches[:12]):
            (finish if index % 4 == 3 else accumulate)(*batch)
        return snapshot(model, optimizer)

    # The first of a round finds no gradients, and the others do.
    both_ways(story, captures=3)


def test_a_custom_op_runs_its_kernel_at_each_replay():
    calls = []

    @mc.custom_op("cube", signature="bh->bh", split="bh")
    def cube(x):
        calls.append(x.shape)
        return x.numpy() ** 3

    cube.register_backward(lambda grad, x: 3 * grad * x * x)

    def step(model, optimizer, x, y):
        return fit(lambda x: cube(model(dist.shard_tensor(x, LINE, [S0]))), optimizer, x, y)

    both_ways(fitting(step))
    assert calls == [(3, 3)] * 20


def test_a_tensor_that_the_step_writes_is_written_at_each_call():
    def story(wrap):
        (model, optimizer), total = small(), mc.zeros(())

        @wrap
        def step(x, y):
            total.add_(fit(model, optimizer, x, y).detach())

        for _ in range(4):
            step(mc.asarray(X), mc.asarray(Y))
        return total.item()

    both_ways(story)


def test_a_replay_leaves_earlier_reads_as_they_were():
    (model, optimizer), step = small(), compiled(fit)
    step(model, optimizer, mc.asarray(X), mc.asarray(Y))
    held = [model[0].weight.detach(), model[0].weight.grad, np.asarray(model[3].weight.detach())]
    before = [np.array(each) for each in held]
    step(model, optimizer, mc.asarray(X), mc.asarray(Y))
    np.testing.assert_equal([np.array(each) for each in held], before)


def _freeze(model):
    model[0].weight.requires_grad = False


SCALE = 1.0


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.eval(),
        lambda model: setattr(model[2], "p", 0.5),
        lambda model: model[0].register_forward_hook(lambda _, args, result: 2 * result),
        lambda model: model[0].weight.register_hook(lambda grad: -grad),
        lambda model: globals().update(SCALE=3.0),
        _freeze,
    ],
)
def test_a_change_that_the_step_depends_on_captures_again(change):
    def step(model, optimizer, x, y):
        return fit(model, optimizer, x * SCALE, y)

    def between(index, model, _):
        if index == 1:
            change(model)
        if index == 4:
            globals().update(SCALE=1.0)

    both_ways(fitting(step, between), captures=2)


def _reads(model, optimizer, x, y):
    return fit(model, optimizer, x * float(x.sum() > 10), y)


def _draws_in_python(model, optimizer, x, y):
    return fit(model, optimizer, x * random.random(), y)


def _selects(model, optimizer, x, y):
    return fit(model, optimizer, x[x[:, 0] > 0], y[x[:, 0] > 0])


def _sets_the_rate(model, optimizer, x, y):
    optimizer.param_groups[0]["lr"] *= 0.5
    return fit(model, optimizer, x, y)


@pytest.mark.parametrize("step", [_reads, _draws_in_python, _selects, _sets_the_rate])
def test_what_cannot_be_replayed_runs_eagerly_or_raises_and_changes_nothing(step):
    def story(wrap):
        random.seed(0)
        return fitting(step)(wrap)

    run = both_ways(story, captures=0, strict=False)
    assert run.explain().startswith("ran eagerly, because ")
    model, optimizer = small()
    before = snapshot(model, optimizer)
    with pytest.raises(RuntimeError, match="cannot be captured, because "):
        compiled(step)(model, optimizer, mc.asarray(X), mc.asarray(Y))
    np.testing.assert_equal(snapshot(model, optimizer), before)


def test_a_write_to_python_state_warns_or_raises():
    seen = []

    def step(*args):
        seen.append(1)
        return fit(*args)

    with pytest.warns(RuntimeWarning, match="changes Python state"):
        both_ways(fitting(step), strict=False)
    assert len(seen) == 5 + 1
    with pytest.raises(RuntimeError, match="changes Python state"):
        fitting(step)(compiled)


@pytest.mark.parametrize("good_steps", [0, 2])
@pytest.mark.parametrize("layout", [None, "2x2 stage1", "2x2 sequence stage3"])
def test_a_failed_step_changes_nothing(layout, good_steps):
    model, optimizer, batches = build(**LAYOUTS.get(layout, {}))
    step = compiled(gpt.take_step)
    losses = train(model, optimizer, batches[:good_steps], step)
    before = snapshot(model, optimizer, grads=False)
    ids, targets = batches[good_steps]
    with pytest.raises(IndexError, match="cross_entropy"):
        step(model, optimizer, ids, abs(targets) + CONFIG.vocabulary)
    np.testing.assert_equal(snapshot(model, optimizer, grads=False), before)
    losses += train(model, optimizer, batches[good_steps:], step)
    np.testing.assert_allclose(losses, dense_losses(), rtol=1e-4)


@pytest.mark.parametrize("good_steps", [0, 2])
def test_a_failure_after_the_update_undoes_it_and_the_draws(good_steps):
    def step(model, optimizer, x, y, index):
        fit(model, optimizer, x, y)
        return mc.take(model[0].bias.detach(), index)

    (model, optimizer), run, batch = small(), compiled(step), (mc.asarray(X), mc.asarray(Y))
    for _ in range(good_steps):
        run(model, optimizer, *batch, mc.asarray([0]))
    before = snapshot(model, optimizer, grads=False)
    mc.manual_seed(5)
    with pytest.raises(IndexError):
        run(model, optimizer, *batch, mc.asarray([99]))
    drawn = mc.rand((2,)).tolist()
    np.testing.assert_equal(snapshot(model, optimizer, grads=False), before)
    mc.manual_seed(5)
    assert mc.rand((2,)).tolist() == drawn


def test_an_integer_power_that_fails_after_the_update_changes_nothing():
    def step(model, optimizer, exponent):
        fit(model, optimizer, mc.asarray(X), mc.asarray(Y))
        return model[0].bias.detach().astype(mc.int64) ** exponent

    (model, optimizer), run = small(), compiled(step)
    run(model, optimizer, mc.asarray([1]))
    before = snapshot(model, optimizer, grads=False)
    with pytest.raises(ValueError, match="pow"):
        run(model, optimizer, mc.asarray([-1]))
    np.testing.assert_equal(snapshot(model, optimizer, grads=False), before)


def test_a_failed_eager_update_changes_nothing():
    model = nn.Module()
    model.first, model.last = (nn.Parameter(mc.asarray(X)) for _ in range(2))
    optimizer = mc.optim.AdamW([{"params": [model.first]}, {"params": [model.last]}], lr=0.1)
    (model.first * model.last).sum().backward()
    optimizer.step()
    before = snapshot(model, optimizer)
    optimizer.param_groups[1]["eps"] = -1.0
    with pytest.raises(ValueError, match="eps"):
        optimizer.step()
    optimizer.param_groups[1]["eps"] = 1e-8
    np.testing.assert_equal(snapshot(model, optimizer), before)


def head_story(wrap, shape, placement, flat, targets, options):
    mc.manual_seed(0)
    body, head = nn.Linear(5, 9), nn.Linear(9, 700, bias=False)
    x, ids = (
        mc.randn((*shape, 5)),
        mc.asarray(targets(np.arange(np.prod(shape)) % 700).reshape(shape)),
    )
    if placement:
        x, ids = (dist.shard_tensor(t, LINE, [placement]) for t in (x, ids))

    def step(x, ids, scale):
        body.zero_grad()
        head.zero_grad()
        logits = head(body(x))
        if flat:
            logits, ids = logits.reshape((-1, 700)), ids.reshape((-1,))
        loss = F.cross_entropy(logits, ids, **options)
        (loss * scale * (mc.arange(loss.size).reshape(loss.shape) + 1)).sum().backward()
        return loss

    run = wrap(step)
    run(x, ids, mc.ones(()))
    with mc.trace() as trace:
        loss = run(x + 1, ids, mc.full((), -3.0))
    grads = body.weight.grad, head.weight.grad
    return run, [t.numpy() for t in (loss, *grads)], collectives(trace)


def _some_ignored(ids):
    return np.where(ids % 3 == 0, -100, ids)


@pytest.mark.parametrize(
    ("shape", "placement", "flat", "targets", "options", "fused"),
    [
        ((3, 531), None, False, _some_ignored, {}, True),
        ((3, 531), None, True, _some_ignored, {"reduction": "sum", "label_smoothing": 0.2}, True),
        ((3, 531), S0, False, _some_ignored, {"weight": mc.arange(700) / 700 + 1}, True),
        ((3, 531), S1, False, _some_ignored, {}, True),
        ((1, 1600), S0, False, _some_ignored, {}, True),
        ((4, 401), S0, True, _some_ignored, {}, True),
        ((3, 531), None, False, lambda ids: 0 * ids - 100, {}, True),
        ((3, 531), S0, True, _some_ignored, {}, True),
        ((3, 531), None, False, _some_ignored, {"reduction": "none"}, False),
    ],
)
def test_a_large_head_is_fused_with_its_loss(shape, placement, flat, targets, options, fused):
    case = shape, placement, flat, targets, options
    (_, want, moved), (run, got, moves) = (
        head_story(lambda f: f, *case),
        head_story(compiled, *case),
    )
    assert ("head_sums" in run.op_counts()) == fused
    if shape == (1, 1600):
        # A rank that has no row must be told the loss's gradient.
        moved["all_gather", "x", 16] += 1
    elif (shape, placement, flat) == ((3, 531), S0, True):
        # The inputs change ranks, where the logits did.
        moved["all_to_all", "x", 265 * 9 * 4] = moved.pop(("all_to_all", "x", 265 * 700 * 4))
    assert moves == moved
    for ours, eager in zip(got, want, strict=True):
        np.testing.assert_allclose(ours, eager, atol=1e-5 * np.nan_to_num(abs(eager)).max())
