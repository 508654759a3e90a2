"""The subclass keeps PyTorch's semantics. Most cases run on a plain tensor and on a sharded one."""

import copy
import io
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import meshcast as mc
import meshcast.torch as mct
from meshcast import dist
from meshcast.dist import Shard
from mpikit import environment
from with_torch.tiny import COLUMNS, GRID, ROW, ROWS, assert_close, grads, without_fallbacks

CASES = []


def case(function):
    CASES.append(function)
    return function


@case
def promotion(x):
    n = x.long()
    wide = torch.tensor(2.0, dtype=torch.float64)
    return n / 2, n * 1.5, x * wide, n.int() + torch.tensor(3), (x > 0) + (x > 1), x.half() * n


@case
def views_see_writes(x):
    row, column, flat, turned = x[1], x[:, 2], x.view(-1), x.t()
    x.mul_(2)
    row.add_(1)
    flat[::3] = -1
    turned[1:3, ::2].zero_()
    x.diagonal().fill_(7)
    x.unfold(1, 2, 3)[0].neg_()
    x.expand(2, 5, 7)[1, 4].sub_(3)
    x.as_strided((2, 2), (7, 3), 8).add_(100)
    first, second = x.split([2, 3])
    first.copy_(second[1:])
    x.unbind()[0][torch.tensor([0, 5])] = 9.0
    return x, row, column, flat, turned


@case
def shapes_change_in_place(x):
    seen = x[:]
    x.t_().unsqueeze_(0)
    x[0, 2] = 5
    return x, seen


@case
def strides(x):
    y = x.t()
    image = x.view(1, 5, 7, 1).expand(2, 5, 7, 3).contiguous(memory_format=torch.channels_last)
    return y, y + 1, y.clone(), y.contiguous(), x[1:, ::2], x.expand(3, 5, 7), image.relu()


@case
def copies_do_not_see_writes(x):
    kept = x.clone(), x + 0, x.double(), torch.cat([x]), x.t().contiguous(), copy.deepcopy(x)
    x.zero_()
    return kept


@case
def data(x):
    p = nn.Parameter(x)
    old = p.data
    p.data = torch.ones(5, 7)
    p.data += 1
    other = p.data
    p.data = old
    p.data[0].mul_(3)
    q = nn.Parameter(x.clone())
    q.data = q.data[:2].double()
    return p, x, other, q


@case
def writes_to_a_plain_tensor(x):
    total, into, out = torch.zeros(5, 7), torch.zeros(6, 7), torch.empty(0)
    total += x
    into[1:] = x
    into.index_add_(0, torch.tensor([0, 0, 1, 2, 3]), x)
    torch.add(x, 1, out=out)
    assert {type(total), type(into), type(out)} == {torch.Tensor}
    return total, into, out


@case
def gradients_through_writes_to_views(x):
    y = x.requires_grad_() * 2
    row = y[1]
    y[:, 2:4] *= x[:, :2]
    y.t()[0].sin_()
    (y.sum() + row.square().sum()).backward()
    return x.grad


@case
def hooks(x):
    seen = []
    x.requires_grad_().register_hook(lambda grad: grad * 2)
    x.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
    y = F.silu(x)
    y.retain_grad()
    y.register_hook(lambda grad: grad + 1)
    y.square().sum().backward()
    return x.grad, y.grad, seen


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


@case
def functions(x):
    return torch.autograd.grad(Cube.apply(x.requires_grad_()).sum(), x)


@case
def second_derivatives(x):
    w = torch.linspace(-1, 1, 21).view(3, 7).requires_grad_()
    y = F.cross_entropy(F.linear(F.layer_norm(x.requires_grad_(), [7]), w), torch.arange(5) % 3)
    first = torch.autograd.grad(y, [x, w], create_graph=True)
    return first, torch.autograd.grad(sum(g.square().sum() for g in first), [x, w])


@case
def a_graph_is_kept_when_asked(x):
    y = F.gelu(x.requires_grad_()).sum()
    y.backward(retain_graph=True)
    y.backward()
    with pytest.raises(RuntimeError, match="second time"):
        y.backward()
    return x.grad


@case
def an_input_may_change_after_a_frozen_layer(x):
    h = x.requires_grad_() * 1
    h += F.linear(h, torch.eye(7).flip(0))
    h.square().sum().backward()
    return x.grad


@case
def saved_tensors_hooks(x):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda t: t):
        y = checkpoint(F.gelu, F.silu(x.requires_grad_()), use_reentrant=False)
    y.sum().backward()
    return x.grad


@case
def inference_mode(x):
    with torch.inference_mode():
        y = F.linear(x.t()[1:].reshape(5, 6), x[:, 1:])
        y[0] = 1
        return y.softmax(-1), x.flatten()


@case
def transforms(x):
    return torch.func.grad(lambda t: F.gelu(t).sum())(x), torch.vmap(F.silu)(x)


@case
def reading(x):
    shown = f"{x.sum():.3f} {x[0, :2].tolist()} {x.numpy()[1, 1]} {int(x.argmax())} {len(x)}"
    return torch.tensor(list(shown.encode())), torch.tensor(np.asarray(x)), torch.from_dlpack(x)


@case
def a_module_of_pytorchs_own(x):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(7, 1, 9, dropout=0.0)
    if isinstance(x, mct.Tensor):
        mct.parallelize(layer, x.process_mesh, {"linear1": COLUMNS, "linear2": ROWS})
    (layer(x) * x).sum().backward()
    with torch.no_grad():
        return list(grads(layer).values()), layer.eval()(x[:, None])


def start():
    return torch.arange(35.0).view(5, 7).cos() * 3


def described(found):
    if isinstance(found, list | tuple):
        return [described(each) for each in found]
    return found.dtype, found.shape, found.stride(), found.requires_grad


@pytest.mark.parametrize("layout", [(ROW, [Shard(0)]), (GRID, [Shard(1), Shard(0)])])
@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_it_is_as_in_pytorch(function, layout):
    found, wanted = (
        without_fallbacks(function, mct.shard_tensor(start(), *layout)),
        function(start()),
    )
    assert_close(found, wanted, 2e-5)
    assert described(found) == described(wanted)


@pytest.fixture
def x():
    return mct.shard_tensor(start(), ROW, [Shard(0)])


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x.t().view(-1),
        lambda x: x + torch.ones(2),
        lambda x: x.long().add_(0.5),
        lambda x: x[:1].add_(x),
        lambda x: x.expand(2, 5, 7).add_(1),
        lambda x: x @ x.t().double(),
        lambda x: F.linear(x, x.double()),
        lambda x: x.requires_grad_().add_(1),
        lambda x: x.requires_grad_().numpy(),
        lambda x: (y := x.requires_grad_().exp(), y.add_(1), y.sum().backward()),
        lambda x: x[torch.tensor([5])],
        lambda x: F.embedding(torch.tensor([-1]), x),
    ],
)
def test_a_mistake_raises_what_pytorch_does(mistake, x):
    with pytest.raises((RuntimeError, IndexError)) as wanted:
        mistake(start())
    with pytest.raises(wanted.type):
        mistake(x)


def test_wrap_and_unwrap_keep_the_layout_and_share_no_writes(x):
    value = mct.unwrap(x)
    again = mct.wrap(value)
    again.add_(1)
    value *= 2
    assert again.placements == value.placements == [Shard(0)]
    assert_close((x, again, torch.from_dlpack(value)), (start(), start() + 1, start() * 2))
    assert type(mct.unshard(x)) is torch.Tensor
    assert mct.unwrap(start().bfloat16()).dtype is mc.bfloat16
    assert (x.device.type, mct.wrap(mc.ones(2, device="xla_cpu")).device.type) == ("cpu", "cpu")


def test_a_placed_tensor_keeps_its_layout_and_so_does_its_gradient(x):
    x.copy_(torch.ones(7)).requires_grad_()
    whole = mct.reshard(x, ROW, [dist.Replicate()])
    (mct.unshard(whole) * start()).sum().backward()
    assert x.placements == x.grad.placements == copy.deepcopy(x).placements == [Shard(0)]
    assert_close(x.grad, start())


def test_what_is_pickled_opens_without_meshcast(x):
    torch.save({"x": x, "p": nn.Parameter(x)}, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert [type(each) for each in loaded.values()] == [torch.Tensor, nn.Parameter]
    assert_close([*loaded.values(), pickle.loads(pickle.dumps(x))], [start()] * 3)
    assert "Shard(0)" in repr(x)


def test_a_fallback_is_never_silent(x):
    with mc.trace() as trace:
        found, line = torch.linalg.svdvals(x), sys._getframe().f_lineno
    assert_close(found, torch.linalg.svdvals(start()))
    [fallback] = trace.fallbacks
    assert ("svd" in fallback.op, fallback.site) == (True, f"{__file__}:{line}")
    assert "fall back" in trace.summary()
    with mc.conversion_policy("warn"), pytest.warns(mc.ConversionWarning, match="run by PyTorch"):
        torch.linalg.svdvals(x)
    with mc.conversion_policy("error"), pytest.raises(mc.ConversionError, match="svd"):
        torch.linalg.svdvals(x)


def test_draws_follow_pytorchs_seed_on_every_layout(x):
    def draws(x, seed):
        torch.manual_seed(seed)
        own = torch.Generator().manual_seed(5)
        noise = (
            F.dropout(x, 0.5),
            torch.randn_like(x),
            x.clone().uniform_(),
            x.sigmoid().bernoulli(),
        )
        return [*noise, torch.rand(3), x.clone().normal_(generator=own)]

    first, other = draws(x, 1), draws(x, 2)
    assert_close(draws(mct.wrap(mc.asarray(start().numpy())), 1), first, 0)
    assert [torch.equal(*pair) for pair in zip(first, other, strict=True)] == [False] * 5 + [True]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_any_autocast_applies(device):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(7, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 3))
    ours = mct.parallelize(copy.deepcopy(plain), ROW, {"0": COLUMNS, "3": ROWS})

    def run(model):
        y = model(start())
        return y, y @ y.t(), F.cross_entropy(y, torch.arange(5) % 3)

    with torch.autocast("cpu", torch.bfloat16):
        wanted = run(plain)
    # torch.autocast("cuda") turns itself off where PyTorch has no GPU.
    torch.set_autocast_dtype(device, torch.bfloat16)
    torch.set_autocast_enabled(device, True)
    try:
        found = run(ours)
    finally:
        torch.set_autocast_enabled(device, False)
        torch.clear_autocast_cache()
    assert described(found) == described(wanted)
    for loss in found[2], wanted[2]:
        loss.backward()
    assert_close((found, grads(ours)), (wanted, grads(plain)), 0.02)


def test_to_cuda_asks_meshcast_for_the_device(x):
    assert x.to("cpu") is x.cpu() is x
    if "cuda" in mc.devices():
        assert (mct.unwrap(x.to("cuda")).device, x.cuda().device.type) == ("cuda", "cpu")
    else:
        with pytest.raises(mc.DeviceError):
            x.to("cuda", torch.float16)


def run_python(source):
    command = [sys.executable, "-c", source]
    return subprocess.run(command, env=environment(), capture_output=True, text=True, check=False)


def test_importing_meshcast_imports_no_pytorch():
    done = run_python("import meshcast, sys; print('torch' in sys.modules)")
    assert done.stdout == "False\n", done.stderr


@pytest.mark.parametrize(
    ("stand_in", "words"),
    [
        ("types.SimpleNamespace(__version__='2.9.1+cpu')", "2.11 or newer, but this is 2.9.1"),
        ("None", "pip"),
    ],
)
def test_a_pytorch_that_is_too_old_or_missing_is_named(stand_in, words):
    done = run_python(
        f"import sys, types; sys.modules['torch'] = {stand_in}; import meshcast.torch"
    )
    assert words in done.stderr.splitlines()[-1]
