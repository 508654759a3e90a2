import subprocess

import pytest

from mpikit import ROOT


@pytest.fixture(scope="session")
def go_build(tmp_path_factory):
    """Returns a function that builds a Go program or test binary, once and without cgo."""
    folder = tmp_path_factory.mktemp("go")

    def build(package, *command):
        binary = folder / package.replace("/", "_")
        if not binary.exists():
            line = ["env", "CGO_ENABLED=0", "go", *command, "-o", binary, f"./{package}"]
            subprocess.run(line, cwd=ROOT, check=True)
        return binary

    return build
