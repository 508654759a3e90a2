"""Checkpoints under a real mpiexec, and between Python and Go."""

import json

import numpy as np
import pytest

import meshcast as mc
from checkpointkit import RUNS, Run, assert_same, rank_files
from meshcast import dist, nn
from mpikit import ROOT, launch, run_script

# The layouts that a job of each size runs.
JOBS = {2: ["dense", "2"], 3: ["3"], 4: ["2x2"]}


def run(folder, source, processes=2, **variables):
    start = f"\n        sys.path.insert(0, {str(ROOT / 'examples')!r}); import checkpointkit as kit"
    return run_script(folder, start + source, processes, **variables).succeeded()


def test_a_run_saved_by_any_job_resumes_in_every_other(tmp_path):
    save = """
        import json
        for layout in os.environ["LAYOUTS"].split():
            run = kit.Run(layout)
            run.train(3)
            dist.save_state_dict(run.state, f"job-{layout}")
            np.savez(f"job-{layout}.{me}.npz", **run.values())
            say(json.dumps([f"job-{layout}", run.train(2)]))
    """
    load = """
        import json
        for layout in os.environ["LAYOUTS"].split():
            for saved in os.environ["SAVED"].split():
                run = kit.Run(layout)
                dist.load_state_dict(run.state, saved)
                with np.load(f"{saved}.0.npz") as want:
                    kit.assert_same(run.values(), dict(want))
                say(json.dumps([saved, layout, run.train(2)]))
    """
    alone = Run("2x2")
    alone.train(3)
    dist.save_state_dict(alone.state, tmp_path / "alone")
    np.savez(tmp_path / "alone.0.npz", **alone.values())
    want = {"alone": alone.train(2)}
    for processes, layouts in JOBS.items():
        want |= map(json.loads, run(tmp_path, save, processes, LAYOUTS=" ".join(layouts)))
    assert len(want) == 1 + len(RUNS)
    for processes, layouts in JOBS.items():
        lines = run(tmp_path, load, processes, LAYOUTS=" ".join(layouts), SAVED=" ".join(want))
        assert len(lines) == processes * len(layouts) * len(want)
        for saved, layout, losses in map(json.loads, lines):
            tolerance = 0 if saved == f"job-{layout}" else 1e-5
            np.testing.assert_allclose(losses, want[saved], rtol=tolerance, atol=0)
    for saved, losses in want.items():
        alone = Run("3")
        dist.load_state_dict(alone.state, tmp_path / saved)
        np.testing.assert_allclose(alone.train(2), losses, rtol=1e-5)


def test_no_process_holds_or_reads_much_more_than_its_part(tmp_path):
    source = """
        def make(balanced=True):
            # Three ranks hold 2, 2 and 0 of the 4 rows.
            p = mc.nn.Parameter(mc.ones((4,) * 11))
            stage = dist.ShardingStage1("dp", kit.line(3), balanced_save_load=balanced)
            return p, dist.shard_optimizer(mc.optim.Adam([p]), stage)

        for balanced in False, True:
            p, optimizer = make(balanced)
            (p * mc.randn(p.shape)).sum().backward()
            optimizer.step()
            mc.sync()
            live, whole = mc.memory_stats()["live_bytes"], 2 * 4 * p.size
            mc.reset_peak_memory()
            with mc.trace() as t:
                dist.save_state_dict(optimizer, str(balanced))
            staged = kit.staged(optimizer.state[p]["exp_avg"])
            assert mc.memory_stats()["peak_bytes"] - live <= whole / 4 + staged
            assert any(c.kind == "send_recv" for c in t.collectives) == balanced

            q, fresh = make()
            before = kit.bytes_read()
            dist.load_state_dict(fresh, str(balanced))
            assert kit.bytes_read() - before < (0.51 if me < 2 else 0.01) * whole
            kit.assert_same(fresh.state[q], optimizer.state[p])
        say("done")
    """
    assert run(tmp_path, source, 3) == ["done"] * 3
    sizes = [path.stat().st_size for path in rank_files(tmp_path / "True")]
    assert len(sizes) == 3 and max(sizes) <= 1.1 * min(sizes)


def test_what_goes_wrong_in_one_process_is_raised_in_all(tmp_path):
    source = """
        import pytest, resource
        def state(value):
            x = dist.shard_tensor(mc.full((2**16,), value), kit.line(2), [Shard(0)])
            return {"x": x, "step": value}

        dist.save_state_dict(state(1), "run")
        files = sorted(os.listdir("run"))
        with pytest.raises(mc.DistributedError, match="same in every process"):
            dist.save_state_dict(state(2) | {"step": me}, "run")
        replicas = dist.shard_tensor(mc.full((2**16,), me), kit.line(2), [Replicate()])
        with pytest.raises(mc.DistributedError, match='"x".*made from data'):
            dist.save_state_dict({"x": replicas}, "run")
        with pytest.raises(TypeError, match="set"):
            dist.save_state_dict(state(2) | {"step": {1} if me else 1}, "run")
        with pytest.raises(OSError, match="other"):
            dist.save_state_dict(state(2), f"other{me}")
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        if me == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
        with pytest.raises(OSError, match="rank-00001.*too large"):
            dist.save_state_dict(state(2), "run")
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        dist.barrier()
        assert sorted(os.listdir("run")) == files

        dist.load_state_dict(mine := state(0), "run")
        assert mine["step"] == 1 and (mine["x"].numpy() == 1).all()
        with pytest.raises(FileNotFoundError):
            dist.load_state_dict(mine, "absent")
        for blind in range(2):
            with pytest.raises(mc.CheckpointError, match=f"process {blind} found no") as caught:
                dist.load_state_dict(mine, "absent" if me == blind else "run")
            assert not isinstance(caught.value, FileNotFoundError)
        if me == 0:
            kit.flip(kit.rank_files("run")[1], -1)
        with pytest.raises(mc.CheckpointError, match="rank-00001.*checksum"):
            dist.load_state_dict(mine := state(0), "run")
        assert mine["step"] == 0 and (mine["x"].numpy() == 0).all()

        mc.save({"x": state(3)["x"]}, "file")
        parts = [dist.dtensor_from_local(mc.full((2,), n), kit.line(2), [Shard(0)]) for n in (4, 5)]
        pairs = list(zip("ab", parts))
        with pytest.raises(mc.DistributedError, match='same order.*"a".*"b"'):
            mc.save(dict(pairs[::-1] if me else pairs), "file")
        assert (mc.load("file")["x"].numpy() == 3).all()
        say("done")
    """
    assert run(tmp_path, source) == ["done"] * 2


def test_every_go_process_gets_an_errors_cause(tmp_path, go_build):
    program = go_build("tests/processes/testdata/causes", "build")
    assert launch([program], cwd=tmp_path).succeeded() == ["true true false"] * 2


def test_each_process_gets_its_own_default_generator_back(tmp_path):
    source = """
        mc.manual_seed(10 + me)
        dist.save_state_dict({"step": 1}, "run")
        want = mc.rand((3,)).tolist()
        dist.load_state_dict({"step": 0}, "run")
        say(mc.rand((3,)).tolist() == want)
    """
    assert run(tmp_path, source) == ["True"] * 2
    dist.load_state_dict({"step": 0}, tmp_path / "run")
    assert mc.rand((3,)).tolist() == mc.rand((3,), generator=mc.Generator(10)).tolist()


def python_run(**options):
    """Returns the state of testdata/resume, and a function that takes steps as that does."""
    model = nn.Module()
    model.up, model.down = nn.Linear(4, 6), nn.Linear(6, 1)
    optimizer = mc.optim.AdamW(model.parameters(), **options)
    progress = {"step": 0, "losses": []}

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            loss = mc.square(model.down(mc.tanh(model.up(mc.randn((5, 4)))))).mean()
            loss.backward()
            optimizer.step()
            progress.update(step=progress["step"] + 1, losses=[*progress["losses"], float(loss)])

    return {"model": model, "optimizer": optimizer, "progress": progress}, train


@pytest.mark.parametrize("processes", [0, 2])
def test_go_resumes_pythons_run_and_python_resumes_gos(tmp_path, go_build, processes):
    mc.manual_seed(1)
    unbroken, train = python_run(lr=0.05, betas=(0.8, 0.9), weight_decay=0.2)
    train(2)
    dist.save_state_dict(unbroken, tmp_path)
    train(4)
    program = go_build("tests/processes/testdata/resume", "build")
    assert set(launch([program, tmp_path], processes).succeeded()) == {"4"}
    resumed, train = python_run()
    dist.load_state_dict(resumed, tmp_path)
    stored = mc.load(tmp_path)
    moments = resumed["optimizer"].state[resumed["model"].up.bias]
    assert_same(moments, {key: stored[f"optimizer.state.model.up.bias.{key}"] for key in moments})
    train(2)
    assert resumed["progress"]["step"] == 6
    losses = (state["progress"]["losses"] for state in (resumed, unbroken))
    np.testing.assert_allclose(*losses, rtol=1e-5)
