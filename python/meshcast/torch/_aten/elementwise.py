"""Ops on each element."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import meshcast as mc

from ... import dist
from ...nn import functional as F
from .._host import cast
from .table import NoCounterpart, Value, maps, require

_SAME = (
    *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cos", "cosh", "sin", "sinh"),
    *("tan", "tanh", "exp", "expm1", "log", "log10", "log1p", "log2", "logaddexp", "sigmoid"),
    *("copysign", "erf", "erfinv", "hypot", "nextafter", "reciprocal", "rsqrt", "sqrt"),
)
_RENAMED: dict[str, Callable[..., Any]] = {
    **{name: getattr(mc, name) for name in _SAME},
    **{name: getattr(mc, name) for name in ("bitwise_and", "bitwise_or", "bitwise_xor")},
    **{name: getattr(F, name) for name in ("relu", "silu", "hardswish", "hardsigmoid")},
    **{name: getattr(F, name) for name in ("leaky_relu", "hardtanh", "softplus", "gelu")},
    "abs": mc.abs,
    "neg": mc.negative,
    "bitwise_not": mc.bitwise_invert,
    "bitwise_left_shift": mc.bitwise_left_shift,
    "bitwise_right_shift": mc.bitwise_right_shift,
    "__lshift__": mc.bitwise_left_shift,
    "__rshift__": mc.bitwise_right_shift,
    "lerp": mc.lerp,
    "ceil": mc.ceil,
    "floor": mc.floor,
    "trunc": mc.trunc,
    "round.default": mc.round,
}
for _name, _function in _RENAMED.items():
    maps(_name, kind="promotes")(_function)


def _compares(name: str, function: Callable[..., Value]) -> None:
    @maps(name, kind="compares")
    def compare(x: Value, y: Any) -> Value:
        if isinstance(y, Value):
            # A 0-d operand comes as a float32, and PyTorch rounds it before it compares.
            dtype = y.dtype if y.dtype in _HALVES else x.dtype
            return function(cast(x, dtype), cast(y, dtype))
        bounds = mc.iinfo(x.dtype) if x.dtype in _SHORT_INTEGERS and type(y) is int else None
        if bounds is not None and not bounds.min <= y <= bounds.max:
            # PyTorch wraps the number round.
            raise NoCounterpart
        return function(x, y)


for _name, _function in {
    "eq": mc.equal,
    "ne": mc.not_equal,
    "lt": mc.less,
    "le": mc.less_equal,
    "gt": mc.greater,
    "ge": mc.greater_equal,
}.items():
    _compares(_name, _function)

for _name in "isnan", "isinf", "signbit":
    maps(_name)(getattr(mc, _name))


def truth(x: Value) -> Value:
    return x if x.dtype is mc.bool else x != 0


def _is_bool(x: Any) -> bool:
    return x.dtype is mc.bool if isinstance(x, Value) else isinstance(x, bool)


def _on_truths(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *operands: function(*map(truth, operands))


for _name in "logical_and", "logical_or", "logical_xor", "logical_not":
    maps(_name)(_on_truths(getattr(mc, _name)))


def wide(x: Any) -> Any:
    """PyTorch rounds a 16-bit result once, whatever steps it takes."""
    return cast(x, mc.float32) if isinstance(x, Value) and x.dtype in _HALVES else x


_HALVES = (mc.float16, mc.bfloat16)
_SHORT_INTEGERS = (mc.uint8, mc.int8, mc.int16, mc.int32)


@maps("add", kind="promotes")
def add(x: Any, y: Any, alpha: Any = 1) -> Any:
    if _is_bool(x) and _is_bool(y):
        return x | y if alpha else x | (y & False)
    return x + y if alpha == 1 else x + wide(y) * alpha


@maps("sub", kind="promotes")
def subtract(x: Any, y: Any, alpha: Any = 1) -> Any:
    return x - y if alpha == 1 else x - wide(y) * alpha


@maps("rsub", kind="promotes")
def subtract_from(x: Any, y: Any, alpha: Any = 1) -> Any:
    return subtract(y, x, alpha)


@maps("mul", kind="promotes")
def multiply(x: Any, y: Any) -> Any:
    return x & y if _is_bool(x) and _is_bool(y) else x * y


def _divisor(x: Any, y: Any) -> Any:
    """PyTorch refuses to divide an integer by zero, where meshcast gives zero."""
    if not mc.isdtype(mc.result_type(x, y), "real floating"):
        if isinstance(y, Value):
            require(y != 0)
        elif not y:
            raise NoCounterpart
    return y


maps("floor_divide", kind="promotes")(lambda x, y: mc.floor_divide(x, _divisor(x, y)))
maps("remainder", kind="promotes")(lambda x, y: mc.remainder(x, _divisor(x, y)))


@maps("div", kind="promotes")
def divide(x: Any, y: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return x / y
    if rounding_mode == "floor":
        return x // _divisor(x, y)
    if mc.isdtype(mc.result_type(x, y), "real floating"):
        return mc.trunc(x / y)
    return (x - fmod(x, y)) // y


@maps("fmod", kind="promotes")
def fmod(x: Any, y: Any) -> Value:
    if mc.isdtype(mc.result_type(x, y), "real floating"):
        return mc.copysign(abs(x) % abs(y), x)
    rest = x % _divisor(x, y)
    return mc.where((rest != 0) & ((x < 0) ^ (y < 0)), rest - y, rest)


def _summed(x: Value) -> Value:
    """The gradient of a square scales x, which would make a second pending sum of a known one."""
    if (mesh := x.process_mesh) is None:
        return x
    summed = [dist.Replicate() if p == dist.Partial() else p for p in x.placements or ()]
    return dist.reshard(x, mesh, summed)


@maps("pow", kind="promotes")
def power(x: Any, exponent: Any) -> Any:
    if isinstance(exponent, Value):
        return x**exponent
    # These are the cases in which PyTorch takes no power, and so differs at -0.0 and -inf.
    if exponent in (1, 2):
        return _summed(x) if exponent == 1 else x * x
    return {0.5: mc.sqrt, -0.5: mc.rsqrt}[exponent](x) if abs(exponent) == 0.5 else x**exponent


@maps("addcmul", kind="promotes")
def addcmul(x: Value, a: Value, b: Value, value: Any = 1) -> Value:
    return x + wide(a) * value * b


@maps("addcdiv", kind="promotes")
def addcdiv(x: Value, a: Value, b: Value, value: Any = 1) -> Value:
    return x + wide(a) * value / b


@maps("maximum", kind="promotes")
def maximum(x: Any, y: Any) -> Any:
    return x | y if _is_bool(x) else mc.maximum(x, y)


@maps("minimum", kind="promotes")
def minimum(x: Any, y: Any) -> Any:
    return x & y if _is_bool(x) else mc.minimum(x, y)


@maps("clamp", "clamp_min", kind="promotes")
def clamp(x: Value, min: Any = None, max: Any = None) -> Value:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


maps("clamp_max", kind="promotes")(minimum)


@maps("sign", "sgn", kind="promotes")
def sign(x: Value) -> Value:
    if x.dtype is mc.bool:
        return x
    return mc.where(mc.isnan(x) | (x == 0), 0, mc.sign(x))


@maps("where.self")
def where(condition: Value, x: Value, y: Value) -> Value:
    if x.dtype is not y.dtype:
        # A 0-d tensor does not widen another of its kind, so the later cast settles the dtype.
        common = mc.result_type(x, y)
        x, y = cast(x, common), cast(y, common)
    return mc.where(truth(condition), x, y)


def as_element(value: Any, dtype: mc.DType) -> Any:
    """Converts what fills a tensor, as PyTorch does."""
    if isinstance(value, Value):
        return cast(value, dtype)
    if dtype is mc.bool:
        return bool(value)
    if mc.isdtype(dtype, "real floating"):
        if math.isfinite(value) and abs(value) > mc.finfo(dtype).max:
            raise NoCounterpart
        return float(value)
    if not math.isfinite(value):
        raise NoCounterpart
    return int(value)


@maps("masked_fill")
def masked_fill(x: Value, mask: Value, value: Any) -> Value:
    return mc.where(mask, as_element(value, x.dtype), x)


@maps("nan_to_num")
def nan_to_num(x: Value, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Value:
    return mc.nan_to_num(x, nan or 0.0, posinf, neginf)


@maps("elu", kind="promotes")
def elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    x = wide(x)
    return mc.where(x > 0, x * scale, mc.expm1(x * input_scale) * (alpha * scale))


@maps("threshold_backward", kind="promotes")
def threshold_backward(grad: Value, x: Value, threshold: float) -> Value:
    return mc.where(x <= threshold, 0, grad)


@maps("tanh_backward", kind="promotes")
def tanh_backward(grad: Value, y: Value) -> Value:
    return grad * (1 - wide(y) * y)


@maps("sigmoid_backward", kind="promotes")
def sigmoid_backward(grad: Value, y: Value) -> Value:
    return grad * (1 - wide(y)) * y


@maps("hardshrink_backward", "softshrink_backward", kind="promotes")
def shrink_backward(grad: Value, x: Value, bound: float) -> Value:
    return mc.where(abs(x) <= bound, 0, grad)


def _skips_nan(name: str, choose: Callable[[Value, Value], Value]) -> None:
    @maps(name, kind="promotes")
    def of_numbers(x: Value, y: Value) -> Value:
        return mc.where(mc.isnan(x), y, mc.where(mc.isnan(y), x, choose(x, y)))


_skips_nan("fmax", maximum)
_skips_nan("fmin", minimum)
maps("exp2", kind="promotes")(lambda x: 2.0**x)
