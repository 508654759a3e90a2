"""What loading meshcast leaves alone in a process, and what it sees there."""

import platform
import textwrap
from pathlib import Path

import pytest

from isolated import run_python


def printed(*parts):
    done = run_python("\n".join(map(textwrap.dedent, parts)))
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_the_limit_on_open_files_stays_for_the_host_and_its_children():
    assert printed("""
        import os, resource
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, hard))
        import meshcast as mc
        mc.ones(3).sum().item()
        print(resource.getrlimit(resource.RLIMIT_NOFILE) == (200, hard), flush=True)
        os.system("ulimit -S -n")
    """) == ["True", "200"]


def test_variables_that_are_set_before_the_import_are_seen():
    assert printed("""
        import os
        os.environ["A_NEW_NAME_MOVES_THE_ENVIRONMENT"] = "1"
        os.environ.update(GOMAXPROCS="7", MESHCAST_FUSION="0", MESHCAST_DEVICE="meta")
        os.environ.update(MESHCAST_TF32="1", MESHCAST_FLASH_ATTENTION="1")
        import meshcast as mc
        x = mc.ones(1 << 20, device="cpu")
        with mc.trace() as t:
            ((x + 1) * 2 + 3).sum().item()
        print(mc.get_num_threads(), t.fused_groups, mc.get_default_device())
        print(*mc.get_gpu_options().values())
    """) == ["7", "[]", "meta", "True", "True"]


def test_the_choice_of_kernels_may_be_set_or_removed_before_the_import(monkeypatch):
    source = """
        import hashlib, meshcast as mc
        print(hashlib.sha256(mc.tanh(mc.arange(4096.0) / 999).numpy()).hexdigest())
    """
    moved = "import os; os.environ['A_NEW_NAME_MOVES_THE_ENVIRONMENT'] = '1'"
    monkeypatch.delenv("MESHCAST_KERNELS", raising=False)
    fastest = printed(source)
    set_late = printed(moved, "os.environ['MESHCAST_KERNELS'] = 'portable'", source)
    monkeypatch.setenv("MESHCAST_KERNELS", "portable")
    assert set_late == printed(source)
    assert printed(moved, "del os.environ['MESHCAST_KERNELS']", source) == fastest


def test_the_environment_signals_and_folder_are_left_alone():
    assert printed("""
        import ctypes, os, signal, numpy
        def state():
            entries = ctypes.POINTER(ctypes.c_char_p).in_dll(ctypes.CDLL(None), "environ")
            environment = []
            while entries[len(environment)]:
                environment.append(entries[len(environment)])
            return environment, signal.pthread_sigmask(signal.SIG_BLOCK, []), os.getcwd()
        os.environ["A_NEW_NAME"] = "1"
        heard, numbers = [], [signal.SIGTERM, signal.SIGUSR1, signal.SIGCHLD, signal.SIGALRM]
        for number in numbers:
            signal.signal(number, lambda number, _: heard.append(number))
        before = state()
        import meshcast as mc
        (mc.ones((512, 512)) @ mc.ones((512, 512))).sum().item()
        for number in numbers:
            signal.raise_signal(number)
        print(state() == before, heard == numbers)
        reader, writer = os.pipe()
        os.close(reader)
        try:
            os.write(writer, b"lost")
        except BrokenPipeError:
            print("raised")
    """) == ["True", "True", "raised"]


# The values of MXCSR. Only on x86-64 is the mode set aside.
MODES = {"flush": 0x9FC0, "round up": 0x5F80, "trap": 0x1900}
FLOAT_MODES = MODES if platform.machine() == "x86_64" else {}


@pytest.mark.parametrize("mode", FLOAT_MODES)
@pytest.mark.parametrize("when", ["before", "after"])
def test_results_do_not_follow_the_hosts_floating_point_mode(mode, when):
    setup = f"""
        import ctypes, numpy as np
        libm, saved = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
        def swap(mode):
            libm.fegetenv(saved)
            before, saved[7] = saved[7], mode
            libm.fesetenv(saved)
            return before & ~0x3F
        a = np.resize(np.float32([1e-38, 1, 2, 0, 1e38]), 1 << 20)
        b = np.resize(np.float32([300, 3, 7, 0, 1e-3]), 1 << 20)
        with np.errstate(all="ignore"):
            want = a / b
        mode = {MODES[mode]}
    """
    load = "import meshcast as mc"
    # Python's own modules may not load under traps.
    order = ["swap(mode & ~0x1F80 | 0x1F80)", load] if when == "before" else [load]
    check = """
        swap(mode)
        got = (mc.asarray(a) / mc.asarray(b)).numpy()
        print(swap(0x1F80) == mode, np.array_equal(got, want, equal_nan=True))
    """
    assert printed(setup, *order, check) == ["True", "True"]


@pytest.mark.parametrize(("setting", "warns"), [("", True), ("0", False)])
def test_a_script_under_torchrun_is_told_of_mpiexec(tmp_path, monkeypatch, setting, warns):
    launched = {"TORCHELASTIC_RUN_ID": "none", "RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}
    for name, value in {**launched, "MESHCAST_JOIN": setting}.items():
        monkeypatch.setenv(name, value)
    script = Path(tmp_path, "train.py")
    script.write_text("import meshcast as mc\nprint(mc.dist.process_count())\n")
    done = run_python(f"import runpy; runpy.run_path({str(script)!r})")
    assert (done.returncode, done.stdout) == (0, "1\n")
    assert done.stderr.count("start them with mpiexec -n 2") == warns
    assert ("train.py:1: RuntimeWarning: torchrun started 2 processes" in done.stderr) == warns
