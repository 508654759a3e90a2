"""The largest shapes and programs that a user can ask for. None may end the process inside XLA."""

import numpy as np
import pytest

import meshcast as mc
from meshcast.nn import functional as F
from pykit import XLA

ENORMOUS = {
    "add": lambda x: x + 1,
    "zeros": lambda x: mc.zeros_like(x),
    "arange": lambda x: mc.arange(x.size, device=XLA),
    "rand": lambda x: mc.rand(x.shape, device=XLA),
    "sum": lambda x: x.sum(),
    "product": lambda x: x @ x,
    "sort": lambda x: mc.argsort(x),
    "scan": lambda x: mc.cumulative_sum(x),
    "nonzero": lambda x: mc.nonzero(x),
    "unique": lambda x: mc.unique_values(x),
    "repeat": lambda x: mc.repeat(x[:2], mc.asarray([x.size, 1], device=XLA)),
    "sum of nothing": lambda x: mc.zeros((0, x.size), device=XLA).sum(0),
    "scores": lambda x: F.scaled_dot_product_attention(*[x[None, : 2**32, None]] * 3),
}


def repeated(size):
    return mc.broadcast_to(mc.asarray([1.5], device=XLA), (size,))


@pytest.mark.parametrize("size", [2**40, 2**55])
@pytest.mark.parametrize("name", ENORMOUS)
def test_what_no_device_could_hold_is_refused_at_once_and_spoils_nothing(name, size):
    waiting = mc.ones(2, device=XLA) + 1
    with pytest.raises(MemoryError, match="cannot allocate"):
        ENORMOUS[name](repeated(size))
    assert waiting.tolist() == [2, 2]


@pytest.mark.parametrize("size", [2**31 + 1, 2**55])
def test_an_enormous_broadcast_can_be_indexed(size):
    x = repeated(size)
    assert (x[-3:] + x[[size - 1, -size, 3]]).tolist() == [3, 3, 3]
    with pytest.raises(IndexError, match=f"index {size} is out of range"):
        x[[size]].numpy()


def test_the_most_dimensions():
    def results(device):
        x = mc.asarray(np.arange(16.0).reshape((2,) * 4 + (1,) * 28), device=device)
        turned = mc.permute_dims(x, tuple(reversed(range(32))))
        found = [x + turned, x[[1, 0]], mc.sort(-x, axis=1), x @ x, mc.cumulative_sum(x, axis=2)]
        return [*found, mc.argmax(x, axis=0), mc.concat([x, x]), mc.tril(x), *mc.nonzero(x)]

    assert [y.tolist() for y in results(XLA)] == [y.tolist() for y in results("cpu")]


def test_a_join_of_many_parts():
    rows = np.arange(1200, dtype=np.float32).reshape(600, 2)
    parts = [mc.asarray(row, device=XLA) for row in rows]
    assert mc.concat(parts).tolist() == rows.ravel().tolist()
