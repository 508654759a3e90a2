"""Three processes, of which one loses its connections. All of them stay on the loopback device."""

import pytest

import mpikit
from ckit import compile_c
from mpikit import run_script

SETUP = """
    import socket, time
    x = dist.shard_tensor(np.arange(12.0), ProcessMesh([0, 1, 2]), [Shard(0)])
    x.sum().item()
"""
CLOSE_SOCKETS = """
    if me == 2:
        time.sleep(0.3)
        for name in os.listdir("/proc/self/fd"):
            try:
                with socket.fromfd(int(name), socket.AF_INET, socket.SOCK_STREAM) as connection:
                    if connection.getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN) == socket.AF_INET:
                        connection.getpeername()
                        connection.shutdown(socket.SHUT_RDWR)
            except OSError:
                pass
"""
OVER_TCP = {
    "MPIR_CVAR_NOLOCAL": "1",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "tcp,self",
    "OMPI_MCA_btl_tcp_if_include": "lo",
}


@pytest.fixture
def closing_library(tmp_path):
    lib, source = mpikit.HOME / "lib", mpikit.ROOT / "tests/processes/testdata/closing.c"
    flags = "-isystem", mpikit.HOME / "include", "-L", lib, "-lmpi", f"-Wl,-rpath,{lib}"
    return str(compile_c(source, tmp_path / "closing.so", "-shared", "-fPIC", *flags))


def test_a_wait_ends_when_mpi_reports_a_closed_connection(tmp_path, closing_library):
    source = f"""{SETUP}
    if me == 2:
        time.sleep(0.3)
        open("closed", "w").close()
        time.sleep(1000)
    for _ in range(2):
        try:
            x.sum()
        except mc.DistributedError as error:
            say(me, error)
    """
    job = run_script(tmp_path, source, 3, timeout=30, MESHCAST_MPI_LIBRARY=closing_library)
    job.failed("MPI_Isend failed in an exchange with process 2", "the job cannot go on")
    assert {line[:6] for line in job.stdout.splitlines()} >= {"0 sum:", "1 sum:"}


def test_a_library_that_keeps_trying_a_closed_connection_ends_the_job(tmp_path):
    source = f"""{SETUP}{CLOSE_SOCKETS}
        time.sleep(1000)
    dist.set_timeout(2)
    x.sum()
    """
    job = run_script(tmp_path, source, 3, timeout=30, **OVER_TCP)
    # Open MPI ends the job itself.
    job.failed(*[] if mpikit.is_open_mpi() else ["within the timeout of 2s"])
