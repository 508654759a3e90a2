"""Ctrl-C stops the main thread's long work, and nothing else."""

import contextlib
import faulthandler
import os
import signal
import threading
import time

import pytest

import meshcast as mc
from isolated import isolated, run_python
from pykit import R, leaf, on_line, values


def endless(x=None):
    """Takes hours, and next to no memory."""
    wide = mc.broadcast_to(mc.ones(1) if x is None else x, (8, 2**40))
    return wide @ wide.T


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


@contextlib.contextmanager
def ctrl_c_soon():
    timer = threading.Timer(0.05, press_ctrl_c)
    timer.start()
    yield
    timer.join()


def assert_stops(work):
    with pytest.raises(KeyboardInterrupt) as caught, ctrl_c_soon():
        work()
    assert caught.value.__context__ is None
    assert_usable()


def assert_usable():
    assert (mc.ones((512, 512)) @ mc.ones((512, 512))).sum().item() == 512**3


def keep_working(until):
    while not until():
        assert_usable()


@isolated
def test_ctrl_c_stops_each_kind_of_long_work_once():
    assert_stops(endless)
    assert_stops(lambda: endless(on_line(mc.ones(1), R)))
    with mc.no_grad(), mc.trace():
        assert_stops(endless)
    assert_stops(lambda: mc.custom_op("slow")(endless)(mc.ones(1)))
    w = leaf(values(2))
    w.register_hook(lambda grad: endless())
    assert_stops(w.sum().backward)
    assert w.grad is None


@isolated
def test_ctrl_c_outside_a_call_does_not_stop_a_later_one():
    assert_usable()
    assert_stops(lambda: time.sleep(60))


@isolated
def test_a_hook_may_catch_the_interrupt():
    def hook(grad):
        with pytest.raises(KeyboardInterrupt), ctrl_c_soon():
            time.sleep(60)

    w = leaf(values(2))
    y = w * 3
    y.register_hook(hook)
    y.sum().backward()
    assert w.grad.tolist() == [3, 3]


@isolated
def test_a_handler_of_the_users_keeps_working():
    assert_stops(endless)
    heard = []
    signal.signal(signal.SIGINT, lambda *_: heard.append(True))
    with ctrl_c_soon():
        keep_working(until=lambda: heard)
    assert heard == [True]
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with ctrl_c_soon():
        end = time.monotonic() + 0.2
        keep_working(until=lambda: time.monotonic() > end)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    assert_stops(endless)


@isolated
def test_other_threads_carry_on():
    stop, finished = threading.Event(), []
    worker = threading.Thread(target=lambda: finished.append(keep_working(until=stop.is_set)))
    worker.start()
    assert_stops(endless)
    with pytest.raises(KeyboardInterrupt), ctrl_c_soon():
        time.sleep(60)
    time.sleep(0.1)
    stop.set()
    worker.join()
    assert finished == [None]


@isolated
def test_faulthandler_does_not_matter():
    for change in (faulthandler.enable, faulthandler.disable):
        change()
        assert_stops(endless)
        with pytest.raises(mc.Error):
            mc.ones(2) + mc.ones(3)
    with open(os.devnull, "w") as sink:
        faulthandler.register(signal.SIGINT, sink, chain=True)
        assert_stops(endless)


def test_another_thread_may_import_and_an_uncaught_interrupt_ends_the_process():
    done = run_python("""
        import os, signal, threading
        importer = threading.Thread(target=__import__, args=["meshcast"])
        importer.start()
        importer.join()
        import meshcast as mc
        threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
        wide = mc.broadcast_to(mc.ones(1), (8, 2**40))
        wide @ wide.T
    """)
    assert done.returncode == -signal.SIGINT
    assert done.stderr.count("KeyboardInterrupt") == 1
