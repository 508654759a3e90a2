"""Runs programs under a real mpiexec: the mpich wheel's, or the one that MPIEXEC names."""

import functools
import os
import shlex
import shutil
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# The wheel installs beside the interpreter.
PREFIX = Path(sys.prefix)
MPIEXEC = shlex.split(os.environ.get("MPIEXEC", "")) or [str(PREFIX / "bin" / "mpiexec")]
# Where the launcher's own library and headers are.
HOME = Path(shutil.which(MPIEXEC[0]) or MPIEXEC[0]).parent.parent
# Processes, and ranks in each.
JOBS = [(2, 1), (3, 1), (4, 1), (2, 2)]

PRELUDE = (
    "import os, sys, numpy as np, meshcast as mc; from meshcast import dist; "
    "from meshcast.nn import functional as F; "
    "from meshcast.dist import Partial, ProcessMesh, Replicate, Shard; "
    "me, count = dist.process_index(), dist.process_count(); "
    "say = lambda *words: os.write(1, (' '.join(map(str, words)) + '\\n').encode())"
)


@dataclass(frozen=True)
class Run:
    status: int
    stdout: str
    stderr: str
    seconds: float

    def __str__(self):
        return f"status {self.status}\n--- stdout\n{self.stdout}\n--- stderr\n{self.stderr}"

    def succeeded(self):
        """Asserts status 0, and returns the lines of output, sorted."""
        assert self.status == 0, str(self)
        return sorted(self.stdout.splitlines())

    def failed(self, *words):
        """Asserts a status other than 0, and that the output has all the words."""
        assert self.status != 0, str(self)
        for word in words:
            assert word in self.stdout + self.stderr, f"{word!r} is missing; {self}"


@functools.cache
def is_open_mpi():
    version = subprocess.run([*MPIEXEC, "--version"], capture_output=True, text=True, check=False)
    return "Open MPI" in version.stdout or "OpenRTE" in version.stdout


def launcher(processes):
    """Returns the start of a command line. With 0 processes there is no launcher."""
    if not processes:
        return []
    options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"] * is_open_mpi()
    return [*MPIEXEC, *options, "-n", str(processes)]


def environment(ranks=1, **variables):
    paths = os.pathsep.join(str(ROOT / folder) for folder in ("python", "tests"))
    ours = {"PYTHONPATH": paths, "MESHCAST_RANKS_PER_PROCESS": str(ranks)}
    if is_open_mpi():
        ours["MPI4PY_LIBMPI"] = str(HOME / "lib" / "libmpi.so.40")
    return {**os.environ, **ours, "OPENBLAS_NUM_THREADS": "1", **variables}


def launch(command, processes=2, ranks=1, timeout=120, cwd=None, **variables):
    """Runs a command line in each process. Other keywords are environment variables."""
    start = time.monotonic()
    with subprocess.Popen(
        [*launcher(processes), *map(str, command)],
        env=environment(ranks, **variables),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as job:
        try:
            stdout, stderr = job.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            # Unlike a kill, this lets the launcher end its processes.
            job.terminate()
            raise AssertionError(f"the job hung: {job.communicate(timeout=30)}") from None
    return Run(job.returncode, stdout, stderr, time.monotonic() - start)


def write_script(folder, source, prelude=PRELUDE):
    """Writes script.py. The prelude is its line 1, and the source starts on line 2."""
    path = Path(folder) / "script.py"
    path.write_text(prelude + "\n" + textwrap.dedent(source).lstrip("\n"))
    return path


def run_script(folder, source, processes=2, ranks=1, prelude=PRELUDE, **options):
    """Runs Python source in each process, in folder. Its say() prints one unbroken line."""
    script = write_script(folder, source, prelude)
    return launch([sys.executable, script], processes, ranks, cwd=folder, **options)
