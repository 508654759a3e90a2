"""Every elementwise function on XLA against our kernels, at the edges of each dtype."""

import inspect

import numpy as np
import pytest

import meshcast as mc
from pykit import XLA

FLOATS = [0, 1e-20, 1e-4, 0.1, 0.5, 0.9999, 1, 1.0001, 1.5, 2, 2.5, 3, 8, 19.5, 21, 89, 1000, 1e30]
FLOATS += [np.inf, *(-x for x in FLOATS), -0.0, -np.inf, np.nan]
INTEGERS = [0, 1, 2, 3, 7, 8, 63, 64, 127, 2**53 + 1, 2**63 - 1, -(2**63), -128, -7, -2, -1]
ROUNDING = {"float32": 3e-6, "float64": 1e-14, "float16": 1e-3}
DTYPES = ["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
DTYPES += ["float16", "bfloat16", "float32", "float64"]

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
    on_cpu, on_xla = (results(device, names, dtypes) for device in ("cpu", XLA))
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


def test_negative_constants_compare_as_signed():
    x = mc.ones((1, 1), device=XLA)
    assert [f(x, k=k).item() for f in (mc.tril, mc.triu) for k in (-1, 0, 1)] == [0, 1, 1, 1, 1, 0]


def test_logarithms_are_exact_at_powers():
    exponents = np.arange(-10, 11, dtype=np.float32)
    assert mc.log2(mc.asarray(2**exponents, device=XLA)).tolist() == exponents.tolist()
    assert mc.log10(mc.asarray([1.0, 10, 1e3, 1e9], device=XLA)).tolist() == [0, 1, 3, 9]


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64", "uint64"])
def test_powers_of_integers_wrap_as_the_cpus_do(dtype):
    def powers(device):
        base = mc.asarray(edges(dtype), device=device)
        exponent = mc.asarray(edges(dtype).clip(0), device=device)
        return [base[:, None] ** exponent, base**0, base**101, 3**exponent]

    assert [y.tolist() for y in powers(XLA)] == [y.tolist() for y in powers("cpu")]


@pytest.mark.parametrize("exponent", [-2, np.array([1, -2])])
def test_a_negative_power_of_an_integer_is_raised(exponent):
    with pytest.raises(ValueError, match=r"pow: x2 must not be negative .* got -2"):
        (mc.asarray([2, 3], device=XLA) ** exponent).numpy()


@pytest.mark.parametrize("source", DTYPES)
def test_casts_are_exact(source):
    # The last two round wrongly if they pass through float32 on their way to 16 bits.
    numbers = [
        *FLOATS,
        2.0**31,
        2.0**63,
        2.0**64,
        -200.7,
        65520,
        1 + 2**-8 + 2**-40,
        1 + 2**-11 + 2**-40,
    ]
    whole = [*INTEGERS, 2**24 + 1, 2**30 + 2**22 + 1, 2**60 + 2**36 + 1]
    data = mc.asarray(np.array(numbers if "float" in source else whole)).astype(getattr(mc, source))

    def casts(device):
        return [data.to_device(device).astype(getattr(mc, name)) for name in DTYPES]

    for name, got, want in zip(DTYPES, casts(XLA), casts("cpu"), strict=True):
        assert repr(got.tolist()) == repr(want.tolist()), name


def test_evenly_spaced_values_round_as_the_cpus_do():
    def spaced(device):
        ends = [(-1, 2), (0.1, 30.1), (-7, 0), (-1.7e308, 1.7e308), (0, np.inf)]
        return [
            mc.linspace(*pair, count, dtype=dtype, device=device, endpoint=count != 31)
            for pair in ends
            for count, dtype in [(1, mc.float32), (31, mc.int64), (91, mc.float64)]
        ] + [mc.arange(-3, 3, 0.1, dtype=mc.float64, device=device)]

    for got, want in zip(spaced(XLA), spaced("cpu"), strict=True):
        np.testing.assert_array_equal(got.numpy(), want.numpy(), strict=True)
