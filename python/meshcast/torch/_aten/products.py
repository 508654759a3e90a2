"""Matrix products."""

from __future__ import annotations

import itertools
from typing import Any

import meshcast as mc

from ...nn import functional as F
from .table import NoCounterpart, Value, maps


@maps("mm", "bmm", "mv", "dot", "vdot")
def product(x: Value, y: Value) -> Value:
    if x.dtype is not y.dtype:
        # PyTorch says so only when it runs the op.
        raise NoCounterpart
    return mc.matmul(x, y)


@maps("addmm", "baddbmm", "addmv")
def add_product(bias: Value, x: Value, y: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    is_layer = bias.shape == y.shape[1:] and y.ndim == 2 and bias.dtype is x.dtype is y.dtype
    if is_layer and beta == alpha == 1 and mc.isdtype(x.dtype, "real floating"):
        return F.linear(x, y.T, bias)
    total = product(x, y) if alpha == 1 else product(x, y) * alpha
    return total if beta == 0 else total + (bias if beta == 1 else bias * beta)


@maps("_grouped_mm", kind="shaped by values")
def grouped_product(
    x: Value, y: Value, ends: Value | None = None, bias: Any = None, dtype: Any = None
) -> Value:
    """The groups lie along the axis that a 2-D operand has in place of a first one."""
    if bias is not None or dtype not in (None, x.dtype):
        raise NoCounterpart
    if ends is None:
        return product(x, y)
    groups = [slice(*bounds) for bounds in itertools.pairwise([0, *ends.tolist()])]
    if x.ndim == y.ndim == 2:
        return mc.stack([product(x[:, group], y[group]) for group in groups])
    if x.ndim == 3:
        return grouped_product(y.T, x.mT, ends).T
    rows = mc.concat([product(x[group], y[i]) for i, group in enumerate(groups)])
    return rows if len(rows) == len(x) else mc.pad(rows, [(0, len(x) - len(rows)), (0, 0)])
