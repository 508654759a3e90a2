"""A forked child cannot use meshcast but is otherwise unharmed, and exit is clean."""

import gc
import multiprocessing
import os
import subprocess
import threading
import warnings

import pytest

import meshcast as mc
from isolated import isolated, run_python
from pykit import leaf, on_line, values


def in_forked_child(body):
    # Python warns of any fork in a process with threads.
    warnings.simplefilter("ignore", DeprecationWarning)
    child = multiprocessing.get_context("fork").Process(target=body)
    child.start()
    child.join()
    assert child.exitcode == 0


def churn():
    while True:
        w = leaf(values(64, 64))
        w.register_hook(lambda grad: grad)
        (on_line(w) @ w).sum().backward()


@isolated
def test_use_after_fork_points_to_spawn():
    x = leaf(values(4, 4))
    uses = [
        lambda: x + x,
        lambda: x.shape,
        lambda: x.grad,
        lambda: mc.ones(2),
        lambda: mc.asarray([1]),
        lambda: memoryview(x),
        lambda: x.register_hook(print),
        mc.no_grad().__enter__,
        mc.memory_stats,
    ]

    def child():
        for use in uses:
            with pytest.raises(mc.Error, match="spawn"):
                use()

    in_forked_child(child)
    assert (x - x).sum().item() == 0


@isolated
def test_a_child_may_free_tensors_and_read_arrays_whatever_go_was_doing():
    threading.Thread(target=churn, daemon=True).start()
    tensors = [leaf(values(64, 64)) for _ in range(100)]
    tensors[0].register_hook(lambda grad: tensors)
    arrays = [mc.ones((64, 64)).numpy(), mc.asarray(values(64, 64), copy=False)]

    def child():
        assert arrays[0].sum() == 64 * 64
        tensors.clear()
        arrays.clear()
        gc.collect()

    for _ in range(10):
        in_forked_child(child)
    assert subprocess.run(["true"]).returncode == 0
    assert subprocess.run(["true"], preexec_fn=os.getpid).returncode == 0


def test_a_child_may_leave_its_blocks_and_exit_normally():
    done = run_python("""
        import os, sys, warnings
        import meshcast as mc
        warnings.simplefilter("ignore")
        x = mc.ones((64, 64))
        with mc.no_grad(), mc.trace():
            if not os.fork():
                sys.exit(7)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """)
    assert (done.returncode, done.stdout, done.stderr) == (0, "7\n", "")


def test_a_child_that_returns_from_a_hook_ends_with_a_message():
    done = run_python("""
        import os
        import meshcast as mc
        w = mc.ones(1, requires_grad=True)
        w.register_hook(lambda grad: grad if os.fork() else None)
        w.backward()
        print(os.waitstatus_to_exitcode(os.wait()[1]), w.grad.item())
    """)
    assert (done.returncode, done.stdout) == (0, "1 1.0\n")
    assert "spawn" in done.stderr


def test_exit_is_clean_with_tensors_and_daemon_threads_alive():
    done = run_python("""
        import ctypes, sys, threading, time
        import meshcast as mc
        x = mc.ones((256, 256), requires_grad=True)
        array, wide = x.numpy(), mc.broadcast_to(mc.ones(1), (8, 2**40))
        line = mc.dist.shard_tensor(x, mc.dist.ProcessMesh([0, 1]), [mc.dist.Shard(0)])

        def backward_with(hook):
            y = x * 2
            y.register_hook(hook)
            (y @ y).sum().backward()

        def traced():
            with mc.trace():
                line @ x

        def repeat(work):
            while True:
                work()

        for work in [
            lambda: x @ x,
            lambda: x.grad,
            lambda: backward_with(lambda grad: time.sleep(0.001)),
            lambda: backward_with(lambda grad: repeat(lambda: x @ x)),
            lambda: mc.custom_op("same")(lambda x: x)(x),
            lambda: wide @ wide.T,
            traced,
        ]:
            threading.Thread(target=repeat, args=[work], daemon=True).start()

        class Last:
            def __del__(self, x=x, sleep=time.sleep):
                x + x
                sleep(0.05)

        sys.last = Last()
        # The threads also get time to wake when Python is gone altogether.
        libc = ctypes.CDLL(None)
        getattr(libc, "__cxa_atexit")(libc.usleep, ctypes.c_void_p(100_000), None)
        time.sleep(0.1)
        sys.exit(3)
    """)
    assert (done.returncode, done.stderr) == (3, "")
