"""The losses, as modules."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._tensor import as_optional_tensor
from . import functional as F
from ._module import Module

if TYPE_CHECKING:
    from .._types import Tensor, TensorLike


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


class L1Loss(Module):
    """Is ``F.l1_loss`` as a module."""

    def __init__(self, *, reduction: str = "mean") -> None:
        self.reduction = reduction

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        """Applies the function."""
        return F.l1_loss(input, target, reduction=self.reduction)


class SmoothL1Loss(Module):
    """Is ``F.smooth_l1_loss`` as a module."""

    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        self.reduction = reduction
        self.beta = beta

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        """Applies the function."""
        return F.smooth_l1_loss(input, target, reduction=self.reduction, beta=self.beta)


class KLDivLoss(Module):
    """Is ``F.kl_div`` as a module."""

    def __init__(self, *, reduction: str = "mean", log_target: bool = False) -> None:
        self.reduction = reduction
        self.log_target = log_target

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        """Applies the function."""
        return F.kl_div(input, target, reduction=self.reduction, log_target=self.log_target)


class NLLLoss(Module):
    """Is ``F.nll_loss`` as a module."""

    def __init__(
        self, weight: TensorLike | None = None, *, ignore_index: int = -100, reduction: str = "mean"
    ) -> None:
        self.register_buffer("weight", as_optional_tensor("NLLLoss", "weight", weight))
        self.ignore_index = ignore_index
        self.reduction = reduction

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        """Applies the function."""
        return F.nll_loss(
            input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction
        )


class BCEWithLogitsLoss(Module):
    """Is ``F.binary_cross_entropy_with_logits`` as a module."""

    def __init__(
        self,
        weight: TensorLike | None = None,
        *,
        reduction: str = "mean",
        pos_weight: TensorLike | None = None,
    ) -> None:
        self.register_buffer("weight", as_optional_tensor("BCEWithLogitsLoss", "weight", weight))
        self.reduction = reduction
        self.register_buffer(
            "pos_weight", as_optional_tensor("BCEWithLogitsLoss", "pos_weight", pos_weight)
        )

    def forward(self, input: TensorLike, target: TensorLike) -> Tensor:
        """Applies the function."""
        return F.binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )
