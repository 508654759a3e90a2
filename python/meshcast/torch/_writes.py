"""ATen's ops that write: in place, to ``out=``, or to a tensor's shape."""

from __future__ import annotations

import functools
from typing import Any

import torch

import meshcast as mc

from . import _views
from ._aten.indexing import key_of
from ._aten.table import ENTRIES
from ._dispatch import (
    FAMILIES,
    SPECIAL,
    Handler,
    Op,
    all_fit,
    handler_of,
    look_up,
    name_of,
    ours,
    within_an_op,
)
from ._fallback import fall_back
from ._forms import ask
from ._host import OURS, cast
from ._storage import Form, Index, Store
from ._tensor import Tensor, become, plain_of, value_of, view_wrapper, wrapper, write

aten = torch.ops.aten

_FUNCTIONAL_NAMES = {
    "normal_": "normal_functional",
    "__ilshift__": "__lshift__",
    "__irshift__": "__rshift__",
}


def _parameters(op: Op) -> list[tuple[str, bool]]:
    return [(str(each.type), each.kwarg_only) for each in op._schema.arguments if not each.is_out]


def _functional(op: Op, name: str) -> Op | None:
    """Finds the op of that name which takes the same arguments, and writes nothing."""
    packet = getattr(aten, name, None)
    for overload in packet.overloads() if packet is not None else ():
        other = getattr(packet, overload)
        is_op = torch._C._dispatch_has_kernel(other.name())
        if is_op and not other._schema.is_mutable and _parameters(other) == _parameters(op):
            return other
    return None


def _family(op: Op) -> Handler | None:
    name = name_of(op)
    if not name or not op._schema.is_mutable:
        return None
    outs = [each.name for each in op._schema.arguments if each.is_out]
    written = [
        each for each in op._schema.arguments if each.alias_info and each.alias_info.is_write
    ]
    if outs:
        other = _functional(op, name) if len(outs) == len(written) else None
        return other and functools.partial(_to_out, op, other, outs)
    other = _functional(op, _FUNCTIONAL_NAMES.get(name, name.removesuffix("_")))
    if other is None or len(written) != 1 or name.startswith("_foreach"):
        return None
    if name[:-1] in _views.NAMES:
        return functools.partial(_reshape_in_place, op, other)
    if torch.Tag.inplace_view in op.tags:
        return None
    if torch.Tag.nondeterministic_seeded in op.tags and not look_up(ENTRIES, other):
        return None
    return functools.partial(_in_place, op, other, torch.Tag.pointwise in op.tags)


FAMILIES.append(_family)


def _store_in(target: torch.Tensor, result: torch.Tensor) -> None:
    value = value_of(result)
    dtype = target._form.dtype if type(target) is Tensor else target.dtype
    write(target, cast(value, OURS[dtype]))


def _in_place(op: Op, functional: Op, is_pointwise: bool, args: Any, kwargs: Any) -> Any:
    if not ask(op, args, kwargs, by_type=is_pointwise).fits:
        return fall_back(op, args, kwargs)
    target, result = args[0], handler_of(functional)(args, kwargs)
    with torch._C.DisableTorchFunction():
        if result.shape != target.shape or not torch.can_cast(result.dtype, target.dtype):
            # PyTorch raises, or for a few ops resizes the target.
            return fall_back(op, args, kwargs)
        is_spread = (is_pointwise or op is aten.copy_.default) and 0 in target.stride()
        if is_spread and torch._debug_has_internal_overlap(target) == 1:
            raise RuntimeError(
                "unsupported operation: more than one element of the written-to tensor refers to "
                "a single memory location. Please clone() the tensor before the operation."
            )
    _store_in(target, result)
    return target


def _to_out(op: Op, functional: Op, names: list[str], args: Any, kwargs: Any) -> Any:
    targets = [kwargs[name] for name in names]
    options = {name: each for name, each in kwargs.items() if name not in names}
    if not all_fit([*args, *targets]) or any(type(each) is list for each in targets):
        return fall_back(op, args, kwargs)
    results = handler_of(functional)(args, options)
    pairs = list(zip(targets, results if len(targets) > 1 else [results], strict=True))
    with torch._C.DisableTorchFunction():
        # PyTorch may compute in the dtype of out, and resizes one that does not fit.
        if any(target.dtype != result.dtype for target, result in pairs):
            return fall_back(op, args, kwargs)
        for target, result in pairs:
            if target.shape != result.shape:
                target.resize_(result.shape)
            _store_in(target, result)
    return targets[0] if len(targets) == 1 else tuple(targets)


def _reshape_in_place(op: Op, view: Op, args: Any, kwargs: Any) -> Any:
    become(args[0], handler_of(view)(args, kwargs))
    return args[0]


def _resize(op: Op, args: Any, kwargs: Any) -> Any:
    x, given = args[:2]
    if type(x) is not Tensor:
        return x.resize_(given._form.shape, **kwargs)
    shape = tuple(given.shape if isinstance(given, torch.Tensor) else given)
    if shape == x._form.shape:
        return x
    form, store = Form.contiguous(shape, x._form.dtype), x._store
    if x._offset + form.extent() <= store.form.extent():
        become(x, view_wrapper(store, _views.strided(store.form, form, x._offset), form, x._offset))
        return x
    old = Form.contiguous((max(store.form.extent() - x._offset, 0),), form.dtype)
    kept = value_of(view_wrapper(store, _views.strided(store.form, old, x._offset), old, 0))
    become(x, wrapper(mc.pad(kept, [(0, form.extent() - kept.size)]).reshape(shape), form))
    return x


def _set(op: Op, args: Any, kwargs: Any) -> Any:
    if len(args) != 2 or not all(type(each) is Tensor for each in args):
        raise NotImplementedError("set_ takes only one tensor on meshcast, for another")
    become(*args)
    return args[0]


def _index_put(op: Op, args: Any, kwargs: Any) -> Any:
    """Writes just the chosen elements, where the functional op would copy them all."""
    x, indices, values, accumulate = [*args, False][:4]
    if accumulate or type(x) is not Tensor or not all_fit(args):
        return _in_place(op, aten._index_put_impl.default, False, args, kwargs)
    ask(op, args, kwargs)
    Index(x._view, key_of(ours(indices))).write(x._store, value_of(values))
    return x


def _bernoulli(op: Op, args: Any, kwargs: Any) -> Any:
    """PyTorch leaves out an argument that has its default, and the functional op has none."""
    return _in_place(op, aten.bernoulli.p, False, (*args, 0.5)[:2], kwargs)


def _scatter_by_strides(op: Op, args: Any, kwargs: Any) -> Any:
    """The strides and the offset are those of the whole storage, so all of that is copied."""
    x, part, *where = args
    if type(x) is not Tensor or not all_fit(args) or 0 in x._form.strides:
        return fall_back(op, args, kwargs)
    ask(op, args, kwargs)
    store = Store(x._store.value, x._store.form)
    made = view_wrapper(store, x._view and x._view.copied(), x._form, x._offset)
    with within_an_op():
        made.as_strided(*where, **kwargs).copy_(part)
    return made


def _pack(op: Op, args: Any, kwargs: Any) -> Any:
    """PyTorch's recurrent layers read the memory of the batch sizes, so those stay plain."""
    data, sizes = fall_back(op, args, kwargs)
    return data, plain_of(sizes)


SPECIAL["bernoulli_.float"] = _bernoulli
SPECIAL["as_strided_scatter.default"] = _scatter_by_strides
SPECIAL["_pack_padded_sequence.default"] = _pack
SPECIAL.update(
    resize_=_resize,
    resize_as_=_resize,
    set_=_set,
    index_put_=_index_put,
    _index_put_impl_=_index_put,
)
