"""PyTorch's functions whose C++ goes wrong for a subclass before any ATen op is reached."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ._aten.table import require
from ._dispatch import REFUSALS
from ._tensor import Tensor, plain_of, value_of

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


def _check_classes(function: Any, args: Any, kwargs: Any) -> None:
    """For a subclass, one_hot would give a row of zeros for a class that is out of range."""
    ids = args[0] if args else kwargs.get("input")
    count = args[1] if len(args) > 1 else kwargs.get("num_classes", -1)
    if type(ids) is Tensor and ids.dtype is torch.int64:
        value, count = value_of(ids), int(count)
        try:
            require(value >= 0 if count == -1 else (value >= 0) & (value < count))
        except REFUSALS:
            function(plain_of(ids), count)


def _reshape_view_in_place(function: Any, args: Any, kwargs: Any) -> Tensor | None:
    """For a subclass, autograd replays the ops that made a view, and would leave this one out.

    So the tensor changes places with a new view of it.
    """
    x = args[0]
    if type(x) is not Tensor or not (x._is_view() and torch.is_grad_enabled() and x.grad_fn):
        return None
    new = getattr(x, function.__name__.removesuffix("_"))(*args[1:], **kwargs)
    torch._C._swap_tensor_impl(x, new)
    x._view, new._view, x._form, new._form = new._view, x._view, new._form, x._form
    x._offset, new._offset = new._offset, x._offset
    return x


_RESHAPES = "t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_", "as_strided_"

# After one that returns None, the call goes on as it would have.
MENDED: dict[Any, Callable[[Any, Any, Any], Any]] = {
    torch.tensor_split: _with_plain_places,
    torch.Tensor.tensor_split: _with_plain_places,
    torch.nn.functional.one_hot: _check_classes,
    **{getattr(torch.Tensor, name): _reshape_view_in_place for name in _RESHAPES},
}
