"""A write changes one tensor, in place if it can, and is never dropped in silence."""

import warnings

import numpy as np
import pytest

import meshcast as mc
from pykit import S0, P, R, assert_close, leaf, on_line, refused, values

VIEWS = {
    "slice": lambda x: x[:2],
    "row": lambda x: x[1],
    "row by tensor": lambda x: x[mc.asarray(1)],
    "view of a view": lambda x: x[1:][0].reshape(2, 2),
    "transpose": lambda x: x.T,
    "flatten": lambda x: x.flatten(),
    "flip": mc.flip,
    "split": lambda x: mc.split(x, 2)[1],
    "unstack": lambda x: mc.unstack(x)[0],
    "broadcast": lambda x: mc.broadcast_arrays(mc.ones(4), x)[1],
    "detach": lambda x: x.detach(),
    "shard": lambda x: x.local_shards()[0],
    "iteration": lambda x: next(iter(x)),
}


@pytest.mark.parametrize("make", [mc.asarray, on_line])
@pytest.mark.parametrize("name", VIEWS)
def test_a_view_refuses_writes_while_its_base_is_held(name, make):
    x = make(values(4, 4))
    view = VIEWS[name](x)
    for method, args in ("zero_", ()), ("copy_", (1,)), ("add_", (1,)), ("__setitem__", (0, 1)):
        with refused(
            ValueError, method.removeprefix("__").removesuffix("__"), "view", unchanged=[x, view]
        ):
            getattr(view, method)(*args)
    assert not view.clone().zero_().numpy().any()
    del x
    assert not view.zero_().numpy().any()


def test_the_error_gives_the_spelling_that_works():
    x = on_line(values(12, 2))
    with refused(ValueError, "zero_", "x[:2] = 0"):
        x[:2].zero_()
    with refused(ValueError, "mul_", "x[1::2, 0] *= 3"):
        x[1::2, 0].mul_(3)
    with refused(ValueError, "setitem", "x[3, 1] = 5"):
        x[3][1] = 5
    w = leaf(values(3))
    w.sum().backward()
    with refused(ValueError, "zero_", "x[0] = 0"):
        w.grad[0].zero_()
    w.grad[0] = 0
    assert w.grad.tolist() == [0, 1, 1]


def test_a_copy_is_no_view():
    x = mc.ones(4)
    for copy in x[[0, 1]], x[x > 0], x[True], x.astype(x.dtype), mc.tile(x, 1), mc.repeat(x, 1):
        copy[0] = 5
    assert x.tolist() == [1] * 4


def test_a_view_that_is_changed_and_dropped_unread_warns():
    x = on_line(mc.zeros((4, 2)))

    def add_to_rows():
        for row in x:
            row += 1

    with pytest.warns(UserWarning, match="dropped unread") as caught:
        add_to_rows()
    assert (len(caught), caught[0].filename, x.numpy().any()) == (4, __file__, False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        x[1:3] += 1
        read, alone = x[0], mc.zeros(4)[1:]
        read += 5
        alone += 1
        assert read.tolist() == [5, 5]
        del read, alone
    assert (caught, x[:, 0].tolist()) == ([], [0, 1, 1, 0])


def addresses(x):
    return [piece.numpy().ctypes.data for piece in x.local_shards().values()]


@pytest.mark.parametrize("make", [mc.asarray, on_line])
def test_writing_a_row_does_not_copy_the_tensor(make):
    want = values(256, 32)
    x, sharded = make(want), on_line(values(4, 32))
    before = addresses(x)
    for target, value in (x, sharded), (want, sharded.numpy()):
        target[3] = 1
        target[[5, 200, 5]] = value[:3]
        target[126:130] = value
        target[7] = target[200]
        target[9] += target[10]
        assert addresses(x) == before
    row, old = x[200], want[200].copy()
    x[200] = want[200] = 0
    assert addresses(x) == before
    assert_close(x, want)
    assert_close(row, old)


def test_a_write_changes_no_other_tensor_and_no_saved_value():
    want = values(64, 64)
    x, w = mc.asarray(want), leaf(values(64, 64))
    flipped, array, loss = x[::-1], x.numpy(), (x * w).sum()
    x[1:] = x[:-1]
    loss.backward()
    assert_close(x[1:], want[:-1])
    for kept in flipped[::-1], mc.asarray(array), w.grad:
        assert_close(kept, want)


def test_in_place_methods():
    x = leaf(np.array([1.0, 4.0]))
    y = x.clone()
    assert y.add_(1).mul_(x).sub_(2).div_(2).neg_().abs_().pow_(2).clip_(1).sqrt_() is y
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([1, 9], [0, 4.5])
    with refused(RuntimeError, "setitem", "no_grad", unchanged=[x]):
        x[0] = 0
    with refused(TypeError, "div_", "dtype"):
        mc.arange(3).div_(2)
    pending = on_line(mc.arange(4.0), P).fill_(1)
    assert (pending.tolist(), pending.placements) == ([1] * 4, [R])
    assert on_line(mc.zeros(4)).copy_(mc.ones(4)).placements == [S0]
