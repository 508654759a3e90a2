"""ATen's views, each as a step from its base."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

import meshcast as mc

from .._tensor import Tensor as Value
from .._tensor import tensor_op
from ._aten.table import at
from ._forms import ask, ask_of_view
from ._host import from_plain, plainly
from ._storage import Bits, Form, Index, Reshape, Step, View
from ._tensor import Tensor, view_wrapper

# Takes the base, the result's form and the op's other arguments.
_Rule = Callable[..., View | None]

_reshape, _permute = tensor_op("reshape"), tensor_op("permute_dims")


def _same(x: Tensor, *_: Any, **__: Any) -> View | None:
    return x._view


def _reshaped(x: Tensor, form: Form, *_: Any) -> View | None:
    old, new = x._form.shape, form.shape
    if old == new:
        return x._view
    if type(x._view) is Reshape and x._view.old == new:
        # There and back again, sharded elements would change hands twice.
        return x._view.parent
    return Reshape(x._view, old, new)


def _permuted(x: Tensor, _: Form, dims: list[int]) -> View | None:
    order = tuple(dim % len(dims) for dim in dims)
    if order == tuple(range(len(dims))):
        return x._view

    def back(value: Value) -> Value:
        return _permute(value, tuple(map(order.index, range(len(order)))))

    return Step(x._view, lambda v: _permute(v, order), back)


def _transposed(x: Tensor, form: Form, first: int = 0, second: int = -1) -> View | None:
    dims = list(range(len(form.shape)))
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return _permuted(x, form, dims)


def _expanded(x: Tensor, form: Form, *_: Any, **__: Any) -> View | None:
    if torch.Size(form.shape).numel() == torch.Size(x._form.shape).numel() > 0:
        return _reshaped(x, form)
    return Step(x._view, lambda v: mc.broadcast_to(v, form.shape))


def _sliced(
    x: Tensor, form: Form, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> View | None:
    if form.shape == x._form.shape:
        return x._view
    bounds = slice(start, end, step).indices(x._form.shape[dim])
    return Index(x._view, at(dim, len(form.shape), slice(*bounds)))


def _selected(x: Tensor, _: Form, dim: int, index: int) -> View:
    return Index(x._view, at(dim, len(x._form.shape), index))


def _diagonal(x: Tensor, _: Form, offset: int = 0, first: int = 0, second: int = 1) -> View:
    return Step(x._view, lambda v: mc.diagonal(v, offset, first, second))


def _windows(x: Tensor, form: Form, dim: int, size: int, step: int) -> View | None:
    if not x._form.shape:
        return Step(x._view, lambda v: mc.broadcast_to(v, form.shape))
    axis = dim % len(x._form.shape)

    def take(value: Value) -> Value:
        places = mc.arange(form.shape[axis])[:, None] * step + mc.arange(size)
        return mc.moveaxis(mc.take(value, places, axis), axis + 1, -1)

    return Step(x._view, take)


def strided(root: Form, form: Form, offset: int) -> View | None:
    """Returns the view of a store that has any strides, given in its dtype or another."""
    if form.dtype is not root.dtype:
        return Bits(root, form, offset)
    if form == root and not offset:
        return None
    if form.extent() and offset + form.extent() > root.extent():
        raise RuntimeError(
            f"as_strided: sizes {form.shape}, strides {form.strides} and storage offset {offset} "
            f"are out of bounds for storage of size {root.extent()}"
        )

    def take(value: Value) -> Value:
        with plainly():
            owners = torch.zeros(root.extent(), dtype=torch.int64, device="cpu")
            numbers = torch.arange(value.size, device="cpu").view(root.shape)
            first = tuple(slice(None if step else 1) for step in root.strides)
            owners.as_strided(root.shape, root.strides)[first].copy_(numbers[first])
            places = owners.as_strided(form.shape, form.strides, offset if form.extent() else 0)
        return mc.take(_reshape(value, (value.size,)), from_plain(places))

    return Step(None, take)


_RULES: dict[str, _Rule] = {
    **dict.fromkeys(("detach", "alias", "lift_fresh"), _same),
    **dict.fromkeys(("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"), _reshaped),
    **dict.fromkeys(("t", "transpose"), _transposed),
    "permute": _permuted,
    "expand": _expanded,
    "slice": _sliced,
    "select": _selected,
    "diagonal": _diagonal,
    "unfold": _windows,
}
_SPLITS = ("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")
_BY_STRIDES = ("as_strided", "view_as_real", "view_as_complex")
NAMES = frozenset({*_RULES, *_SPLITS, *_BY_STRIDES, "unbind"})


def view_of(op: torch._ops.OpOverload, name: str, args: Any, kwargs: Any) -> Any:
    """Returns the op's views of its first argument."""
    x: Tensor = args[0]
    if torch.is_inference_mode_enabled():
        with torch._C.DisableTorchFunction():
            is_normal = not x.is_inference()
        if is_normal:
            # PyTorch gives such a view its base's version counter, which an inference tensor lacks.
            with torch.inference_mode(False):
                return view_of(op, name, args, kwargs)
    store = x._store
    if name == "detach":
        return view_wrapper(store, x._view, x._form, x._offset)
    if name in _BY_STRIDES or type(x._view) is Bits or op is torch.ops.aten.view.dtype:
        return _by_strides(op, name, args, kwargs)
    forms, offsets, _, _ = ask(op, args, kwargs)
    if type(forms) is Form:
        view = _RULES[name](x, forms, *args[1:], **kwargs)
        return view_wrapper(store, view, forms, x._offset + offsets)
    place = 1 if name == "unbind" else 2
    dim, start, parts = args[place] if len(args) > place else 0, 0, list[Tensor]()
    for form, offset in zip(forms, offsets, strict=True):
        if name == "unbind":
            view = _selected(x, form, dim, len(parts))
        else:
            view = _sliced(x, form, dim, start, start := start + form.shape[dim])
        parts.append(view_wrapper(store, view, form, x._offset + offset))
    return parts


def _by_strides(op: torch._ops.OpOverload, name: str, args: Any, kwargs: Any) -> Any:
    x: Tensor = args[0]

    def made(form: Form, offset: int) -> Tensor:
        return view_wrapper(x._store, strided(x._store.form, form, offset), form, offset)

    def moved(form: Form, offset: int) -> Tensor:
        return made(form, x._offset * x._form.dtype.itemsize // form.dtype.itemsize + offset)

    if name == "as_strided":
        shape, strides, offset = args[1], args[2], args[3] if len(args) > 3 else None
        form = Form(tuple(shape), tuple(strides), x._form.dtype)
        return made(form, x._offset if offset is None else offset)
    forms, offsets, _, _ = ask_of_view(op, args, kwargs)
    return moved(forms, offsets) if type(forms) is Form else list(map(moved, forms, offsets))
