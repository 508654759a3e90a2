"""The methods that change a tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Self

from . import _c
from ._converting import as_value
from ._errors import ArgumentTypeError, Error, renamed
from ._foreign import takes_dim
from ._generated.methods import Methods
from ._generic import Ints, Operand, Scalar, Tensor, TensorLike
from ._index import as_index

_divide, _multiply = _c.op("divide"), _c.op("multiply")
_setitem = _c.in_place_op("setitem")
_in_place: Callable[[str], Callable[..., Any]] = functools.cache(_c.in_place_op)


def _scaled(method: str, other: object, alpha: object) -> object:
    if type(alpha) is int and alpha == 1:
        return other
    if isinstance(other, int | float) and isinstance(alpha, int | float):
        return other * alpha
    try:
        return _multiply(other, alpha)
    except Error as error:
        raise renamed(error, method, x1="other", x2="alpha") from None


class Writing(Methods[Tensor]):
    """Each write changes this tensor and no other, and keeps its shape, dtype and layout.

    A view refuses them while its base is held, since they would not reach the base.
    ``squeeze_`` and ``unsqueeze_`` differ: they change the shape and no element, also of a view.
    """

    __slots__ = ()

    def __setitem__(self, key: Any, value: Any) -> None:
        if not isinstance(value, _c.TensorBase | int | float):
            value = as_value("setitem", "value", value, self.dtype)
        _setitem(self, value, key if type(key) is int else as_index("setitem", key))

    def __delitem__(self, key: Any) -> None:
        raise ArgumentTypeError("delitem: a tensor keeps its shape; index the part to keep")

    def _write(self, method: str, op: str, *operands: object, **names: str) -> Self:
        try:
            _in_place(op)(self, *operands)
        except Error as error:
            raise renamed(error, method, **names) from None
        return self

    def copy_(self, src: Operand[Tensor]) -> Self:
        """Takes the values of src, broadcast and cast, and keeps its own layout."""
        return self._write("copy_", "copy_", src)

    def fill_(self, value: Operand[Tensor]) -> Self:
        """Sets every element to the value."""
        return self._write("fill_", "copy_", value, src="value")

    def zero_(self) -> Self:
        """Sets every element to zero."""
        return self._write("zero_", "copy_", 0)

    def add_(self, other: Operand[Tensor], *, alpha: Operand[Tensor] = 1) -> Self:
        """Adds other, times alpha."""
        return self._write("add_", "add", _scaled("add_", other, alpha), x1="self", x2="other")

    def sub_(self, other: Operand[Tensor], *, alpha: Operand[Tensor] = 1) -> Self:
        """Subtracts other, times alpha."""
        return self._write("sub_", "subtract", _scaled("sub_", other, alpha), x1="self", x2="other")

    def mul_(self, other: Operand[Tensor]) -> Self:
        """Multiplies by other."""
        return self._write("mul_", "multiply", other, x1="self", x2="other")

    def div_(self, other: Operand[Tensor]) -> Self:
        """Divides by other."""
        return self._write("div_", "divide", other, x1="self", x2="other")

    def pow_(self, exponent: Operand[Tensor]) -> Self:
        """Raises each element to the exponent."""
        return self._write("pow_", "pow", exponent, x1="self", x2="exponent")

    def clip_(self, min: Operand[Tensor] | None = None, max: Operand[Tensor] | None = None) -> Self:
        """Limits each element to the range from min to max."""
        return self._write("clip_", "clip", min, max)

    def neg_(self) -> Self:
        """Changes the sign of each element."""
        return self._write("neg_", "negative")

    def abs_(self) -> Self:
        """Replaces each element with its absolute value."""
        return self._write("abs_", "abs")

    def sqrt_(self) -> Self:
        """Replaces each element with its square root."""
        return self._write("sqrt_", "sqrt")

    def exp_(self) -> Self:
        """Replaces each element with its exponential."""
        return self._write("exp_", "exp")

    def addcmul_(
        self,
        tensor1: TensorLike[Tensor],
        tensor2: TensorLike[Tensor],
        *,
        value: Operand[Tensor] = 1,
    ) -> Self:
        """Adds value times the product of two tensors."""
        return self._add_combined("addcmul_", _multiply, tensor1, tensor2, value)

    def addcdiv_(
        self,
        tensor1: TensorLike[Tensor],
        tensor2: TensorLike[Tensor],
        *,
        value: Operand[Tensor] = 1,
    ) -> Self:
        """Adds value times the quotient of two tensors."""
        return self._add_combined("addcdiv_", _divide, tensor1, tensor2, value)

    def _add_combined(self, method: str, combine: Callable[..., Any], *operands: Any) -> Self:
        try:
            return self.add_(combine(*operands[:2]), alpha=operands[2])
        except Error as error:
            raise renamed(error, method, x1="tensor1", x2="tensor2", alpha="value") from None

    def lerp_(self, end: TensorLike[Tensor], weight: Operand[Tensor]) -> Self:
        """Goes a share of the way to end."""
        return self._write("lerp_", "lerp", end, weight, input="self")

    def masked_fill_(self, mask: TensorLike[Tensor], value: Operand[Tensor]) -> Self:
        """Sets the elements where mask is true."""
        return self._write("masked_fill_", "masked_fill", mask, value, input="self")

    @takes_dim
    def scatter_(self, axis: int, index: TensorLike[Tensor], src: Operand[Tensor]) -> Self:
        """Is ``mc.scatter`` in place."""
        return self._write("scatter_", "scatter_elements", axis, index, src, input="self")

    @takes_dim
    def scatter_add_(self, axis: int, index: TensorLike[Tensor], src: TensorLike[Tensor]) -> Self:
        """Is ``mc.scatter_add`` in place."""
        return self._write("scatter_add_", "scatter_add", axis, index, src, input="self")

    @takes_dim
    def index_add_(
        self, axis: int, index: TensorLike[Tensor], source: TensorLike[Tensor], *, alpha: Scalar = 1
    ) -> Self:
        """Is ``mc.index_add`` in place."""
        return self._write("index_add_", "index_add", axis, index, source, alpha, input="self")

    def squeeze_(self, axis: Ints | None = None) -> Self:
        """Removes the given axes of length 1, or all of them."""
        return self._write("squeeze_", "squeeze", axis)

    def unsqueeze_(self, axis: int) -> Self:
        """Adds an axis of length 1 at that position."""
        return self._write("unsqueeze_", "expand_dims", axis)
