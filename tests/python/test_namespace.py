"""The creation functions, the dtype functions and the namespace's description of itself."""

import itertools

import numpy as np
import pytest

import meshcast as mc
from arraykit import DTYPES, INTEGERS, assert_same, layouts, small_values
from pykit import S0, S1, on_line, refused


@pytest.mark.parametrize("dtype", DTYPES)
def test_matrices(dtype):
    a = small_values(dtype, 2, 4, 5)
    for k in (-9, -1, 0, 2, 2**62):
        near = min(k, 9)
        assert_same(mc.eye(4, 5, k=k, dtype=getattr(mc, dtype)), np.eye(4, 5, near), dtype)
        for x in layouts(a, dtype):
            assert_same(x.tril(k=k), np.tril(a, near), dtype)
            assert_same(x.triu(k=k), np.triu(a, near), dtype)


def test_a_triangle_drops_what_is_not_finite():
    assert on_line(np.full((2, 2), np.inf)).tril().tolist() == [[np.inf, 0], [np.inf, np.inf]]


@pytest.mark.parametrize("dtype", ["int32", "float16", "float32", "float64"])
def test_linspace(dtype):
    for num, endpoint in itertools.product((0, 1, 2, 50), (True, False)):
        got = mc.linspace(-3, 7.3, num, dtype=getattr(mc, dtype), endpoint=endpoint)
        assert_same(got, np.linspace(-3, 7.3, num, endpoint, dtype=dtype))
    assert mc.linspace(-1e308, 1e308, 3, dtype=mc.float64).tolist() == [-1e308, 0, 1e308]


def test_meshgrid_and_empty():
    a, b, c = np.arange(3), np.arange(4), np.arange(2)
    for indexing in ("xy", "ij"):
        got = mc.meshgrid(on_line(a), b, c, indexing=indexing)
        for grid, want in zip(got, np.meshgrid(a, b, c, indexing=indexing), strict=True):
            assert_same(grid, want)
        assert got[0].placements == [S1 if indexing == "xy" else S0]
    like = mc.empty_like(on_line(a))
    assert (like.shape, like.dtype, like.placements) == ((3,), mc.int64, [S0])
    assert mc.empty((2, 0), requires_grad=True).requires_grad


def test_limits():
    for name in INTEGERS:
        info, dtype = np.iinfo(name), getattr(mc, name)
        assert mc.iinfo(dtype) == (info.bits, info.max, info.min, dtype)
    for name in ("float16", "float32", "float64"):
        info, x = np.finfo(name), mc.ones(1, dtype=getattr(mc, name))
        assert mc.finfo(x) == (info.bits, info.eps, info.max, info.min, info.tiny, x.dtype)
    assert mc.finfo(mc.bfloat16)[:3] == (16, 2**-7, (2 - 2**-7) * 2.0**127)


def test_promotion():
    for a, b in itertools.product(set(DTYPES) - {"bfloat16"}, repeat=2):
        kinds = {np.dtype(name).kind.replace("u", "i") for name in (a, b)}
        ours = getattr(mc, a), getattr(mc, b)
        assert mc.can_cast(*ours) == (len(kinds) == 1 and np.can_cast(a, b))
        if kinds == {"i"} and np.result_type(a, b).kind == "f":
            with refused(TypeError, "result_type", a, b):
                mc.result_type(*ours)
        elif len(kinds) == 1:
            assert mc.result_type(*ours).name == np.result_type(a, b).name
    assert mc.result_type(1.5, mc.ones(1, dtype=mc.float16), 7) is mc.float16
    assert mc.result_type(mc.int8, 1.5) is mc.float32


def test_the_namespace_describes_itself():
    x, info = mc.ones(2), mc.__array_namespace_info__()
    assert x.__array_namespace__() is x.__array_namespace__(api_version="2024.12") is mc
    assert x.to_device(info.default_device()) is x
    assert mc.astype(x, mc.float32, copy=False) is x
    assert mc.astype(x, mc.float32) is not x
    assert list(info.dtypes(kind=("bool", "real floating"))) == ["bool", "float32", "float64"]
    assert info.default_dtypes()["real floating"] is mc.asarray(mc.pi).dtype
    assert mc.isdtype(mc.bfloat16, "numeric")
    assert not mc.isdtype(mc.uint8, ("signed integer", mc.int8))
    assert mc.broadcast_shapes((5, 1), (2, 1, 3), ()) == (2, 5, 3)


def test_refusals():
    with refused(TypeError, "finfo", "real floating", "int8"):
        mc.finfo(mc.int8)
    with refused(ValueError, "isdtype", "kind", "'float'"):
        mc.isdtype(mc.int8, "float")
    with refused(ValueError, "result_type", "tensor or dtype"):
        mc.result_type(1)
    with refused(ValueError, "broadcast_shapes", "(3,)", "(2,)"):
        mc.broadcast_shapes((2,), (3,))
    with refused(ValueError, "to_device", "'gpu'"):
        mc.ones(1).to_device("gpu")
    with refused(ValueError, "__array_namespace__", "1999.12"):
        mc.ones(1).__array_namespace__(api_version="1999.12")
    with refused(ValueError, "linspace", "num", "-1"):
        mc.linspace(0, 1, -1)
    with refused(ValueError, "meshgrid", "arrays[0]", "(1, 1)"):
        mc.meshgrid(mc.ones((1, 1)))


@pytest.mark.parametrize(
    "bounds", [(2**64 - 3, 2**64 - 1, 1), (2**63 + 1, 2**63 - 3, -1), (1, 2**64 - 1, 2**63 + 1)]
)
def test_arange_is_exact_beyond_int64(bounds):
    assert mc.arange(*bounds, dtype=mc.uint64).tolist() == list(range(*bounds))
    assert mc.arange(*bounds, dtype=mc.float64).tolist() == [float(i) for i in range(*bounds)]
    with pytest.raises(OverflowError, match="must fit in int64"):
        mc.arange(*bounds)
