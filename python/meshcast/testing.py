"""Checks for the ops that users write."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from . import _api, _c, _go
from ._arguments import ANY_ARGUMENTS, Arguments
from ._custom_op import CustomOp
from ._errors import ArgumentValueError, wrong_type
from ._tensor import Tensor, as_tensor

__all__ = ["check_op"]


def check_op(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Raises AssertionError unless ``op(*args, **kwargs)`` is right in every layout.

    Copies of the tensor arguments are laid out on meshes of 1, 2, 3, 2x2 and 2x3 ranks, in
    every way or a fixed sample of the ways. Results and gradients must equal the dense run's,
    and the dense gradient must agree with finite differences. Gradients are checked for the
    tensors that require one, or if none does, for all the float ones.

    ``op`` is a custom op or any function of tensors. If the dense run fails, its error is raised.
    """
    if not callable(op):
        raise wrong_type("check_op", "op", "callable", op)
    name = op.name if isinstance(op, CustomOp) else getattr(op, "__name__", "the op")
    arguments = Arguments("check_op", ANY_ARGUMENTS)
    inputs = arguments.take(args, kwargs)
    if not inputs:
        raise ArgumentValueError("check_op: args must include a tensor, or nothing can be laid out")

    def run(tensors: tuple[Tensor, ...]) -> list[Tensor]:
        returned = arguments.call(op, tensors)
        results = returned if isinstance(returned, tuple | list) else [returned]
        return [as_tensor("check_op", "each result of op", result) for result in results]

    callback = _api.callback(run)
    name = _api.text("check_op", "the name of op", name)
    problem = _go.callback_check(name, callback, inputs)
    cause = _c.take_raised()
    if cause is not None and not isinstance(cause, Exception):
        raise cause
    if problem:
        raise AssertionError(problem) from cause
