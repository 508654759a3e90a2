"""Makes tensors from Python's and NumPy's values."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from . import _api, _c, _dlpack, _dtypes
from ._device import Device, check_device, from_host, get_default_device, moved, new_leaf
from ._dtypes import DType
from ._errors import (
    ArgumentTypeError,
    ArgumentValueError,
    Error,
    ExchangeError,
    IntegerOverflowError,
    renamed,
    type_name,
    wrong_type,
)
from ._nested import MAX_DIMS, checked_array, first_leaf, is_masked, is_sequence

if TYPE_CHECKING:
    from ._tensor import Tensor


def is_tensor(value: object) -> TypeGuard[Tensor]:
    """Is isinstance, for modules that the Tensor class itself imports."""
    return isinstance(value, _c.TensorBase)


def asarray(
    obj: Any,
    dtype: DType | None = None,
    copy: bool | None = None,
    requires_grad: bool = False,
    *,
    device: Device | None = None,
) -> Tensor:
    """Returns a tensor with the values of a tensor, an array, a buffer, a number or nested lists.

    Python floats give float32 and integers int64; NumPy arrays keep their dtype.
    Foreign memory is copied, unless ``copy=False`` asks to share it.
    """
    if dtype is not None and not isinstance(dtype := coerce(given := dtype), DType):
        raise wrong_type("asarray", "dtype", "a dtype", given)
    if copy is not None:
        _api.flag("asarray", "copy", copy)
    if is_tensor(obj):
        found = _from_tensor(obj, dtype or obj.dtype, copy, requires_grad)
        result = moved("asarray", found, device, remember=True)
    else:
        found = from_foreign("asarray", "obj", obj, dtype, borrow=copy is False)
        # Shared memory is the host's, and lists of tensors have a device of their own.
        stays = device is None and (copy is False or not _is_host_data(found))
        result = found if stays else from_host("asarray", found, device)
    if copy is False and result is not found:
        raise ArgumentValueError(f"asarray: obj is on {found.device}, so {device} needs a copy")
    return new_leaf("asarray", result, requires_grad)


def _is_host_data(tensor: Tensor) -> bool:
    return get_default_device() != "cpu" and tensor.device == "cpu" and tensor.is_leaf


def _from_tensor(tensor: Tensor, dtype: DType, copy: bool | None, requires_grad: bool) -> Tensor:
    if dtype is not tensor.dtype:
        if copy is False:
            raise ArgumentValueError(f"asarray: obj is {tensor.dtype}, so {dtype} needs a copy")
        return tensor.astype(dtype)
    if copy:
        return tensor.clone()
    # The caller's own tensor must not start to require a gradient.
    return tensor.astype(dtype) if requires_grad is True and not tensor.requires_grad else tensor


def from_dlpack(x: Any, /, *, device: Device | None = None, copy: bool | None = None) -> Tensor:
    """Returns a tensor on the memory of any array that speaks DLPack, cut off from any graph.

    What the array's owner writes later shows in the tensor, unless ``copy=True``. A GPU's memory
    gives a tensor on "cuda". The host's gives one on the CPU, or on "xla_cpu" if that is asked for
    or is the default device.
    """
    check_device("from_dlpack", device)
    if copy is not None:
        _api.flag("from_dlpack", "copy", copy)
    shared = _from_dlpack(x, device, copy)
    result = moved("from_dlpack", shared, device, remember=True)
    if copy is False and result is not shared:
        raise ExchangeError(f"from_dlpack: x is on {shared.device}, so {device} needs a copy")
    return result


def _from_dlpack(x: Any, device: Device | None, copy: bool | None) -> Tensor:
    if is_tensor(x):
        return x.detach().clone() if copy else x.detach()
    if not hasattr(x, "__dlpack__"):
        raise wrong_type("from_dlpack", "x", "an array with __dlpack__", x)
    if device in (None, "cuda") and (on_gpu := _dlpack.borrow_from_gpu(x, copy)) is not None:
        return on_gpu.clone() if copy else on_gpu
    opened = _dlpack.open_memory("from_dlpack", "x", x, copy)
    usable = _usable(array := opened.as_array())
    if copy is False and usable is not array:
        raise ExchangeError("from_dlpack: x cannot be shared as it is, but copy is False")
    shares, target = not copy and usable is array, device or get_default_device()
    if shares and target == "xla_cpu":
        return opened.as_tensor(target)
    found = _c.from_buffer(usable, opened.dtype._word, shares)
    return found if shares or target == "meta" else moved("from_dlpack", found, target)


def from_foreign(
    op: str, name: str, obj: Any, dtype: DType | None = None, *, borrow: bool = False
) -> Tensor:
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
    usable = _usable(array)
    if borrow and (
        usable is not array or dtype not in (None, found) or isinstance(obj, _ALWAYS_COPIED)
    ):
        raise ArgumentValueError(f"{op}: {name} cannot be shared as it is, but copy is False")
    tensor = _c.from_buffer(usable, found._word, borrow)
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


def _from_tensors(op: str, name: str, obj: Any, dtype: DType | None, borrow: bool) -> Tensor:
    """Stacks nested sequences with tensors in them, so that gradients and layouts are kept."""
    if borrow:
        raise ArgumentValueError(f"{op}: {name} cannot be shared as it is, but copy is False")
    floats = _float_among(_leaves(obj, MAX_DIMS)[1])
    # A row that occurs many times is built once.
    built: dict[int, tuple[object, Tensor]] = {}

    def build(item: Any, depth: int) -> Tensor:
        if is_tensor(item):
            return item.astype(dtype) if dtype else item
        if not _may_hold_arrays(item) or not len(item):
            return from_foreign(op, name, item, dtype or (floats if type(item) is float else None))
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


def _usable(array: NDArray[Any]) -> NDArray[Any]:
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
        return from_foreign("asarray", "obj", obj)
    if isinstance(obj, np.generic) and (obj.dtype.kind, obj.itemsize) in _dtypes.BY_NUMPY:
        return obj.item()
    if isinstance(obj, np.dtype):
        return _dtypes.BY_NUMPY.get((obj.kind, obj.itemsize), f"dtype {obj}")
    if isinstance(obj, type) and issubclass(obj, np.generic) and obj.__name__ in _dtypes.BY_NAME:
        return _dtypes.BY_NAME[obj.__name__]
    if isinstance(obj, range) and len(obj[: MAX_DIMS + 1]) <= MAX_DIMS:
        return tuple(obj)
    return type_name(obj)


def as_tensor(op: str, name: str, value: object) -> Tensor:
    """Checks an argument that must be a tensor or a NumPy array."""
    if is_tensor(value):
        return value
    if isinstance(value, np.ndarray | np.generic):
        return from_foreign(op, name, value)
    raise wrong_type(op, name, "a tensor", value)


def as_stored(op: str, name: str, value: Any) -> Tensor:
    """Is as_tensor for a value of a state dict, which may be any library's. That one is copied."""
    if is_tensor(value) or isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        return as_tensor(op, name, value)
    if getattr(value, "requires_grad", False):
        # PyTorch exports no parameter as it is.
        value = value.detach()
    opened = _dlpack.open_memory(op, name, value, None)
    return _c.from_buffer(_usable(opened.as_array()), opened.dtype._word, False)


def as_value(op: str, name: str, value: Any, dtype: DType | None) -> Tensor:
    """Returns what is to be written to a tensor. Python's numbers go straight to its dtype."""
    return from_foreign(op, name, value, None if isinstance(value, np.ndarray) else dtype)


def as_optional_tensor(op: str, name: str, value: object) -> Tensor | None:
    """Is as_tensor that keeps None."""
    return None if value is None else as_tensor(op, name, value)
