"""The exceptions. Each derives from Error and from the built-in that a Python user would catch."""

from __future__ import annotations

import re


class Error(Exception):
    """The base of every exception that meshcast raises."""


class MeshError(Error, ValueError):
    """The arguments of one call are on different meshes."""


class ConversionError(Error, TypeError):
    """A dense tensor met a distributed one under ``conversion_policy("error")``."""


class DistributedError(Error, RuntimeError):
    """The processes of a job disagree, or one of them has stalled."""


class CheckpointError(Error, ValueError):
    """A checkpoint or a tensor file is damaged, or does not fit what it is loaded into."""


class NothingSavedError(CheckpointError, FileNotFoundError):
    """No save to the path has ever finished."""


class ConversionWarning(UserWarning):
    """A dense tensor met a distributed one under ``conversion_policy("warn")``."""


class ArgumentTypeError(Error, TypeError):
    """An argument has the wrong type or dtype."""


class ArgumentValueError(Error, ValueError):
    """An argument has the wrong shape, placement or value."""


class DeviceError(ArgumentValueError, RuntimeError):
    """A device does not work here, tensors are on two devices, or a meta tensor was read."""


class OutOfRangeError(Error, IndexError, ValueError):
    """An index or an axis is out of range. As in NumPy, an axis error is a ValueError too."""


class MissingKeyError(Error, KeyError):
    """A container has no member with that name."""


class MissingAttributeError(Error, AttributeError):
    """A module or a tensor has nothing with that name."""


class UndefinedError(Error, NotImplementedError):
    """A subclass lacks a method that it must define."""


class IntegerOverflowError(Error, OverflowError, ValueError):
    """A Python integer does not fit the tensor's dtype."""


class OutOfMemoryError(Error, MemoryError):
    """An allocation cannot be met."""


class FileError(Error, OSError):
    """A file cannot be read or written."""


class ExchangeError(Error, BufferError):
    """Memory cannot be passed to or from another library in the way that was asked."""


class StateError(Error, RuntimeError):
    """The call is not possible now, as a second backward through a freed graph is not."""


# By the status codes of meshcast.h.
_BY_STATUS: dict[int, type[BaseException]] = {
    1: ArgumentTypeError,
    2: ArgumentValueError,
    3: OutOfRangeError,
    4: OutOfMemoryError,
    5: FileError,
    6: MeshError,
    7: ConversionError,
    8: DistributedError,
    9: CheckpointError,
    11: KeyboardInterrupt,
    15: IntegerOverflowError,
    16: DeviceError,
    100: NothingSavedError,
}


def make_error(status: int, message: str) -> BaseException:
    """Returns the exception for a failure in Go."""
    return _BY_STATUS.get(status, StateError)(message)


def renamed(error: Error, op: str, **arguments: str) -> Error:
    """Returns the error as it should read for an op that another one does the work of."""
    text = str(error).partition(": ")[2]
    for inner, outer in arguments.items():
        text = re.sub(rf"\b{inner}\b", outer, text)
    return type(error)(f"{op}: {text}")


def blamed(error: Error, op: str) -> Error:
    """Returns an error that names no op as it should read for one."""
    return type(error)(f"{op}: {error}")


def not_copied(value: object, verb: str, remedy: str) -> ArgumentTypeError:
    """Returns the exception for an object that a copy or a pickle cannot stand for."""
    return ArgumentTypeError(f"a {type(value).__name__.lstrip('_')} cannot be {verb}; {remedy}")


def wrong_type(op: str, name: str, expected: str, value: object) -> ArgumentTypeError:
    """Returns the exception for an argument that Python itself has to refuse."""
    return ArgumentTypeError(f"{op}: {name} must be {expected}, got {type_name(value)}")


def type_name(value: object) -> str:
    """Adds the package to the name of a class that could be taken for one of ours."""
    package, name = str(type(value).__module__).partition(".")[0], type(value).__name__
    is_twin = package in ("torch", "paddle") or name in ("Tensor", "Parameter", "Module")
    return f"{package}.{name}" if is_twin and package != "meshcast" else name
