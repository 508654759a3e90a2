"""Jobs in which mpi4py runs too, or in which not every process imports meshcast."""

import sys

import pytest

import mpikit
from mpikit import launch, run_script

MPI4PY_FIRST = f"from mpi4py import MPI; {mpikit.PRELUDE}"
RANK = "import os; rank = int(os.environ.get('PMI_RANK') or os.environ['PMIX_RANK'])"


@pytest.mark.parametrize(
    ("ending", "status"),
    [("sys.exit(3)", 3), ("raise SystemExit(4)", 4), ("sys.exit('no data')", 1)],
)
def test_a_failing_status_ends_a_job_that_waits_in_mpi4py(tmp_path, ending, status):
    source = f"if me == 1:\n    {ending}\nMPI.COMM_WORLD.recv(source=1)\n"
    job = run_script(tmp_path, source, prelude=MPI4PY_FIRST, timeout=30)
    job.failed(f"process 1 exited with status {status}")
    assert job.status == status


def test_an_exit_that_is_caught_or_has_status_0_ends_nothing(tmp_path):
    source = """
        import time
        try:
            sys.exit(3)
        except SystemExit as error:
            error.code += 1
            say(error.code)
        if me == 1:
            sys.exit(0)
        time.sleep(0.3)
    """
    assert run_script(tmp_path, source, prelude=MPI4PY_FIRST).succeeded() == ["4", "4"]


@pytest.mark.parametrize(
    ("first", "others"),
    [("", "time.sleep(60)"), ("from mpi4py import MPI", "MPI.COMM_WORLD.Barrier()")],
    ids=["alone", "mpi4py"],
)
def test_a_process_that_alone_imports_meshcast_is_told_in_time(tmp_path, first, others):
    source = f"import time\n{first}\nif rank == 0:\n    import meshcast\nelse:\n    {others}\n"
    job = run_script(tmp_path, source, prelude=RANK, timeout=30, MESHCAST_TIMEOUT="1")
    job.failed("DistributedError", "timeout of 1s", "must import meshcast", "MESHCAST_JOIN=0")


def test_a_process_may_stay_out_of_the_job(tmp_path):
    source = """
        from mpi4py import MPI
        total = None
        if rank == 0:
            os.environ["MESHCAST_JOIN"] = "0"
            import meshcast as mc
            mesh = mc.dist.ProcessMesh([0, 1, 2])
            total = mc.dist.shard_tensor(mc.arange(5), mesh, [mc.dist.Shard(0)]).sum().item()
        os.write(1, b"%d\\n" % MPI.COMM_WORLD.bcast(total))
    """
    assert run_script(tmp_path, source, prelude=RANK, timeout=30).succeeded() == ["10", "10"]


def test_a_child_of_an_mpi4py_process_does_not_take_its_place(tmp_path):
    source = """
        import subprocess, sys
        from mpi4py import MPI
        child = [sys.executable, "-c", "import meshcast as mc; print(mc.dist.process_count())"]
        if rank == 0:
            refused = subprocess.run(child, capture_output=True, text=True, close_fds=False)
            print(refused.stderr.splitlines()[-1], flush=True)
            subprocess.run(child, env={**os.environ, "MESHCAST_JOIN": "0"}, check=True)
        assert MPI.COMM_WORLD.allreduce(1) == 2
    """
    count, error = run_script(tmp_path, source, prelude=RANK, timeout=30).succeeded()
    assert count == "1"
    assert all(words in error for words in ("DistributedError", "inherited", "MESHCAST_JOIN=0"))


def test_a_child_joins_if_its_parent_has_only_loaded_mpi(tmp_path):
    script = mpikit.write_script(tmp_path, "dist.barrier(); say(me, count)")
    wrapper = (
        "import mpi4py, subprocess, sys; mpi4py.rc.initialize = False; from mpi4py import MPI; "
        "subprocess.run([sys.executable, sys.argv[1]], close_fds=False, check=True)"
    )
    assert launch([sys.executable, "-c", wrapper, script]).succeeded() == ["0 2", "1 2"]


def test_no_python_runs_while_mpi_loads(tmp_path):
    """MPI's libraries patch sbrk as they load, which crashes a thread that allocates meanwhile."""
    source = f"""
        getenv = ctypes.CDLL(None).getenv
        getenv.restype = ctypes.c_char_p
        path = {str(mpikit.ROOT / "python/meshcast/_c.abi3.so")!r}
        module_from_spec(spec_from_file_location("_c", path))
        os.write(1, b"joined\\n" if getenv(b"MESHCAST_JOB_MEMBER") else b"still starting\\n")
    """
    prelude = "import ctypes, os; from importlib.util import *"
    assert run_script(tmp_path, source, prelude=prelude).succeeded() == ["joined"] * 2
