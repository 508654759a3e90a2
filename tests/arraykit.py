"""Compares array functions with NumPy's, for every dtype, dense and sharded."""

import numpy as np

import meshcast as mc
from meshcast import dist
from pykit import GRID, S0, P

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
NUMBERS = INTEGERS + FLOATS
DTYPES = ["bool", *NUMBERS]
THREE = dist.ProcessMesh([0, 1, 2], dim_names=["x"])


def rounded(array, dtype):
    """Returns the array in a dtype, with float32 standing in for bfloat16."""
    with np.errstate(all="ignore"):
        if dtype != "bfloat16":
            return np.asarray(array).astype(dtype)
        wide = np.asarray(array).astype("float32")
        bits = wide.view("uint32").astype("uint64")
        nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000
        return np.where(np.isnan(wide), wide, nearest.astype("uint32").view("float32"))


def special_values(dtype):
    """Returns a dtype's ends, zeros, infinities and NaN, among ordinary values."""
    if dtype == "bool":
        return np.array([False, True, True])
    if dtype in INTEGERS:
        info = np.iinfo(dtype)
        some = [info.min, info.min + 1, -7, -2, -1, 0, 1, 2, 3, 7, 8, 63, 64, 100, info.max]
        return np.array([n for n in some if n >= info.min], dtype)
    info = mc.finfo(getattr(mc, dtype))
    sizes = [0, info.smallest_normal, 1e-3, 0.1, 0.5, 1 - info.eps, 1, 1 + info.eps, 1.5, 2.5, 7]
    sizes += [20, 709.7, 710, 1000, info.smallest_normal / 8, info.max, np.inf]
    return rounded([*sizes, *-np.array(sizes), np.nan], dtype)


def small_values(dtype, *shape, seed=0):
    """Returns a few distinct values, so that ties and zeros abound."""
    low = 0 if dtype.startswith("u") else -2
    numbers = np.random.default_rng(seed).integers(low, 4, shape)
    return rounded(numbers * 0.75 if dtype in FLOATS else numbers, dtype)


def layouts(array, dtype=None):
    """Returns the array dense, cut unevenly on each axis, cut twice, and as a pending sum."""
    dense = mc.asarray(array, dtype=dtype and getattr(mc, dtype))
    places = [(THREE, [dist.Shard(axis)]) for axis in range(dense.ndim)]
    places += [(GRID, [first, dist.Shard(-1)]) for first in (S0, P) if dense.ndim]
    return [dense, *(dist.shard_tensor(dense, *place) for place in places)]


def assert_same(got, want, dtype=None, ulps=0, scale=0.0):
    """Compares dtypes, shapes and values. Floats may be off by ulps of their size plus scale."""
    dtype = dtype or np.asarray(want).dtype.name
    want = rounded(want, dtype)
    assert (got.dtype.name, got.shape) == (dtype, want.shape)
    if dtype not in FLOATS or not ulps:
        np.testing.assert_array_equal(got.numpy(), want)
        return
    info = mc.finfo(got.dtype)
    np.testing.assert_allclose(
        got.numpy().astype("float64"),
        want.astype("float64"),
        rtol=ulps * info.eps,
        atol=ulps * info.eps * (scale + info.smallest_normal),
    )


def widened(array):
    """Returns floats as float64, in which NumPy's answer is more precise than ours need be."""
    return array.astype("float64") if array.dtype.kind == "f" else array
