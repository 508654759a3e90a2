"""Muon, which is written from ops as a user's own optimizer would be."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from .. import _api
from .._dtypes import bfloat16, float32
from .._errors import ArgumentValueError
from .._generated.dist import reshard
from .._generated.linalg import vector_norm
from .._generated.main import zeros_like
from .._mesh import Replicate
from .._scope import autocast, enable_grad, no_grad
from .._tensor import Tensor
from ._optimizer import Optimizer, Params


def _orthogonalized(update: Tensor, group: Mapping[str, Any]) -> Tensor:
    """Brings the singular values near 1 by a Newton-Schulz iteration, in bfloat16."""
    a, b, c = group["ns_coefficients"]
    x, is_tall = update.astype(bfloat16), update.shape[0] > update.shape[1]
    if (mesh := x.process_mesh) is not None:
        # Each product needs the whole matrix, so it is gathered once.
        x = reshard(x, mesh, [Replicate()] * mesh.ndim)
    x = x.T if is_tall else x
    x = x / vector_norm(x).clip(group["eps"])
    for _ in range(group["ns_steps"]):
        gram = x @ x.T
        x = _sum_with_product(a, x, 1, _sum_with_product(b, gram, c, gram, gram), x)
    return x.T if is_tall else x


def _sum_with_product(beta: float, x: Tensor, alpha: float, a: Tensor, b: Tensor) -> Tensor:
    return (beta * x.astype(float32) + alpha * (a @ b).astype(float32)).astype(bfloat16)


class Muon(Optimizer):
    """Momentum whose update is made nearly orthogonal. It takes only matrices."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        options: dict[str, Any] = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum}
        options |= {"nesterov": nesterov, "ns_coefficients": ns_coefficients, "eps": eps}
        super().__init__(params, options | {"ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn})

    def _check(self, op: str, group: Mapping[str, Any]) -> None:
        for name in "lr", "weight_decay", "momentum", "eps":
            if not 0 <= (number := _api.number(op, name, group.get(name))) < math.inf:
                raise ArgumentValueError(
                    f"{op}: {name} must be finite and at least 0, got {number}"
                )
        _api.flag(op, "nesterov", group.get("nesterov"))
        coefficients = group.get("ns_coefficients")
        if not isinstance(coefficients, list | tuple) or len(coefficients) != 3:
            raise ArgumentValueError(f"{op}: ns_coefficients must be three numbers")
        if not 0 <= _api.integer(op, "ns_steps", group.get("ns_steps")) < 100:
            raise ArgumentValueError(f"{op}: ns_steps must be in [0, 100), got {group['ns_steps']}")
        if group.get("adjust_lr_fn") not in (None, "original", "match_rms_adamw"):
            raise ArgumentValueError(
                f'{op}: adjust_lr_fn must be None, "original" or "match_rms_adamw"'
            )
        for p in group.get("params", ()):
            if p.ndim != 2 or not p.size:
                raise ArgumentValueError(
                    f"{op}: each parameter must be a matrix, got shape {p.shape}; "
                    "give the others to AdamW"
                )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient, and returns the closure's result."""
        loss = None if closure is None else enable_grad()(closure)()
        with no_grad(), autocast(enabled=False):
            for group in self.param_groups:
                for p in group["params"]:
                    if p.grad is not None:
                        self._update(p, p.grad, group)
        return loss

    def _update(self, p: Tensor, grad: Tensor, group: Mapping[str, Any]) -> None:
        state, (rows, columns) = self.state[p], p.shape
        if not state:
            state["momentum_buffer"] = zeros_like(grad)
        buffer = state["momentum_buffer"].lerp_(grad, 1 - group["momentum"])
        update = grad.lerp(buffer, group["momentum"]) if group["nesterov"] else buffer
        scale = math.sqrt(max(1, rows / columns))
        if group["adjust_lr_fn"] == "match_rms_adamw":
            scale = 0.2 * math.sqrt(max(rows, columns))
        p.mul_(1 - group["lr"] * group["weight_decay"])
        p.sub_(_orthogonalized(update, group).astype(p.dtype), alpha=group["lr"] * scale)
