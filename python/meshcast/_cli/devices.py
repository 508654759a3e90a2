"""Says which devices work here, and what the others lack."""

from __future__ import annotations

import argparse
from typing import get_args

from .. import _go
from .._device import Device, named_device
from .._errors import DeviceError


def describe(parser: argparse.ArgumentParser) -> None:
    """The subcommand has no arguments."""


def run(options: argparse.Namespace) -> int:
    """Prints a line for each device."""
    for name in get_args(Device):
        try:
            named_device("devices", name)
        except DeviceError as error:
            print(f"{name:8} no: {str(error).partition('does not work here: ')[2] or error}")
        else:
            found = _go.device_describe(name)
            print(f"{name:8} works" + f": {found}" * bool(found))
    return 0
