"""The tensors that modules train."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any, Self, cast

from .. import _api, _go
from .._tensor import Tensor, as_tensor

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
        twin = memo[id(self)] = self.__copy__()
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __copy__(self) -> Self:
        twin = self._adopt(_go.parameter_new(self, self.requires_grad))
        vars(twin).update(vars(self))
        return twin

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _restore, (type(self), self.detach(), self.requires_grad), vars(self) or None

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


def _restore(kind: type[Parameter], data: Tensor, requires_grad: bool) -> Parameter:
    """Returns a pickled parameter. Pickles name this function, so its arguments must not change."""
    return Parameter.__new__(kind, data, requires_grad)
