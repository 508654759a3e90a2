"""Checkpoints, files and pickles of tensors on a device."""

import copy
import json
import pickle
from pathlib import Path

import pytest

import meshcast as mc
from checkpointkit import INDEX, assert_same, flip, line, rank_files
from meshcast import dist, nn
from pykit import GRID, GRID_LAYOUTS, S0, S1, XLA, R, values

ROOT = Path(__file__).resolve().parents[2]


def programs():
    return sum(mc._go.count_programs())


def mixed_state(device, seed=0):
    """Returns tensors of many layouts and shapes, made without any program."""
    state = {
        f"{shape} {layout}": dist.shard_tensor(values(*shape, seed=seed), GRID, layout)
        for shape in [(5, 7), (3, 601), (1, 0), (2, 3, 300)]
        for layout in [[R, R], [S0, R], [R, S1], [S0, S1], [S1, S1], [S0, dist.Shard(-1)]]
    }
    state |= {
        "long": dist.shard_tensor(values(3, 400_001, seed=seed), line(3), [S1]),
        "half": mc.asarray(values(9, 40, seed=seed), mc.bfloat16),
        "flags": mc.asarray(values(700, seed=seed) > 0),
        "number": dist.shard_tensor(values(seed=seed), GRID, [R, R]),
    }
    return {name: t.to_device(device) for name, t in state.items()}


def contents(folder):
    """Returns a checkpoint's files, without the token that makes their names unique."""
    index = json.loads((folder / INDEX).read_text().replace(token(folder), ""))
    return [path.read_bytes() for path in rank_files(folder)], {**index, "checksum": None}


def token(folder):
    return rank_files(folder)[0].stem.split("-")[-1]


def test_the_files_are_those_of_the_cpu_and_need_no_program(tmp_path):
    before = programs()
    for device in "cpu", XLA:
        state = mixed_state(device)
        dist.save_state_dict(state, tmp_path / device)
        mc.save(state, tmp_path / f"{device}.safetensors")
    assert contents(tmp_path / XLA) == contents(tmp_path / "cpu")
    ours, theirs = (tmp_path / f"{device}.safetensors" for device in (XLA, "cpu"))
    assert ours.read_bytes() == theirs.read_bytes()

    other = mixed_state(XLA, seed=1)
    dist.load_state_dict(other, tmp_path / "cpu")
    with mc.default_device(XLA):
        whole = mc.load(theirs)
    assert {t.device for t in [*other.values(), *whole.values()]} == {XLA}
    for loaded in other, whole:
        assert_same(loaded, mixed_state("cpu"))
    assert programs() == before


def test_pending_sums_and_views_are_saved_as_on_the_cpu(tmp_path):
    for device in "cpu", XLA:
        x = mc.asarray(values(6, 300), device=device)
        state = {str(layout): dist.reshard(x, GRID, layout) for layout in GRID_LAYOUTS}
        state |= {"turned": x.T, "reversed": x[::-1, 3::2], "repeated": mc.ones_like(x)}
        dist.save_state_dict(state, tmp_path / device)
        mc.save(state, tmp_path / f"{device}.safetensors")
    assert contents(tmp_path / XLA) == contents(tmp_path / "cpu")
    assert_same(mc.load(tmp_path / f"{XLA}.safetensors"), mc.load(tmp_path / "cpu"))
    blank = {name: t * 0 for name, t in state.items()}
    dist.load_state_dict(blank, tmp_path / "cpu")
    assert_same(blank, state)


def test_each_shard_travels_once_and_by_itself(tmp_path):
    state = {"w": dist.shard_tensor(values(300, 400), GRID, [R, S1]).to_device(XLA)}
    with mc.trace() as t:
        dist.save_state_dict(state, tmp_path)
        mc.save(state, tmp_path / "file")
        dist.load_state_dict(state, tmp_path)
    ways = [("save_state_dict", "cpu"), ("save", "cpu"), ("load_state_dict", XLA)]
    want = [(op, 300 * 200 * 4, target) for op, target in ways for _ in range(2)]
    assert [(copy.op, copy.nbytes, copy.target) for copy in t.transfers] == want


def test_a_failed_load_changes_nothing_on_the_device(tmp_path):
    dist.save_state_dict(mixed_state("cpu", seed=1), tmp_path)
    flip(rank_files(tmp_path)[-1], -1)
    state = mixed_state(XLA)
    held = mc.memory_stats(0)["live_bytes"]
    with pytest.raises(mc.CheckpointError, match="damaged"):
        dist.load_state_dict(state, tmp_path)
    assert mc.memory_stats(0)["live_bytes"] == held
    assert_same(state, mixed_state("cpu"))


def test_a_spoiled_tensor_is_not_saved_over_a_good_one(tmp_path):
    table = mc.asarray(values(4, 300), device=XLA)
    for save, path in (dist.save_state_dict, tmp_path / "folder"), (mc.save, tmp_path / "file"):
        save({"x": table}, path)
        with pytest.raises(IndexError):
            save({"x": nn.functional.embedding(mc.asarray([0, 1, 2, 9]), table)}, path)
        assert_same(mc.load(path), {"x": table})


def test_a_meta_module_is_loaded_straight_onto_the_device(tmp_path):
    def build():
        return dist.parallelize(nn.Sequential(nn.Linear(40, 50)), line(3), plan, mesh_dim=0)

    plan = {"0": dist.ColWiseParallel()}
    source = build()
    dist.save_state_dict(source, tmp_path)
    weights, before = mc.load(tmp_path), programs()
    for load in lambda m: dist.load_state_dict(m, tmp_path), lambda m: m.load_state_dict(weights):
        with mc.default_device("meta"):
            model = build()
        with mc.default_device(XLA):
            load(model)
        assert [(p.device, p.placements) for p in model.parameters()] == [(XLA, [S0])] * 2
        assert_same(model.state_dict(), weights)
    assert programs() == before


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_a_copy_keeps_the_device(duplicate):
    x = nn.Parameter(dist.shard_tensor(values(5, 7), GRID, [S0, S1]).to_device(XLA))
    twin = duplicate(x)
    twin = pickle.loads(twin) if isinstance(twin, bytes) else twin
    assert (type(twin), twin.device, twin.placements) == (nn.Parameter, XLA, [S0, S1])
    assert twin.is_leaf and twin.requires_grad and twin.tolist() == x.tolist()


def test_a_cpu_pickle_stays_on_the_cpu():
    pickled = pickle.dumps(mc.ones(3))
    with mc.default_device(XLA):
        assert pickle.loads(pickled).device == "cpu"
    assert b"restore_on" not in pickled
