"""Gradients on request, and computations with a gradient of their own."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

from . import _api, _go
from ._arguments import Arguments, signature_of
from ._errors import ArgumentTypeError, StateError
from ._tensor import Tensor, as_optional_tensor, as_tensor

if TYPE_CHECKING:
    from ._types import TensorLike

__all__ = ["Function", "FunctionCtx", "grad"]


def _listed(name: str, values: object) -> list[Tensor | None]:
    if not isinstance(values, list | tuple):
        return [as_tensor("grad", name, values)]
    return [as_optional_tensor("grad", f"{name}[{i}]", value) for i, value in enumerate(values)]


def grad(
    outputs: Tensor | Sequence[Tensor],
    inputs: Tensor | Sequence[Tensor],
    grad_outputs: TensorLike | Sequence[TensorLike | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    allow_unused: bool = False,
) -> tuple[Tensor, ...]:
    """Returns the gradient of the outputs' sum for each input, and changes no ``.grad``.

    ``grad_outputs`` weights the outputs, and ``create_graph`` lets the results be
    differentiated again. With ``allow_unused``, an input that the outputs do not
    depend on gets None.
    """
    roots, wanted = _listed("outputs", outputs), _listed("inputs", inputs)
    seeds = [None] * len(roots) if grad_outputs is None else _listed("grad_outputs", grad_outputs)
    create = _api.flag("grad", "create_graph", create_graph)
    retain = create if retain_graph is None else _api.flag("grad", "retain_graph", retain_graph)
    unused = _api.flag("grad", "allow_unused", allow_unused)
    flags = _api.RETAIN_GRAPH * retain | _api.CREATE_GRAPH * create | _api.ALLOW_UNUSED * unused
    return cast(tuple[Tensor, ...], _go.grad(roots, wanted, seeds, flags))


class FunctionCtx:
    """Carries what a Function's forward keeps for its backward. Any attribute can be set."""

    needs_input_grad: tuple[bool, ...]
    """Whether each argument requires a gradient, in the order of forward's parameters."""

    def __init__(self, op: str, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self._op = op
        self._saved: list[Tensor | None] | None = []

    def save_for_backward(self, *tensors: TensorLike | None) -> None:
        """Keeps tensors for ``saved_tensors``, with the values that they have now."""
        given = (as_optional_tensor(self._op, "each saved tensor", t) for t in tensors)
        self._saved = list(given)

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        """What forward saved."""
        if self._saved is None:
            raise StateError(f"{self._op}: saved_tensors can be read only during backward")
        return tuple(self._saved)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...


@functools.lru_cache(maxsize=256)
def _signature_after_ctx(op: str, forward: Callable[..., Any]) -> inspect.Signature:
    parameters = list(signature_of(op, "forward", forward).parameters.values())
    takes_ctx = parameters and parameters[0].kind is not inspect.Parameter.VAR_POSITIONAL
    return inspect.Signature(parameters[1:] if takes_ctx else parameters)


_TENSOR = object()


class _FunctionCall:
    """One call of a Function: the two callbacks, and what they share."""

    def __init__(self, function: type[Function], arguments: Arguments, ctx: FunctionCtx) -> None:
        self.function, self.arguments, self.ctx = function, arguments, ctx
        self.single = False
        # Both have _TENSOR in the places of tensors, which Go holds.
        self.results: list[Any] = []
        self.saved: list[Any] = []

    def forward(self, inputs: tuple[Tensor, ...]) -> list[Tensor | None]:
        returned = self.arguments.call(self.function.forward, inputs, self.ctx)
        self.single = not isinstance(returned, tuple | list)
        results = [returned] if self.single else list(returned)
        results = [self._as_result(result) for result in results]
        if not any(isinstance(result, Tensor) for result in results):
            raise ArgumentTypeError(
                f"{self.arguments.op}: forward must return a tensor, got {type(returned).__name__}"
            )
        saved, self.ctx._saved = self.ctx._saved or [], None
        return [*_take_tensors(results, self.results), None, *_take_tensors(saved, self.saved)]

    def _as_result(self, result: Any) -> Any:
        is_array = hasattr(result, "__array_interface__")
        return as_tensor(self.arguments.op, "forward's result", result) if is_array else result

    def backward(self, tensors: tuple[Any, ...]) -> list[Tensor | None]:
        count = sum(result is _TENSOR for result in self.results)
        grads = _put_tensors([r if r is _TENSOR else None for r in self.results], tensors[:count])
        self.ctx._saved = _put_tensors(self.saved, tensors[count + 1 :])
        try:
            return self.arguments.gradients_by_argument(self.function.backward(self.ctx, *grads))
        finally:
            self.ctx._saved = None


def _take_tensors(values: Sequence[Any], rest: list[Any]) -> list[Tensor]:
    rest.extend(_TENSOR if isinstance(value, Tensor) else value for value in values)
    return [value for value in values if isinstance(value, Tensor)]


def _put_tensors(rest: Sequence[Any], tensors: Sequence[Tensor]) -> list[Any]:
    supply = iter(tensors)
    return [next(supply) if value is _TENSOR else value for value in rest]


def _name_in(ctx: object) -> str:
    return ctx._op if isinstance(ctx, FunctionCtx) else "Function"


class Function:
    """A computation with a gradient of its own, as in PyTorch.

    Subclass it with static ``forward(ctx, ...)`` and ``backward(ctx, ...)``, and call
    ``apply``. Both see global tensors, and dense arguments are converted first.
    """

    @staticmethod
    def forward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        """Computes the results, without gradients."""
        raise ArgumentTypeError(f"{_name_in(ctx)}: a Function must define forward")

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        """Takes a gradient for each result, and returns one, or None, for each argument."""
        raise StateError(f"{_name_in(ctx)}: a Function must define backward to be differentiated")

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        """Runs forward, and records backward."""
        name = _api.text("Function", "the class name", cls.__name__)
        arguments = Arguments(name, _signature_after_ctx(name, cls.forward))
        inputs = arguments.take(args, kwargs)
        call = _FunctionCall(cls, arguments, FunctionCtx(name, arguments.require_grad(inputs)))
        forward, backward = _api.callback(call.forward), _api.callback(call.backward)
        named = list(map(_go.NamedTensor, arguments.names, inputs))
        results = _put_tensors(call.results, _go.function_apply(name, named, forward, backward))
        return results[0] if call.single else tuple(results)
