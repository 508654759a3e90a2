"""What lasts for a whole run of the tests."""

import os
import runpy
import signal
import sys

import pytest

# Tests start hundreds of interpreters, and each would compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# The threads of NumPy and PyTorch spin while they wait, on cores that other tests need.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A script's background job starts with Ctrl-C ignored, and the tests that press it would hang.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(request, tmp_path_factory):
    """Keeps the tests, and the programs that they start, out of the user's own cache."""
    if not os.environ.get("MESHCAST_CACHE_DIR"):
        own = tmp_path_factory.getbasetemp()
        # The workers of pytest-xdist share one.
        shared = own.parent if hasattr(request.config, "workerinput") else own
        os.environ["MESHCAST_CACHE_DIR"] = str(shared / "cache")


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """The folder that `make lib` fills."""
    from ckit import ROOT, run

    folder = tmp_path_factory.mktemp("lib")
    # With these variables, it reuses the packages that were compiled for the extension.
    environment = runpy.run_path(str(ROOT / "pyapi" / "build_extension.py"))["go_environment"]()
    run("make", "lib", f"LIB={folder}", cwd=ROOT, env=environment)
    return folder
