"""Where tensors are made and computed."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any, Literal, TypeAlias, TypeVar, cast, get_args

from . import _api, _c, _go_core
from ._errors import ArgumentValueError, Error, blamed, renamed
from ._scope import Setting

Device: TypeAlias = Literal["cpu", "meta", "cuda", "xla_cpu"]

_Tensor = TypeVar("_Tensor", bound=_c.TensorBase)

_NAMES = get_args(Device)
_to_device = _c.op("to_device")

_go_core.set_package_folders(
    [os.fsencode(folder) for folder in sys.path if isinstance(folder, str)]
)


def devices() -> list[Device]:
    """Returns the names of the devices that work here. It loads their plugins to find out."""
    return list(_go_core.devices())


def _starts_on_cpu() -> bool:
    try:
        return _go_core.scope_device() == "cpu"
    except Error:
        # A bad MESHCAST_DEVICE is raised where a tensor is made, and not by the import.
        return False


class default_device(Setting):
    """Has this thread make its tensors and layers on a device, as a block or a decorator.

    Outside any block that is the one that ``MESHCAST_DEVICE`` names, or ``"cpu"``.
    """

    _access = _go_core.scope_device, _go_core.scope_with_device
    # Until this is true, nobody needs to ask Go.
    _ever_set = not _starts_on_cpu()

    def __init__(self, device: Device) -> None:
        super().__init__(named_device("default_device", device))
        default_device._ever_set = True


def get_default_device() -> Device:
    """Returns the device on which this thread makes its tensors."""
    return _go_core.scope_device() if default_device._ever_set else "cpu"


def named_device(op: str, device: object) -> Device:
    """Accepts the name of a device that works here."""
    if not isinstance(device, str) or device not in _NAMES:
        raise ArgumentValueError(f"{op}: device must be one of {_NAMES}, got {device!r}")
    try:
        _go_core.device_check(cast(Device, device))
    except Error as error:
        raise blamed(error, op) from None
    return cast(Device, device)


def check_device(op: str, device: object) -> None:
    """Accepts None too."""
    if device is not None:
        named_device(op, device)


def moved(op: str, tensor: _Tensor, device: object, *, remember: bool = False) -> _Tensor:
    """Returns the tensor on a device, or itself if it is there or the device is None.

    With ``remember``, a meta result keeps the values for ``materialize``.
    """
    if device is None or named_device(op, device) == _go_core.tensor_device(tensor):
        return tensor
    return cast(_Tensor, _to_device(tensor, device, remember))


def from_host(op: str, tensor: _Tensor, device: object) -> _Tensor:
    """Takes a tensor that was just made from the host's data to a device, or the default one."""
    if device is None and not default_device._ever_set:
        return tensor
    return moved(op, tensor, get_default_device() if device is None else device, remember=True)


def create(
    op: str, creator: Callable[..., _Tensor], device: object, requires_grad: bool, *args: Any
) -> _Tensor:
    """Calls a creation op, with the arguments that every one has."""
    if device is None:
        made = creator(*args)
        return made if requires_grad is False else new_leaf(op, made, requires_grad)
    name = named_device(op, device)
    if isinstance(args[0], _c.TensorBase):
        args = _go_core.tensor_template(args[0], name), *args[1:]
    with default_device(name):
        return new_leaf(op, moved(op, creator(*args), name, remember=True), requires_grad)


def new_leaf(op: str, tensor: _Tensor, requires_grad: bool) -> _Tensor:
    """Has a tensor that was just made require a gradient, if it should."""
    if _api.flag(op, "requires_grad", requires_grad):
        try:
            _go_core.set_requires_grad(tensor, True)
        except Error as error:
            raise renamed(error, op) from None
    return tensor
