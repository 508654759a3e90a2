"""Calls that PyTorch's own samples lack, through the subclass against plain PyTorch."""

import math

import pytest
import torch
from torch import tensor
from torch.nn import functional as F
from torch.nn.utils import rnn

from with_torch.op_cases import MESHES, Case, at_random, by_torch, run, verdict

GRID = torch.arange(12.0).view(3, 4)
TRACKED = GRID.cos().exp().requires_grad_()
GAPS = tensor([[1, math.nan, 3, math.nan], [2, 5, math.nan, 5], [4, 4, 1, 0]])
BELOW = tensor([[-1, 0, 1, 0]])
BYTES = tensor([2, 255], dtype=torch.uint8)
LEAST = tensor([-128, 127], dtype=torch.int8)


def through_packing(x, lengths):
    torch.manual_seed(0)
    packed = rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
    y = rnn.pad_packed_sequence(torch.nn.LSTM(4, 2)(packed)[0])[0]
    # The layer's weights were drawn, but by PyTorch, so the values can be compared.
    torch.manual_seed(0)
    return y


def extremes(reduce):
    return lambda x: x.scatter_reduce(0, (x > 3).long(), x, reduce, include_self=False)


TAKEN = {
    "index_fill from the end": (lambda x, i: x.index_fill(0, i, 3), GRID, tensor([-1])),
    "a number that wraps": (lambda x: x > -1, BYTES),
    "a float that wraps": (lambda x: (-x).byte(), GRID),
    "a 0-d float is rounded": (lambda x: x == tensor(0.1), tensor([0.1], dtype=torch.bfloat16)),
    "fmod of the least": (lambda x: (x.fmod(3), x.div(3, rounding_mode="trunc")), LEAST),
    "integer factors": (lambda x: x[0].addmv(x.T, x[:, 0], alpha=1.5), GRID.long()),
    "scatter's largest NaN": (extremes("amax"), GAPS),
    "scatter's least NaN": (extremes("amin"), GAPS),
    "running NaN": (lambda x: (*x.cummax(1), *x.cummin(1)), GAPS),
    "median NaN": (lambda x: (*x.median(1), *x.nanmedian(1)), GAPS),
    "pooled NaN": (lambda x: F.max_pool3d(x.view(1, 3, 2, 2), 2, 1, return_indices=True), GAPS),
    "running infinities": (lambda x: x.logcumsumexp(0), tensor([-1.0, -1, 1, 1]) * math.inf),
    "resized bytes": (
        lambda x: F.interpolate(x, scale_factor=1.7, mode="bilinear"),
        GRID.byte()[None, None],
    ),
    "a transposed determinant": (lambda x: x[:, 1:].T.det(), TRACKED),
    "a rank to out": (lambda x, out: torch.linalg.matrix_rank(x, out=out), GRID, tensor(0)),
    "a view transposed in place": (lambda x: (x * 1)[:, 1:].t_() * GRID[:, :3], TRACKED),
    "and then written": (lambda x: (x * 1)[:, 1:].t_().mul_(GRID[:, :3]), TRACKED),
    "a view unsqueezed in place": (lambda x: (x * 1)[1].unsqueeze_(1).mul_(2).squeeze_(), TRACKED),
    "packed sequences": (
        through_packing,
        torch.arange(24.0).cos().view(3, 2, 4).requires_grad_(),
        tensor([2, 3]),
    ),
}
REFUSED = {
    "scatter from the end": (lambda x, i: x.scatter(0, i, 1), GRID, BELOW),
    "scatter_add from the end": (lambda x, i: x.scatter_add(0, i, x), GRID, BELOW),
    "scatter_reduce from the end": (lambda x, i: x.scatter_reduce(0, i, x, "amax"), GRID, BELOW),
    "index_add from the end": (lambda x, i: x.index_add(0, i, x[:1]), GRID, tensor([-1])),
    "unpool from the end": (lambda x, i: F.max_unpool1d(x[None, :1], i[None], 2), GRID, BELOW),
    "a class too large": (lambda i: F.one_hot(i, 3), tensor([3, 0])),
    "a class below zero": (F.one_hot, BELOW),
    "a prediction above 1": (F.binary_cross_entropy, GRID, GRID * 0),
    "a target above 1": (F.binary_cross_entropy, GRID * 0, GRID),
    "a probability above 1": (lambda x: x.bernoulli_(x.clone()), GRID),
    "integers over zero": (lambda i: i // i, BELOW),
    "a remainder over zero": (lambda i: i % 0, BELOW),
    "a wrong output_size": (lambda i: i.repeat_interleave(i, output_size=9), tensor([1, 2])),
    "a copy to an expansion": (lambda x: x[:1].expand(3, 4).copy_(x + 1), GRID),
}


def case_from(table, name):
    function, *args = table[name]
    return Case(name, function, tuple(args), {})


@pytest.mark.parametrize("name", TAKEN)
def test_a_call_gives_what_pytorch_gives(name):
    case = case_from(TAKEN, name)
    want = run(case)
    assert not want.has_drawn
    for mesh in MESHES:
        kind, reason = verdict(case, want, at_random(name, mesh))
        assert kind in ("native", "fallback"), reason


@pytest.mark.parametrize("name", REFUSED)
def test_a_call_that_pytorch_refuses_gives_no_number(name):
    case = case_from(REFUSED, name)
    assert by_torch(case) is None
    with pytest.raises((RuntimeError, IndexError)):
        run(case, at_random(name))
