"""The tensors that modules train."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self, cast

from .. import _api, _go
from .._asarray import as_tensor
from .._tensor import Tensor

if TYPE_CHECKING:
    from .._types import TensorLike


class Parameter(Tensor):
    """A leaf that a module lists among its parameters, with the value and layout of data.

    Where an op could move either a parameter or another operand, it moves the other.
    """

    def __new__(cls, data: TensorLike, requires_grad: bool = True) -> Self:
        tensor = as_tensor("Parameter", "data", data)
        on = _api.flag("Parameter", "requires_grad", requires_grad)
        return cls._adopt(_go.parameter_new(tensor, on))

    @classmethod
    def _adopt(cls, made: Tensor) -> Self:
        made.__class__ = cls
        return cast(Self, made)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.__copy__()

    def __copy__(self) -> Self:
        return self._adopt(_go.parameter_new(self, self.requires_grad))

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(self), (self.detach(), self.requires_grad)

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"
