"""The element types."""

from __future__ import annotations

from typing import Any

import numpy as np

from . import _api, _c
from ._errors import ArgumentTypeError


class DType(_c.Token):
    """The type of a tensor's elements, such as ``mc.float32``."""

    __slots__ = ("_numpy", "itemsize", "name")

    def __init__(self, code: int, name: str) -> None:
        if "ALL" in globals():
            raise ArgumentTypeError("DType: there are no other dtypes; use one such as mc.float32")
        super().__init__(_api.KIND_DTYPE, code)
        self.name: str = name
        # NumPy has no bfloat16, and float32 holds it exactly.
        self._numpy: np.dtype[Any] = np.dtype("float32" if name == "bfloat16" else name)
        self.itemsize: int = 2 if name == "bfloat16" else self._numpy.itemsize

    def __repr__(self) -> str:
        return f"meshcast.{self.name}"

    def __reduce__(self) -> str:
        return self.name


# In the order of mc_dtype in meshcast.h.
bool = DType(1, "bool")
int8 = DType(2, "int8")
int16 = DType(3, "int16")
int32 = DType(4, "int32")
int64 = DType(5, "int64")
uint8 = DType(6, "uint8")
uint16 = DType(7, "uint16")
uint32 = DType(8, "uint32")
uint64 = DType(9, "uint64")
float16 = DType(10, "float16")
bfloat16 = DType(11, "bfloat16")
float32 = DType(12, "float32")
float64 = DType(13, "float64")

ALL = tuple(value for value in list(globals().values()) if isinstance(value, DType))
BY_NAME = {dtype.name: dtype for dtype in ALL}
# By kind and size, which unlike a NumPy dtype's name are quick to read.
BY_NUMPY = {(d._numpy.kind, d.itemsize): d for d in ALL if d is not bfloat16}
