"""ATen's ops on lists of tensors, which PyTorch's optimizers and clipping use."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.optim.adagrad import _single_tensor_adagrad
from torch.optim.adam import _single_tensor_adam
from torch.optim.sgd import _single_tensor_sgd

from ._dispatch import FAMILIES, SPECIAL, Handler, Op, name_of, within_an_op

_PREFIX = "_foreach_"
_RENAMED = {
    "norm": torch.linalg.vector_norm,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "maximum_": torch.Tensor.clamp_min_,
    "minimum_": torch.Tensor.clamp_max_,
    "pow": torch.pow,
}


def _family(op: Op) -> Handler | None:
    name = name_of(op).removeprefix(_PREFIX)
    function = _RENAMED.get(name) or getattr(torch.Tensor, name, None)
    if not name_of(op).startswith(_PREFIX) or function is None or "out" in op._overloadname:
        return None
    return functools.partial(_on_each, function, name)


FAMILIES.append(_family)


def _on_each(function: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Deferred fusion joins the passes over each tensor, as the lists were meant to."""
    takes_value = name.startswith(("addcmul", "addcdiv")) and len(args) == 4
    if takes_value and isinstance(args[3], torch.Tensor):
        args = (*args[:3], args[3].tolist())
    if len(lengths := {len(each) for each in args if type(each) is list}) > 1:
        raise RuntimeError(f"Tensor lists must have the same number of tensors, got {lengths}")
    results = []
    with within_an_op():
        for i in range(lengths.pop()):
            own = [each[i] if type(each) is list else each for each in args]
            options = {"value": own.pop()} if takes_value else kwargs
            results.append(function(*own, **options))
    return None if name.endswith("_") else results


def _unscaled(grads: list[torch.Tensor], options: dict[str, Any]) -> bool:
    """Applies what a GradScaler gives a fused optimizer, and reports whether to take the step."""
    scale, overflowed = options.pop("grad_scale", None), options.pop("found_inf", None)
    if overflowed is not None and overflowed.item():
        return False
    for grad in grads if scale is not None else ():
        grad.div_(scale)
    return True


def _fused_adam(op: Op, args: Any, kwargs: Any) -> None:
    options = {**kwargs, "lr": float(kwargs["lr"]), "grad_scale": None, "found_inf": None}
    with within_an_op():
        if _unscaled(args[1], dict(kwargs)):
            # The caller has counted the step, and this function counts it too.
            counts = [torch.tensor(float(count) - 1) for count in args[5]]
            options["decoupled_weight_decay"] = name_of(op) == "_fused_adamw_"
            flags = {"has_complex": False, "capturable": False, "differentiable": False}
            _single_tensor_adam(*args[:5], counts, **options, **flags)


def _fused_adagrad(op: Op, args: Any, kwargs: Any) -> None:
    options = {**kwargs, "lr": float(kwargs["lr"])}
    with within_an_op():
        if _unscaled(args[1], options):
            counts = [torch.tensor(float(count) - 1) for count in args[3]]
            flags = {"has_complex": False, "has_sparse_grad": False, "differentiable": False}
            _single_tensor_adagrad(*args[:3], counts, None, None, **options, **flags)


def _fused_sgd(op: Op, args: Any, kwargs: Any) -> None:
    (parameters, grads, buffers), options = args, {**kwargs, "lr": float(kwargs["lr"])}
    is_first = options.pop("is_first_step")
    with within_an_op():
        if _unscaled(grads, options):
            now = [None] * len(parameters) if is_first or not buffers else buffers
            _single_tensor_sgd(parameters, grads, now, None, None, **options, has_sparse_grad=False)
            for buffer, first in zip(buffers, now, strict=False) if is_first else ():
                buffer.copy_(first)


def _unscale(op: Op, args: Any, kwargs: Any) -> None:
    grads, overflowed, factor = args
    with within_an_op():
        for grad in grads:
            overflowed.masked_fill_(~grad.isfinite().all(), 1)
            grad.mul_(factor.reshape(()))


SPECIAL.update(
    _fused_adagrad_=_fused_adagrad,
    _fused_adam_=_fused_adam,
    _fused_adamw_=_fused_adam,
    _fused_sgd_=_fused_sgd,
    _amp_foreach_non_finite_check_and_unscale_=_unscale,
)
