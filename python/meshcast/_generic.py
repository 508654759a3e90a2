"""The names that annotations use in the bases of ``Tensor``, which cannot import it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from numpy.typing import NDArray

from ._c import TensorBase
from ._dtypes import DType
from ._mesh import Placement
from ._random import Generator

__all__ = ["DType", "Generator"]

# The class passes itself to its bases for this, so its methods take and give what they say.
Tensor = TypeVar("Tensor", bound=TensorBase)

Scalar: TypeAlias = bool | int | float
TensorLike: TypeAlias = Tensor | NDArray[Any]
Operand: TypeAlias = Tensor | NDArray[Any] | Scalar
Ints: TypeAlias = int | Sequence[int]
Placements: TypeAlias = Sequence[Placement] | Mapping[str, Placement]
