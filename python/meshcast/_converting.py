"""Turns Python's and NumPy's values into tensors, for ``asarray`` and for any argument."""

from __future__ import annotations

import itertools
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from . import _c, _dlpack, _dtypes
from ._dtypes import DType
from ._errors import (
    ArgumentTypeError,
    ArgumentValueError,
    Error,
    IntegerOverflowError,
    renamed,
    type_name,
)
from ._nested import MAX_DIMS, checked_array, first_leaf, is_masked, is_sequence
from ._placed import Placed


def is_tensor(value: object) -> TypeGuard[Placed[Any]]:
    """Is isinstance, for the modules that the Tensor class itself imports."""
    return isinstance(value, _c.TensorBase)


def converted(
    op: str, name: str, obj: Any, dtype: DType | None = None, *, borrow: bool = False
) -> Placed[Any]:
    """Returns a tensor for anything but a tensor. Errors name the op and the argument."""
    leaf = first_leaf(op, name, obj)
    if is_masked(type(leaf)):
        raise ArgumentTypeError(f"{op}: {name} must not be a masked array; fill it with filled()")
    if is_tensor(leaf) and leaf is not obj:
        return _from_tensors(op, name, obj, dtype, borrow)
    found = None
    if leaf is obj and not isinstance(obj, np.ndarray) and _needs_dlpack(obj):
        opened = _dlpack.open_memory(op, name, obj, False if borrow else None)
        array, found = opened.as_array(), opened.dtype
    else:
        array = checked_array(op, name, memoryview(obj) if isinstance(obj, bytes) else obj)
    if isinstance(obj, _ALWAYS_COPIED) or leaf is not obj:
        kinds, arrays = _leaves(obj, array.ndim)
        if any(map(is_tensor, arrays)):
            return _from_tensors(op, name, obj, dtype, borrow)
        if not arrays or any(_is_python_number(kind) for kind in kinds):
            array, dtype = _from_python_numbers(op, name, obj, array, dtype, _float_among(arrays))
    if array.dtype.kind == "V" and array.dtype.name == "bfloat16":
        # JAX gives NumPy this dtype.
        array, found = array.view(np.uint16), _dtypes.bfloat16
    found = found or _dtypes.BY_NUMPY.get((array.dtype.kind, array.itemsize))
    if found is None:
        what = f"dtype {array.dtype}" if isinstance(obj, np.ndarray) else type(obj).__name__
        raise ArgumentTypeError(f"{op}: {name} must hold bools, integers or floats, got {what}")
    readable = usable(array)
    if borrow and (
        readable is not array or dtype not in (None, found) or isinstance(obj, _ALWAYS_COPIED)
    ):
        raise ArgumentValueError(f"{op}: {name} cannot be shared as it is, but copy is False")
    tensor: Placed[Any] = _c.from_buffer(readable, found._word, borrow)
    return tensor if dtype in (None, found) else tensor.astype(dtype)


_ALWAYS_COPIED = (int, float, list, tuple, range)
_stack = _c.op("stack")


def _needs_dlpack(obj: object) -> bool:
    """Returns whether an array is one that NumPy cannot read."""
    if not hasattr(obj, "__dlpack__"):
        return False
    return not hasattr(obj, "__array__") or str(getattr(obj, "dtype", "")).endswith(".bfloat16")


def _is_python_number(kind: type) -> bool:
    return issubclass(kind, int | float) and not issubclass(kind, np.generic)


def _may_hold_arrays(obj: object) -> bool:
    return is_sequence(type(obj)) and not isinstance(obj, range)


def _leaves(obj: Any, depth: int) -> tuple[set[type], list[Any]]:
    """Returns the types in nested sequences, and one of each type and dtype of what has a dtype."""
    kinds: set[type] = set()
    arrays, level = {}, [obj]
    for _ in range(depth + 1):
        kinds |= (here := set(map(type, level)))
        if all(map(_is_python_number, here)):
            break
        arrays.update({(type(x), x.dtype): x for x in level if hasattr(x, "dtype")})
        if range in here:
            kinds.add(int)
        rows = {id(row): row for row in level if _may_hold_arrays(row)}
        level = list(itertools.chain.from_iterable(rows.values()))
    return kinds, list(arrays.values())


def _float_among(arrays: list[Any]) -> DType:
    """Returns the dtype of Python floats beside these arrays, which they never widen."""
    known = [a.dtype if is_tensor(a) else coerce(a.dtype) for a in arrays]
    floats = {d for d in known if isinstance(d, DType) and d._numpy.kind == "f"}
    if len(floats) == 1:
        return floats.pop()
    return _dtypes.float64 if _dtypes.float64 in floats else _dtypes.float32


def _from_tensors(op: str, name: str, obj: Any, dtype: DType | None, borrow: bool) -> Placed[Any]:
    """Stacks nested sequences with tensors in them, so that gradients and layouts are kept."""
    if borrow:
        raise ArgumentValueError(f"{op}: {name} cannot be shared as it is, but copy is False")
    floats = _float_among(_leaves(obj, MAX_DIMS)[1])
    # A row that occurs many times is built once.
    built: dict[int, tuple[object, Placed[Any]]] = {}

    def build(item: Any, depth: int) -> Placed[Any]:
        if is_tensor(item):
            return item.astype(dtype) if dtype else item
        if not _may_hold_arrays(item) or not len(item):
            return converted(op, name, item, dtype or (floats if type(item) is float else None))
        if depth == MAX_DIMS:
            raise ArgumentValueError(f"{op}: {name} nests more than {MAX_DIMS} deep")
        if id(item) not in built:
            parts = [build(part, depth + 1) for part in item]
            try:
                built[id(item)] = item, _stack(parts)
            except Error as error:
                raise renamed(error, op, arrays=name) from None
        return built[id(item)][1]

    try:
        return build(obj, 0)
    finally:
        # The function refers to itself, so it would keep these until the next collection.
        built.clear()


def _from_python_numbers(
    op: str, name: str, obj: Any, array: NDArray[Any], dtype: DType | None, floats: DType
) -> tuple[NDArray[Any], DType | None]:
    """Applies the default dtypes, and keeps NumPy from wrapping or rounding large integers."""
    kind = array.dtype.kind
    if kind == "O" or (kind in "uf" and array.size and np.abs(array).max() >= 2**63):
        leaves = np.asarray(obj, dtype=object).ravel().tolist()
        if not all(isinstance(leaf, int | float) for leaf in leaves):
            return array, dtype
        if dtype is None and all(isinstance(leaf, int) for leaf in leaves):
            raise IntegerOverflowError(f"{op}: {name} has an integer that does not fit in int64")
        kind = "f"
    if dtype is None and kind == "f":
        dtype = floats
    if dtype is None or kind not in "biuf":
        return array, dtype
    exact = np.float64 if dtype is _dtypes.bfloat16 else dtype._numpy
    return checked_array(op, name, obj, exact), dtype


def _distinct(array: NDArray[Any]) -> NDArray[Any]:
    """Returns the array without the repeats that broadcasting made."""
    return array[..., *(slice(None if stride else 1) for stride in array.strides)]


def usable(array: NDArray[Any]) -> NDArray[Any]:
    """Returns the array, or a copy if kernels cannot read its memory as it is."""
    if array.dtype.kind == "b" and array.size and _distinct(array).view(np.uint8).max() > 1:
        return np.asarray(array.view(np.uint8) != 0)
    if array.dtype.isnative and array.flags.aligned:
        return array
    return array.astype(array.dtype.newbyteorder("="), order="C")


def coerce(obj: Any) -> Any:
    """Turns a NumPy value into ours for the packer, and describes anything else in a string."""
    if isinstance(obj, DType):
        return obj
    if isinstance(obj, np.ndarray):
        if is_masked(type(obj)):
            return "a masked array"
        if (obj.dtype.kind, obj.itemsize) not in _dtypes.BY_NUMPY or obj.ndim > MAX_DIMS:
            return f"an array of dtype {obj.dtype} with {obj.ndim} dims"
        return converted("asarray", "obj", obj)
    if isinstance(obj, np.generic) and (obj.dtype.kind, obj.itemsize) in _dtypes.BY_NUMPY:
        return obj.item()
    if isinstance(obj, np.dtype):
        return _dtypes.BY_NUMPY.get((obj.kind, obj.itemsize), f"dtype {obj}")
    if isinstance(obj, type) and issubclass(obj, np.generic) and obj.__name__ in _dtypes.BY_NAME:
        return _dtypes.BY_NAME[obj.__name__]
    if isinstance(obj, range) and len(obj[: MAX_DIMS + 1]) <= MAX_DIMS:
        return tuple(obj)
    return type_name(obj)


def as_value(op: str, name: str, value: Any, dtype: DType | None) -> Placed[Any]:
    """Returns what is to be written to a tensor. Python's numbers go straight to its dtype."""
    return converted(op, name, value, None if isinstance(value, np.ndarray) else dtype)
