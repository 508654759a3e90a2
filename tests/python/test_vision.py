"""What convolutions, pools and batch norms move and hold. PyTorch checks their values elsewhere."""

import re
import sys

import numpy as np
import pytest

import meshcast as mc
from meshcast import dist, nn
from meshcast.nn import functional as F
from mpikit import ROOT, launch
from pykit import GRID, LINE, S0, S1, XLA, assert_close, kinds, leaf, on_line, refused, values

ROWS = dist.Shard(2)


def by_windows(x, weight):
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    return np.einsum("bchwij,ocij->bohw", windows.astype(float), weight)


@pytest.mark.parametrize("height", [16, 64])
def test_a_convolution_cut_in_space_moves_only_the_edges(height):
    x, weight = values(2, 3, height, 9), values(4, 3, 3, 3) / 5
    images = on_line(x, ROWS, requires_grad=True)
    with mc.trace() as trace:
        y = F.conv2d(images, on_line(weight, dist.Replicate()), padding=1)
    assert y.placements == images.placements
    assert [c.nbytes for c in trace.collectives] == [x[:, :, 0].nbytes]
    assert_close(y, by_windows(x, weight))
    seed = on_line(values(*y.shape), ROWS)
    with mc.trace() as trace:
        (grad,) = mc.grad([y], [images], [seed])
    assert [c.nbytes for c in trace.collectives] == [seed.numpy()[:, :, 0].nbytes]
    assert_close(grad, by_windows(seed.numpy(), weight.swapaxes(0, 1)[..., ::-1, ::-1]))


@pytest.mark.parametrize(
    ("images", "filters", "result"),
    [(S0, dist.Replicate(), S0), (dist.Replicate(), S0, S1), (S1, S1, dist.Partial())],
)
def test_a_convolution_cut_by_batch_or_channel_moves_nothing(images, filters, result):
    x, weight = values(3, 5, 6, 6), values(3, 5, 3, 3) / 5
    operands = on_line(x, images), on_line(weight, filters)
    with mc.trace() as trace:
        y = F.conv2d(*operands, padding=1)
    assert (kinds(trace), list(y.placements)) == ([], [result])
    assert_close(y, by_windows(x, weight))


@pytest.mark.parametrize(
    "window",
    [
        lambda x: F.max_pool2d(x, 3, 2, 1),
        lambda x: F.avg_pool2d(x, 3, 1, 1),
        lambda x: F.interpolate(x, scale_factor=2.0, mode="bicubic"),
        lambda x: F.conv_transpose2d(x, mc.ones((2, 2, 4, 4)), stride=2, padding=1),
    ],
)
def test_other_windows_move_no_more_for_a_taller_image(window):
    moved = []
    for x in values(1, 2, 16, 8), values(1, 2, 64, 8):
        images = on_line(x, ROWS)
        with mc.trace() as trace:
            y = window(images)
        assert_close(y, window(mc.asarray(x)).numpy())
        moved.append(sum(c.nbytes for c in trace.collectives))
    assert 0 < moved[0] == moved[1]


@pytest.mark.parametrize("dtype", [mc.float32, mc.bfloat16])
def test_a_convolutions_scratch_does_not_grow_with_the_batch(dtype):
    def scratch(batch):
        x, seed = (mc.randn((batch, 16, 64, 64), dtype=dtype) for _ in "xs")
        leaves = [x.requires_grad_(), mc.randn((16, 16, 3, 3), dtype=dtype).requires_grad_()]
        mc.sync()
        mc.reset_peak_memory()
        y = F.conv2d(*leaves, padding=1)
        grads = mc.grad([y], leaves, [seed])
        mc.sync()
        stats = mc.memory_stats()
        del grads
        return stats["peak_bytes"] - stats["live_bytes"]

    assert scratch(96) <= scratch(24) + (1 << 20)


@pytest.mark.parametrize("device", ["cpu", XLA])
@pytest.mark.parametrize("dtype", [mc.bfloat16, mc.float16])
def test_16_bit_convolutions_round_once(dtype, device):
    with mc.default_device(device):
        x, weight = (mc.asarray(values(*s)).astype(dtype) for s in [(2, 40, 5, 5), (3, 40, 3, 3)])
        want = by_windows(*(t.astype(mc.float32).numpy() for t in (x, weight)))
        for operands in (x, weight), (on_line(x, S1), on_line(weight, S1)):
            got = F.conv2d(*operands, padding=1).astype(mc.float32).numpy()
            np.testing.assert_allclose(got, want, mc.finfo(dtype).eps, 1e-4)


@pytest.mark.parametrize("placements", [[S0, ROWS], [ROWS, dist.Shard(3)], [S0, S1]])
def test_batch_statistics_are_global_even_far_from_zero(placements):
    x, norm = values(5, 3, 7, 6) + np.float32(1000), nn.BatchNorm2d(3, momentum=1.0)
    images, wide = dist.shard_tensor(x, GRID, placements), x.astype(float)
    with mc.trace() as trace:
        y = norm(images)
    assert all(c.nbytes <= 3 * 2 * 8 for c in trace.collectives)
    want = (wide - wide.mean((0, 2, 3), keepdims=True)) / wide.std((0, 2, 3), keepdims=True)
    np.testing.assert_allclose(y.numpy(), want, atol=3e-4)
    np.testing.assert_allclose(norm.running_var.numpy(), wide.var((0, 2, 3), ddof=1), 1e-4)
    assert_close(norm.running_mean, wide.mean((0, 2, 3)))


def test_a_recomputed_batch_norm_counts_its_batch_once():
    x, norm = values(6, 3), nn.BatchNorm1d(3)
    mc.sin(mc.recompute(norm, leaf(x))).sum().backward()
    assert int(norm.num_batches_tracked) == 1
    assert_close(norm.running_mean, 0.1 * x.mean(0))


@pytest.mark.parametrize("placement", [None, S0, S1, ROWS])
def test_compiled_inference_fuses_the_norm_and_follows_new_statistics(placement):
    layers = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4))

    def block(x):
        return F.relu(x + layers(x))

    x, compiled = mc.asarray(values(3, 4, 9, 8)), mc.compile(block)
    placed = x if placement is None else dist.shard_tensor(x, LINE, [placement])
    with mc.no_grad():
        for _ in range(3):
            layers.train()(x * 2 + 1)
            layers.eval()
            assert_close(compiled(placed), block(x).numpy())
    assert compiled.op_counts() == {"fused_convolution": 1}


def test_bad_arguments_are_refused():
    x, weight = mc.ones((1, 4, 5, 5)), mc.ones((2, 4, 3, 3))
    for op, words, call in [
        ("conv2d", "4 channels", lambda: F.conv2d(x[:, :3], weight)),
        ("conv2d", "stride", lambda: F.conv2d(x, weight, stride=0)),
        ("conv2d", "window spans 7", lambda: F.conv2d(x, weight, dilation=3)),
        ("conv2d", "groups", lambda: F.conv2d(x, weight, groups=3)),
        ("max_pool2d", "padding", lambda: F.max_pool2d(x, 2, padding=2)),
        ("interpolate", "mode", lambda: F.interpolate(x, 3, mode="lanczos")),
        ("batch_norm", "more than one", lambda: nn.BatchNorm1d(4)(x[:, :, 0, 0])),
        ("Conv2d", "groups", lambda: nn.Conv2d(4, 3, 1, groups=2)),
    ]:
        with refused(ValueError, op, words):
            call()


def resnet_losses(*flags, processes=0):
    command = [sys.executable, ROOT / "examples" / "train_resnet.py", "--steps", 10, *flags]
    (run := launch(command, processes)).succeeded()
    return [float(loss) for loss in re.findall(r"loss (\S+)", run.stdout)]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-6), ("float32", 1e-3)])
def test_the_resnet_example_has_the_same_losses_on_any_mesh(dtype, tolerance):
    dense = resnet_losses("--dtype", dtype)
    assert len(dense) == 10 and dense[-1] < dense[0] * 0.7
    for flags, processes in [
        (["batch"], 0),
        (["height", "width", "--compile"], 0),
        (["height", "--ranks", 5], 0),
        (["width"], 2),
    ]:
        losses = resnet_losses("--dtype", dtype, "--cut", *flags, processes=processes)
        assert losses == pytest.approx(dense, abs=tolerance)


@pytest.mark.parametrize("filters", [(128, 16, 1, 1), (64, 3, 2, 2), (40, 24, 3, 3)])
def test_a_convolution_and_its_gradients_are_the_same_on_any_threads(filters):
    leaves = [mc.randn(shape, requires_grad=True) for shape in ((1, filters[1], 16, 16), filters)]
    before, found = mc.get_num_threads(), []
    try:
        for threads in 1, 2, 3:
            mc.set_num_threads(threads)
            y = F.conv2d(*leaves)
            found.append([t.tolist() for t in (y, *mc.grad([y], leaves, [y.detach()]))])
    finally:
        mc.set_num_threads(before)
    assert found[0] == found[1] == found[2]
