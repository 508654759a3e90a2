"""Exchanges memory with other array libraries through DLPack."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from . import _api, _c, _dtypes
from ._dtypes import DType
from ._errors import ArgumentValueError, ExchangeError, wrong_type
from ._mesh import Replicate

if TYPE_CHECKING:
    from ._tensor import Tensor

CPU_DEVICE = (1, 0)
_VERSION = (1, 0)
_READ_ONLY, _IS_COPIED = 1, 2
_CODES = {
    dtype: 4 if dtype is _dtypes.bfloat16 else {"i": 0, "u": 1, "f": 2, "b": 6}[dtype._numpy.kind]
    for dtype in _dtypes.ALL
}
# By code, bits and lanes.
_DTYPES = {(code, 8 * dtype.itemsize, 1): dtype for dtype, code in _CODES.items()}

_unshard = _c.op("unshard_dtensor")


def export(
    tensor: Tensor, stream: object, max_version: Any, device: Any, copy: bool | None
) -> object:
    """Returns a capsule with the global value. Only one that can say "read-only" shares memory."""
    if stream is not None:
        raise ArgumentValueError(f"__dlpack__: stream must be None on the CPU, got {stream!r}")
    if device is not None and (not isinstance(device, tuple) or device != CPU_DEVICE):
        raise ExchangeError(f"__dlpack__: dl_device must be the CPU, {CPU_DEVICE}, got {device!r}")
    max_version = (0, 0) if max_version is None else max_version
    if not isinstance(max_version, tuple) or not max_version:
        raise wrong_type("__dlpack__", "max_version", "a pair of integers", max_version)
    if copy is not None:
        _api.flag("__dlpack__", "copy", copy)
    versioned = _api.integer("__dlpack__", "max_version", max_version[0]) >= 1
    code = _CODES[tensor.dtype]
    is_cut = tensor.ndim > 0 and any(p != Replicate() for p in tensor.placements or ())
    if versioned and not copy and not (is_cut and copy is False):
        capsule = _c.make_capsule(tensor, code, True, _READ_ONLY)
        if capsule is not None:
            return capsule
    if copy is False:
        raise ExchangeError(
            "__dlpack__: copy is False, but a tensor that is sharded, pending or reversed needs "
            "a copy, and so does a consumer without DLPack 1, which cannot be told not to write"
        )
    return _c.make_capsule(_unshard(tensor).clone(), code, versioned, _IS_COPIED)


class _Borrowed:
    """Shows NumPy the memory of a capsule, which is given back when this is dropped."""

    def __init__(self, owner: object, interface: dict[str, Any]) -> None:
        self._owner, self.__array_interface__ = owner, interface


def borrow(op: str, name: str, producer: Any, copy: bool | None) -> tuple[NDArray[Any], DType]:
    """Returns an array on the producer's memory, and its dtype. Bfloat16 arrives as uint16."""
    try:
        owner, address, shape, strides, kind = _c.open_capsule(_capsule_of(producer, copy))
    except BufferError as error:
        raise ExchangeError(f"{op}: {name} cannot be read through DLPack: {error}") from error
    dtype = _DTYPES.get(kind)
    if dtype is None:
        raise ExchangeError(
            f"{op}: {name} must hold bools, integers or floats, "
            f"got DLPack's type code, bits and lanes {kind}"
        )
    stored = np.dtype(np.uint16) if dtype is _dtypes.bfloat16 else dtype._numpy
    if 0 in shape:
        return np.empty(shape, stored), dtype
    steps = strides and tuple(stride * dtype.itemsize for stride in strides)
    interface = {"data": (address, True), "shape": shape, "strides": steps or None}
    return np.asarray(_Borrowed(owner, {**interface, "typestr": stored.str, "version": 3})), dtype


def _capsule_of(producer: Any, copy: bool | None) -> object:
    try:
        wanted = False if copy is False else None
        return producer.__dlpack__(max_version=_VERSION, dl_device=CPU_DEVICE, copy=wanted)
    except TypeError:
        # A producer from before DLPack 1 takes none of these.
        return producer.__dlpack__()
