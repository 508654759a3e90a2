"""Modules and initialisers against PyTorch's, which have the same names and state."""

import numpy as np
import pytest
import torch
import transformers
from resnet import resnet

import meshcast as mc
from meshcast import nn
from pykit import GRID, S0, XLA, values

IMAGES, SIGNAL, ROWS = (3, 6, 19, 21), (3, 6, 23), (5, 6)
MODULES = [
    ("Conv1d", SIGNAL, (6, 4, 3), {"padding": "same", "dilation": 2, "padding_mode": "reflect"}),
    ("Conv2d", IMAGES, (6, 9, (3, 2)), {"stride": 2, "groups": 3, "padding": (1, 0)}),
    ("Conv2d", IMAGES, (6, 6, 4), {"groups": 6, "padding": "same", "padding_mode": "circular"}),
    # These have several blocks of rows, columns and depth, and images that share a product.
    ("Conv2d", (2, 70, 33, 35), (70, 300, 3), {"padding": 1}),
    ("Conv2d", (9, 300, 7, 7), (300, 1100, 1), {"bias": False}),
    ("Conv2d", (2, 300, 20, 20), (300, 40, 1), {}),
    ("ConvTranspose1d", SIGNAL, (6, 4, 3, 2, 1, 1), {}),
    ("ConvTranspose2d", IMAGES, (6, 4, 3), {"stride": (3, 2), "groups": 2, "dilation": 2}),
    ("BatchNorm1d", ROWS, (6,), {"momentum": None}),
    ("BatchNorm1d", SIGNAL, (6,), {"affine": False, "track_running_stats": False}),
    ("BatchNorm2d", IMAGES, (6,), {"momentum": 0.3}),
    ("GroupNorm", IMAGES, (3, 6), {}),
    *((f"{kind}Pool1d", SIGNAL, (3, 2, 1), {"ceil_mode": True}) for kind in ("Max", "Avg")),
    *((f"{kind}Pool2d", IMAGES, ((3, 2),), {"padding": 1}) for kind in ("Max", "Avg")),
    *((f"Adaptive{kind}Pool1d", SIGNAL, (5,), {}) for kind in ("Max", "Avg")),
    *((f"Adaptive{kind}Pool2d", IMAGES, ((4, None),), {}) for kind in ("Max", "Avg")),
    *(("Upsample", IMAGES, (None, 1.7, mode), {}) for mode in ("nearest", "bilinear", "bicubic")),
    *((f"{kind}Pad1d", SIGNAL, (2,), {}) for kind in ("Zero", "Reflection", "Replication")),
    *((f"{k}Pad2d", IMAGES, ((1, 2, 3, 0),), {}) for k in ("Zero", "Reflection", "Replication")),
    *((name, ROWS, (), {}) for name in ("LogSigmoid", "ReLU6", "Hardsigmoid", "Hardswish", "GLU")),
    *((name, ROWS, (0.3,), {}) for name in ("LeakyReLU", "ELU", "Softplus")),
    ("Hardtanh", ROWS, (-0.5, 0.2), {}),
    ("LogSoftmax", ROWS, (0,), {}),
]


def assert_near(got, want, tolerance=2e-5):
    want = want.detach().numpy()
    assert got.shape == want.shape
    np.testing.assert_allclose(got.numpy(), want, 0, tolerance * max(np.abs(want).max(), 1))


def twins(name, *args, **options):
    ours, peer = (getattr(side, name)(*args, **options) for side in (nn, torch.nn))
    for p in peer.parameters():
        torch.nn.init.normal_(p, std=0.3)
    ours.load_state_dict({key: t.numpy().copy() for key, t in peer.state_dict().items()})
    return ours, peer


def assert_same_pass(ours, peer, inputs, place=lambda x: x, **options):
    """Compares the results, all gradients, and the state afterwards."""
    own = [place(mc.asarray(x)).requires_grad_(x.dtype.kind == "f") for x in inputs]
    theirs = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in inputs]
    got = ours(*own, **options)
    options = {k: torch.tensor(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
    want = peer(*theirs, **options)
    (got, want) = (got, want) if isinstance(want, tuple) else ([got], [want])
    seed = values(*want[0].shape, seed=1)
    (got[0] * mc.asarray(seed)).sum().backward()
    (want[0] * torch.tensor(seed)).sum().backward()
    pairs = [*zip(got, want, strict=True)]
    pairs += [(a.grad, b.grad) for a, b in zip(own, theirs, strict=True)]
    pairs += [(p.grad, peer.get_parameter(name).grad) for name, p in ours.named_parameters()]
    pairs += [(ours.state_dict()[name], t) for name, t in peer.state_dict().items()]
    for a, b in pairs:
        assert (a is None) == (b is None)
        if b is not None:
            assert_near(a, b)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("device", "cut"), [("cpu", False), ("cpu", True), (XLA, True)])
@pytest.mark.parametrize(("name", "shape", "args", "options"), MODULES)
def test_a_layer(name, shape, args, options, device, cut):
    def place(x):
        return mc.dist.shard_tensor(x, GRID, [S0, mc.dist.Shard(x.ndim - 1)]) if cut else x

    with mc.default_device(device):
        ours, peer = twins(name, *args, **options)
        for step, training in enumerate([True, True, False] if "Batch" in name else [True]):
            x = values(*shape, seed=step) * 3 + 1
            assert_same_pass(ours.train(training), peer.train(training), [x], place)


PAIR, SHARES = [values(5, 6), values(5, 6, seed=1)], np.abs(values(5, 6, seed=2))


@pytest.mark.parametrize(
    ("name", "inputs", "options"),
    [
        ("L1Loss", PAIR, {"reduction": "sum"}),
        ("SmoothL1Loss", PAIR, {"beta": 0.5, "reduction": "none"}),
        ("KLDivLoss", [PAIR[0], SHARES], {"reduction": "batchmean"}),
        ("NLLLoss", [PAIR[0], np.array([0, 5, 2, 2, 1])], {"ignore_index": 2}),
        ("BCEWithLogitsLoss", [PAIR[0], SHARES], {}),
        ("CrossEntropyLoss", [PAIR[0], SHARES], {"label_smoothing": 0.1}),
        ("CosineSimilarity", PAIR, {"dim": 0}),
    ],
)
def test_a_loss(name, inputs, options):
    assert_same_pass(*twins(name, **options), inputs)


HIDDEN, PADDED = np.triu(np.ones((5, 7), bool), 1), np.arange(7) > np.array([[6], [3], [4]])


@pytest.mark.parametrize(
    "call",
    [
        {},
        {"need_weights": False, "key_padding_mask": PADDED, "attn_mask": HIDDEN},
        {"average_attn_weights": False, "attn_mask": values(6, 5, 7)},
        {"need_weights": False, "attn_mask": HIDDEN, "is_causal": True},
    ],
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_first": True, "bias": False},
        {"kdim": 3, "vdim": 4},
        {"add_bias_kv": True, "add_zero_attn": True},
    ],
)
def test_multihead_attention(options, call):
    shapes = [(5, 3, 8), (7, 3, options.get("kdim", 8)), (7, 3, options.get("vdim", 8))]
    inputs = [values(*shape, seed=i) for i, shape in enumerate(shapes)]
    if options.get("batch_first"):
        inputs = [x.swapaxes(0, 1).copy() for x in inputs]
    assert_same_pass(*twins("MultiheadAttention", 8, 2, **options), inputs, **call)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("xavier_uniform_", {"gain": 2.0}),
        ("xavier_normal_", {}),
        ("kaiming_uniform_", {"a": 5**0.5}),
        ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "relu"}),
        ("trunc_normal_", {"mean": 0.5, "std": 2.0, "a": -1.0, "b": 2.0}),
        ("orthogonal_", {"gain": 3.0}),
    ],
)
def test_an_initialiser_has_the_same_distribution(name, options):
    mc.manual_seed(0)
    torch.manual_seed(0)
    got = getattr(nn.init, name)(mc.zeros((90, 50, 3, 3)), **options).numpy()
    want = getattr(torch.nn.init, name)(torch.zeros(90, 50, 3, 3), **options).numpy()
    shares = np.linspace(0.02, 0.98, 9)
    np.testing.assert_allclose(*(np.quantile(x, shares) for x in (got, want)), 0, want.std() / 15)
    if name == "orthogonal_":
        rows = got.reshape(90, -1)
        np.testing.assert_allclose(rows @ rows.T, 9 * np.eye(90), atol=1e-4)


def test_the_examples_resnet_is_that_of_transformers():
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[32, 64], depths=[2, 1], num_labels=5
    )
    peer, ours = transformers.ResNetForImageClassification(config), resnet(5, (2, 1), 8)
    ours.load_state_dict({key: t.numpy().copy() for key, t in peer.state_dict().items()})
    images = values(4, 3, 37, 40)
    assert_near(ours(images), peer(torch.tensor(images)).logits)
    compiled = mc.compile(ours.eval())
    for _ in range(2):
        assert_near(compiled(images), peer.eval()(torch.tensor(images)).logits)
    assert compiled.op_counts()["fused_convolution"] == 12
