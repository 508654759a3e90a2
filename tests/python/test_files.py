"""mc.save and mc.load, against the official safetensors package."""

import concurrent.futures
import json
import os
import pickle
import struct
import zipfile

import numpy as np
import pytest
import safetensors
from safetensors.numpy import load_file, save_file

import meshcast as mc
from checkpointkit import assert_same
from meshcast import dist
from pykit import GRID, GRID_LAYOUTS, kinds, refused, values

NUMPY_DTYPES = ["bool", "float16", "float32", "float64"]
NUMPY_DTYPES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def arrays():
    found = {name: (np.arange(15).reshape(3, 5) % 7).astype(name) for name in NUMPY_DTYPES}
    odd = {"scalar": np.array(2.5), "empty": np.zeros((0, 3), "int8"), 'é/"<\n': values(1)}
    return found | odd | {"large": values(700, 1001), "nan": np.array([np.nan, -0.0], "float32")}


def raw_file(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(start, stop, shape, dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


def test_the_official_package_reads_ours_and_we_read_its(tmp_path):
    ours, theirs = tmp_path / "año 1.safetensors", tmp_path / "theirs.safetensors"
    mc.save(arrays(), ours, metadata={"note": "<é>"})
    assert_same(load_file(ours), arrays())
    with safetensors.safe_open(ours, "np") as file:
        assert file.metadata() == {"note": "<é>"}
    save_file(arrays(), theirs, metadata={"a": "b"})
    assert_same(mc.load(theirs), arrays())


def test_bfloat16_keeps_its_bits(tmp_path):
    mc.save({"x": mc.asarray([1.0, -2.5], dtype=mc.bfloat16)}, tmp_path / "f")
    [(_, found)] = safetensors.deserialize((tmp_path / "f").read_bytes())
    assert (found["dtype"], bytes(found["data"])) == ("BF16", b"\x80\x3f\x20\xc0")
    x = mc.load(tmp_path / "f")["x"]
    assert (x.dtype, x.tolist()) == (mc.bfloat16, [1.0, -2.5])


@pytest.mark.parametrize("layout", GRID_LAYOUTS, ids=str)
def test_any_layout_is_saved_as_its_global_value_with_no_gather(tmp_path, layout):
    data = values(601, 523)
    x = dist.shard_tensor(data, GRID, layout)
    views = {"x": x, "t": x.T, "deferred": x + x}
    with mc.trace() as t:
        mc.save(views, tmp_path / "f")
    assert set(kinds(t)) <= {"all_reduce"}
    assert_same(load_file(tmp_path / "f"), {"x": data, "t": data.T, "deferred": data + data})


def test_model_folders_replace_each_other_and_keep_other_files(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    for seed, limit in enumerate([100, 100, None, 200, 10**6]):
        want = {f"w{i}": values(20, seed=seed + i) for i in range(4)}
        mc.save(want, tmp_path, max_shard_bytes=limit)
        assert_same(mc.load(tmp_path), want)
        files = {"model.safetensors"}
        if limit in (100, 200):
            index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
            places = index["weight_map"]
            assert_same({k: load_file(tmp_path / f)[k] for k, f in places.items()}, want)
            assert (index["metadata"]["total_size"], len({*places.values()})) == (320, 400 // limit)
            files = {"model.safetensors.index.json", *places.values()}
        assert set(os.listdir(tmp_path)) == {"config.json", *files}


def test_saves_and_loads_of_one_model_folder_may_overlap(tmp_path):
    def save_and_load(generation):
        mc.save({name: np.full(8, generation) for name in "abc"}, tmp_path, max_shard_bytes=64)
        return len({value for t in mc.load(tmp_path).values() for value in t.tolist()})

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert set(threads.map(save_and_load, range(24))) == {1}
    assert len(os.listdir(tmp_path)) == 4


def test_a_model_index_may_be_edited_and_linked_but_not_point_outside(tmp_path):
    folder = tmp_path / "snapshot"
    folder.mkdir()
    save_file({"w": values(3)}, tmp_path / "blob")
    (folder / "a.safetensors").symlink_to("../blob")

    def point(name, file):
        text = json.dumps({"weight_map": {name: file}}, indent=2).replace("\n", "\r\n")
        (folder / "model.safetensors.index.json").write_bytes(text.encode("utf-8-sig"))

    point("w", "a.safetensors")
    assert_same(mc.load(folder), {"w": values(3)})
    for name, file, words in [
        ("w", "../blob", ["../blob", "outside"]),
        ("w", str(tmp_path / "blob"), ["outside"]),
        ("w", "b.safetensors", ["b.safetensors", "missing"]),
        ("v", "a.safetensors", ["a.safetensors", '"v"', "missing"]),
    ]:
        point(name, file)
        with refused(mc.CheckpointError, "load", *words):
            mc.load(folder)


ONE = json.dumps(entry(0, 1, [1])).encode()
FILES = {
    "unaligned": raw_file({"a": entry(0, 1, [1]), "b": entry(1, 5, [], "F32")}, b"\1\0\0\x80?"),
    "no tensors": raw_file({}),
    "padded": raw_file(b" {}  "),
    "null metadata": raw_file({"__metadata__": None}),
    "empties": raw_file(
        {"a": entry(0, 0, [0]), "b": entry(0, 1, [1]), "c": entry(0, 0, [0])}, b"x"
    ),
    "extra field": raw_file({"a": entry(0, 1, [1]) | {"more": 1}}, b"x"),
    "length like a pickle": raw_file(b"{}".ljust(0x280)),
    "nothing": b"",
    "hole": raw_file({"a": entry(1, 2, [1])}, b"xy"),
    "overlap": raw_file({"a": entry(0, 2, [2]), "b": entry(1, 2, [1])}, b"xy"),
    "trailing": raw_file({"a": entry(0, 1, [1])}, b"xy"),
    "short": raw_file({"a": entry(0, 2, [2])}, b"x"),
    "terabyte": raw_file({"a": entry(0, 2**40, [2**40])}),
    "overflow": raw_file({"a": entry(0, 0, [2**32, 2**32])}),
    "negative": raw_file({"a": entry(0, 1, [-1, -1])}, b"x"),
    "fraction": raw_file({"a": entry(0, 1, [1.0])}, b"x"),
    "null length": raw_file({"a": entry(0, 0, [None])}),
    "huge header": struct.pack("<Q", 2**63) + b"{}",
    "number in metadata": raw_file({"__metadata__": {"a": 1}}),
    "unknown dtype": raw_file({"a": entry(0, 1, [1], "F7")}, b"x"),
    "list": raw_file(b"[]"),
    "not UTF-8": raw_file(b'{"\xff":' + ONE + b"}", b"x"),
}


@pytest.mark.parametrize("case", FILES)
def test_we_accept_just_what_the_official_package_does(tmp_path, case):
    path = tmp_path / "odd.safetensors"
    path.write_bytes(FILES[case])
    try:
        want = {name: bytes(found["data"]) for name, found in safetensors.deserialize(FILES[case])}
    except safetensors.SafetensorError:
        with refused(mc.CheckpointError, "load", "odd.safetensors"):
            mc.load(path)
    else:
        assert {name: x.numpy().tobytes() for name, x in mc.load(path).items()} == want


def test_files_of_other_kinds_are_named_for_what_they_are(tmp_path):
    path = tmp_path / "pytorch_model.bin"
    for contents, cause in [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS"),
        (pickle.dumps({"w": [1.0]}), "pickle"),
        (pickle.dumps({"w": [1.0]}, 2), "pickle"),
        (raw_file(b'{"a":' + ONE + b',"a":' + ONE + b"}", b"x"), "twice"),
        (raw_file({"a": entry(0, 1, [1], "F8_E4M3")}, b"x"), "F8_E4M3"),
    ]:
        path.write_bytes(contents)
        with refused(mc.CheckpointError, "load", path.name, cause):
            mc.load(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data.pkl", b"")
    for where in path, tmp_path:
        with refused(mc.CheckpointError, "load", path.name, "pickle"):
            mc.load(where)
    for kind in mc.CheckpointError, FileNotFoundError:
        with refused(kind, "load", "absent", "missing"):
            mc.load(tmp_path / "absent")


def test_any_nonzero_byte_is_true(tmp_path):
    (tmp_path / "f").write_bytes(raw_file({"a": entry(0, 3, [3], "BOOL")}, b"\0\1\7"))
    assert mc.load(tmp_path / "f")["a"].astype(mc.int32).tolist() == [0, 1, 1]


def test_a_refused_save_keeps_the_old_file(tmp_path):
    path, x = tmp_path / os.fsdecode(b"\xff.safetensors"), values(2)
    mc.save({"x": x}, path)
    for kind, word, tensors, options in [
        (TypeError, "tensors", mc.asarray(x), {}),
        (TypeError, "'step'", {"step": 3}, {}),
        (TypeError, "key", {1: x}, {}),
        (ValueError, "__metadata__", {"__metadata__": x}, {}),
        (TypeError, "metadata", {}, {"metadata": {"a": 1}}),
        (ValueError, "max_shard_bytes", {}, {"max_shard_bytes": 0}),
        (OSError, "a folder is needed", {}, {"max_shard_bytes": 1}),
    ]:
        with refused(kind, "save", word):
            mc.save(tensors, path, **options)
    with refused(OSError, "save", "absent"):
        mc.save({}, tmp_path / "absent" / "f")
    assert os.listdir(tmp_path) == [path.name]
    assert_same(mc.load(path), {"x": x})
