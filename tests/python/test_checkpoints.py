"""What a checkpoint brings back, on which layouts, and from which files."""

import collections
import contextlib
import itertools
import math
import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import train_gpt as gpt
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

import checkpointkit as kit
import meshcast as mc
from checkpointkit import RUNS, Run, assert_same, line, rank_files
from meshcast import dist, nn
from pykit import GRID, GRID_LAYOUTS, OTHER, S0, S1, P, R, kinds, on_line, refused, values

ROOT = Path(__file__).resolve().parents[2]


@pytest.mark.parametrize("saved_on", RUNS)
def test_a_run_resumes_on_every_layout(tmp_path, saved_on):
    first = Run(saved_on)
    first.train(3)
    dist.save_state_dict(first.state, tmp_path)
    want, next_losses = first.values(), first.train(2)
    assert len(rank_files(tmp_path)) == math.prod(RUNS[saved_on].get("shape", ()))
    assert_same(mc.load(tmp_path), want)
    stored = kit.assemble(tmp_path)
    assert_same(stored, {name: want[name] for name in want if name != "model.head.weight"})
    for loaded_on in RUNS:
        second = Run(loaded_on)
        layouts = [p.placements for p in second.state["model"].parameters()]
        with mc.trace() as t:
            dist.load_state_dict(second.state, tmp_path)
        assert kinds(t) == []
        assert [p.placements for p in second.state["model"].parameters()] == layouts
        assert_same(second.values(), want)
        tolerance = 0 if loaded_on == saved_on else 1e-5
        np.testing.assert_allclose(second.train(2), next_losses, rtol=tolerance, atol=0)


@pytest.mark.parametrize("shape", [(), (0, 3), (1, 5), (7, 5, 2), (601, 523)], ids=str)
def test_any_layout_loads_on_any_other(tmp_path, shape):
    data = np.asarray(values(*shape))
    places = [(GRID, layout) for layout in GRID_LAYOUTS] + [(line(3), [S1]), (OTHER, [S0])]
    places = [place for place in places if shape or not {S0, S1} & set(place[1])]
    state = {i: dist.shard_tensor(data, *place) for i, place in enumerate(places)}
    dist.save_state_dict(state | {len(places): mc.asarray(data)}, tmp_path)
    assert sum(path.stat().st_size for path in rank_files(tmp_path)) < 19 * data.nbytes + 20_000
    for place in [*places[:: 1 if data.size < 100 else 3], None]:
        zeros = mc.zeros(shape)
        into = {
            i: dist.shard_tensor(zeros, *place) if place else zeros.clone()
            for i in range(len(places) + 1)
        }
        dist.load_state_dict(into, tmp_path)
        assert_same(into, dict.fromkeys(into, data))
        assert all(t.placements == (place and place[1]) for t in into.values())


def test_pending_sums_are_reduced_and_nothing_else_moves(tmp_path):
    a, b = values(4, 6), values(6, 4, seed=1)
    product = on_line(a, S1) @ on_line(b, S0)
    assert product.placements == [P]
    with mc.trace() as t:
        dist.save_state_dict({"sum": product, "a": on_line(a).T, "b": on_line(b) + 1}, tmp_path)
    assert kinds(t) == ["all_reduce"]
    assert_same(kit.assemble(tmp_path), {"sum": product.numpy(), "a": a.T, "b": b + 1})


def test_every_dtype_comes_back(tmp_path):
    dtypes = {value for value in vars(mc).values() if isinstance(value, mc.DType)}
    state = {str(d): on_line(mc.asarray(np.arange(9) % 5).astype(d)) for d in dtypes}
    dist.save_state_dict(state, tmp_path)
    into = {str(d): mc.zeros((9,), dtype=d) for d in dtypes}
    dist.load_state_dict(into, tmp_path)
    assert len(into) == 13
    assert all(into[name].tolist() == state[name].tolist() for name in state)


def uneven_optimizer(ranks, **settings):
    """No axis of these parameters divides evenly, so the last rank holds little or nothing."""
    parameters = [nn.Parameter(mc.asarray(values(5, 5, 5, 5, 5, 5, seed=i))) for i in range(3)]
    optimizer = mc.optim.Adam(parameters)
    stage = dist.ShardingStage1("dp", line(ranks), **settings)
    return parameters, dist.shard_optimizer(optimizer, stage) if ranks > 1 else optimizer


@pytest.mark.parametrize(("ranks", "balanced"), [*itertools.product([2, 3, 4], [True, False])])
def test_balanced_files_are_even_and_unbalanced_ones_move_nothing(tmp_path, ranks, balanced):
    parameters, optimizer = uneven_optimizer(ranks, balanced_save_load=balanced)
    sum((p * p).sum() for p in parameters).backward()
    optimizer.step()
    for state in optimizer, optimizer.state_dict():
        with mc.trace() as t:
            dist.save_state_dict({"optimizer": state}, tmp_path)
        sizes = [path.stat().st_size for path in rank_files(tmp_path)]
        assert (max(sizes) <= 1.1 * min(sizes)) == balanced
        assert set(kinds(t)) == ({"send_recv"} if balanced else set())
        assert sum(c.nbytes for c in t.collectives) < sum(sizes) / 3
    for others, fusion in (1, True), (2, False), (5, True):
        _, fresh = uneven_optimizer(others, tensor_fusion=fusion, bucket_mb=0.01)
        dist.load_state_dict({"optimizer": fresh}, tmp_path)
        for index, moments in optimizer.state_dict()["state"].items():
            assert_same(fresh.state_dict()["state"][index], moments)


def test_optimizer_state_follows_its_parameter_into_another_order(tmp_path):
    model, twin = (nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)) for _ in range(2))
    optimizer = mc.optim.Adam(model.parameters(), lr=0.25)
    model(mc.asarray(values(2, 3))).sum().backward()
    optimizer.step()
    dist.save_state_dict({"optimizer": optimizer, "model": model}, tmp_path)
    backwards = mc.optim.Adam(list(twin.parameters())[::-1])
    dist.load_state_dict({"optimizer": backwards, "model": twin}, tmp_path)
    assert backwards.param_groups[0]["lr"] == 0.25
    for mine, theirs in zip(twin.parameters(), model.parameters(), strict=True):
        assert_same(backwards.state[mine], optimizer.state[theirs])


@pytest.mark.parametrize("layout", RUNS)
def test_a_run_that_went_on_rolls_back(tmp_path, layout):
    run = Run(layout)
    run.train(2)
    dist.save_state_dict(run.state, tmp_path)
    losses = run.train(2)
    dist.load_state_dict(run.state, tmp_path)
    assert run.train(2) == losses


def test_only_what_is_asked_for_is_read(tmp_path):
    dist.save_state_dict({"large": on_line(values(2**20)), "small": on_line(values(8))}, tmp_path)
    state, before = {"small": mc.zeros((8,))}, kit.bytes_read()
    dist.load_state_dict(state, tmp_path)
    assert kit.bytes_read() - before < 20_000
    assert_same(state, {"small": values(8)})


def test_saving_streams_and_loading_frees_the_old_values(tmp_path):
    x = on_line(mc.ones((4096, 4096)), S1)
    state = {"x": x, "t": x.T}
    mc.sync()
    live = mc.memory_stats()["live_bytes"]
    mc.reset_peak_memory()
    dist.save_state_dict(state, tmp_path)
    assert mc.memory_stats()["peak_bytes"] - live <= mc.get_num_threads() * 2**20 + kit.staged(x)
    del state["t"]
    dist.load_state_dict(state, tmp_path)
    assert mc.memory_stats()["live_bytes"] <= live


def exactly(value):
    if isinstance(value, dict):
        return dict, [(exactly(key), exactly(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [exactly(item) for item in value]
    return type(value), repr(value)


SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**200), 2**200),
    st.floats(),
    st.text(),
    st.binary(),
    st.floats(width=32).map(np.float32),
    st.integers(0, 2**64 - 1).map(np.uint64),
    st.booleans().map(np.bool_),
)
PLAIN = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(st.text() | st.integers(), inner)
    ),
)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(PLAIN)
def test_plain_values_keep_their_types(tmp_path_factory, value):
    folder, odd = (
        tmp_path_factory.mktemp("plain"),
        [math.nan, -0.0, 2**53 + 1, "\0", {1: 1, "1": 2}],
    )
    dist.save_state_dict({"value": value, "odd": odd}, folder)
    state = {"value": None, "odd": []}
    dist.load_state_dict(state, folder)
    assert exactly(state) == exactly({"value": value, "odd": odd})


def test_keys_never_collide(tmp_path):
    def state(make):
        count = itertools.count()
        flat = ["a.b", "a/b", "a.b#2", "__metadata__", "", 0, "0", "a.b[0:2]"]
        return {key: make(next(count)) for key in flat} | {"a": {"b": make(next(count))}}

    dist.save_state_dict(state(lambda i: on_line(np.full(4, i))), tmp_path)
    into = state(lambda _: mc.asarray(np.full(4, -1)))
    dist.load_state_dict(into, tmp_path)
    into["a"] = into["a"]["b"]
    assert [t.tolist() for t in into.values()] == [[i] * 4 for i in range(9)]
    assert sorted(t.tolist()[0] for t in mc.load(tmp_path).values()) == list(range(9))


def test_containers_and_arrays_are_filled_in_place(tmp_path):
    pair = collections.namedtuple("pair", "tensor count")
    saved = {"log": [1, 2], "counts": {"a": 2, "b": 3}, "array": values(2, 3), "lists": [[1], [2]]}
    dist.save_state_dict(saved | {"pair": (mc.ones((2,)), 7), "unasked": 1}, tmp_path)
    log, counts, array, x = (
        [],
        collections.Counter(a=5),
        np.zeros((3, 2), "float32"),
        mc.zeros((2,)),
    )
    state = {"log": log, "counts": counts, "array": array.T, "lists": [[]] * 2, "pair": pair(x, 0)}
    dist.load_state_dict(state, tmp_path)
    assert (log, counts, state["lists"]) == ([1, 2], {"a": 2, "b": 3}, [[1], [2]])
    assert (state["pair"].tensor is x, state["pair"].count, x.tolist()) == (True, 7, [1, 1])
    assert "unasked" not in state
    np.testing.assert_array_equal(array.T, values(2, 3))


def test_a_list_of_plain_values_keeps_nothing_of_the_old_one(tmp_path):
    dist.save_state_dict({"log": [{"loss": 1.0}]}, tmp_path)
    state = {"log": [{"loss": 2.0, "stale": 1}, {}]}
    dist.load_state_dict(state, tmp_path)
    assert state == {"log": [{"loss": 1.0}]}


def test_the_default_generator_comes_back_only_on_a_resume(tmp_path):
    own = mc.Generator(2**64 - 1)
    mc.rand((1,), generator=own)
    dist.save_state_dict({"a": mc.ones((1,)), "b": mc.ones((1,)), "own": own, "step": 1}, tmp_path)
    default_next, own_next = mc.rand((4,)).tolist(), mc.rand((4,), generator=own).tolist()
    for keys, choice, restored in [
        ("ab", None, True),
        ("a", None, False),
        ("a", True, True),
        ("ab", False, False),
    ]:
        state = {key: mc.zeros((1,)) for key in keys} | {"own": mc.Generator(0)}
        dist.load_state_dict(state, tmp_path, random_state=choice)
        assert (mc.rand((4,)).tolist() == default_next) == restored
        assert mc.rand((4,), generator=state["own"]).tolist() == own_next


def test_what_cannot_be_saved_is_refused_before_any_write(tmp_path):
    loop = []
    loop.append(loop)
    for state, words in [
        ({"a": [{1}]}, ['state["a"][0]', "set"]),
        ({"a": {1.5: 0}}, ['state["a"]', "keys"]),
        ({"a": loop}, ["holds itself"]),
        ({"a": "\ud800"}, ['state["a"]', "surrogates"]),
        ({"a": np.array(["text"])}, ['state["a"]', "dtype"]),
        (mc.ones((2,)), ["dict"]),
    ]:
        with refused(TypeError, "save_state_dict", *words):
            dist.save_state_dict(state, tmp_path / "new")
    assert os.listdir(tmp_path) == []


def test_the_version_1_fixture_opens():
    folder = ROOT / "checkpoint" / "testdata" / "version-1"
    model = nn.Linear(3, 5)
    optimizer = mc.optim.SGD(model.parameters(), lr=1.0, momentum=0.5)
    wide, half = mc.zeros((2, 35_000), dtype=mc.uint8), mc.zeros((), dtype=mc.bfloat16)
    state = {"model": model, "optimizer": optimizer, "wide": on_line(wide, R), "half": half}
    state |= {"generator": mc.Generator(0), "plain": None}
    dist.load_state_dict(state, folder)
    weight = np.arange(15, dtype="float32").reshape(5, 3)
    assert_same(model.state_dict(), {"weight": weight - 0.5, "bias": np.full(5, -0.5, "float32")})
    assert optimizer.state[model.weight]["momentum_buffer"].tolist() == [[1] * 3] * 5
    assert (optimizer.param_groups[0]["lr"], half.item()) == (0.5, 1.5)
    np.testing.assert_array_equal(state["wide"].numpy().ravel(), np.arange(70_000) % 251)
    plain = [None, True, 2**70, math.nan, "é", b"\0", (np.float32(0.1),), {1: "a", "1": "b"}]
    assert exactly(state["plain"]) == exactly(plain)
    for generator, seed in (None, 11), (state["generator"], 7):
        want = mc.rand((3,), generator=mc.Generator(seed))
        assert mc.rand((3,), generator=generator).tolist() == want.tolist()


def test_the_checksums_are_the_documented_ones(tmp_path):
    dist.save_state_dict({"é": mc.asarray(np.arange(2**14 + 1, dtype="int32")), "n": 1}, tmp_path)
    index, [file] = kit.read_index(tmp_path), rank_files(tmp_path)
    raw = file.read_bytes()
    start = 8 + struct.unpack("<Q", raw[:8])[0]
    assert kit.crc32c(b"123456789") == "e3069283"
    assert index["checksum"] == kit.index_checksum(index)
    assert index["files"][file.name] == {
        "bytes": len(raw),
        "header_checksum": kit.crc32c(raw[:start]),
    }
    [chunk] = index["tensors"]["é"]["chunks"]
    assert chunk["checksums"] == kit.crc32c(raw[start:-4]) + kit.crc32c(raw[-4:])


def test_the_example_resumes_by_itself_on_any_mesh(tmp_path, monkeypatch):
    def losses(mesh, folder, stop_after=None, steps=5):
        def show_progress(done, _steps, loss, _seconds):
            found.append(loss)
            if done == stop_after:
                raise KeyboardInterrupt

        found, flags = [], f"--steps {steps} --batch 2 --sample 1 --save-every 2 --mesh {mesh}"
        monkeypatch.setattr(gpt, "show_progress", show_progress)
        monkeypatch.setattr("sys.argv", ["", *flags.split(), f"--checkpoint={tmp_path / folder}"])
        with contextlib.suppress(KeyboardInterrupt):
            gpt.main()
        return found

    want = losses("2", "unbroken")
    assert losses("2", "same", stop_after=3) == want[:3]
    shutil.copytree(tmp_path / "same", tmp_path / "other")
    assert losses("2", "same") == want[2:]
    np.testing.assert_allclose(losses("1x2", "other"), want[2:], rtol=1e-5)
    assert len(losses("2", "same", steps=6)) == 1
    rank_files(tmp_path / "same")[0].unlink()
    with pytest.raises(SystemExit, match="missing"):
        losses("2", "same")


def python(*arguments):
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "python")}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=100)


def test_the_command_line_inspects_verifies_and_merges(tmp_path):
    def checkpoint(*arguments):
        return python("-m", "meshcast", "checkpoint", *arguments)

    run, folder, merged = Run("2x2"), tmp_path / "run", tmp_path / "merged.safetensors"
    dist.save_state_dict(run.state | {"note": "\x1b[2J"}, folder)
    rows = [row.split(None, 1) for row in checkpoint("inspect", folder).stdout.splitlines()]
    assert ["optimizer.state.model.tokens.weight.exp_avg", "float32 (37, 16)"] in rows
    assert ["note", r'str "\x1b[2J"'] in rows
    assert "every checksum matches" in checkpoint("verify", folder).stdout
    assert checkpoint("merge", folder, merged).returncode == 0
    assert_same(load_file(merged), run.values())
    assert checkpoint("merge", folder, merged, "--key", "model").returncode == 0
    assert_same(load_file(merged), run.state["model"].state_dict())
    damaged = rank_files(folder)[2]
    assert "part of the input" in checkpoint("merge", folder, damaged).stderr
    kit.flip(damaged, -1)
    for failed in checkpoint("verify", folder), checkpoint("merge", folder, merged):
        assert (failed.returncode, damaged.name in failed.stderr) == (1, True)
    assert_same(load_file(merged), run.state["model"].state_dict())


def test_a_merge_never_replaces_the_model_that_it_reads(tmp_path):
    mc.save(want := {"a.x": values(2), "b": values(3)}, tmp_path)
    file = tmp_path / "model.safetensors"
    failed = python("-m", "meshcast", "checkpoint", "merge", file, tmp_path, "--key", "a")
    assert (failed.returncode, "part of the input" in failed.stderr) == (1, True)
    assert_same(load_file(file), want)


def test_a_name_that_the_terminal_cannot_show_is_escaped(tmp_path, monkeypatch):
    mc.save({"año": values(2)}, tmp_path)
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert python("-m", "meshcast", "checkpoint", "inspect", tmp_path).stdout.startswith(r"a\xf1o")
