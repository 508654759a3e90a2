"""PyTorch's own samples, with gradients: dense against PyTorch, and sharded against dense."""

import random
import re
import warnings

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import meshcast as mc
from meshcast import dist
from with_torch.counterparts import COUNTERPARTS, DRAWS, NotOffered

with warnings.catch_warnings(action="ignore"):
    from torch.testing._internal.common_methods_invocations import op_db

MESHES = dist.ProcessMesh([0, 1, 2]), dist.ProcessMesh([[0, 1], [2, 3]])
# A few ops have thousands of samples, of which a seeded choice is taken.
MOST_SAMPLES = 150
# PyTorch takes these, and meshcast refuses them with an error, mostly as the array API does.
REFUSED = re.compile(
    "|".join(
        [
            r"axis1? -?[01] is out of range for 0 dimensions",
            r"must have (1 or more dimensions|one dimension), got shape \(\)",
            r"batch_norm: input must have 2 or more dimensions, got shape \(0,\)",
            "concat: axis 1 is out of range for 1 dimensions",
            "eps must not be negative",
            "tensordot: .* must have the same lengths",
            "einsum: subscripts must give the result",
            "split: .*equal",
            "arange: start must be a number, got false",
        ]
    )
)
TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4}


def counterpart_of(info):
    """A variant goes with its op, unless it has options of its own."""
    if not info.supported_dtypes("cpu") & {*TOLERANCES, torch.int64}:
        return None
    if info.full_name in COUNTERPARTS or info.name in (
        "round",
        "var",
        "std",
        "linspace",
        "squeeze",
    ):
        return COUNTERPARTS.get(info.full_name)
    return COUNTERPARTS.get(info.name)


INFOS = [info for info in op_db if counterpart_of(info)]


def test_every_counterpart_has_an_entry():
    assert COUNTERPARTS.keys() <= {name for info in INFOS for name in (info.name, info.full_name)}


def floats_among(values):
    return [t for t in tree_leaves(values) if getattr(t, "requires_grad", False)]


def seed_for(result):
    return np.cos(np.arange(np.prod(result.shape))).reshape(tuple(result.shape))


def by_torch(info, sample):
    """Returns the results, the arguments as they are afterwards, and the gradients."""
    own = tree_map(
        lambda t: t.detach().clone().requires_grad_(t.requires_grad) if torch.is_tensor(t) else t,
        sample,
    )
    results = tree_leaves(tuple(tree_leaves(info(*own[0], **own[1]))))
    leaves = floats_among(own)
    grads = map(torch.zeros_like, leaves)
    if outputs := floats_among(results):
        seeds = [torch.tensor(seed_for(y), dtype=y.dtype) for y in outputs]
        grads = torch.autograd.grad(
            outputs, leaves, seeds, allow_unused=True, materialize_grads=True
        )
    tensors = [t for t in tree_leaves(own) if torch.is_tensor(t)]
    return [
        [np.asarray(t.detach() if torch.is_tensor(t) else t) for t in part]
        for part in (results, tensors, grads)
    ]


def by_meshcast(info, sample, place):
    def ours(value):
        if isinstance(value, torch.dtype):
            return getattr(mc, str(value).removeprefix("torch."), value)
        if not torch.is_tensor(value):
            return value
        return place(mc.asarray(value.detach().numpy().copy())).requires_grad_(value.requires_grad)

    own = tree_map(ours, sample)
    given = counterpart_of(info)(*own[0], **own[1])
    results = list(given) if isinstance(given, tuple | list) else [given]
    leaves = floats_among(own)
    grads = map(mc.zeros_like, leaves)
    if outputs := floats_among(results):
        seeds = [mc.asarray(seed_for(y)).astype(y.dtype) for y in outputs]
        found = mc.grad(outputs, leaves, seeds, allow_unused=True)
        grads = [mc.zeros_like(x) if g is None else g for x, g in zip(leaves, found, strict=True)]
    tensors = [t for t in tree_leaves(own) if isinstance(t, mc.Tensor)]
    return [
        [np.asarray(t.numpy() if isinstance(t, mc.Tensor) else t) for t in part]
        for part in (results, tensors, grads)
    ]


def at_random(draw):
    mesh = draw.choice(MESHES)

    def place(x):
        choices = [dist.Replicate(), *map(dist.Shard, range(x.ndim))]
        return dist.shard_tensor(x, mesh, [draw.choice(choices) for _ in mesh.shape])

    return place


def assert_same(got, want, tolerance):
    for ours, theirs in zip(got, want, strict=True):
        for a, b in zip(ours, theirs, strict=True):
            assert (a.shape, a.dtype) == (b.shape, b.dtype)
            scale = np.abs(b[np.isfinite(b)].astype(float)).max(initial=1)
            np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale * (b.dtype.kind == "f"))


def dtypes_of(info):
    supported = info.supported_dtypes("cpu")
    floats = [dtype for dtype in TOLERANCES if dtype in supported]
    if info.name == "nn.functional.hardsigmoid":
        # PyTorch's slope is a float32 in any dtype.
        return [torch.float32]
    return floats[: 1 + info.name.startswith("nn.")] or [torch.int64]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("info", INFOS, ids=lambda info: info.full_name)
def test_the_samples(info):
    draw, compared, faults = random.Random(info.full_name), 0, []
    for dtype in dtypes_of(info):
        torch.manual_seed(0)
        has_grads = info.supports_autograd and dtype.is_floating_point
        samples = list(info.sample_inputs("cpu", dtype, requires_grad=has_grads))
        for given in draw.sample(samples, min(len(samples), MOST_SAMPLES)):
            sample, tolerance = ((given.input, *given.args), given.kwargs), TOLERANCES.get(dtype, 0)
            try:
                dense = by_meshcast(info, sample, lambda x: x)
                assert_same(dense, by_torch(info, sample), tolerance)
                for _ in range(2):
                    assert_same(by_meshcast(info, sample, at_random(draw)), dense, tolerance)
                compared += 1
            except NotOffered:
                continue
            except Exception as error:
                if isinstance(error, mc.Error) and REFUSED.search(str(error)):
                    continue
                faults.append(f"{given.summary():.400}: {error!r:.400}")
    assert not faults, f"{len(faults)} of {len(faults) + compared}: {faults[0]}"
    assert compared


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_has_pytorchs_shape_and_dtype_and_is_the_dense_one(name):
    (info,), draw = (each for each in op_db if each.full_name == name), random.Random(name)
    for given in info.sample_inputs("cpu", torch.float32):
        want = info(given.input, *given.args, **given.kwargs).numpy()
        options = {key: value for key, value in given.kwargs.items() if key != "device"}
        options["dtype"] = getattr(mc, want.dtype.name) if "dtype" in options else None
        x, found = mc.asarray(given.input.numpy().copy()), []
        for placed in x, at_random(draw)(x):
            mc.manual_seed(0)
            found.append(DRAWS[name](placed, *given.args, **options).numpy())
        assert (found[0].shape, found[0].dtype) == (want.shape, want.dtype)
        np.testing.assert_array_equal(found[1], found[0])
