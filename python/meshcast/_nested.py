"""Reads nested sequences through NumPy, refusing at once those that would take it for ever."""

from __future__ import annotations

import array
import math
import sys
from collections.abc import Collection, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _c, _go_core
from ._errors import (
    ArgumentTypeError,
    ArgumentValueError,
    Error,
    IntegerOverflowError,
    OutOfMemoryError,
    blamed,
)

MAX_DIMS = 32
MAX_NESTED_ELEMENTS = 2**31

_MEASURED_DEPTH = 128
_CHECKED_BYTES = 32 << 20
# What Python or NumPy needs, at most, for a number and for a row.
_ELEMENT_BYTES, _ROW_BYTES = 40, 64


def require_memory(op: str, nbytes: int) -> None:
    """Raises MemoryError ahead of many small allocations, for which the system might kill us."""
    if nbytes >= _CHECKED_BYTES:
        try:
            _go_core.require_memory(min(nbytes, 2**62))
        except Error as error:
            raise blamed(error, op) from None


def require_memory_for_lists(op: str, shape: Sequence[int]) -> None:
    """Is require_memory for nested lists of numbers."""
    rows = sum(math.prod(shape[:axis]) for axis in range(len(shape)))
    require_memory(op, rows * _ROW_BYTES + math.prod(shape) * _ELEMENT_BYTES)


def expanded_size(obj: object, per_item: int) -> int:
    """Returns the size of nested lists, tuples and dicts: so much an item, and the length of text.

    What stands in many places is measured once, so this is quick however far they expand.
    What holds itself, or is too deep to follow, counts for nothing: the caller refuses it.
    """
    known: dict[int, tuple[object, int]] = {}

    def measure(item: object, depth: int) -> int:
        if isinstance(item, str | bytes):
            return per_item + len(item)
        if type(item) in (int, float) or not isinstance(item, list | tuple | Mapping):
            return per_item
        if id(item) not in known and depth <= _MEASURED_DEPTH:
            known[id(item)] = item, 0
            parts = chain(item, item.values()) if isinstance(item, Mapping) else item
            known[id(item)] = item, per_item + sum(measure(part, depth + 1) for part in parts)
        return known.get(id(item), (item, 0))[1]

    try:
        return measure(obj, 0)
    finally:
        # The function refers to itself, so it would keep these until the next collection.
        known.clear()


def is_sequence(kind: type) -> bool:
    """Returns whether NumPy reads such an object item by item."""
    if kind in (list, tuple, int, float):
        return kind in (list, tuple)
    whole = (str, bytes, bytearray, memoryview, array.array, Mapping, np.dtype)
    if hasattr(kind, "__array__") or issubclass(kind, whole):
        return False
    return hasattr(kind, "__len__") and hasattr(kind, "__getitem__")


def _length(sequence: Any) -> int:
    try:
        return len(sequence)
    except OverflowError:
        return sys.maxsize


def _first_path(op: str, name: str, obj: Any, limit: int) -> tuple[list[int], object]:
    """Returns the lengths of the first sequence at each depth, and the first element."""
    lengths: list[int] = []
    while is_sequence(type(obj)) and lengths[-1:] != [0]:
        if len(lengths) == MAX_DIMS:
            raise ArgumentValueError(
                f"{op}: {name} nests more than {MAX_DIMS} deep, or contains itself"
            )
        lengths.append(_length(obj))
        obj = next(iter(obj), obj)
    inner = obj.size if isinstance(obj, np.ndarray) and limit < MAX_NESTED_ELEMENTS else 1
    if math.prod(filter(None, lengths)) * inner > limit:
        raise ArgumentValueError(f"{op}: {name} must have at most {limit} elements")
    return lengths, obj


def first_leaf(op: str, name: str, obj: object) -> object:
    """Returns the first element of nested sequences, whose size it checks on the way down."""
    return _first_path(op, name, obj, MAX_NESTED_ELEMENTS)[1]


def _check_rows(op: str, name: str, obj: Any, shape: Sequence[int]) -> None:
    """Checks every sequence against the shape of the first, and one that occurs many times once."""
    level: Collection[Any] = [obj]
    for depth, length in enumerate(shape):
        kinds = set(map(type, level))
        if any(map(is_masked, kinds)):
            raise ArgumentTypeError(f"{op}: {name} must not hold a masked array; use filled()")
        rows = level if kinds == {list} else [row for row in level if is_sequence(type(row))]
        if wrong := set(map(_length, rows)) - {length}:
            raise ArgumentValueError(
                f"{op}: {name} must be a regular array, "
                f"but has lengths {length} and {wrong.pop()} on axis {depth}"
            )
        if depth + 1 < len(shape):
            level = {id(item): item for row in rows for item in islice(row, length)}.values()


def is_masked(kind: type) -> bool:
    """Returns whether the class is that of a masked array, whose mask NumPy would drop."""
    # Plain arrays are ruled out first, because naming np.ma imports it.
    is_subclass = issubclass(kind, np.ndarray) and kind is not np.ndarray
    return is_subclass and issubclass(kind, np.ma.MaskedArray)


def checked_array(
    op: str, name: str, obj: Any, dtype: Any = None, limit: int = MAX_NESTED_ELEMENTS
) -> NDArray[Any]:
    """Is np.asarray, with errors that name the op and the argument."""
    lengths, leaf = _first_path(op, name, obj, limit)
    if lengths:
        inner = leaf.shape if isinstance(leaf, np.ndarray | _c.TensorBase) else ()
        rows = math.prod(lengths if inner else lengths[:-1])
        itemsize = leaf.itemsize if isinstance(leaf, np.ndarray) else 8
        require_memory(op, rows * _ROW_BYTES + math.prod([*lengths, *inner]) * itemsize)
        _check_rows(op, name, obj, [*lengths, *inner])
    try:
        with np.errstate(over="ignore"):
            result = np.asarray(obj, dtype=dtype)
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
    if result.ndim > MAX_DIMS:
        raise ArgumentValueError(
            f"{op}: {name} has {result.ndim} dims, but the limit is {MAX_DIMS}"
        )
    return result
