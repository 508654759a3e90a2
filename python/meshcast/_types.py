"""The names that annotations use. Only type checkers import this."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from . import _generic
from ._device import Device
from ._dtypes import DType
from ._generic import Ints, Placements, Scalar
from ._mesh import ProcessMesh
from ._random import Generator
from ._tensor import Tensor

__all__ = ["DType", "Device", "Generator", "Ints", "Placements", "ProcessMesh", "Scalar", "Tensor"]

TensorLike: TypeAlias = _generic.TensorLike[Tensor]
Operand: TypeAlias = _generic.Operand[Tensor]
TensorList: TypeAlias = Sequence[TensorLike]
Floats: TypeAlias = float | Sequence[float]
IntPairs: TypeAlias = Ints | Sequence[Sequence[int]]
