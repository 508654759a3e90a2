"""The transport's conformance suite, the op checker and the audit, under a real mpiexec."""

import os
import sys
from pathlib import Path

import pytest

import mpikit
from mpikit import JOBS, launch
from pykit import swept

# Each job checks its own part of the cases. With 1 part, every job checks them all.
OP_PARTS = int(os.environ.get("OP_PARTS", "12"))
AUDIT_PARTS = int(os.environ.get("AUDIT_PARTS", "4"))
# With more processes than cores, a job spends most of its time waiting.
each_job = pytest.mark.parametrize(
    "job",
    [swept(i) if job[0] > 2 else i for i, job in enumerate(JOBS)],
)


def conformance(go_build, processes, ranks, **variables):
    command = [go_build("tests/dist", "test", "-c"), "-test.run=Conformance"]
    assert launch(command, processes, ranks, **variables).succeeded().count("PASS") == processes


@pytest.mark.parametrize(("processes", "ranks"), JOBS)
def test_direct_messages(go_build, processes, ranks):
    conformance(go_build, processes, ranks)


@pytest.mark.parametrize(("processes", "ranks"), [(3, 1), (2, 2)])
def test_the_librarys_collectives(go_build, processes, ranks):
    conformance(go_build, processes, ranks, MESHCAST_COLLECTIVES="native")


def test_the_standard_abi_or_for_open_mpi_its_own(go_build):
    library = "" if mpikit.is_open_mpi() else str(mpikit.PREFIX / "lib" / "libmpi_abi.so.1")
    conformance(go_build, 2, 1, MESHCAST_COLLECTIVES="native", MESHCAST_MPI_LIBRARY=library)


@each_job
def test_the_op_checkers_cases(go_build, job):
    binary = go_build("tests/processes", "test", "-c")
    command = [binary, f"-part={job % OP_PARTS}", f"-parts={OP_PARTS}"]
    assert launch(command, *JOBS[job], timeout=1500 // OP_PARTS).succeeded().count("PASS") > 1


@each_job
def test_the_audit(job):
    script = Path(__file__).with_name("audit_part.py")
    command = [sys.executable, script, job % AUDIT_PARTS, AUDIT_PARTS]
    assert launch(command, *JOBS[job], timeout=600).succeeded() == ["sound"] * JOBS[job][0]


def test_a_go_program_gives_the_results_of_one_process(go_build):
    program = go_build("examples/quickstart", "build")
    alone, together = launch([program], 0), launch([program], 4)
    assert together.succeeded() == sorted(alone.succeeded() * 4)


def test_a_go_program_waits_for_its_slowest_process(go_build):
    program = go_build("tests/processes/testdata/ending", "build")
    assert launch([program, "slow"]).succeeded() == ["0 is done", "1 is done"]
    launch([program, "panic"]).failed("process 1 gives up")
    launch([program, "exit"]).failed("process 1 exited with status 3")
    assert "wrap the body of main in meshcast.Main" in launch([program, "bare"]).stderr
