"""Few open files, killed writers, refusals by the system and closed pipes."""

import os
import resource
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import meshcast as mc
from checkpointkit import line
from isolated import isolated
from meshcast import dist
from meshcast._cli import main

ENVIRONMENT = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}


def command(*words):
    sys.argv[1:] = ["checkpoint", *map(str, words)]
    assert main() == 0


@isolated
def test_every_reader_and_writer_takes_more_files_than_may_be_open():
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    want = np.arange(2048, dtype=np.float32).reshape(1024, 2)
    with tempfile.TemporaryDirectory() as name:
        run, model, merged = (Path(name, part) for part in ("run", "model", "merged"))
        for _ in "new", "replaced":
            dist.save_state_dict({"x": dist.shard_tensor(want, line(1024), [dist.Shard(0)])}, run)
            mc.save({str(i): row for i, row in enumerate(want[:100])}, model, max_shard_bytes=1)
        assert (len(os.listdir(run)), len(os.listdir(model))) == (1025, 101)
        for ranks in 1024, 3:
            x = dist.shard_tensor(mc.zeros(want.shape), line(ranks), [dist.Shard(0)])
            dist.load_state_dict({"x": x}, run)
            np.testing.assert_array_equal(x.numpy(), want)
        np.testing.assert_array_equal(mc.load(run)["x"].numpy(), want)
        np.testing.assert_array_equal(mc.load(model)["99"].numpy(), want[99])
        for folder, key, values in (run, "x", want), (model, "99", want[99]):
            command("inspect", folder)
            command("verify", folder)
            command("merge", folder, merged)
            np.testing.assert_array_equal(load_file(merged)[key], values)


def stopped_while_writing(folder, code):
    """Returns a process that repeats the code, stopped at a moment when it has a partial file."""
    source = f"import meshcast as mc\nfrom meshcast._cli import main\nwhile True: {code}"
    words = [sys.executable, "-c", source, "checkpoint", "merge", "../input", "first"]
    process = subprocess.Popen(words, env=ENVIRONMENT, cwd=folder, stdout=subprocess.DEVNULL)
    while True:
        assert process.poll() is None
        if any(folder.glob("*.tmp")):
            process.send_signal(signal.SIGSTOP)
            os.waitpid(process.pid, os.WUNTRACED)
            if any(folder.glob("*.tmp")):
                return process
            process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize(
    "code",
    [
        "mc.save(mc.load('../input'), 'first')",
        "mc.save(mc.load('../input'), '.', max_shard_bytes=1)",
        "main()",
    ],
    ids=["file", "folder", "merge"],
)
def test_a_save_clears_what_a_killed_one_left_and_spares_a_live_one(tmp_path, code):
    mc.save({name: mc.ones(2**20) for name in "ab"}, tmp_path / "input")
    (folder := tmp_path / "out").mkdir()
    (folder / ".mine.temporary").touch()
    with stopped_while_writing(folder, code) as process:
        try:
            before = set(os.listdir(folder))
            mc.save({"x": mc.ones(1)}, folder / "second")
            assert set(os.listdir(folder)) == before | {"second"}
        finally:
            process.kill()
    mc.save({"x": mc.ones(1)}, folder / "second")
    assert not any(folder.glob("*.tmp"))
    mc.save({"x": mc.ones(1)}, folder)
    assert set(os.listdir(folder)) - {"first"} == {".mine.temporary", "second", "model.safetensors"}


def test_the_shards_of_a_save_that_never_got_its_index_are_cleared(tmp_path):
    (index := tmp_path / "model.safetensors.index.json").mkdir()
    with pytest.raises(OSError, match="index"):
        mc.save({name: mc.ones(2) for name in "abc"}, tmp_path, max_shard_bytes=1)
    index.rmdir()
    mc.save({name: mc.ones(2) for name in "ab"}, tmp_path, max_shard_bytes=1)
    assert len(os.listdir(tmp_path)) == 3
    assert sorted(mc.load(tmp_path)) == ["a", "b"]


def test_saves_into_one_folder_do_not_clear_each_other(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: mc.save({"x": mc.asarray(i)}, tmp_path / str(i)), range(200)))
    assert sorted(int(mc.load(path)["x"]) for path in tmp_path.iterdir()) == list(range(200))


@pytest.mark.parametrize("words", [["checkpoint", "inspect", "."], ["devices"]], ids=" ".join)
def test_a_command_whose_reader_has_left_ends_quietly(tmp_path, words):
    mc.save({"x": mc.ones(1)}, tmp_path)
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        options = {"stdout": pipe, "stderr": subprocess.PIPE, "cwd": tmp_path, "env": ENVIRONMENT}
        done = subprocess.run([sys.executable, "-m", "meshcast", *words], text=True, **options)
    assert (done.returncode, done.stderr) == (0, "")
