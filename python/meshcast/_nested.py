"""Reads nested sequences through NumPy, refusing at once those that would take it for ever."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._errors import (
    ArgumentTypeError,
    ArgumentValueError,
    Error,
    IntegerOverflowError,
    OutOfMemoryError,
)

MAX_DIMS = 32
MAX_NESTED_ELEMENTS = 2**31


def first_leaf(op: str, name: str, obj: object, limit: int = MAX_NESTED_ELEMENTS) -> object:
    """Returns the first element of nested sequences, whose size it checks on the way down."""
    size = 1
    for _ in range(MAX_DIMS + 1):
        if isinstance(obj, np.ndarray):
            size *= obj.size if limit < MAX_NESTED_ELEMENTS else 1
        elif isinstance(obj, list | tuple | range):
            try:
                size *= len(obj)
            except OverflowError:
                size = limit + 1
        if size > limit:
            raise ArgumentValueError(f"{op}: {name} must have at most {limit} elements")
        if not isinstance(obj, list | tuple | range) or not obj:
            return obj
        obj = obj[0]
    raise ArgumentValueError(f"{op}: {name} nests more than {MAX_DIMS} deep, or contains itself")


def checked_array(
    op: str, name: str, obj: Any, dtype: Any = None, limit: int = MAX_NESTED_ELEMENTS
) -> NDArray[Any]:
    """Is np.asarray, with errors that name the op and the argument."""
    first_leaf(op, name, obj, limit)
    try:
        with np.errstate(over="ignore"):
            array = np.asarray(obj, dtype=dtype)
    except Error:
        raise
    except OverflowError as error:
        raise IntegerOverflowError(f"{op}: {name} does not fit its dtype: {error}") from None
    except MemoryError as error:
        raise OutOfMemoryError(f"{op}: {name} is too large: {error}") from None
    except ValueError as error:
        raise ArgumentValueError(f"{op}: {name} must be a regular array: {error}") from None
    except TypeError as error:
        raise ArgumentTypeError(f"{op}: {name} must hold real numbers: {error}") from None
    if array.ndim > MAX_DIMS:
        raise ArgumentValueError(f"{op}: {name} has {array.ndim} dims, but the limit is {MAX_DIMS}")
    return array
