"""What only a GPU's plugin and driver are asked, against stand-ins for both. No GPU is used."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from mpikit import launch, run_script


@pytest.fixture(scope="module")
def mock(tmp_path_factory):
    """Returns the environment in which "cuda" is the stand-ins."""
    folder, sources = tmp_path_factory.mktemp("gpu"), Path(__file__).parent / "testdata" / "gpu"
    plugin = next(Path(sys.prefix).rglob("xla_cpu_pjrt.so"))
    for source, library in ("driver.c", "libcuda.so.1"), ("plugin.c", "plugin.so"):
        flags = ["-shared", "-fPIC", f"-I{plugin.parent / 'include'}", "-o", folder / library]
        subprocess.run([os.environ.get("CC", "cc"), sources / source, *flags, "-ldl"], check=True)
    return {
        "LD_LIBRARY_PATH": str(folder),
        "MESHCAST_PJRT_PLUGIN": str(folder / "plugin.so"),
        "MESHCAST_DEVICE": "cuda",
        "MOCK_PLUGIN": str(plugin),
        "MOCK_GPUS": "4",
    }


@pytest.mark.parametrize(
    ("processes", "ranks", "settings", "taken"),
    [
        (0, 1, {}, ["0 1 2 3"]),
        (0, 1, {"MESHCAST_DEVICE_COUNT": "2"}, ["0 1"]),
        (3, 1, {}, ["0", "1", "2"]),
        (2, 2, {}, ["0 1", "2 3"]),
        (3, 1, {"MOCK_GPUS": "2"}, ["0", "0", "1"]),
    ],
)
def test_each_process_takes_its_own_gpus(tmp_path, mock, processes, ranks, settings, taken):
    source = "mc.devices()"
    lines = run_script(tmp_path, source, processes, ranks, **mock | settings).succeeded()
    assert lines == [f"client {ordinals}" for ordinals in taken]


def test_the_command_names_the_gpus_or_says_why_there_are_none(mock):
    def said(**settings):
        command = [sys.executable, "-m", "meshcast", "devices"]
        lines = launch(command, 0, **mock | {"MESHCAST_DEVICE": "cpu"} | settings).succeeded()
        return next(line for line in lines if line.startswith("cuda"))

    assert "GPU 0, 1, 2, 3 of the 4 visible" in said()
    assert "shows no GPU" in said(MOCK_GPUS="0")
    assert "MESHCAST_DEVICE_COUNT must be between 1 and 64" in said(MESHCAST_DEVICE_COUNT="all")
    assert "must be cuda_async or bfc" in said(MESHCAST_CUDA_ALLOCATOR="greedy")


def test_empty_cache_gives_the_pool_back_to_the_driver(tmp_path, mock):
    source = """
        x = mc.asarray(np.ones(2000, np.float32))
        before = mc.memory_stats()
        mc.empty_cache()
        say(before["device_pooled_bytes"], mc.memory_stats()["device_pooled_bytes"])
    """
    assert "2000 0" in run_script(tmp_path, source, 0, **mock | {"MOCK_GPUS": "1"}).succeeded()


JOINED = """
    mesh = ProcessMesh({ids})
    data = np.arange(70.0).reshape(2, 5, 7)
    x = dist.shard_tensor(data, mesh, [Shard(1)] * mesh.ndim) * 2
    layouts = [[p] * mesh.ndim for p in (Shard(0), Replicate())]
    with mc.trace() as trace:
        moved = [dist.reshard(x, mesh, layout) for layout in layouts]
        moved += [dist.reshard(x.sum(axis=1), mesh, layout) for layout in layouts]
    for got, want in zip(moved, [2 * data] * 2 + [2 * data.sum(1)] * 2):
        np.testing.assert_array_equal(got.numpy(), want)
    say(x.device, len({{c.kind for c in trace.collectives}}), len(trace.transfers))
"""


@pytest.mark.parametrize(("processes", "ids"), [(3, [2, 0, 1]), (4, [[0, 1], [2, 3]])])
def test_joined_processes_send_nothing_through_the_host(tmp_path, mock, processes, ids):
    source = JOINED.format(ids=ids)
    run = run_script(tmp_path, source, processes, MESHCAST_COLLECTIVES="nccl", **mock)
    assert run.succeeded()[processes:] == ["cuda 4 0"] * processes


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("y = x * (1 + me)", "made from different data"),
        (
            "y = x if me else dist.reshard(x, x.process_mesh, [Replicate()])",
            "reached different collectives",
        ),
        ("y = x[:, mc.asarray([9])]", "index 9 is out of range"),
        ("y = x; dist.set_timeout(5); me and __import__('time').sleep(60)", "did not arrive"),
    ],
)
def test_joined_processes_still_check_each_other(tmp_path, mock, line, words):
    source = f"""
        x = dist.shard_tensor(np.ones((4, 3)), ProcessMesh([0, 1]), [Shard(0)])
        {line}
        y.sum().item()
    """
    run_script(tmp_path, source, MESHCAST_COLLECTIVES="nccl", **mock).failed(words)


def test_joining_needs_one_rank_in_each_process(tmp_path):
    run = run_script(tmp_path, "", 2, 2, MESHCAST_COLLECTIVES="nccl")
    run.failed("nccl needs one rank in each process")
