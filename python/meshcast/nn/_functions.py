"""The modules that have no parameters: activations and losses."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .._asarray import as_optional_tensor, as_tensor
from .._foreign import explains_keywords
from .._generated.main import tanh
from . import functional as F
from ._module import Module

if TYPE_CHECKING:
    from .._types import Tensor, TensorLike


class GELU(Module):
    """Is ``F.gelu`` as a module."""

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, input: TensorLike) -> Tensor:
        """Applies the function."""
        return F.gelu(input, self.approximate)


class ReLU(Module):
    """Is ``F.relu`` as a module."""

    def forward(self, input: TensorLike) -> Tensor:
        """Applies the function."""
        return F.relu(input)


class SiLU(Module):
    """Is ``F.silu`` as a module."""

    def forward(self, input: TensorLike) -> Tensor:
        """Applies the function."""
        return F.silu(input)


class Tanh(Module):
    """Is ``mc.tanh`` as a module."""

    def forward(self, input: TensorLike) -> Tensor:
        """Applies the function."""
        return tanh(input)


class Sigmoid(Module):
    """Is ``F.sigmoid`` as a module."""

    def forward(self, input: TensorLike) -> Tensor:
        """Applies the function."""
        return F.sigmoid(input)


class Softmax(Module):
    """Is ``F.softmax`` as a module."""

    @explains_keywords
    def __init__(self, axis: int = -1) -> None:
        self.axis = axis

    def forward(self, input: TensorLike) -> Tensor:
        """Applies the function."""
        return F.softmax(input, self.axis)


class Flatten(Module):
    """Merges a range of axes into one, by default all but the batch's."""

    @explains_keywords
    def __init__(self, start_axis: int = 1, end_axis: int = -1) -> None:
        self.start_axis, self.end_axis = start_axis, end_axis

    def forward(self, input: TensorLike) -> Tensor:
        """Returns input with fewer axes."""
        return as_tensor("Flatten", "input", input).flatten(self.start_axis, self.end_axis)


class Identity(Module):
    """Stands in for a module that is not wanted."""

    def forward(self, input: Any) -> Any:
        """Returns input."""
        return input


class CrossEntropyLoss(Module):
    """Is ``F.cross_entropy`` as a module, so the classes are on the last axis."""

    def __init__(
        self,
        weight: TensorLike | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        self.register_buffer("weight", as_optional_tensor("CrossEntropyLoss", "weight", weight))
        self.ignore_index, self.reduction = ignore_index, reduction
        self.label_smoothing = label_smoothing

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        """Returns the loss of logits against class ids or probabilities."""
        return F.cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )


class MSELoss(Module):
    """Is ``F.mse_loss`` as a module."""

    def __init__(self, *, reduction: str = "mean") -> None:
        self.reduction = reduction

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        """Returns the squared difference."""
        return F.mse_loss(input, target, reduction=self.reduction)
