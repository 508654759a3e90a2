"""Callbacks may fail, recurse and call back in, and threads may do all of it at once."""

import gc
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import meshcast as mc
from isolated import isolated
from pykit import S0, assert_close, leaf, on_line, refused, values

X = values(4, 4)


def function(forward=lambda x: x * 1, backward=lambda grad: grad):
    class Mine(mc.autograd.Function):
        pass

    Mine.forward = staticmethod(lambda ctx, x: forward(x))
    Mine.backward = staticmethod(lambda ctx, grad: backward(grad))
    return Mine.apply


def in_hook(callback):
    w = leaf(X)
    w.register_hook(callback)
    w.sum().backward()


def in_forward(callback):
    function(forward=callback)(leaf(X))


def in_backward(callback):
    function(backward=callback)(leaf(X)).sum().backward()


def in_kernel(callback):
    mc.custom_op("Mine", "ab->ab", split="a")(lambda x: callback(x))(on_line(X))


def in_op_backward(callback):
    op = mc.custom_op("Mine")(lambda x: x)
    op.register_backward(lambda grad, x: callback(grad))
    op(leaf(X)).sum().backward()


def in_local_map(callback):
    mc.dist.local_map(callback, [[S0]])(on_line(X))


def in_recompute(callback):
    mc.recompute(callback, leaf(X))


PLACES = [in_hook, in_forward, in_backward, in_kernel, in_op_backward, in_local_map, in_recompute]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("kind", [LookupError, RuntimeError, StopIteration, SystemExit])
def test_an_exception_arrives_as_itself(place, kind):
    error = kind("7: mine")

    def fail(tensor):
        with mc.no_grad():
            raise error

    with pytest.raises(kind) as caught:
        place(fail)
    assert caught.value is error
    assert traceback.extract_tb(error.__traceback__)[-1].name == "fail"
    assert mc.is_grad_enabled()
    place(lambda tensor: tensor * 2)


@pytest.mark.parametrize("place", [in_hook, in_backward, in_kernel, in_op_backward])
@pytest.mark.parametrize(
    "wrong", [lambda t: t.sum(), lambda t: t.astype(mc.int32), lambda t: (t, t), lambda t: "text"]
)
def test_a_wrong_result_names_the_callback(place, wrong):
    with pytest.raises(mc.Error, match="hook" if place is in_hook else "Mine"):
        place(wrong)


def test_a_kernel_may_be_a_ufunc_or_a_builtin():
    assert_close(mc.custom_op("sine", "ab->ab", split="a")(np.sin)(on_line(X)), np.sin(X))
    assert_close(mc.custom_op("size", "ab->ab", split="a")(abs)(on_line(X)), abs(X))
    assert mc.custom_op("larger")(max)(mc.asarray(1), mc.asarray(2)).item() == 2


def test_a_forward_must_be_callable():
    class Broken(mc.autograd.Function):
        forward = 3

    with refused(TypeError, "Broken", "forward"):
        Broken.apply(X)


@isolated
def test_unbounded_recursion_raises():
    def recurse_everywhere():
        for place in PLACES:

            def again(tensor, place=place):
                with mc.enable_grad():
                    place(again)

            with pytest.raises(RecursionError):
                place(again)
            place(lambda tensor: tensor)

    recurse_everywhere()
    sys.setrecursionlimit(10**8)
    recurse_everywhere()
    threading.stack_size(128 << 10)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(recurse_everywhere).result()


@isolated
def test_a_hook_may_use_gradients_and_run_backward():
    def hook(grad):
        handle.remove()
        w.grad = mc.ones(w.shape)
        with mc.enable_grad():
            (w * 2).sum().backward()
            with ThreadPoolExecutor(1) as pool:
                pool.submit(lambda: (w * 4).sum().backward()).result()
        w.register_hook(lambda grad: None)
        return grad + w.grad

    w = leaf(X)
    handle = w.register_hook(hook)
    w.sum().backward()
    assert (w.grad.numpy() == 7 + 8).all()


@isolated
def test_eight_threads_train_and_read_shared_tensors():
    inputs, targets = on_line(values(256, 128)), mc.asarray(values(256, 128, seed=1))
    shared = leaf(values(128))
    double = function(lambda x: x * 2, lambda grad: grad * 2)

    def train(seed):
        w = leaf(values(128, 128, seed=seed))
        w.register_hook(lambda grad: grad / 2)
        for _ in range(10):
            ((double(inputs @ w) - targets) ** 2).mean().backward()
            shared.sum().backward()
            with mc.no_grad():
                w -= w.grad
            w.grad = None
        return w.numpy()

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(train, range(8)))
    assert (shared.grad.numpy() == 80).all()
    np.testing.assert_array_equal(together, [train(seed) for seed in range(8)])


def test_a_thread_may_end_inside_a_block():
    def enter():
        mc.no_grad().__enter__()
        mc.trace().__enter__()

    gc.collect()
    baseline = mc.memory_stats()["handles"]
    thread = threading.Thread(target=enter)
    thread.start()
    thread.join()
    assert mc.memory_stats()["handles"] == baseline
    assert mc.is_grad_enabled()
