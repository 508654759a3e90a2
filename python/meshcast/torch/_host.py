"""Copies between PyTorch's own tensors and meshcast's."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np
import torch

from .. import _c, _dtypes
from .._asarray import from_dlpack
from .._errors import ArgumentTypeError
from .._generated.main import zeros
from .._tensor import Tensor as Value
from .._tensor import tensor_op

OURS = {getattr(torch, dtype.name): dtype for dtype in _dtypes.ALL}
THEIRS = {ours: theirs for theirs, ours in OURS.items()}

_astype, _unshard = tensor_op("astype"), tensor_op("unshard_dtensor")


@contextlib.contextmanager
def plainly() -> Iterator[None]:
    """Has PyTorch run a block on its own tensors, unseen by any mode or subclass."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def fits(tensor: torch.Tensor) -> bool:
    """Reports whether meshcast has tensors of this kind."""
    return tensor.dtype in OURS and tensor.layout is torch.strided and not tensor.is_nested


def twin(value: Value) -> Value:
    """Returns another handle on the same elements. A write to either leaves the other alone."""
    return _astype(value, value.dtype)


def cast(value: Value, dtype: _dtypes.DType) -> Value:
    """Returns the value itself if it has the dtype."""
    return value if value.dtype is dtype else _astype(value, dtype)


def from_plain(tensor: torch.Tensor, *, borrow: bool = False) -> Value:
    """Returns a dense copy of a plain tensor, or a tensor on its memory."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        if not fits(tensor):
            raise ArgumentTypeError(
                f"meshcast has no tensors of {tensor.dtype} with the layout {tensor.layout}"
            )
        dtype = OURS[tensor.dtype]
        if tensor.is_meta:
            return zeros(tuple(tensor.shape), dtype=dtype, device="meta")
        tensor = tensor.detach().resolve_neg()
        if tensor._is_zerotensor():
            tensor = torch.zeros(tensor.shape, dtype=tensor.dtype)
        if not tensor.is_cpu:
            return from_dlpack(tensor, copy=None if borrow else True)
        bits = tensor.view(torch.uint16) if dtype is _dtypes.bfloat16 else tensor
        # Unlike numpy(), this leaves the tensor's storage free to be resized.
        array = np.from_dlpack(bits)
        return _c.from_buffer(array, dtype._word, borrow and array.flags.aligned)


def to_plain(value: Value) -> torch.Tensor:
    """Returns the global value as a contiguous tensor that the caller may write to."""
    dense = _unshard(value) if value._is_dist else value
    with plainly():
        if not dense.size:
            return torch.empty(dense.shape, dtype=THEIRS[dense.dtype], device="cpu")
        capsule = dense.__dlpack__(dl_device=(1, 0), copy=True)
        return torch.from_dlpack(capsule).clone(memory_format=torch.contiguous_format)
