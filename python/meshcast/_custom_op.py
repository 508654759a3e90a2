"""Ops written in Python."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

from . import _api, _go
from ._arguments import Arguments, signature_of
from ._converting import coerce
from ._dtypes import DType
from ._errors import ArgumentTypeError, wrong_type
from ._tensor import Tensor, as_tensor

_Backward = TypeVar("_Backward", bound=Callable[..., Any])


class _Declaration(NamedTuple):
    """The checked arguments of ``custom_op``."""

    name: str
    signature: str
    split: str
    summed: str


class CustomOp:
    """An op made by ``mc.custom_op``. Call it as you would call its kernel."""

    def __init__(
        self,
        declaration: _Declaration,
        kernel: Callable[..., Any],
        infer: Callable[..., Any] | None,
    ) -> None:
        if not isinstance(declaration, _Declaration):
            raise ArgumentTypeError("CustomOp: make one with mc.custom_op")
        self.name = declaration.name
        self._declaration, self._kernel, self._infer = declaration, kernel, infer
        self._signature = signature_of(self.name, "the kernel", kernel)
        self._backward: Callable[..., Any] | None = None
        # Lists and optional arguments give one op several sets of tensor inputs.
        declare = functools.partial(_go.custom_op_declare, *declaration)
        self._declared = functools.lru_cache(maxsize=64)(declare)
        functools.update_wrapper(self, kernel, updated=())

    def register_backward(self, backward: _Backward) -> _Backward:
        """Sets the gradient: ``backward(grad, *args, **kwargs)``, on global tensors.

        It returns a gradient, or None, for each tensor input. For an op with
        several results, ``grad`` is a tuple.
        """
        if not callable(backward):
            raise wrong_type(self.name, "backward", "callable", backward)
        self._backward = backward
        return backward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(self.name, self._signature)
        inputs = arguments.take(args, kwargs)
        op = self._declared(tuple(arguments.names))
        inferred = self._outputs(arguments.call(self._infer, inputs)) if self._infer else None
        kernel = _api.callback(functools.partial(self._run_kernel, arguments))
        backward = None
        if self._backward is not None:
            backward = _api.callback(functools.partial(_run_backward, self._backward, arguments))
        results = _go.custom_op_apply(op, kernel, backward, inferred, inputs)
        return results[0] if len(results) == 1 else results

    def _run_kernel(self, arguments: Arguments, pieces: tuple[Tensor, ...]) -> list[Tensor]:
        returned = arguments.call(self._kernel, pieces)
        results = returned if isinstance(returned, tuple | list) else [returned]
        return [as_tensor(self.name, "the kernel's result", result) for result in results]

    def _outputs(self, inferred: Any) -> list[_go.Output]:
        single = _is_pair(inferred) and not _is_pair(inferred[1])
        outputs = []
        for pair in [inferred] if single or not isinstance(inferred, list | tuple) else inferred:
            shape, dtype = (pair[0], coerce(pair[1])) if _is_pair(pair) else (None, None)
            if not isinstance(shape, list | tuple) or not isinstance(dtype, DType):
                raise wrong_type(
                    self.name, "infer's result", "(shape, dtype) or a list of them", pair
                )
            lengths = [_api.integer(self.name, "each length from infer", n) for n in shape]
            outputs.append(_go.Output(dtype, lengths))
        return outputs

    def __copy__(self) -> Self:
        """Like any function, the kernel is shared. The copy can be given another backward."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = self.__copy__()
        code = copy.deepcopy((self._kernel, self._infer, self._backward), memo)
        twin._kernel, twin._infer, twin._backward = code
        return twin

    def __reduce__(self) -> str | tuple[Any, ...]:
        """As a decorator, the op has taken its kernel's name, and is found by that."""
        name = vars(self).get("__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return str(name)
        made_from = self._declaration, self._kernel, self._infer
        return type(self), made_from, {"_backward": self._backward}

    def __repr__(self) -> str:
        return f"<custom op {self.name}>"


def _is_pair(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2


def _run_backward(
    backward: Callable[..., Any], arguments: Arguments, tensors: tuple[Tensor, ...]
) -> list[Tensor | None]:
    count = len(tensors) - len(arguments.names)
    grad = tensors[0] if count == 1 else tensors[:count]
    return arguments.gradients_by_tensor(arguments.call(backward, tensors[count:], grad))


def custom_op(
    name: str,
    signature: str | None = None,
    *,
    split: str = "",
    summed: str = "",
    infer: Callable[..., Any] | None = None,
) -> Callable[[Callable[..., Any]], CustomOp]:
    """Returns a decorator that makes an op from a kernel on one rank's dense pieces.

    ``signature`` labels the axes, as in ``"bh,h->bh"``, with ``...`` for leading ones.
    Only labels in ``split`` or ``summed`` are sharded, and a sharded ``summed`` label
    gives a pending sum. Without a signature, inputs and results are replicated.

    Shapes come from the labels and dtypes from the first input, unless ``infer``, called
    with the op's arguments, returns ``(shape, dtype)`` or a list of those. The kernel may
    get empty pieces and may return NumPy arrays.
    """
    declaration = _Declaration(
        name=_api.text("custom_op", "name", name),
        signature="" if signature is None else _api.text("custom_op", "signature", signature),
        split=_api.text("custom_op", "split", split),
        summed=_api.text("custom_op", "summed", summed),
    )
    if infer is not None and not callable(infer):
        raise wrong_type("custom_op", "infer", "callable", infer)
    _go.custom_op_declare(*declaration, None)
    return lambda kernel: CustomOp(declaration, kernel, infer)
