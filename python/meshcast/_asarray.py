"""Makes tensors from the values and the memory of Python, NumPy and other libraries."""

from __future__ import annotations

from typing import Any, cast

import numpy as np

from . import _api, _c, _dlpack
from ._converting import coerce, converted, usable
from ._device import Device, check_device, from_host, get_default_device, moved, new_leaf
from ._dtypes import DType
from ._errors import (
    ArgumentValueError,
    ExchangeError,
    wrong_type,
)
from ._tensor import Tensor, as_tensor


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
    if isinstance(obj, Tensor):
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
    if isinstance(x, Tensor):
        return x.detach().clone() if copy else x.detach()
    if not hasattr(x, "__dlpack__"):
        raise wrong_type("from_dlpack", "x", "an array with __dlpack__", x)
    if device in (None, "cuda") and (on_gpu := _dlpack.borrow_from_gpu(x, copy)) is not None:
        return cast(Tensor, on_gpu.clone() if copy else on_gpu)
    opened = _dlpack.open_memory("from_dlpack", "x", x, copy)
    readable = usable(array := opened.as_array())
    if copy is False and readable is not array:
        raise ExchangeError("from_dlpack: x cannot be shared as it is, but copy is False")
    shares, target = not copy and readable is array, device or get_default_device()
    if shares and target == "xla_cpu":
        return cast(Tensor, opened.as_tensor(target))
    found: Tensor = _c.from_buffer(readable, opened.dtype._word, shares)
    return found if shares or target == "meta" else moved("from_dlpack", found, target)


def from_foreign(
    op: str, name: str, obj: Any, dtype: DType | None = None, *, borrow: bool = False
) -> Tensor:
    """Returns a tensor for anything but a tensor. Errors name the op and the argument."""
    return cast(Tensor, converted(op, name, obj, dtype, borrow=borrow))


def as_stored(op: str, name: str, value: Any) -> Tensor:
    """Is as_tensor for a value of a state dict, which may be any library's. That one is copied."""
    if isinstance(value, Tensor | np.ndarray) or not hasattr(value, "__dlpack__"):
        return as_tensor(op, name, value)
    if getattr(value, "requires_grad", False):
        # PyTorch exports no parameter as it is.
        value = value.detach()
    opened = _dlpack.open_memory(op, name, value, None)
    return cast(Tensor, _c.from_buffer(usable(opened.as_array()), opened.dtype._word, False))
