"""What PyTorch and Paddle call by another name, so that the error can give ours."""

import functools
import inspect
import sys
from collections.abc import Callable
from opcode import opmap
from types import FrameType
from typing import Any, NoReturn, TypeVar, cast

from . import _c
from ._errors import ArgumentTypeError, MissingAttributeError, type_name
from ._site import warn

_Function = TypeVar("_Function", bound=Callable[..., Any])

REMEDIES = {
    "chunk": "use x.split(parts, axis=axis)",
    "clamp": "use mc.clip",
    "contiguous": "leave it out, since every op takes any strides",
    "cpu": 'use x.to_device("cpu")',
    "cumsum": "use mc.cumulative_sum",
    "dim": "use x.ndim",
    "double": "use x.astype(mc.float64)",
    "expand": "use mc.broadcast_to",
    "float": "use x.astype(mc.float32)",
    "full_tensor": "use dist.unshard_dtensor",
    "gather": "use mc.take_along_axis for PyTorch's, and mc.take for Paddle's",
    "index_select": "use mc.take",
    "long": "use x.astype(mc.int64)",
    "norm": "use mc.linalg.vector_norm",
    "numel": "use x.size",
    "permute": "use mc.permute_dims",
    "redistribute": "use dist.reshard",
    "relu": "use F.relu",
    "repeat": "use mc.tile for PyTorch's, and mc.repeat for NumPy's",
    "set_value": "use x.copy_ under mc.no_grad()",
    "sigmoid": "use mc.sigmoid",
    "softmax": "use F.softmax",
    "t": "use x.T",
    "to": "use x.astype",
    "to_local": "use x.local_shards()",
    "unbind": "use mc.unstack",
    "view": "use x.reshape",
}

FUNCTION_REMEDIES = {
    **{name: REMEDIES[name] for name in ("clamp", "cumsum", "gather", "norm", "permute", "unbind")},
    **{name: REMEDIES[name] for name in ("chunk", "index_select", "relu", "softmax")},
    **dict.fromkeys(("array", "as_tensor", "from_numpy", "tensor", "to_tensor"), "use mc.asarray"),
    **dict.fromkeys(("cat", "concatenate"), "use mc.concat"),
    **dict.fromkeys(("bmm", "dot", "mm"), "use mc.matmul"),
    "cumprod": "use mc.cumulative_prod",
    "seed": "use mc.manual_seed",
    "transpose": "use mc.swapaxes for PyTorch's, and mc.permute_dims for NumPy's",
    "unsqueeze": "use mc.expand_dims",
}


# Our names for a keyword, of which a function has at most one.
_KEYWORDS = {
    **dict.fromkeys(("dim", "dims"), ("axis", "axes")),
    **dict.fromkeys(("dim0", "dim1"), ("axis1",)),
    "keepdim": ("keepdims",),
    "start_dim": ("start_axis",),
    "end_dim": ("end_axis",),
}


def explains_keywords(function: _Function) -> _Function:
    """Has a function that takes axes answer ``dim=`` and the like with its own keyword."""

    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        try:
            return function(*args, **keywords)
        except TypeError:
            _refuse_foreign(function, keywords)
            raise

    return cast(_Function, call)


_OUR_KEYWORDS = {"dim": "axis", "dim1": "axis1", "dim2": "axis2", "keepdim": "keepdims"}


def takes_dim(function: _Function) -> _Function:
    """Has a function that comes from PyTorch take ``dim=`` and ``keepdim=`` as well as ours."""

    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        for theirs in keywords.keys() & _OUR_KEYWORDS.keys():
            if _OUR_KEYWORDS[theirs] not in keywords:
                keywords[_OUR_KEYWORDS[theirs]] = keywords.pop(theirs)
        return function(*args, **keywords)

    return cast(_Function, call)


def _refuse_foreign(function: Callable[..., Any], keywords: dict[str, Any]) -> None:
    ours = inspect.signature(function).parameters
    op = function.__qualname__.removesuffix(".__init__").rpartition(".")[2]
    for theirs in keywords:
        for name in _KEYWORDS.get(theirs, ()):
            if name in ours and theirs not in ours:
                remedy = "axis1= and axis2=" if name == "axis1" else f"{name}="
                raise ArgumentTypeError(f"{op}: there is no {theirs}=; use {remedy}") from None


def warn_if_foreign_member(op: str, name: str, value: object) -> None:
    """Warns of another library's module or parameter, which a module of ours does not look into."""
    kind = type(value)
    is_module = hasattr(kind, "parameters") and hasattr(kind, "state_dict")
    if is_module or any(str(base.__module__).startswith("torch.nn.") for base in kind.__mro__):
        warn(
            f"{op}: {name} is a {type_name(value)}, which is not from meshcast.nn, so "
            "parameters(), state_dict() and eval() leave it out; build it from meshcast.nn, "
            "and give its weights to load_state_dict",
            UserWarning,
        )


def _loads_a_method(frame: FrameType) -> bool:
    """Returns whether the attribute that a frame is reading is about to be called."""
    code, at = frame.f_code.co_code, frame.f_lasti
    if sys.version_info < (3, 12):
        return code[at] == opmap["LOAD_METHOD"]
    return code[at] == opmap["LOAD_ATTR"] and code[at + 1] % 2 == 1


class Size:
    """The global number of elements."""

    # An int that could explain a call would be a subclass, which many libraries refuse.
    _plain = vars(_c.TensorBase)["size"]

    def __get__(self, tensor: object, owner: type | None = None) -> Any:
        if tensor is None:
            return self
        if (caller := sys._getframe().f_back) and _loads_a_method(caller):
            raise ArgumentTypeError(
                "size: x.size is a count of elements, not a method; use x.shape or x.shape[axis]"
            )
        return Size._plain.__get__(tensor)

    def __set__(self, tensor: object, value: object) -> None:
        Size._plain.__set__(tensor, value)


def missing_function(name: str) -> NoReturn:
    """Refuses a name that the package lacks."""
    remedy = f": {FUNCTION_REMEDIES[name]}" if name in FUNCTION_REMEDIES else ""
    raise MissingAttributeError(f"module 'meshcast' has no attribute {name!r}{remedy}")


class _Missing:
    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise MissingAttributeError(f"{owner.__name__} has no {self.name}: {REMEDIES[self.name]}")


class Foreign:
    """Has a descriptor for each name, since a __getattr__ would slow every attribute down."""

    __slots__ = ()


for _name in REMEDIES:
    setattr(Foreign, _name, _Missing(_name))
