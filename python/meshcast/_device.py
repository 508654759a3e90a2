"""The one device that tensors compute on."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, TypeAlias

from . import _api
from ._errors import ArgumentValueError

if TYPE_CHECKING:
    from ._tensor import Tensor

Device: TypeAlias = Literal["cpu"]
CPU: Device = "cpu"


def check_device(op: str, device: object) -> None:
    """Accepts None and the CPU."""
    if device is not None and not (isinstance(device, str) and device == CPU):
        raise ArgumentValueError(f"{op}: device must be None or {CPU!r}, got {device!r}")


def new_leaf(op: str, tensor: Tensor, device: object, requires_grad: bool) -> Tensor:
    """Applies the arguments that every creation function has."""
    check_device(op, device)
    if _api.flag(op, "requires_grad", requires_grad):
        _api.call("MakeLeaf", op, tensor._handle)
    return tensor
