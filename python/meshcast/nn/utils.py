"""What a training loop needs beside modules and optimizers."""

from __future__ import annotations

from collections.abc import Iterable

from .. import _api, _go
from .._dtypes import float32, float64
from .._errors import wrong_type
from .._tensor import Tensor

__all__ = ["clip_grad_norm_"]


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Scales the gradients so that the norm of them all is at most max_norm.

    They may have any layouts, on any meshes. Returns the norm that they had, dense and 0-d.
    """
    op = "clip_grad_norm_"
    if not isinstance(parameters, Tensor | Iterable):
        raise wrong_type(op, "parameters", "a tensor or an iterable of them", parameters)
    tensors = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    for index, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor):
            raise wrong_type(op, f"parameters[{index}]", "a tensor", tensor)
    order = float("inf") if str(norm_type) == "inf" else _api.number(op, "norm_type", norm_type)
    strict = _api.flag(op, "error_if_nonfinite", error_if_nonfinite)
    limit = _api.number(op, "max_norm", max_norm)
    norm = _go.clip_grad_norm(tensors, limit, order, strict)
    return norm.astype(float64 if any(t.dtype is float64 for t in tensors) else float32)
