"""The array API standard's questions about dtypes, shapes and the library itself."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from . import _dtypes, _go
from ._converting import coerce
from ._device import Device, check_device, devices, get_default_device
from ._dtypes import DType
from ._errors import ArgumentTypeError, ArgumentValueError, wrong_type
from ._nested import MAX_DIMS
from ._tensor import Tensor

if TYPE_CHECKING:
    from ._types import Ints, Operand, TensorLike

# NumPy's codes for the dtypes of each kind.
_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}


class FloatInfo(NamedTuple):
    """What ``finfo`` returns."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


class IntegerInfo(NamedTuple):
    """What ``iinfo`` returns."""

    bits: int
    max: int
    min: int
    dtype: DType


def _dtype_of(op: str, name: str, value: object, kind: str | None = None) -> DType:
    found = value if isinstance(value, Tensor) else coerce(value)
    dtype = found.dtype if isinstance(found, Tensor) else found
    if not isinstance(dtype, DType):
        raise wrong_type(op, name, "a dtype or a tensor", value)
    if kind and not _is_of_kind(op, dtype, kind):
        raise ArgumentTypeError(f"{op}: {name} must be {kind}, got {dtype.name}")
    return dtype


def _is_of_kind(op: str, dtype: DType, kind: object) -> bool:
    if isinstance(kind, tuple):
        return sum(_is_of_kind(op, dtype, one) for one in kind) > 0
    if isinstance(kind, DType):
        return dtype is kind
    if not isinstance(kind, str):
        raise wrong_type(op, "kind", "a string, a dtype or a tuple of those", kind)
    if kind not in _KINDS:
        raise ArgumentValueError(f"{op}: kind must be one of {list(_KINDS)}, got {kind!r}")
    return dtype._numpy.kind in _KINDS[kind]


def finfo(type: DType | TensorLike, /) -> FloatInfo:
    """Returns the range and the precision of a floating-point dtype."""
    dtype = _dtype_of("finfo", "type", type, "real floating")
    limits = _go.dtype_limits(dtype)
    return FloatInfo(
        limits.bits, limits.epsilon, limits.max, limits.min, limits.smallest_normal, dtype
    )


def iinfo(type: DType | TensorLike, /) -> IntegerInfo:
    """Returns the range of an integer dtype."""
    dtype = _dtype_of("iinfo", "type", type, "integral")
    limits = _go.dtype_limits(dtype)
    return IntegerInfo(limits.bits, limits.max_integer, limits.min_integer, dtype)


def can_cast(from_: DType | TensorLike, to: DType, /) -> bool:
    """Returns whether a dtype promotes to another of its own kind."""
    source, target = _dtype_of("can_cast", "from_", from_), _dtype_of("can_cast", "to", to)
    return _go.can_cast(source, target)


def isdtype(dtype: DType, kind: DType | str | tuple[DType | str, ...]) -> bool:
    """Returns whether a dtype is of a kind, such as ``"integral"``, or of any in a tuple."""
    return _is_of_kind("isdtype", _dtype_of("isdtype", "dtype", dtype), kind)


def result_type(*arrays_and_dtypes: Operand | DType) -> DType:
    """Returns the dtype that tensors, dtypes and numbers promote to."""
    return _go.result_type(arrays_and_dtypes)


def broadcast_shapes(*shapes: Ints) -> tuple[int, ...]:
    """Returns the shape that all the given ones broadcast to."""
    return _go.broadcast_shapes(shapes)


class NamespaceInfo:
    """What ``__array_namespace_info__`` returns."""

    def capabilities(self) -> dict[str, Any]:
        """Returns which of the standard's optional features there are."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_DIMS}

    def default_device(self) -> Device:
        """Returns the device of new tensors."""
        return get_default_device()

    def devices(self) -> tuple[Device, ...]:
        """Returns every device that works here and holds values."""
        return tuple(device for device in devices() if device != "meta")

    def default_dtypes(self, *, device: Device | None = None) -> dict[str, DType | None]:
        """Returns the dtypes that Python's numbers and indices get. None is complex."""
        check_device("default_dtypes", device)
        return {
            "real floating": _dtypes.float32,
            "complex floating": None,
            "integral": _dtypes.int64,
            "indexing": _dtypes.int64,
        }

    def dtypes(
        self, *, device: Device | None = None, kind: str | tuple[str, ...] | None = None
    ) -> dict[str, DType]:
        """Returns the dtypes that the standard names, which the 16-bit floats are not among."""
        check_device("dtypes", device)
        return {
            dtype.name: dtype
            for dtype in _dtypes.ALL
            if dtype not in (_dtypes.float16, _dtypes.bfloat16)
            and (kind is None or _is_of_kind("dtypes", dtype, kind))
        }


def __array_namespace_info__() -> NamespaceInfo:
    """Returns an object that lists the library's features, devices and dtypes."""
    return NamespaceInfo()
