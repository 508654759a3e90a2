"""Runs an ATen op: by the tables, else by PyTorch's decomposition, else by PyTorch."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from .. import _dtypes
from .._errors import ArgumentTypeError, ArgumentValueError, DeviceError, IntegerOverflowError
from .._tensor import Tensor as Value
from . import _aten, _views  # noqa: F401
from ._aten.table import ENTRIES, Entry, NoCounterpart
from ._context import capturing
from ._fallback import fall_back
from ._forms import Answer, ask
from ._host import OURS, cast, fits
from ._storage import Form
from ._tensor import Tensor, value_of, wrapped, wrapper

Op: TypeAlias = torch._ops.OpOverload
Handler = Callable[[Any, Any], Any]

# meshcast validates before it works, so after one of these nothing has happened.
REFUSALS = (NoCounterpart, ArgumentTypeError, ArgumentValueError, IntegerOverflowError)

_HALVES = (_dtypes.float16, _dtypes.bfloat16)
_IGNORED = frozenset({"layout", "device", "pin_memory", "memory_format", "non_blocking"})
# The ops that do not follow from their functional forms, by "name" or by "name.overload".
SPECIAL: dict[str, Callable[[Op, Any, Any], Any]] = {}
# Each makes a handler for a family of ops, or returns None.
FAMILIES: list[Callable[[Op], Handler | None]] = []


def name_of(op: Op) -> str:
    return op._schema.name.partition("::")[2] if op.namespace == "aten" else ""


def look_up(table: dict[str, Any], op: Op) -> Any:
    name = name_of(op)
    return table.get(f"{name}.{op._overloadname}") or table.get(name)


@functools.cache
def handler_of(op: Op) -> Handler:
    """Chooses once how an op runs. PyTorch has a few thousand."""
    name = name_of(op)
    if special := look_up(SPECIAL, op):
        return functools.partial(special, op)
    if name in _views.NAMES:
        return functools.partial(_views.view_of, op, name)
    if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd"):
        # These arrive only where autograd is off, as in inference mode.
        return functools.partial(_composite, op)
    for family in FAMILIES:
        if handler := family(op):
            return handler
    if op.namespace == "prims" and hasattr(op, "impl_aten"):
        return functools.partial(_primitive, op)
    if (op._schema.is_mutable and name not in _NORMS) or op.is_view:
        return functools.partial(fall_back, op)
    if entry := look_up(ENTRIES, op):
        return functools.partial(_native, op, entry, torch.Tag.pointwise in op.tags)
    return functools.partial(decomposed, op)


def dispatch(_: type, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """Serves as the subclass's ``__torch_dispatch__``."""
    return handler_of(op)(args, kwargs or {})


def ours(given: Any, dtype: _dtypes.DType | None = None) -> Any:
    """Translates an argument, and casts any tensors in it."""
    if isinstance(given, torch.Tensor):
        value = value_of(given)
        if dtype is None or value.dtype is dtype:
            return value
        # A 0-d operand, such as a loss's scale, may not fit in 16 bits.
        return cast(value, _dtypes.float32 if dtype in _HALVES and not value.ndim else dtype)
    if type(given) is list:
        return [ours(each, dtype) for each in given]
    return OURS[given] if type(given) is torch.dtype else given


def _native(op: Op, entry: Entry, is_pointwise: bool, args: Any, kwargs: Any) -> Any:
    function, kind = entry
    dtype, answer, options = None, None, kwargs
    if kind != "shaped by values":
        answer = ask(op, args, kwargs, by_type=is_pointwise, compares=kind == "compares")
    if not (all_fit(args) if answer is None else answer.fits) or (kwargs and _leaves(kwargs)):
        return fall_back(op, args, kwargs)
    if answer is not None and kind != "plain":
        dtype = OURS[answer.common or answer.results.dtype]
    if kwargs:
        options = {name: ours(each) for name, each in kwargs.items() if name not in _IGNORED}
    try:
        values = function(*[ours(each, dtype) for each in args], **options)
    except DeviceError:
        raise
    except REFUSALS:
        return fall_back(op, args, kwargs)
    return _as_they_are(values) if answer is None else formed(op, values, answer.results)


def all_fit(args: Any) -> bool:
    for each in args:
        if type(each) is Tensor:
            if each._form.dtype not in OURS:
                return False
        elif not (
            fits(each)
            if isinstance(each, torch.Tensor)
            else type(each) is not list or all_fit(each)
        ):
            return False
    return True


def _leaves(kwargs: Any) -> bool:
    """Reports whether the result is to be one that only PyTorch can hold."""
    device, layout = kwargs.get("device"), kwargs.get("layout")
    return (device is not None and device.type != "cpu") or layout not in (None, torch.strided)


def _as_they_are(values: Any) -> Any:
    if isinstance(values, tuple):
        return tuple(map(_as_they_are, values))
    return wrapped(values) if isinstance(values, Value) else values


def formed(op: object, values: Any, forms: Any) -> Any:
    """Wraps results, with the dtypes, the strides and the axes of length 1 that PyTorch gives."""
    if type(forms) is not Form:
        if type(forms) is not list:
            return None if forms is None else values
        return [formed(op, *pair) for pair in zip(values, forms, strict=True)]
    if values is None:
        return None
    if values.shape != forms.shape:
        if [n for n in values.shape if n != 1] != [n for n in forms.shape if n != 1]:
            raise AssertionError(f"{op} gave shape {values.shape}, but PyTorch's is {forms.shape}")
        values = values.reshape(forms.shape)
    return wrapper(cast(values, OURS[forms.dtype]), forms)


def within_an_op() -> contextlib.ExitStack:
    """Returns the block for steps that are PyTorch's ops, which a capture must see too."""
    block = contextlib.ExitStack()
    block.enter_context(torch._C.DisableTorchFunction())
    if (capture := capturing.get()) is not None:
        block.enter_context(capture.ops)
    return block


def _composite(op: Op, args: Any, kwargs: Any) -> Any:
    with within_an_op():
        return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def _primitive(op: Op, args: Any, kwargs: Any) -> Any:
    """Decompositions end in these, each of which is an ATen op by another name."""
    with within_an_op():
        return op.impl_aten(*args, **kwargs)


@functools.cache
def _decomposition(op: Op) -> Callable[..., Any] | None:
    from torch._decomp import core_aten_decompositions, decomposition_table

    if torch.Tag.nondeterministic_seeded in op.tags or name_of(op) in _DECOMPOSED_WRONGLY:
        return None
    return _core(core_aten_decompositions).get(op) or decomposition_table.get(op)


_core = functools.cache(lambda make: make().materialize())
# Their decompositions differ from the CPU's kernels: for integers, or for 0-d targets.
_DECOMPOSED_WRONGLY = (
    "linspace",
    "logspace",
    "multi_margin_loss",
    "multilabel_margin_loss_forward",
)
# Their statistics have other shapes and dtypes on meta tensors than on the CPU.
_NORMS = ("native_layer_norm", "native_batch_norm", "_native_batch_norm_legit")


class _Open(threading.local):
    """A decomposition may lead back to its own op."""

    def __init__(self) -> None:
        self.ops: set[Op] = set()


_open = _Open()


def decomposed(op: Op, args: Any, kwargs: Any) -> Any:
    """Runs an op as other ops, if PyTorch says how."""
    steps = None if op in _open.ops else _decomposition(op)
    if name_of(op).startswith("upsample_bi") and ours(args[0]).dtype is _dtypes.uint8:
        # The CPU's kernels have fixed-point arithmetic of their own.
        steps = None
    answer = Answer(None, fits=False)
    if steps is not None and not _SHAPED_BY_VALUES.intersection(op.tags):
        answer = ask(op, args, kwargs)
    if steps is None or not answer.fits:
        return fall_back(op, args, kwargs)
    _open.ops.add(op)
    try:
        with within_an_op():
            results = steps(*args, **kwargs)
    finally:
        _open.ops.discard(op)
    if results is NotImplemented:
        return fall_back(op, args, kwargs)
    values = ours(list(results) if isinstance(results, tuple) else results)
    if name_of(op) in _NORMS:
        return [formed(op, values[0], answer.results[0]), *map(wrapped, values[1:])]
    return formed(op, values, answer.results)


_SHAPED_BY_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
