"""Turns what stands between square brackets into the entries that Go takes."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from ._converting import converted, is_tensor
from ._errors import OutOfRangeError, wrong_type
from ._nested import checked_array

_LONGEST = 2**62


def as_index(op: str, key: Any) -> list[Any]:
    """Returns the entries of a key, with tensors for its lists and plain bounds in its slices."""
    return [_entry(op, entry) for entry in key] if isinstance(key, tuple) else [_entry(op, key)]


def _entry(op: str, entry: Any) -> Any:
    if type(entry) is slice:
        return slice(_bound(op, entry.start), _bound(op, entry.stop), _bound(op, entry.step))
    if type(entry) is int or entry is None or entry is ... or is_tensor(entry):
        return entry
    if isinstance(entry, list | tuple | range):
        array = checked_array(op, "index", entry)
        if array.size and array.dtype.kind not in "biu":
            raise OutOfRangeError(f"{op}: a list in index must hold 64-bit integers or bools")
        return converted(op, "index", array if array.size else array.astype(np.int64))
    if isinstance(entry, bool | np.ndarray) or not hasattr(entry, "__index__"):
        return entry
    return bool(entry) if isinstance(entry, np.bool_) else operator.index(entry)


def _bound(op: str, bound: Any) -> int | None:
    if bound is None or (type(bound) is int and -_LONGEST < bound < _LONGEST):
        return bound
    try:
        return max(-_LONGEST, min(operator.index(bound), _LONGEST))
    except TypeError:
        raise wrong_type(op, "each bound of a slice", "an integer or None", bound) from None
