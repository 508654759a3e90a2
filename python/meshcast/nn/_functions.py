"""The modules that have no parameters: mostly activations.

They take ``inplace`` as PyTorch's do, but always leave their input as it is.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .._foreign import explains_keywords, takes_dim
from .._generated.main import tanh
from .._tensor import as_tensor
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

    inplace = False

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, input: TensorLike) -> Tensor:
        """Applies the function."""
        return F.relu(input)


class SiLU(Module):
    """Is ``F.silu`` as a module."""

    inplace = False

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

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


class LeakyReLU(Module):
    """Is ``F.leaky_relu`` as a module."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = negative_slope
        self.inplace = inplace

    def forward(self, input: TensorLike) -> Tensor:
        """Applies the function."""
        return F.leaky_relu(input, self.negative_slope)


class ELU(Module):
    """Is ``F.elu`` as a module."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha = alpha
        self.inplace = inplace

    def forward(self, input: TensorLike) -> Tensor:
        """Applies the function."""
        return F.elu(input, self.alpha)


class Softplus(Module):
    """Is ``F.softplus`` as a module."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta = beta
        self.threshold = threshold

    def forward(self, input: TensorLike) -> Tensor:
        """Applies the function."""
        return F.softplus(input, self.beta, self.threshold)


class LogSigmoid(Module):
    """Is ``F.logsigmoid`` as a module."""

    def forward(self, input: TensorLike) -> Tensor:
        """Applies the function."""
        return F.logsigmoid(input)


class Hardtanh(Module):
    """Is ``F.hardtanh`` as a module."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        self.min_val = min_val
        self.max_val = max_val
        self.inplace = inplace

    def forward(self, input: TensorLike) -> Tensor:
        """Applies the function."""
        return F.hardtanh(input, self.min_val, self.max_val)


class ReLU6(Module):
    """Is ``F.relu6`` as a module."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, input: TensorLike) -> Tensor:
        """Applies the function."""
        return F.relu6(input)


class Hardsigmoid(Module):
    """Is ``F.hardsigmoid`` as a module."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, input: TensorLike) -> Tensor:
        """Applies the function."""
        return F.hardsigmoid(input)


class Hardswish(Module):
    """Is ``F.hardswish`` as a module."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, input: TensorLike) -> Tensor:
        """Applies the function."""
        return F.hardswish(input)


class GLU(Module):
    """Is ``F.glu`` as a module."""

    @takes_dim
    def __init__(self, axis: int = -1) -> None:
        self.axis = axis

    def forward(self, input: TensorLike) -> Tensor:
        """Applies the function."""
        return F.glu(input, self.axis)


class LogSoftmax(Module):
    """Is ``F.log_softmax`` as a module."""

    @takes_dim
    def __init__(self, axis: int = -1) -> None:
        self.axis = axis

    def forward(self, input: TensorLike) -> Tensor:
        """Applies the function."""
        return F.log_softmax(input, self.axis)


class CosineSimilarity(Module):
    """Is ``F.cosine_similarity`` as a module."""

    @takes_dim
    def __init__(self, axis: int = 1, eps: float = 1e-8) -> None:
        self.axis = axis
        self.eps = eps

    def forward(self, x1: TensorLike, x2: TensorLike) -> Tensor:
        """Applies the function."""
        return F.cosine_similarity(x1, x2, self.axis, self.eps)
