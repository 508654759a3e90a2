"""Finding XLA's plugins, and what is said when one is missing."""

import sys
from pathlib import Path

import numpy as np
import pytest

from mpikit import ROOT, run_script

# This hides the folder of installed packages from meshcast, once NumPy is loaded.
BARE = (
    "import sys, numpy; sys.path[:] = [p for p in sys.path if 'site-packages' not in p]; "
    "import meshcast as mc"
)


@pytest.mark.parametrize(("device", "extra"), [("xla_cpu", "xla"), ("cuda", "cuda")])
def test_a_missing_plugin_says_what_to_install(tmp_path, device, extra):
    source = f"print(mc.devices()); mc.ones((2,), device={device!r})"
    run_script(tmp_path, source, 0, prelude=BARE).failed("['cpu', 'meta']", f'".[{extra}]"')


def test_the_command_says_what_works_and_why_not(tmp_path):
    source = (
        "import runpy; sys.argv[1:] = ['devices']; runpy.run_module('meshcast', {}, '__main__')"
    )
    cpu, cuda, meta, xla = run_script(tmp_path, source, 0, prelude=BARE).succeeded()
    assert (cpu.split(), meta.split()) == (["cpu", "works"], ["meta", "works"])
    assert '".[cuda]"' in cuda
    assert '".[xla]"' in xla


def test_a_setting_names_another_plugin(tmp_path):
    plugin = next(Path(sys.prefix).rglob("xla_cpu_pjrt.so"))
    source = "print(mc.ones((2,), device='xla_cpu').sum().item())"

    def run(path):
        return run_script(tmp_path, source, 0, prelude=BARE, MESHCAST_PJRT_PLUGIN=str(path))

    assert run(plugin).succeeded() == ["2.0"]
    for wrong in tmp_path / "absent.so", ROOT / "README.md", np._core._multiarray_umath.__file__:
        run(wrong).failed("DeviceError", "MESHCAST_PJRT_PLUGIN", Path(wrong).name)


def test_a_wrong_name_in_the_environment_is_refused(tmp_path):
    run_script(tmp_path, "mc.ones((2,))", 0, MESHCAST_DEVICE="gpu").failed(
        "MESHCAST_DEVICE", "cuda"
    )
