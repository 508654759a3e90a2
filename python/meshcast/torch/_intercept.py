"""Sees each call of PyTorch's API on the subclass, before autograd does."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn import functional as theirs
from torch.utils._pytree import tree_leaves, tree_map_only

from .._errors import DeviceError
from . import _composites, _node
from ._context import capturing, staged
from ._dispatch import REFUSALS
from ._forms import ask
from ._functions import PATHS, Path
from ._host import OURS, to_plain
from ._storage import Form
from ._tensor import Tensor, plain_of, value_of

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_subclass_off = torch._C.DisableTorchFunctionSubclass


def _opened(function: Any) -> Any:
    """Returns a copy of a Python function that does not hand its call to the subclass.

    The calls inside it are then still seen, as those of a checkpoint's second pass must be.
    """
    tests = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    scope = {**function.__globals__, **dict.fromkeys(tests, lambda *_: False)}
    copy = types.FunctionType(function.__code__, scope, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


OPENED = {
    function: _opened(function)
    for function in (
        torch.Tensor.backward,
        torch.autograd.backward,
        torch.autograd.grad,
        theirs.multi_head_attention_forward,
        theirs.dropout1d,
        theirs.dropout3d,
    )
}


def intercept(_: type, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
    """Serves as the subclass's ``__torch_function__``."""
    kwargs = kwargs or {}
    if function in OPENED:
        return OPENED[function](*args, **kwargs)
    with _subclass_off():
        if torch.is_autocast_enabled("cuda") and not torch.is_autocast_enabled("cpu"):
            with _gpus_autocast():
                return _call(function, args, kwargs)
        return _call(function, args, kwargs)


@contextlib.contextmanager
def _gpus_autocast() -> Iterator[None]:
    """To PyTorch the tensors are on the CPU, so it would not apply a GPU's autocast to them."""
    before = torch.get_autocast_dtype("cpu")
    torch.set_autocast_dtype("cpu", torch.get_autocast_dtype("cuda"))
    torch.set_autocast_enabled("cpu", True)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cpu", False)
        torch.set_autocast_dtype("cpu", before)


def _call(function: Any, args: Any, kwargs: Any) -> Any:
    if (run := staged.get()) is not None:
        return run.call(_call_here, function, args, kwargs)
    return _call_here(function, args, kwargs)


def _call_here(function: Any, args: Any, kwargs: Any) -> Any:
    if kwargs.get("out") is not None and function in _composites.MISS_OUT:
        return _composites.to_out(function, args, kwargs)
    if (special := _SPECIAL.get(function)) is not None:
        result = special(function, args, kwargs)
        if result is not None:
            return result
    if torch.is_grad_enabled() and _has_tracked_plain((*args, *kwargs.values())):
        args, kwargs = _with_plain_gradients(function, args, kwargs)
    return function(*args, **kwargs)


def _whole(path: Path, function: Any, args: Any, kwargs: Any) -> Tensor | None:
    """Returns None if the call must take PyTorch's own way down."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return None
    if path.autocast and torch.is_autocast_enabled("cpu"):
        dtype = torch.get_autocast_dtype("cpu") if path.autocast == "low" else torch.float32
        args = [_autocast(each, dtype) for each in args]
        kwargs = {name: _autocast(each, dtype) for name, each in kwargs.items()}
    form, _, fits, _ = ask(function, args, kwargs)
    if not fits or type(form) is not Form:
        return None
    try:
        call = path.translate(*args, **kwargs)
        if function is theirs.scaled_dot_product_attention:
            form = _like_queries(form, call.tensors[0])
        result = _node.run(call.function, form, *call.tensors)
    except DeviceError:
        raise
    except REFUSALS:
        return None
    if call.finish is not None:
        call.finish()
    return result


def _autocast(given: Any, dtype: torch.dtype) -> Any:
    is_float = isinstance(given, torch.Tensor) and given.is_floating_point()
    return given.to(dtype) if is_float and given.dtype is not torch.float64 else given


def _like_queries(form: Form, queries: Any) -> Form:
    """On the CPU, the tokens of attention's result lie before its heads if the queries' do."""
    if len(form.shape) != 4 or queries.dim() != 4 or queries.stride(1) >= queries.stride(2):
        return form
    batch, heads, tokens, width = form.shape
    by_row, by_token, by_head, _ = Form.contiguous(
        (batch, tokens, heads, width), form.dtype
    ).strides
    return form._replace(strides=(by_row, by_head, by_token, 1))


def _to(function: Any, args: Any, kwargs: Any) -> Tensor | None:
    """Takes a tensor's storage to the GPU. Any tensor is on the CPU already, to PyTorch."""
    x, dtype = args[0], None
    if type(x) is not Tensor:
        return None
    if function is torch.Tensor.to:
        options = {name: each for name, each in kwargs.items() if name != "copy"}
        if len(args) > 1 and isinstance(args[1], torch.dtype | Tensor):
            return None
        device, dtype, _, _ = torch._C._nn._parse_to(*args[1:3], **options)
        if device is None or device.type != "cuda":
            return None
    x = x if dtype is None else x.to(dtype)
    if value_of(x).device == "cuda" and not kwargs.get("copy"):
        return x
    return _node.moved(lambda value: value.to_device("cuda"), x)


_AS_NUMBERS = frozenset(
    getattr(torch.Tensor, f"__{name}__") for name in ("float", "int", "index", "bool", "complex")
)


def is_read_by_a_constructor(function: Any) -> bool:
    """``torch.tensor([a, b])`` asks each for its number, with no way down to a subclass."""
    is_off = torch._C._dispatch_tls_is_dispatch_key_excluded
    return function in _AS_NUMBERS and is_off(torch._C.DispatchKey.Python)


def _as_number(function: Any, args: Any, kwargs: Any) -> Any:
    is_stuck = type(args[0]) is Tensor and is_read_by_a_constructor(function)
    return function(plain_of(args[0])) if is_stuck else None


def _from_a_list(function: Any, args: Any, kwargs: Any) -> Any:
    """A constructor's questions go unseen once the call itself has been."""
    lists = [each for each in (*args, *kwargs.values()) if isinstance(each, list | tuple)]
    if not any(isinstance(each, torch.Tensor) for each in tree_leaves(lists)):
        return None
    if (capture := capturing.get()) is not None:
        capture.refuse("the call makes a tensor from a list of tensors; torch.stack would do")

    def plain(each: Any) -> Any:
        return tree_map_only(Tensor, plain_of, each) if isinstance(each, list | tuple) else each

    return function(*map(plain, args), **{name: plain(each) for name, each in kwargs.items()})


_CONSTRUCTORS = (torch.tensor, torch.as_tensor, torch.asarray, torch.Tensor.new_tensor)

_SPECIAL: dict[Any, Callable[[Any, Any, Any], Any]] = {
    **{function: functools.partial(_whole, path) for function, path in PATHS.items()},
    **_composites.MENDED,
    **dict.fromkeys(_AS_NUMBERS, _as_number),
    **dict.fromkeys(_CONSTRUCTORS, _from_a_list),
    torch.Tensor.to: _to,
    torch.Tensor.cuda: _to,
}


class _PlainGradient(torch.autograd.Function):
    """Gives a plain tensor a plain gradient."""

    @staticmethod
    def forward(ctx: Any, plain: torch.Tensor) -> torch.Tensor:
        return plain.view_as(plain)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
        if type(grad) is not Tensor or torch.is_grad_enabled() or grad.dtype not in OURS:
            return grad
        return to_plain(value_of(grad))


def _has_tracked_plain(args: Any) -> bool:
    for each in args:
        if type(each) in _PLAIN:
            if each.requires_grad:
                return True
        elif type(each) in (list, tuple) and _has_tracked_plain(each):
            return True
    return False


def _with_plain_gradients(function: Any, args: Any, kwargs: Any) -> Any:
    name = getattr(function, "__name__", "")
    is_transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    if is_transformed or capturing.get() or name == "__set__":
        return args, kwargs

    def guarded(each: Any) -> Any:
        if type(each) in (list, tuple):
            return type(each)(map(guarded, each))
        return _PlainGradient.apply(each) if _has_tracked_plain([each]) else each

    is_written = name.endswith("_") and (
        not name.endswith("__") or name.startswith(("__i", "__set"))
    )
    first = int(is_written or bool(kwargs.get("inplace")))
    options = {name: each if name == "out" else guarded(each) for name, each in kwargs.items()}
    return (*args[:first], *guarded(args[first:])), options
