"""Starts the processes of a job, and reads what it reports."""

import json
import os
import shlex
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]


def launcher(processes: int) -> list[str]:
    """Returns the start of a command for the launcher that MPIEXEC names."""
    return [*shlex.split(os.environ.get("MPIEXEC", "mpiexec")), "-n", str(processes)]


def job(*commands: list[str]) -> Any:
    """Runs the commands together, and returns what the first reports."""
    with ExitStack() as stack:
        processes = [subprocess.Popen(c, cwd=ROOT, stdout=subprocess.PIPE) for c in commands]
        for process in processes:
            stack.enter_context(process)
            stack.callback(process.terminate)
        outputs = [process.communicate(timeout=900)[0] for process in processes]
        if any(process.returncode for process in processes):
            raise RuntimeError(f"{shlex.join(commands[0])} failed")
    return json.loads(outputs[0].splitlines()[-1])


def gloo_job(command: list[str], processes: int = 2) -> Any:
    """Runs a peer's processes, giving each its rank and the file where they meet."""
    with tempfile.TemporaryDirectory() as folder:
        return job(*([*command, str(rank), f"{folder}/store"] for rank in range(processes)))
