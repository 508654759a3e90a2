"""The example's GPT under a real mpiexec."""

import json
import sys

import numpy as np
import pytest

import meshcast as mc
from mpikit import ROOT, launch, run_script
from trainkit import LAYOUTS, build, counts, dense_losses, train

SCRIPT = f"""
    import json
    sys.path.insert(0, {str(ROOT / "examples")!r})
    from trainkit import LAYOUTS, build, counts, gpt, train
    step = mc.compile(gpt.take_step, train=True, strict=True)
    for name in json.loads(os.environ["NAMES"]):
        run = build(**LAYOUTS[name])
        with mc.trace() as trace:
            losses = train(*run, step if os.environ["COMPILE"] else gpt.take_step)
        say(json.dumps([name, losses, sorted(counts(trace).items())]))
"""


def in_process(name):
    run = build(**LAYOUTS[name])
    with mc.trace() as trace:
        train(*run)
    return json.loads(json.dumps(sorted(counts(trace).items())))


@pytest.mark.parametrize("compiled", ["", "yes"])
@pytest.mark.parametrize(
    ("processes", "ranks", "names"),
    [
        (2, 1, [name for name, layout in LAYOUTS.items() if np.prod(layout["shape"]) == 2]),
        (4, 1, ["2x2", "2x2 sequence stage2", "stage1 on 3"]),
        (2, 2, ["2x2 stage1", "2x2 sequence stage3"]),
    ],
)
def test_every_process_gets_the_dense_losses(tmp_path, processes, ranks, names, compiled):
    check_job(tmp_path, processes, ranks, names, COMPILE=compiled)


def test_processes_train_on_xla(tmp_path):
    check_job(tmp_path, 2, 1, ["stage1"], COMPILE="yes", MESHCAST_DEVICE="xla_cpu")


def check_job(folder, processes, ranks, names, **variables):
    variables["NAMES"] = json.dumps(names)
    lines = run_script(folder, SCRIPT, processes, ranks, **variables).succeeded()
    assert len(lines) == processes * len(names)
    distinct = [json.loads(line) for line in set(lines)]
    assert sorted(name for name, _, _ in distinct) == sorted(names)
    for name, losses, collectives in distinct:
        np.testing.assert_allclose(losses, dense_losses(), rtol=1e-4, err_msg=name)
        assert collectives == in_process(name)


@pytest.mark.parametrize("device", ["cpu", "xla_cpu"])
def test_a_step_that_fails_for_one_process_changes_nothing_in_any(tmp_path, device):
    source = """
        mesh = ProcessMesh([0, 1], ["tp"])
        table = mc.nn.Embedding(4, 3)
        dist.parallelize(table, mesh, {})
        optimizer = mc.optim.AdamW(table.parameters(), lr=0.1)

        def step(ids):
            optimizer.zero_grad()
            table(ids).sum().backward()
            optimizer.step()

        step = mc.compile(step, train=True, strict=True)
        for last in 9, 2, 2, 9, 2:
            before = table.weight.tolist()
            try:
                step(dist.shard_tensor(mc.asarray([0, last]), mesh, [Shard(0)]))
            except IndexError:
                assert table.weight.tolist() == before
        say(optimizer.state[table.weight]["step"].item(), step.captures)
    """
    assert run_script(tmp_path, source, MESHCAST_DEVICE=device).succeeded() == ["3 1"] * 2


def test_a_step_that_one_process_cannot_capture_runs_eagerly_in_all(tmp_path):
    source = """
        w = dist.shard_tensor(mc.ones((4,)), ProcessMesh([0, 1]), [Shard(0)], True)
        optimizer, dense = mc.optim.SGD([w], lr=1), mc.ones(())

        def step():
            optimizer.zero_grad()
            w.sum().backward()
            optimizer.step()
            if me == 0:
                dense.item()

        fast = mc.compile(step, train=True)
        for _ in range(4):
            fast()
        say(w.tolist(), fast.eager_calls >= 3)
    """
    assert run_script(tmp_path, source).succeeded() == [f"{[-3.0] * 4} True"] * 2


def test_no_process_builds_more_than_its_shards(tmp_path):
    source = """
        with mc.default_device("meta"):
            model = mc.nn.Sequential(*(mc.nn.Linear(768, 768) for _ in range(4)))
        dist.parallelize(model, ProcessMesh([0, 1, 2], ["tp"]), {"*": dist.ColWiseParallel()})
        stats = model.materialize() and mc.memory_stats()
        say(stats["live_bytes"], stats["peak_bytes"] <= 1.3 * stats["live_bytes"])
    """
    assert run_script(tmp_path, source, 3).succeeded() == [f"{4 * 768 * 256 * 4} True"] * 3


def test_the_example_runs_on_its_default_text():
    flags = ["--mesh", "1x2", "--steps", "2", "--batch", "2", "--sample", "3"]
    lines = launch([sys.executable, ROOT / "examples" / "train_gpt.py", *flags]).succeeded()
    assert sum("2/2  loss" in line for line in lines) == 1
