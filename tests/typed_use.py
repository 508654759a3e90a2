"""What a user's type checker sees of a tensor. mypy reads this, and nothing runs it."""

from typing import assert_type

import numpy as np

import meshcast as mc
from meshcast import Tensor, dist, nn


def tensors_come_out(x: Tensor, p: nn.Parameter) -> None:
    assert_type(mc.ones(2) + mc.asarray([1]), Tensor)
    assert_type((2 * p @ np.ones(2)).sum(), Tensor)
    assert_type(-p < x, Tensor)
    assert_type(p.abs(), Tensor)
    assert_type(p[0].T, Tensor)
    assert_type(p.add_(x), nn.Parameter)
    assert_type(p.topk(1).values, Tensor)
    assert_type(mc.topk(p, 1).indices, Tensor)
    assert_type(p.nonzero(), tuple[Tensor, ...])
    assert_type(p.local_shards(), dict[int, Tensor])
    assert_type(p.grad, Tensor | None)
    assert_type(p.dtype, mc.DType)
    assert_type(p.process_mesh, dist.ProcessMesh | None)
    assert_type(mc.grad(x, p), tuple[Tensor, ...])
    assert_type(mc.nn.functional.relu(x), Tensor)


def others_are_refused(x: Tensor) -> None:
    """An ignore that is not needed is an error."""
    x + "a"  # type: ignore[operator]
    x.add_("a")  # type: ignore[arg-type]
    x.outer([1])  # type: ignore[arg-type]
    mc.add(x, "a")  # type: ignore[arg-type]
    mc.no_such_function()  # type: ignore[attr-defined]
