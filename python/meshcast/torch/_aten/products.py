"""Matrix products, and distances between rows."""

from __future__ import annotations

import itertools
import math
from typing import Any

import meshcast as mc

from ...nn import functional as F
from .elementwise import as_element, wide
from .table import NoCounterpart, Value, maps

# PyTorch finds distances without holding the differences, so past this many it takes the op.
_MOST_DIFFERENCES = 1 << 26


@maps("mm", "bmm", "mv", "dot", "vdot")
def product(x: Value, y: Value) -> Value:
    if x.dtype is not y.dtype:
        # PyTorch says so only when it runs the op.
        raise NoCounterpart
    return mc.matmul(x, y)


@maps("addmm", "baddbmm", "addmv")
def add_product(bias: Value, x: Value, y: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    if bias.dtype is not x.dtype:
        raise NoCounterpart
    beta, alpha = as_element(beta, wide(x).dtype), as_element(alpha, wide(x).dtype)
    is_layer = bias.shape == y.shape[1:] and y.ndim == 2 and x.dtype is y.dtype
    if is_layer and beta == alpha == 1 and mc.isdtype(x.dtype, "real floating"):
        return F.linear(x, y.T, bias)
    total = product(x, y) if alpha == 1 else product(x, y) * alpha
    return total if beta == 0 else total + (bias if beta == 1 else bias * beta)


@maps("addbmm")
def add_products(bias: Value, x: Value, y: Value, **factors: Any) -> Value:
    """A sum of products is one product, of the matrices side by side."""
    inner = x.shape[0] * x.shape[2]
    rows = mc.moveaxis(x, 0, 1).reshape((x.shape[1], inner))
    return add_product(bias, rows, y.reshape((inner, y.shape[2])), **factors)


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


def _differences(x: Value, y: Value) -> Value:
    x, y = x[..., :, None, :], y[..., None, :, :]
    count = math.prod(mc.broadcast_shapes(x.shape, y.shape))
    if not 0 < count <= _MOST_DIFFERENCES or x.dtype is not y.dtype or x is not wide(x):
        raise NoCounterpart
    return x - y


@maps("_cdist_forward")
def distances(x: Value, y: Value, p: float, *_: Any) -> Value:
    return mc.linalg.vector_norm(_differences(x, y), -1, ord=p)


@maps("_pdist_forward")
def distances_within(x: Value, p: float = 2) -> Value:
    return distances(x, x, p)[mc.triu(mc.ones((len(x), len(x)), dtype=mc.bool), k=1)]


@maps("_cdist_backward")
def distances_backward(grad: Value, x: Value, y: Value, p: float, found: Value) -> Value:
    if p == 1:
        return mc.sum(mc.sign(_differences(x, y)) * grad[..., None], -2)
    if p == 2:
        return mc.sum(_differences(x, y) * mc.where(found == 0, 0, grad / found)[..., None], -2)
    raise NoCounterpart
