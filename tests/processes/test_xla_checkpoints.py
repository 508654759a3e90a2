"""The tests of files and checkpoints, with a device as the default."""

import os
import subprocess
import sys

import pytest

from mpikit import ROOT
from pykit import XLA


@pytest.mark.parametrize(
    "name",
    [
        "python/test_files",
        "python/test_checkpoints",
        "python/test_checkpoint_faults",
        "processes/test_checkpoint_jobs",
    ],
)
def test_the_cpus_tests_pass_with_the_device_as_default(name):
    # Training a model on each layout takes minutes to compile. DEVICE_CHECKPOINTS=all runs it too.
    slow = "resumes or rolls_back or a_kill or command_line or go_process"
    chosen = [] if os.environ.get("DEVICE_CHECKPOINTS") == "all" else ["-k", f"not ({slow})"]
    # A Go program finds the plugin through the python3 on the PATH.
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", f"tests/{name}.py", *chosen],
        cwd=ROOT,
        env={**os.environ, "MESHCAST_DEVICE": XLA, "PATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
