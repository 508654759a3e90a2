"""Every elementwise function on XLA against our kernels, at the edges of each dtype."""

import inspect

import numpy as np
import pytest

import meshcast as mc

FLOATS = [0, 1e-20, 1e-4, 0.1, 0.5, 0.9999, 1, 1.0001, 1.5, 2, 2.5, 3, 8, 19.5, 21, 89, 1000, 1e30]
FLOATS += [np.inf, *(-x for x in FLOATS), -0.0, -np.inf, np.nan]
INTEGERS = [0, 1, 2, 3, 7, 8, 63, 64, 127, 2**53 + 1, 2**63 - 1, -(2**63), -128, -7, -2, -1]
ROUNDING = {"float32": 3e-6, "float64": 1e-14, "float16": 1e-3}

UNARY = """abs acos acosh asin asinh atan atanh bitwise_invert ceil conj cos cosh erf exp expm1
floor imag isfinite isinf isnan log log10 log1p log2 logical_not negative positive real reciprocal
round rsqrt sign signbit sin sinh sqrt square tan tanh trunc"""
BINARY = """add atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor
copysign divide equal floor_divide greater greater_equal hypot less less_equal logaddexp maximum
minimum multiply nextafter not_equal remainder subtract"""
EXACT = "ceil copysign floor floor_divide maximum minimum nextafter remainder round sign trunc"


def edges(dtype):
    with np.errstate(over="ignore"):
        return np.array(FLOATS if dtype in ROUNDING else INTEGERS).astype(dtype)


def results(device, names, dtypes):
    """The ops are queued before any is read, so that they share one compilation."""
    first, second = (mc.asarray(edges(dtype), device=device) for dtype in dtypes)
    found = {}
    with mc.trace() as trace:
        for name in names:
            function = getattr(mc, name)
            is_unary = len(inspect.signature(function).parameters) == 1
            try:
                found[name] = function(first) if is_unary else function(first[:, None], second)
            except TypeError as error:
                found[name] = str(error)
    assert [copy.op for copy in trace.transfers if copy.target == "cpu"] == []
    return found


def check(names, *dtypes):
    on_cpu, on_xla = (results(device, names, dtypes) for device in ("cpu", "xla_cpu"))
    for name, want in on_cpu.items():
        got = on_xla[name]
        if isinstance(want, str):
            assert got == want
            continue
        got, want = got.numpy(), want.numpy()
        if want.dtype.kind != "f" or name in EXACT.split():
            np.testing.assert_array_equal(got, want, strict=True, err_msg=name)
        else:
            # XLA's CPU plugin flushes denormals.
            near = {"rtol": ROUNDING[want.dtype.name], "atol": np.finfo(want.dtype).tiny}
            np.testing.assert_allclose(got, want, **near, strict=True, err_msg=name)
        zeros = (want == 0) & (got == 0)
        np.testing.assert_array_equal(np.signbit(got[zeros]), np.signbit(want[zeros]), err_msg=name)


@pytest.mark.parametrize("dtype", [*ROUNDING, "int64", "uint64", "int8", "bool"])
def test_the_edges_of_a_dtype(dtype):
    check([*UNARY.split(), *BINARY.split()], dtype, dtype)


@pytest.mark.parametrize(
    "dtypes", [("int64", "uint64"), ("float64", "int64"), ("uint64", "float32")]
)
def test_comparisons_across_dtypes_are_exact(dtypes):
    check(["equal", "not_equal", "less", "greater_equal"], *dtypes)


def test_logarithms_are_exact_at_powers():
    exponents = np.arange(-10, 11, dtype=np.float32)
    assert mc.log2(mc.asarray(2**exponents, device="xla_cpu")).tolist() == exponents.tolist()
    assert mc.log10(mc.asarray([1.0, 10, 1e3, 1e9], device="xla_cpu")).tolist() == [0, 1, 3, 9]
