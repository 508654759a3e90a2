"""PyTorch's functions whose C++ goes wrong for a subclass before any ATen op is reached."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ._tensor import Tensor, plain_of

# Given out=, these compare storages, or leave a subclass unwritten.
MISS_OUT = frozenset(
    {torch.matmul, torch.linalg.matmul, torch.linalg.matrix_rank, torch.nn.functional.linear}
)


def to_out(function: Any, args: Any, kwargs: Any) -> torch.Tensor:
    """Makes the call without ``out``, and copies the result there."""
    out, result = kwargs["out"], function(*args, **{**kwargs, "out": None})
    if result.requires_grad or (out.requires_grad and torch.is_grad_enabled()):
        raise RuntimeError(
            f"{function.__name__}(): functions with out=... arguments don't support automatic "
            "differentiation, but one of the arguments requires grad."
        )
    is_count = function is torch.linalg.matrix_rank and out.dtype is not torch.bool
    if out.dtype is not result.dtype and not is_count:
        raise RuntimeError(f"Expected out tensor to have dtype {result.dtype}, but got {out.dtype}")
    return out.resize_(result.shape).copy_(result)


def _with_plain_places(function: Any, args: Any, kwargs: Any) -> Any:
    """The function reads the memory of the tensor that says where to split."""

    def plain(given: Any) -> Any:
        return plain_of(given) if type(given) is Tensor else given

    options = {name: each if name == "input" else plain(each) for name, each in kwargs.items()}
    return function(*args[:1], *map(plain, args[1:]), **options)


MENDED: dict[Any, Callable[[Any, Any, Any], Any]] = dict.fromkeys(
    (torch.tensor_split, torch.Tensor.tensor_split), _with_plain_places
)
