"""Damaged checkpoints, states that do not fit, kills and full disks."""

import concurrent.futures
import contextlib
import json
import os
import pickle
import random
import shutil
import subprocess
import sys
import time
import types
from pathlib import Path

import numpy as np
import pytest

import checkpointkit as kit
import meshcast as mc
from checkpointkit import INDEX, assert_same, rank_files
from isolated import allow_only, isolated
from meshcast import dist, nn
from pykit import S1, on_line, refused, values

ENVIRONMENT = {**os.environ, "PYTHONPATH": str(Path(mc.__file__).parents[1])}


def make_state(seed):
    mc.manual_seed(seed)
    model = nn.Linear(3, 4)
    optimizer = mc.optim.Adam(model.parameters(), lr=seed / 8)
    model(mc.randn((2, 3))).sum().backward()
    optimizer.step()
    state = {"model": model, "optimizer": optimizer, "step": seed, "generator": mc.Generator(seed)}
    return state | {"x": on_line(values(6, 4, seed=seed), S1), "array": values(3, seed=seed)}


def fingerprint(state):
    tensors = [*state["model"].parameters(), state["x"], state["array"]]
    tensors += [t for moments in state["optimizer"].state.values() for t in moments.values()]
    return [t.tolist() for t in tensors], state["step"], state["optimizer"].param_groups[0]["lr"]


@pytest.fixture
def folder(tmp_path):
    dist.save_state_dict(make_state(1), tmp_path / "mi año" / "último paso")
    return tmp_path / "mi año" / "último paso"


def assert_refused(folder, *words, **changes):
    """Expects the load to fail, and the state and both generators to stay as they were."""
    state = make_state(2) | changes
    before = fingerprint(state)
    mc.manual_seed(3)
    with refused(mc.CheckpointError, "load_state_dict", *words):
        dist.load_state_dict(state, folder)
    assert fingerprint(state) == before
    for generator, seed in (None, 3), (state["generator"], 2):
        want = mc.rand((2,), generator=mc.Generator(seed))
        assert mc.rand((2,), generator=generator).tolist() == want.tolist()


def assert_loads(folder):
    state = make_state(2)
    dist.load_state_dict(state, folder)
    assert fingerprint(state) == fingerprint(make_state(1))


def test_every_flipped_byte_is_noticed(tmp_path):
    state = {"x": on_line(values(3, 2)), "step": 7}
    dist.save_state_dict(state, tmp_path)
    for path in tmp_path.iterdir():
        for offset in range(path.stat().st_size):
            kit.flip(path, offset)
            with refused(mc.CheckpointError, "load_state_dict", path.name):
                dist.load_state_dict(state, tmp_path)
            kit.flip(path, offset)


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"
DAMAGE = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-5]),
    "missing": Path.unlink,
    "damaged": lambda path: kit.flip(path, -2),
    "Git LFS": lambda path: path.write_bytes(LFS),
    "pickle": lambda path: path.write_bytes(pickle.dumps({"weights": [1.0]})),
    "not an ordinary file": lambda path: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_file_is_named_with_the_cause(folder, cause):
    for path in rank_files(folder)[-1], folder / INDEX:
        DAMAGE[cause](path)
        assert_refused(folder, path.name, cause)


def test_other_things_than_checkpoints_are_named(tmp_path):
    mc.save({"x": values(2)}, tmp_path)
    (tmp_path / "model.bin").write_bytes(pickle.dumps({"weights": [1.0]}))
    assert_refused(tmp_path, "model folder")
    assert_refused(tmp_path / "model.safetensors", "single safetensors file")
    assert_refused(tmp_path / "model.bin", "model.bin", "pickle")
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    assert_refused(tmp_path, "pytorch_model.bin", "pickle")


def test_a_first_run_is_told_from_a_damaged_checkpoint(tmp_path):
    def is_first_run():
        with pytest.raises(mc.CheckpointError, match="missing") as caught:
            dist.load_state_dict({}, folder)
        return isinstance(caught.value, FileNotFoundError)

    folder = tmp_path / "run"
    assert is_first_run()
    folder.mkdir()
    (folder / "log.txt").touch()
    assert is_first_run()
    dist.save_state_dict({"x": on_line(values(4))}, folder)
    lost = rank_files(folder)[0]
    for path in lost, folder / INDEX:
        path.unlink()
        assert not is_first_run()
    # With its journal, this is what a first save leaves if it is killed.
    (folder / f".meshcast-{lost.stem[-16:]}.saving").touch()
    assert is_first_run()


def test_an_index_that_lies_is_refused_even_with_a_good_checksum(folder):
    def chunk(index):
        return index["tensors"]["x"]["chunks"][1]

    text, inside = (folder / INDEX).read_text(), rank_files(folder)[1]
    shutil.copy(inside, folder.parent)
    for edit, words in [
        (lambda i: i.update(version=2, files=[]), [INDEX, "version 2", "upgrade"]),
        (lambda i: chunk(i).update(corner=[0, 1]), ['"x"', "overlap"]),
        (lambda i: chunk(i).update(corner=[0, 3]), ['"x"', "does not fit"]),
        (lambda i: chunk(i).update(checksums=""), ['"x"', "checksum"]),
        (lambda i: chunk(i).update(entry="other"), [inside.name, '"other"', "missing"]),
        (lambda i: i["tensors"]["x"].update(shape=[2**40, 4]), ['"x"', "miss a part"]),
        (lambda i: i["tensors"].pop("x"), ['state["x"]', "missing"]),
    ]:
        edit(index := json.loads(text))
        kit.write_index(folder, index)
        assert_refused(folder, *words)
    for outside in f"../{inside.name}", str(folder.parent / inside.name):
        kit.write_index(folder, json.loads(text.replace(inside.name, outside)))
        assert_refused(folder, INDEX, outside, "outside")
    dist.save_state_dict(make_state(1), folder)
    assert (folder.parent / inside.name).exists()
    assert_loads(folder)


def test_an_index_may_be_saved_again_by_an_editor(folder):
    text = json.dumps(kit.read_index(folder), indent="\t", sort_keys=True).replace("\n", "\r\n")
    (folder / INDEX).write_bytes(text.encode("utf-8-sig"))
    assert_loads(folder)


def test_a_state_that_does_not_fit_is_refused(folder):
    assert_refused(folder, 'state["x"]', "(4, 6)", "(6, 4)", x=mc.zeros((4, 6)))
    assert_refused(folder, 'state["x"]', "float64", "float32", x=mc.asarray(np.zeros((6, 4))))
    assert_refused(folder, 'state["epoch"]', "missing", epoch=0)
    assert_refused(folder, 'state["step"]', "tensor", "int", step=mc.zeros(()))
    assert_refused(folder, 'state["model"]["bias"]', "missing", model=nn.Linear(3, 4, bias=False))
    for state, word in ({"model": {}}, "weight"), ({"x": None}, "tensor"):
        with refused(mc.CheckpointError, "load_state_dict", word):
            dist.load_state_dict(state, folder)


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_tie_takes_the_last_of_different_values_and_warns(tmp_path, ranks):
    other = values(3) + np.float32([0, 0, 1])
    dist.save_state_dict({"a": values(3), "b": values(3), "c": other}, tmp_path)
    tied = dist.shard_tensor(mc.zeros((3,)), kit.line(ranks), [dist.Shard(0)])
    # The tests turn a warning into an error.
    with pytest.raises(UserWarning):
        dist.load_state_dict({"a": tied, "c": tied}, tmp_path)
    assert tied.tolist() == [0, 0, 0]
    with pytest.warns(UserWarning, match='"a".*"c".*different values'):
        dist.load_state_dict({"a": tied, "c": tied}, tmp_path)
    assert_same({"a": tied}, {"a": other})
    dist.load_state_dict({"a": tied, "b": tied}, tmp_path)
    assert_same({"a": tied}, {"a": values(3)})


def test_an_array_in_two_places_is_a_tie(tmp_path):
    dist.save_state_dict({"pair": [np.full(2, 1), np.full(2, 2)]}, tmp_path)
    with pytest.warns(UserWarning, match=r'"pair"\]\[0\].*"pair"\]\[1\]'):
        dist.load_state_dict({"pair": [mine := np.full(2, 0)] * 2}, tmp_path)
    assert mine.tolist() == [2, 2]


def test_a_generator_in_two_places_takes_only_equal_values(tmp_path):
    make = mc.Generator
    dist.save_state_dict({"equal": [make(1), make(1)], "unequal": [make(1), make(2)]}, tmp_path)
    with refused(mc.CheckpointError, "load_state_dict", '["unequal"][1]', "different values"):
        dist.load_state_dict({"unequal": [make(0)] * 2}, tmp_path)
    dist.load_state_dict({"equal": [mine := make(0)] * 2}, tmp_path)
    assert mc.rand((2,), generator=mine).tolist() == mc.rand((2,), generator=make(1)).tolist()


@isolated
def test_a_state_that_expands_without_end_is_refused_at_once():
    allow_only(1 << 30)
    doubled, named, circle = [0], {"a": 0}, []
    for _ in range(40):
        doubled, named = [doubled, doubled], {"a": named, "b": (named,)}
    circle += [circle] * 1000
    holder = types.SimpleNamespace(state_dict=lambda: {"x": doubled}, load_state_dict=print)
    for value in doubled, named, circle, holder, [bytes(2**20)] * 2**20, [[0] * 5000] * 5000:
        for call in dist.save_state_dict, dist.load_state_dict:
            with refused(TypeError, call.__name__, "state"):
                call({"value": value}, os.devnull)


def test_a_parameter_never_takes_the_options_of_another_group(tmp_path):
    def state(order):
        model = nn.Linear(2, 2)
        groups = [{"params": [model.weight], "weight_decay": 0.5}, {"params": [model.bias]}]
        return {"model": model, "optimizer": mc.optim.AdamW(groups[::order])}

    dist.save_state_dict(state(1), tmp_path)
    with refused(mc.CheckpointError, "load_state_dict", '"model.bias"', "group 0", "group 1"):
        dist.load_state_dict(state(-1), tmp_path)


class Cursor:
    """Takes its new position before it looks at it."""

    def __init__(self, position):
        self.position = position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state_dict):
        self.position = state_dict["position"]
        if self.position < 0:
            raise ValueError("before the start")


def test_an_object_that_refuses_its_state_undoes_the_whole_load(tmp_path):
    dist.save_state_dict(make_state(1) | {"cursor": Cursor(-1)}, tmp_path)
    assert_refused(tmp_path, "before the start", cursor=(cursor := Cursor(5)))
    assert cursor.position == 5


def test_saving_removes_only_its_own_files(folder):
    lookalike = rank_files(folder)[0].name.replace("00000", "00009", 1)
    others = {"notes.txt", "index.json", "rank-00000.safetensors", lookalike}
    for name in others:
        (folder / name).write_text("mine")
    dist.save_state_dict({"x": mc.ones((2,))}, folder)
    assert set(os.listdir(folder)) == {INDEX, *kit.read_index(folder)["files"], *others}
    with refused(OSError, "save_state_dict", "notes.txt", "a folder is needed"):
        dist.save_state_dict({}, folder / "notes.txt")
    assert all((folder / name).read_text() == "mine" for name in others)


# Each generation's values all equal its number, and generations differ in their number of files.
SAVER = """
import sys, meshcast as mc
from meshcast import dist
def save(generation):
    mesh = dist.ProcessMesh(list(range(1 + generation % 3)))
    x = dist.shard_tensor(mc.full((2**17,), generation), mesh, [dist.Shard(0)])
    dist.save_state_dict({"x": x, "generation": generation}, sys.argv[1])
"""


def whole_generation(folder):
    state = {"x": mc.full((2**17,), -1), "generation": None}
    dist.load_state_dict(state, folder)
    assert (state["x"].numpy() == state["generation"]).all()
    return state["generation"]


@contextlib.contextmanager
def saver(folder, source):
    command = [sys.executable, "-c", SAVER + source, folder]
    with subprocess.Popen(command, env=ENVIRONMENT, stdin=-1, stdout=-1, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.sweep
def test_a_kill_at_50_points_leaves_the_old_checkpoint_or_the_new(tmp_path):
    forever = """
import itertools, time
first, start = int(input()), time.monotonic()
for generation in itertools.count(first):
    save(generation)
    print(generation, (time.monotonic() - start) / (generation - first + 1), flush=True)
"""
    points, interrupted = random.Random(0), 0
    with contextlib.ExitStack() as stack:
        # One process starts up while the one before it runs.
        following = stack.enter_context(saver(tmp_path, forever))
        for point in range(50):
            process, following = following, stack.enter_context(saver(tmp_path, forever))
            print(1000 * point, file=process.stdin, flush=True)
            lines = [process.stdout.readline(), process.stdout.readline()]
            time.sleep(points.random() * float(lines[-1].split()[1]))
            process.kill()
            # A line that the kill cut short does not count.
            lines += [line for line in process.stdout if line.endswith("\n")]
            finished = int(lines[-1].split()[0])
            assert whole_generation(tmp_path) in (finished, finished + 1)
            interrupted += any(tmp_path.glob(".*.saving"))
    assert interrupted >= 10
    dist.save_state_dict({"x": mc.ones((2,))}, tmp_path)
    assert len(os.listdir(tmp_path)) == 2


def test_a_write_that_runs_out_of_room_keeps_the_old_files(tmp_path):
    # The limits stop the journal, a header, the data, the index and a single file in turn.
    source = """
import os, resource
save(1)
mc.save({"x": mc.ones((2,))}, sys.argv[1] + "/single")
before = sorted(os.listdir(sys.argv[1]))
for limit, write in [
    (10, lambda: save(2)),
    (300, lambda: dist.save_state_dict({i: mc.ones((1,)) for i in range(20)}, sys.argv[1])),
    (300_000, lambda: save(2)),
    (5000, lambda: dist.save_state_dict({"text": "x" * 9000}, sys.argv[1])),
    (5000, lambda: mc.save({"x": mc.ones((9000,))}, sys.argv[1] + "/single")),
]:
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    try:
        write()
    except OSError as error:
        print(isinstance(error, mc.Error), sorted(os.listdir(sys.argv[1])) == before, error)
"""
    with saver(tmp_path, source) as process:
        lines = process.stdout.read().splitlines()
    for line, file in zip(lines, [".saving", "rank-", "rank-", INDEX, "single"], strict=True):
        assert line.startswith("True True") and file in line and "too large" in line
    assert whole_generation(tmp_path) == 1
    assert mc.load(tmp_path / "single")["x"].tolist() == [1, 1]


def test_saves_and_loads_of_one_folder_may_overlap(tmp_path):
    def save_and_load(generation):
        dist.save_state_dict(
            {"x": mc.full((2**17,), generation), "generation": generation}, tmp_path
        )
        return whole_generation(tmp_path)

    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        assert set(threads.map(save_and_load, range(12))) <= set(range(12))
    assert len(os.listdir(tmp_path)) == 2
