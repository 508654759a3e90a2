"""Takes tensors to meshcast and back, and places them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

import meshcast as mc

from .. import _go, dist
from .._errors import wrong_type
from .._mesh import dim_name
from .._tensor import Tensor as Value
from ..dist._batches import sharded_batches
from . import _node
from ._host import from_plain, twin
from ._tensor import Tensor, plain_of, value_of, wrapped

if TYPE_CHECKING:
    from .._types import Placements


def _require_tensor(op: str, tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise wrong_type(op, "t", "a torch.Tensor", tensor)


def held(value: Value) -> Tensor:
    """Returns a tensor that keeps this layout, whatever is written to it."""
    made = wrapped(value)
    made._store.hold()
    return made


def on_default_device(value: Value) -> Value:
    return value.to_device(mc.get_default_device()) if value.device == "cpu" else value


def wrap(x: Value) -> Tensor:
    """Returns a PyTorch tensor with the value, the layout and the device of a meshcast tensor.

    It is a new leaf, which requires a gradient if x does. Neither sees writes to the other.
    """
    if not isinstance(x, Value):
        raise wrong_type("wrap", "x", "a meshcast tensor", x)
    return held(x.detach()).requires_grad_(x.requires_grad)


def unwrap(t: torch.Tensor) -> Value:
    """Returns a meshcast tensor with the present value and layout of t, cut off from the graph."""
    _require_tensor("unwrap", t)
    return twin(value_of(t))


def shard_tensor(
    t: torch.Tensor,
    mesh: dist.ProcessMesh,
    placements: Placements,
    requires_grad: bool | None = None,
) -> Tensor:
    """Returns a new leaf on the mesh, whose global value is t. It is a Parameter if t is one."""
    _require_tensor("shard_tensor", t)
    value = value_of(t) if isinstance(t, Tensor) else from_plain(t, borrow=True)
    placed = dist.shard_tensor(value, mesh, placements, False)
    made = held(placed if isinstance(t, Tensor) else on_default_device(placed))
    made.requires_grad_(t.requires_grad if requires_grad is None else requires_grad)
    if isinstance(t, torch.nn.Parameter):
        made._store.hold(as_parameter=True)
        made._is_param = True
    return made


def reshard(t: torch.Tensor, mesh: dist.ProcessMesh, placements: Placements) -> Tensor:
    """Returns t with another layout, on its own mesh or another. Gradients flow through it."""
    _require_tensor("reshard", t)
    return _node.moved(lambda value: dist.reshard(value, mesh, placements), t)


class _Unshard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> torch.Tensor:
        return plain_of(tensor)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        return _node.moved(lambda value: value, grad)


def unshard(t: torch.Tensor) -> torch.Tensor:
    """Returns the global value of t as a plain tensor on the CPU. Gradients flow through it."""
    _require_tensor("unshard", t)
    return _Unshard.apply(t) if isinstance(t, Tensor) else t


def shard_dataloader(
    batches: Iterable[Any], mesh: dist.ProcessMesh, mesh_dim: str | int
) -> Iterable[Any]:
    """Returns the batches with axis 0 of each tensor sharded along a mesh dim.

    A batch may nest them in tuples, lists and dicts. Every process must get the same batches.
    """
    name = dim_name("shard_dataloader", mesh, mesh_dim)

    def cut(item: Any) -> Any:
        if not isinstance(item, torch.Tensor):
            return item
        return _node.moved(lambda value: _go.shard_batch(value, mesh, name), item)

    return sharded_batches(batches, cut)
