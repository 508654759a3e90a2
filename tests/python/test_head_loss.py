"""A head and its loss as one op give what the two ops do, without all the logits."""

import numpy as np
import pytest

import meshcast as mc
from meshcast import dist
from meshcast.nn import functional as F
from pykit import GRID, S0, XLA, R, refused, values

# These make several blocks of rows, and uneven shards.
ROWS, CLASSES = (3, 301), 16_001
LAYOUTS = {"dense": None, "classes": ([R, R], [R, S0]), "both": ([S0, R], [R, S0])}


def operands(layout, rows=ROWS, classes=CLASSES):
    x, weight, bias = values(*rows, 8), values(classes, 8, seed=1), values(classes, seed=2)
    target = np.random.default_rng(0).integers(0, classes, rows)
    target[..., ::7] = -100
    tensors = [mc.asarray(t) for t in (x, weight, bias, target)]
    if layout:
        pairs = zip(tensors, [layout[i] for i in (0, 1, 1, 0)], strict=True)
        tensors = [dist.shard_tensor(t, GRID, placements) for t, placements in pairs]
    return [t.requires_grad_() for t in tensors[:3]], tensors[3]


def fused(x, weight, bias, target, **options):
    return F.linear_cross_entropy(x, weight, target, linear_bias=bias, **options)


def apart(x, weight, bias, target, **options):
    return F.cross_entropy(F.linear(x, weight, bias), target, **options)


def with_grads(loss_of, leaves, target, **options):
    loss = loss_of(*leaves, target, **options)
    return [loss, *mc.grad([mc.sin(loss / 20).sum()], leaves)]


def assert_all_near(got, want, tolerance=1e-4):
    for a, b in zip(got, want, strict=True):
        np.testing.assert_allclose(a.numpy(), b.numpy(), 0, tolerance * np.abs(b.numpy()).max())


@pytest.mark.parametrize("device", ["cpu", XLA])
@pytest.mark.parametrize("options", [{}, {"reduction": "none", "label_smoothing": 0.1}])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_the_loss_and_its_gradients(layout, options, device):
    want = with_grads(apart, *operands(None), **options)
    with mc.default_device(device):
        assert_all_near(with_grads(fused, *operands(layout), **options), want)


def test_under_autocast():
    with mc.autocast():
        assert_all_near(*(with_grads(f, *operands(None)) for f in (fused, apart)), 0.02)


def test_with_sharded_classes_nothing_as_long_as_them_moves():
    leaves, target = operands(LAYOUTS["classes"])
    with mc.trace() as trace:
        with_grads(fused, leaves, target)
    assert 0 < sum(c.nbytes for c in trace.collectives) <= 4 * np.prod(ROWS) * 4 * (8 + 5)


def peak(work):
    mc.sync()
    mc.reset_peak_memory()
    before = mc.memory_stats()["live_bytes"]
    work()
    mc.sync()
    return mc.memory_stats()["peak_bytes"] - before


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("mesh", [None, dist.ProcessMesh([0, 1])])
def test_it_holds_a_tenth_of_the_logits_and_a_compiled_step_uses_it_unasked(mesh, compile):
    (x, weight, bias), target = operands(None, (4096,), 32_000)
    if mesh:
        weight, bias = (dist.shard_tensor(t.detach(), mesh, [S0], True) for t in (weight, bias))

    def step(target):
        x.grad = weight.grad = bias.grad = None
        (loss := (apart if compile else fused)(x, weight, bias, target)).backward()
        return loss

    run = mc.compile(step, train=True, strict=True) if compile else step
    first = [run(target), x.grad, weight.grad, bias.grad]
    assert peak(lambda: run(target)) < 0.1 * 4 * 4096 * 32_000
    assert_all_near([run(target), x.grad, weight.grad, bias.grad], first)


def test_a_bad_target_is_refused():
    leaves, target = operands(None, (4,), 5)
    with refused(IndexError, "linear_cross_entropy", "5"):
        float(fused(*leaves, mc.asarray([0, 1, 5, 2])))
    with refused(ValueError, "linear_cross_entropy", "target"):
        fused(*leaves, target[:3])
