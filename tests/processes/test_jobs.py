"""Starting a job, and what scripts see in one."""

import os
import re
import sys

import numpy as np
import pytest

import mpikit
from mpikit import JOBS, launch, run_script

TRAINING = """
    ranks = int(os.environ["RANKS"])
    mc.manual_seed(0)
    first, last = ProcessMesh(list(range(ranks // 2))), ProcessMesh(list(range(ranks // 2, ranks)))
    a = dist.shard_tensor(mc.randn((5, 7)), first, [Shard(1)], requires_grad=True)
    b = dist.shard_tensor(mc.randn((7, 3)), last, [Shard(0)], requires_grad=True)
    bias, x = mc.zeros((3,), requires_grad=True), mc.randn((6, 5))
    with mc.trace() as trace:
        for _ in range(3):
            hidden = dist.reshard(F.gelu(x @ a), last, [Shard(1)])
            loss = ((hidden @ b + bias) ** 2).mean()
            loss.backward()
            if me == count - 1:
                say("alone", loss.item(), bias.grad.tolist())
            with mc.no_grad():
                for p in a, b, bias:
                    p -= 0.05 * p.grad
                    p.grad = None
    say(a.tolist(), b.tolist(), mc.nonzero(a > 0)[1].tolist(), b.max().item(), b[6, 2].item())
    say([(c.kind, c.mesh_dim, c.nbytes, c.op) for c in trace.collectives])
"""


FLOAT = re.compile(r"-?\d+\.\d+(?:e-?\d+)?")


def words(line):
    return FLOAT.sub("_", line)


def numbers(line):
    return [float(text) for text in FLOAT.findall(line)]


@pytest.mark.parametrize(("processes", "ranks"), JOBS)
def test_two_stages_train_as_in_one_process_bit_for_bit(tmp_path, processes, ranks):
    size = str(processes * ranks)
    alone = run_script(tmp_path, TRAINING, 0, RANKS=size).succeeded()
    together = run_script(tmp_path, TRAINING, processes, ranks, RANKS=size).succeeded()
    if os.environ.get("MESHCAST_DEVICE", "cpu") == "cpu":
        assert set(together) == set(alone)
    else:
        # XLA rounds differently where a program is cut differently.
        for ours, want in zip(sorted(set(together)), alone, strict=True):
            assert words(ours) == words(want)
            np.testing.assert_allclose(numbers(ours), numbers(want), rtol=1e-5, atol=1e-6)
    assert len(together) == 3 + 2 * processes


def test_processes_share_seed_kernels_and_cores_and_keep_their_own_shards(tmp_path):
    prelude = "import os; os.environ['MESHCAST_RANKS_PER_PROCESS'] = '2'; " + mpikit.PRELUDE
    source = """
        import subprocess
        x = dist.shard_tensor(np.arange(12), ProcessMesh([0, 1, 2]), [Shard(0)])
        assert list(x.local_shards()) == [[0, 1], [2]][me] and x.sum().item() == 66
        assert "11" not in repr(x)
        assert mc.get_num_threads() <= max(len(os.sched_getaffinity(0)) // 2, 1)
        child = "import meshcast as mc; assert mc.dist.process_count() == 1"
        subprocess.run([sys.executable, "-c", child], check=True, env=dict(os.environ))
        say(mc._go.kernel_set(), mc.randn((3,)).tolist())
        ProcessMesh(list(range(5)))
    """
    script = mpikit.write_script(tmp_path, source, prelude)
    portable = ["env", "MESHCAST_KERNELS=portable", sys.executable, script]
    job = launch([sys.executable, script, ":", "-n", "1", *portable], 1)
    job.failed("MeshError", "the job has 4 ranks", "MESHCAST_RANKS_PER_PROCESS=3")
    first, second = job.stdout.splitlines()[:2]
    assert first == second
    assert first.startswith("portable [")


@pytest.mark.parametrize("imports", ["meshcast, mpi4py.MPI", "mpi4py.MPI, meshcast"])
def test_mpi4py_shares_the_process(tmp_path, imports):
    source = """
        world = mpi4py.MPI.COMM_WORLD
        pending = world.isend(me, 1 - me, tag=1)
        x = dist.shard_tensor(np.arange(12), ProcessMesh([0, 1]), [Shard(0)])
        say(x.sum().item(), world.allreduce(1), world.recv() + me, world.rank == me)
        pending.wait()
        assert os.environ["FAIL"] != str(me), "oops"
        dist.barrier()
    """
    options = {"prelude": f"import {imports}; {mpikit.PRELUDE}"}
    assert run_script(tmp_path, source, FAIL="", **options).succeeded() == ["66 2 1 True"] * 2
    run_script(tmp_path, source, FAIL="1", **options).failed("oops")


def test_without_a_launcher_mpi_is_never_loaded(tmp_path):
    source = "dist.barrier(); say(me, count, 'libmpi' in open('/proc/self/maps').read())"
    assert run_script(tmp_path, source, 0, SLURM_NTASKS="4").succeeded() == ["0 1 False"]


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("MESHCAST_MPI_LIBRARY", "/missing/libmpi.so", ["must name an MPI library"]),
        ("MESHCAST_MPI_LIBRARY", "libm.so.6", ["has no MPI_"]),
        ("MESHCAST_TIMEOUT", "soon", ["must be a positive number"]),
        ("MESHCAST_JOIN", "no", ["must be 0 or 1"]),
        ("MESHCAST_RANKS_PER_PROCESS", "0", ["must be a positive integer"]),
    ],
)
def test_a_bad_setting_is_named(tmp_path, variable, value, words):
    run_script(tmp_path, "", **{variable: value}).failed("DistributedError", variable, *words)


def test_a_library_that_cannot_hear_the_launcher_is_refused(tmp_path):
    library = str(mpikit.PREFIX / "lib" / "libmpi.so.12")
    job = run_script(tmp_path, "", 0, OMPI_COMM_WORLD_SIZE="2", MESHCAST_MPI_LIBRARY=library)
    job.failed("started 2 processes", "sees 1", "set MESHCAST_MPI_LIBRARY")


@pytest.mark.sweep
def test_a_buffer_past_2_gib(tmp_path):
    source = """
        size = 2**31 + 8
        source = mc.broadcast_to(mc.asarray(7, dtype=mc.uint8), (size,))
        here = dist.reshard(source, ProcessMesh([0]), [Replicate()])
        there = dist.reshard(here, ProcessMesh([1]), [Replicate()])
        for piece in there.local_shards().values():
            say(piece.shape == (size,), piece.numpy().min(), piece.numpy().max())
    """
    assert run_script(tmp_path, source).succeeded() == ["True 7 7"]
