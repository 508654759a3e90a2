"""Weights that are kept as blocks of small integers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, TypeVar, cast, get_args

from .. import _go
from .._errors import ArgumentTypeError, ArgumentValueError, wrong_type
from .._scope import no_grad
from .._site import warn
from .._tensor import Tensor
from ._module import Module
from ._parameter import Parameter

if TYPE_CHECKING:
    from .._dtypes import DType

Kind: TypeAlias = Literal["int8", "int4"]
_Module = TypeVar("_Module", bound=Module)
_BLOCKS = "weight_blocks"


class Coding(NamedTuple):
    """What a layer's blocks stand for."""

    kind: Kind
    width: int
    dtype: DType


class Quantizable(Module):
    """A layer whose weight is a parameter, or else is made at each use from ``weight_blocks``."""

    _coding: Coding | None = None
    _is_table = False

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name != "weight" or self._coding is None:
                return object.__getattribute__(self, name)
            return _go.dequantize(self.weight_blocks, self._coding.width, self._coding.dtype)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and self._coding is not None:
            if not isinstance(value, Parameter):
                raise ArgumentTypeError(
                    f"{type(self).__name__}: weight is quantised, so only an nn.Parameter "
                    f"can replace it, got a {type(value).__name__}"
                )
            self._buffer_names = {k: v for k, v in self._buffer_names.items() if k != _BLOCKS}
            del self._coding, self.weight_blocks
        super().__setattr__(name, value)

    def _own_blocks(self) -> list[tuple[str, Tensor]]:
        return [] if self._coding is None else [("weight", self.weight_blocks)]

    def _cast_blocks(self, dtype: DType) -> None:
        if self._coding is not None:
            self._coding = self._coding._replace(dtype=dtype)

    def _stored(self) -> Tensor:
        stored: Tensor = self.weight if self._coding is None else self.weight_blocks
        return stored


def checked_kind(op: str, name: str, kind: Any) -> Kind:
    """Checks a kind of quantisation."""
    if not isinstance(kind, str):
        raise wrong_type(op, name, '"int8" or "int4"', kind)
    if kind not in get_args(Kind):
        raise ArgumentValueError(f'{op}: {name} must be "int8" or "int4", got {kind!r}')
    return kind  # type: ignore[return-value]


def quantize(module: _Module, kind: Kind) -> _Module:
    """Keeps each Linear and Embedding weight as blocks of "int8" or "int4", and returns module.

    Such weights are frozen, the same on every mesh, and pass gradients to their inputs.
    ``weight`` and the state dict give their dequantised values. A table that is tied to a Linear
    is int8 in either case. A failed call changes nothing.
    """
    op = "quantize"
    if not isinstance(module, Module):
        raise wrong_type(op, "module", "a Module", module)
    checked_kind(op, "kind", kind)
    sharing: dict[int, list[Quantizable]] = {}
    for layer in module.modules():
        if isinstance(layer, Quantizable):
            sharing.setdefault(id(layer._stored()), []).append(layer)
    for path, holder in module.named_modules():
        for name, tensor in holder._members(Parameter):
            is_weight = isinstance(holder, Quantizable) and name == "weight"
            if not is_weight and id(tensor) in sharing:
                del sharing[id(tensor)]
                message = f"{path}.{name}".lstrip(".") + " is tied to a weight, which stays whole"
                warn(f"{op}: {message}", UserWarning)
    with no_grad():
        made = [(layers, *_blocks_for(layers, kind)) for layers in sharing.values()]
    for layers, blocks, coding in made:
        for layer in layers:
            vars(layer).pop("weight", None)
            layer._coding = coding
            layer.register_buffer(_BLOCKS, blocks, persistent=False)
    return module


def _blocks_for(layers: list[Quantizable], kind: Kind) -> tuple[Tensor, Coding]:
    first = layers[0]
    if len({layer._is_table for layer in layers}) > 1:
        kind = cast(Kind, _go.quantized_kind_of_tied_table(kind))
    if first._coding is not None and first._coding.kind == kind:
        return first.weight_blocks, first._coding
    weight = first.weight
    return _go.quantize(weight, kind), Coding(kind, weight.shape[1], weight.dtype)
