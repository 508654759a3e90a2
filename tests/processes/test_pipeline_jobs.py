"""Pipelines whose stages are in different processes."""

import pytest

from mpikit import ROOT, run_script
from pykit import swept

KITS = f"sys.path.append({str(ROOT / 'examples')!r}); import pipekit, train_gpt as gpt\n"


def run(folder, source, processes=2, ranks=1, **options):
    lines = [line.removeprefix(8 * " ") for line in source.splitlines()]
    return run_script(folder, KITS + "\n".join(lines), processes, ranks, **options).succeeded()


@pytest.mark.parametrize(("processes", "ranks"), [swept(8, 1), (2, 4), (4, 2)])
def test_every_schedule_gives_the_dense_losses_on_2x2x2(tmp_path, processes, ranks):
    source = """
        for schedule in gpt.SCHEDULES:
            for compiled in False, True:
                pipekit.check((2, 2, 2), schedule, compiled=compiled)
        say("equal")
    """
    assert run(tmp_path, source, processes, ranks, timeout=300) == ["equal"] * processes


def test_it_composes_with_stage_3_and_with_unequal_stages(tmp_path):
    source = """
        for compiled in False, True:
            pipekit.check((2, 2, 1), "interleaved", stage=3, compiled=compiled)
            pipekit.check((2, 1, 2), "zero_bubble", gpt.SEQUENCE_PLAN, 2, compiled=compiled)
            pipekit.check((4, 1, 1), microbatches=7, compiled=compiled)
            pipekit.check((3, 1, 1), "gpipe", compiled=compiled)
        say("equal")
    """
    assert run(tmp_path, source, 4) == ["equal"] * 4


def test_xla_gives_the_dense_losses(tmp_path):
    source = """
        with mc.default_device("xla_cpu"):
            pipekit.check((2, 1, 1), "zero_bubble", plan=None, microbatches=2, compiled=True)
        say("equal")
    """
    assert run(tmp_path, source) == ["equal"] * 2


def test_a_checkpoint_resumes_under_another_cut(tmp_path):
    source = """
        model, optimizer, pipe, batches = pipekit.build((2, 1, 1), "interleaved")
        losses = pipekit.train(model, optimizer, pipe, batches[:2])
        dist.save_state_dict({"model": model, "optimizer": optimizer}, "run")
        model, optimizer, pipe, batches = pipekit.build((3, 1, 1))
        dist.load_state_dict({"model": model, "optimizer": optimizer}, "run")
        losses += [float(gpt.take_step(model, optimizer, *batch, pipe)) for batch in batches[2:]]
        np.testing.assert_allclose(losses, pipekit.dense_losses(), rtol=2e-5)
        say("equal")
    """
    assert run(tmp_path, source, 3) == ["equal"] * 3


def test_only_activations_and_their_gradients_cross_and_all_have_the_loss(tmp_path):
    source = """
        model = mc.nn.Sequential(*(mc.nn.Linear(4, 4) for _ in "123"))
        loss_fn, x = lambda x: (model(x) ** 2).mean() / 2, np.ones((10, 4), np.float32)
        dense = loss_fn(x).item()
        pipe = dist.pipeline(model, ProcessMesh([0, 1, 2], ["pp"]), ["1", "2"], microbatches=5)
        with mc.trace() as trace:
            loss = pipe.step(loss_fn, x)
        np.testing.assert_allclose(loss.item(), dense, rtol=1e-5)
        say([each.nbytes for each in trace.collectives])
    """
    assert run(tmp_path, source, 3) == [str([2 * 4 * 4] * (2 * 2 * 5))] * 3


@pytest.mark.parametrize("failing", [0, 2])
def test_an_error_in_one_process_ends_the_step_in_all_with_the_gradients_as_they_were(
    tmp_path, failing
):
    source = f"""
        for schedule in gpt.SCHEDULES:
            positions = 2 if schedule == "interleaved" else 3
            model, _, pipe, batches = pipekit.build((positions, 1, 1), schedule)
            whole = lambda ids, targets: gpt.loss_of(model, ids, targets)
            grads = lambda: [p.grad.numpy() for p in model.parameters()]
            mc.manual_seed(1)
            first, before = pipe.step(whole, *batches[0]).item(), grads()
            for cause in "forward", "backward", "bad id", "bad target":
                calls = []
                def loss_fn(ids, targets):
                    calls.append(ids)
                    fails, loss = len(calls) == 4 and me == {failing}, whole(ids, targets)
                    loss.register_hook(lambda _: 1 / 0 if fails and cause == "backward" else None)
                    return 1 / 0 if fails and cause == "forward" else loss
                ids, targets = (each.numpy().copy() for each in batches[0])
                ids[6, 0] += 99 * (cause == "bad id")
                targets[0, 0] += 999 * (cause == "bad target")
                try:
                    pipe.step(loss_fn, ids, targets)
                except (mc.Error, ZeroDivisionError):
                    say("raised")
                np.testing.assert_equal(grads(), before)
            mc.manual_seed(1)
            assert pipe.step(whole, *batches[0]).item() == first
            for now, once in zip(grads(), before):
                np.testing.assert_allclose(now, 2 * once, rtol=1e-5, atol=1e-7)
    """
    assert run(tmp_path, source, 3) == ["raised"] * 3 * 4 * 4


def test_a_function_may_read_and_keep_numbers_of_any_stage(tmp_path):
    source = """
        mc.manual_seed(0)
        model = mc.nn.Sequential(mc.nn.Linear(4, 4), mc.nn.Linear(4, 4))
        x = np.arange(24, dtype=np.float32).reshape(6, 4)
        want = [[f(part).mean().item() for f in (model[0], model)] for part in (x[:3], x[3:])]
        pipe = dist.pipeline(model, ProcessMesh([0, 1], ["pp"]), ["1"], microbatches=2, exact=False)
        seen = []
        def loss_fn(x):
            hidden = model[0](x)
            read, loss = hidden.mean().item(), model[1](hidden).mean()
            seen.append((read, loss.detach()))
            return loss
        pipe.step(loss_fn, x)
        np.testing.assert_allclose([[read, kept.item()] for read, kept in seen], want, rtol=1e-5)
        say("equal")
    """
    assert run(tmp_path, source) == ["equal"] * 2
