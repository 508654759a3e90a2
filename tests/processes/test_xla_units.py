"""Ranks on four of XLA's CPU devices, as they would be on four GPUs, and in several processes."""

import json

import numpy as np
import pytest

import meshcast as mc
from mpikit import ROOT, run_script
from trainkit import LAYOUTS, build, counts, dense_losses, train

FOUR = {"MESHCAST_DEVICE": "xla_cpu", "MESHCAST_DEVICE_COUNT": "4", "timeout": 900}
TRAINING = f"""
    import json
    sys.path.insert(0, {str(ROOT / "examples")!r})
    from trainkit import LAYOUTS, build, counts, gpt, train
    step = mc.compile(gpt.take_step, train=True, strict=True) if {{compiled}} else gpt.take_step
    model, optimizer, batches = build(**LAYOUTS[{{name!r}}])
    with mc.trace() as trace:
        losses = train(model, optimizer, batches[:-1], step)
        programs = mc._go.count_programs()
        losses += train(model, optimizer, batches[-1:], step)
    assert programs == mc._go.count_programs()
    say(json.dumps([losses, sorted(counts(trace).items())]))
"""


@pytest.mark.parametrize(
    ("name", "compiled", "processes", "ranks"),
    [("2x2", False, 0, 1), ("2x2 sequence stage3", True, 0, 1), ("2x2 stage1", False, 2, 2)],
)
def test_training_has_the_losses_and_collectives_of_the_cpu(
    tmp_path, name, compiled, processes, ranks
):
    source = TRAINING.format(name=name, compiled=compiled)
    (line,) = set(run_script(tmp_path, source, processes, ranks, **FOUR).succeeded())
    losses, collectives = json.loads(line)
    np.testing.assert_allclose(losses, dense_losses(), rtol=1e-4)
    run = build(**LAYOUTS[name])
    with mc.trace() as trace:
        train(*run)
    assert collectives == json.loads(json.dumps(sorted(counts(trace).items())))


def test_each_device_holds_its_shards_and_its_own_replicas(tmp_path):
    source = """
        mesh, live = ProcessMesh([0, 1, 2, 3]), lambda: mc.memory_stats()["device_live_bytes"]
        data = np.ones((64, 1024), np.float32)
        shards = dist.shard_tensor(data, mesh, [Shard(0)])
        say("a", live() / data.nbytes, mc.memory_stats()["device_peak_bytes"] / data.nbytes <= 3)
        replicas = dist.reshard(shards, mesh, [Replicate()])
        say("b", live() / data.nbytes)
        del replicas
        shards = dist.reshard(shards, ProcessMesh([2, 3]), [Shard(1)]) * 2
        say("c", live() / data.nbytes, (shards.numpy() == 2).all())
    """
    assert run_script(tmp_path, source, 0, **FOUR).succeeded() == [
        "a 1.0 True",
        "b 5.0",
        "c 1.0 True",
    ]


def test_a_fault_or_a_lack_of_room_on_one_device_leaves_all_usable(tmp_path):
    source = """
        mesh = ProcessMesh([0, 1, 2, 3])
        table = mc.nn.Embedding(4, 70)
        optimizer, before = mc.optim.SGD(table.parameters(), lr=1), table.weight.numpy()
        for last in 4, 3:
            optimizer.zero_grad()
            table(dist.shard_tensor([0, 1, 2, last], mesh, [Shard(0)])).sum().backward()
            try:
                optimizer.step()
            except IndexError:
                say("index", (table.weight.numpy() == before).all())
        row = dist.shard_tensor(mc.ones((1, 500_000)), mesh, [Shard(0)])
        large = row[:, None] * row[:, :, None]
        try:
            large.sum().item()
        except MemoryError:
            del large
            say("room", row.sum().item(), np.allclose(table.weight.numpy(), before - 1))
    """
    lines = run_script(tmp_path, source, 0, **FOUR).succeeded()
    assert lines == ["index True", "room 500000.0 True"]


def test_a_bucket_of_gradients_travels_while_backward_goes_on(tmp_path):
    source = """
        import time
        mesh = ProcessMesh([0, 1], ["dp"])
        model = mc.nn.Sequential(mc.nn.Linear(64, 64), mc.nn.Linear(64, 64))
        optimizer = mc.optim.SGD(model.parameters(), lr=1)
        dist.shard_optimizer(optimizer, dist.ShardingStage1("dp", mesh, bucket_mb=0.001))
        hidden = model[0](dist.shard_tensor(mc.ones((2, 64)), mesh, [Shard(0)]))
        loss = model[1](hidden).sum()
        # Process 1 starts only once process 0 is past the last layer's buckets.
        hidden.register_hook(lambda grad: open("past", "w").close())
        while me and not os.path.exists("past"):
            time.sleep(0.01)
        loss.backward()
        say(set(model[1].bias.grad.tolist()), model[1].bias.grad.device)
    """
    lines = run_script(tmp_path, source, MESHCAST_DEVICE="xla_cpu").succeeded()
    assert lines == ["{2.0} xla_cpu"] * 2


def test_dense_tensors_that_differ_only_by_rounding_raise_no_alarm(tmp_path):
    source = """
        x = dist.shard_tensor(np.ones(2**18, np.float32), ProcessMesh([0, 1]), [Shard(0)])
        a, b = mc.asarray(np.random.default_rng(0).standard_normal((2, 2**18), np.float32))
        product = a * b
        if me == 0:
            # Only the other process can now fuse the product with the sum.
            mc.sync()
        dense = product + a
        del product
        say((x * dense).sum().item(), dense.numpy().view(np.uint32).sum())
        say((x * (a + 0 if me else a)).sum().item())
        (x * (a + me)).sum().item()
    """
    run = run_script(tmp_path, source, MESHCAST_DEVICE="xla_cpu")
    run.failed("made from different data", "script.py:12")
    assert len(run.stdout.splitlines()) == 4


def test_no_other_unit_keeps_an_old_copy_of_borrowed_memory(tmp_path):
    script = f"""
        sys.path.insert(0, {str(ROOT / "tests" / "python")!r})
        from test_xla_exchange import XLA, Foreign, borrowed, values
        w = dist.shard_tensor(mc.ones((4, 300)), dist.ProcessMesh([0, 1]), [dist.Shard(0)])
        x, overwrite = borrowed(values(300))
        for seed in 1, 2:
            overwrite(values(300, seed=seed))
            y = w.to_device(XLA) * x
            overwrite(values(300))
            far = mc.from_dlpack(Foreign(y.local_shards()[1]), device=XLA)
            say(y.tolist() == far.tolist() * 2 == [values(300, seed=seed).tolist()] * 4)
    """
    assert run_script(tmp_path, script, 0, MESHCAST_DEVICE_COUNT="2").succeeded() == ["True"] * 2


def test_processes_agree_on_lengths_writes_and_errors(tmp_path):
    source = """
        data, counts = np.array([3.0, 0, 1, 3, 0]), np.array([1, 0, 2, 0, 1])
        for ranks in [0, 1], [1]:
            place = lambda a: dist.shard_tensor(mc.asarray(a), ProcessMesh(ranks), [Shard(0)])
            x = place(data)
            assert x[x > 0].tolist() == [3, 1, 3]
            assert [y.tolist() for y in mc.unique_counts(x)] == [[0, 1, 3], [2, 1, 2]]
            assert mc.repeat(x, place(counts)).tolist() == [3, 1, 1, 0]
            assert (place(counts) ** place(counts)).tolist() == [1, 1, 4, 1, 1]
            x[np.array([4, 0, 4])] = mc.asarray([5.0, 6, 7])
            assert x.tolist() == [6, 0, 1, 3, 7]
            try:
                mc.repeat(x, place(counts - 1))
            except ValueError as error:
                say("must not be negative" in str(error), x.device)
    """
    assert (
        run_script(tmp_path, source, MESHCAST_DEVICE="xla_cpu").succeeded() == ["True xla_cpu"] * 4
    )


@pytest.mark.parametrize("checks", ["0", "1"])
def test_recompute_does_not_mind_a_collective_whose_input_rounds_differently(tmp_path, checks):
    source = """
        data = np.random.default_rng(0).standard_normal((2, 2**18), np.float32)
        w = dist.shard_tensor(data, ProcessMesh([0, 1]), [Shard(0)], True)
        scale, passes = mc.asarray(2.0), []

        def block(x):
            product = x * x
            if not passes:
                mc.sync()
            passes.append(1)
            total = (product + x).sum(axis=0) * scale
            del product
            return dist.reshard(total, x.process_mesh, [Replicate()]).exp()

        mc.recompute(block, w).sum().backward()
        say(len(passes))
        y = mc.recompute(block, w)
        scale = mc.asarray(3.0)
        y.sum().backward()
    """
    run = run_script(tmp_path, source, MESHCAST_DEVICE="xla_cpu", MESHCAST_CHECKS=checks)
    run.failed("gave another result")
    assert run.stdout.split() == ["2", "2"]


def test_a_fault_of_one_process_reaches_the_other_past_a_dense_operand(tmp_path):
    source = """
        mesh, table = ProcessMesh([0, 1]), mc.ones((4, 70))
        for last in 4, 3:
            try:
                rows = F.embedding(dist.shard_tensor([0, last], mesh, [Shard(0)]), table)
                say((rows * (table[0] + last)).sum().item())
            except IndexError:
                say("index")
    """
    lines = run_script(tmp_path, source, MESHCAST_DEVICE="xla_cpu").succeeded()
    assert sorted(lines) == ["560.0", "560.0", "index", "index"]


def test_a_fault_that_a_sync_finds_in_one_process_reaches_the_other(tmp_path):
    source = """
        mesh, table = ProcessMesh([0, 1]), mc.arange(4.0)[:, None]
        for ids in [0, 4], [1, 1], [2, 2]:
            try:
                rows = F.embedding(dist.shard_tensor(ids, mesh, [Shard(0)]), table)
                mc.sync()
                say(rows.mean().item())
            except IndexError:
                say("index")
    """
    run = run_script(tmp_path, source, MESHCAST_DEVICE="xla_cpu", MESHCAST_CHECKS="0")
    assert sorted(run.succeeded()) == sorted(["index", "1.0", "2.0"] * 2)
