"""What becomes of the tensors that go into a user's function, and of the memory that comes out."""

import gc
import warnings

import numpy as np
import pytest

import meshcast as mc
from meshcast import dist
from pykit import S0, leaf, on_line

COUNTS = np.arange(4, dtype="float32")


def as_function(forward, backward=None):
    methods = {"forward": lambda _, x: forward(x), "backward": lambda _, grad: backward(grad)}
    members = {name: staticmethod(method) for name, method in methods.items()}
    return type("Mine", (mc.autograd.Function,), members).apply


CALLERS = {
    "Function": as_function,
    "custom_op": lambda fn: mc.custom_op("mine", signature="a->a", split="a")(fn),
    "local_map": lambda fn: dist.local_map(fn, [[S0]]),
    "recompute": lambda fn: lambda x: mc.recompute(fn, x),
}
WRITES = {
    "operator": lambda x: x.__iadd__(1),
    "method": lambda x: x.add_(1),
    "item": lambda x: x.__setitem__(..., x + 1),
}


@pytest.fixture(autouse=True)
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("caller", CALLERS)
@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_an_argument_warns_unless_it_is_used(caller, write):
    def used(x):
        WRITES[write](x)
        return x

    def lost(x):
        result = x * 2
        WRITES[write](x)
        return result

    x = on_line(COUNTS)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = CALLERS[caller](used)(x)
        assert result.tolist() == [1, 2, 3, 4]
        WRITES[write](result)
        del result
        assert not caught
    with pytest.warns(UserWarning, match="argument, was changed and then dropped unread"):
        assert CALLERS[caller](lost)(x).tolist() == [0, 2, 4, 6]
    assert x.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("caller", CALLERS)
def test_arguments_are_freed_without_the_collector(caller):
    before = mc.memory_stats()["live_bytes"]
    assert CALLERS[caller](lambda x: x * 2)(on_line(mc.ones(1 << 18))).sum().item() == 1 << 19
    assert mc.memory_stats()["live_bytes"] == before


def through_one_buffer(size):
    buffer = np.zeros(size, "float32")

    def doubled(x):
        np.multiply(x.numpy(), 2, out=buffer)
        return mc.from_dlpack(buffer)

    return doubled


def test_a_callback_may_return_the_same_buffer_each_time():
    for caller, size in ("Function", 4), ("custom_op", 2), ("local_map", 2):
        doubled = CALLERS[caller](through_one_buffer(size))
        first, second = doubled(on_line(COUNTS)), doubled(on_line(-COUNTS))
        assert (first.tolist(), second.tolist()) == ([0, 2, 4, 6], [0, -2, -4, -6])
    x, doubled = leaf(COUNTS), as_function(lambda x: x * 2, through_one_buffer(4))
    (doubled(x) * 2 + doubled(x) * 5).sum().backward()
    assert x.grad.tolist() == [14] * 4


def test_a_borrowed_result_that_is_saved_has_a_second_derivative():
    class Exp(mc.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            result = mc.from_dlpack(np.exp(x.numpy()))
            ctx.save_for_backward(result)
            return result

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0]

    x = leaf(COUNTS)
    (slope,) = mc.grad(Exp.apply(x).sum(), x, create_graph=True)
    np.testing.assert_array_equal(mc.grad(slope.sum(), x)[0].numpy(), np.exp(COUNTS))
