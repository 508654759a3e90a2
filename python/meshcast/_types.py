"""The names that annotations use. Only type checkers import this."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from numpy.typing import NDArray

from ._device import Device
from ._dtypes import DType
from ._mesh import Placement, ProcessMesh
from ._random import Generator
from ._tensor import Tensor

__all__ = ["DType", "Device", "Generator", "ProcessMesh", "Tensor"]

Scalar: TypeAlias = bool | int | float
TensorLike: TypeAlias = Tensor | NDArray[Any]
Operand: TypeAlias = TensorLike | Scalar
TensorList: TypeAlias = Sequence[TensorLike]
Ints: TypeAlias = int | Sequence[int]
Floats: TypeAlias = float | Sequence[float]
IntPairs: TypeAlias = Ints | Sequence[Sequence[int]]
Placements: TypeAlias = Sequence[Placement] | Mapping[str, Placement]
