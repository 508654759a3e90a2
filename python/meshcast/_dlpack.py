"""Exchanges memory with other array libraries through DLPack."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import _api, _c, _dtypes, _go_core
from ._device import Device, default_device, devices
from ._dtypes import DType
from ._errors import ArgumentValueError, ExchangeError, wrong_type
from ._mesh import Replicate
from ._placed import Placed

CPU_DEVICE = (1, 0)
# These are kDLCPU and kDLCUDA.
_DEVICE_TYPES = {"xla_cpu": 1, "cuda": 2}
_VERSION = (1, 0)
_READ_ONLY, _IS_COPIED = 1, 2
_CODES = {
    dtype: 4 if dtype is _dtypes.bfloat16 else {"i": 0, "u": 1, "f": 2, "b": 6}[dtype._numpy.kind]
    for dtype in _dtypes.ALL
}
# By code, bits and lanes.
_DTYPES = {(code, 8 * dtype.itemsize, 1): dtype for dtype, code in _CODES.items()}

_unshard = _c.op("unshard_dtensor")


def _ordinals(device: Device) -> list[int]:
    return list(_go_core.device_ordinals(device))


def _locate(tensor: Placed[Any]) -> tuple[int | None, tuple[int, int]]:
    """Returns the unit of a tensor that is on XLA, and DLPack's name for where the tensor is."""
    if tensor.device not in _DEVICE_TYPES:
        return None, CPU_DEVICE
    unit = _go_core.tensor_unit(tensor)
    return unit, (_DEVICE_TYPES[tensor.device], _ordinals(tensor.device)[unit])


def place_of(tensor: Placed[Any]) -> tuple[int, int]:
    """Returns DLPack's type and number for the memory that export shares."""
    return _locate(tensor.detach())[1]


def _check_stream(stream: object, place: tuple[int, int]) -> None:
    """Any stream will do, since a tensor is computed before it is shared."""
    if stream is None:
        return
    if place == CPU_DEVICE:
        raise ArgumentValueError(f"__dlpack__: stream must be None on the CPU, got {stream!r}")
    if (number := _api.integer("__dlpack__", "stream", stream)) == 0 or number < -1:
        raise ArgumentValueError(f"__dlpack__: stream must be -1, 1, 2 or a stream, got {number}")


def export(
    tensor: Placed[Any], stream: object, max_version: Any, device: Any, copy: bool | None
) -> object:
    """Returns a capsule with the global value. Only one that can say "read-only" shares memory."""
    tensor = tensor.detach()
    unit, place = _locate(tensor)
    if device is not None and (not isinstance(device, tuple) or device not in (place, CPU_DEVICE)):
        allowed = "" if place == CPU_DEVICE else f" or the tensor's own, {place},"
        raise ExchangeError(
            f"__dlpack__: dl_device must be the CPU, {CPU_DEVICE},{allowed} got {device!r}"
        )
    _check_stream(stream, device or place)
    max_version = (0, 0) if max_version is None else max_version
    if not isinstance(max_version, tuple) or not max_version:
        raise wrong_type("__dlpack__", "max_version", "a pair of integers", max_version)
    if copy is not None:
        _api.flag("__dlpack__", "copy", copy)
    versioned = _api.integer("__dlpack__", "max_version", max_version[0]) >= 1
    if device not in (None, place):
        if copy is False:
            raise ExchangeError("__dlpack__: copy is False, but the CPU needs a copy")
        tensor, unit, copy = tensor.to_device("cpu"), None, True
    code = _CODES[tensor.dtype]

    def capsule(flags: int) -> object:
        if unit is not None:
            dense, bits = _unshard(tensor) if tensor._is_dist else tensor, 8 * tensor.dtype.itemsize
            return _c.lend_capsule(dense, code, versioned, flags, bits, unit, place)
        source = _unshard(tensor).clone() if flags == _IS_COPIED else tensor
        return _c.make_capsule(source, code, versioned, flags)

    is_cut = tensor.ndim > 0 and any(p != Replicate() for p in tensor.placements or ())
    if versioned and not copy and not (is_cut and copy is False):
        # Gathering has made a copy, but a pending sum keeps that for later reads.
        shared = capsule(_READ_ONLY | _IS_COPIED if is_cut else _READ_ONLY)
        if shared is not None:
            return shared
    if copy is False:
        raise ExchangeError(
            "__dlpack__: copy is False, but a tensor that is sharded, pending or reversed needs "
            "a copy, and so does a consumer without DLPack 1, which cannot be told not to write"
        )
    return capsule(_IS_COPIED)


class _Borrowed:
    """Shows NumPy the memory of a capsule, which is given back when this is dropped."""

    def __init__(self, owner: object, interface: dict[str, Any]) -> None:
        self._owner, self.__array_interface__ = owner, interface


class Opened(NamedTuple):
    """A producer's memory, which is given back when the owner is dropped."""

    owner: object
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    dtype: DType

    def as_array(self) -> NDArray[Any]:
        """Returns an array on the memory, which must be the host's. Bfloat16 arrives as uint16."""
        stored = np.dtype(np.uint16) if self.dtype is _dtypes.bfloat16 else self.dtype._numpy
        if 0 in self.shape:
            return np.empty(self.shape, stored)
        steps = self.strides and tuple(stride * self.dtype.itemsize for stride in self.strides)
        interface = {"data": (self.address, True), "shape": self.shape, "strides": steps or None}
        return np.asarray(_Borrowed(self.owner, {**interface, "typestr": stored.str, "version": 3}))

    def as_tensor(self, device: Device, unit: int = 0) -> Placed[Any]:
        """Returns a tensor on the memory, which must be that of the device's unit."""
        if 0 in self.shape:
            empty: Placed[Any] = _c.from_buffer(self.as_array(), self.dtype._word, False)
            return empty.to_device(device)
        with default_device(device):
            shared: Placed[Any] = _c.view_capsule(self.owner, self.dtype._word, unit)
        return shared


def open_memory(
    op: str, name: str, producer: Any, copy: bool | None, place: tuple[int, int] = CPU_DEVICE
) -> Opened:
    """Asks a producer for its memory, in the given place."""
    try:
        capsule = _capsule_of(producer, copy, place)
        owner, address, shape, strides, kind, found = _c.open_capsule(capsule)
        if found[0] != place[0] or (found != place != CPU_DEVICE):
            where = "the CPU" if place == CPU_DEVICE else f"GPU {place[1]}"
            raise BufferError(f"its memory is not on {where}")
    except BufferError as error:
        raise ExchangeError(f"{op}: {name} cannot be read through DLPack: {error}") from error
    dtype = _DTYPES.get(kind)
    if dtype is None:
        raise ExchangeError(
            f"{op}: {name} must hold bools, integers or floats, "
            f"got DLPack's type code, bits and lanes {kind}"
        )
    return Opened(owner, address, shape, strides, dtype)


def borrow_from_gpu(producer: Any, copy: bool | None) -> Placed[Any] | None:
    """Returns a tensor on a producer's memory if that is on one of this process's GPUs."""
    kind, ordinal = getattr(producer, "__dlpack_device__", lambda: CPU_DEVICE)()
    if kind != _DEVICE_TYPES["cuda"] or "cuda" not in devices() or ordinal not in _ordinals("cuda"):
        return None
    opened = open_memory("from_dlpack", "x", producer, copy, (int(kind), ordinal))
    return opened.as_tensor("cuda", _ordinals("cuda").index(ordinal))


def _capsule_of(producer: Any, copy: bool | None, place: tuple[int, int]) -> object:
    # A producer on a GPU orders its work before CUDA's default stream, and each read waits for all.
    try:
        wanted = False if copy is False else None
        return producer.__dlpack__(max_version=_VERSION, dl_device=place, copy=wanted)
    except TypeError:
        # A producer from before DLPack 1 takes none of these.
        return producer.__dlpack__()
