"""Takes apart those arguments and results of a compiled call that are PyTorch's."""

from __future__ import annotations

import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .. import _parts
from .._guards import Uncapturable
from .._parts import Rebuild
from .._tensor import Tensor as Value
from ._guards import is_cache
from ._host import fits
from ._storage import Form
from ._tensor import Tensor, wrapper

_KNOWN_BY_IDENTITY = (
    torch.nn.Module,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    torch.Generator,
    types.FunctionType,
)


class Parts(_parts.Parts):
    """``tensors`` stays empty, and ``theirs`` has PyTorch's. Use it with torch functions off."""

    def __init__(self, role: str, caches: list[Any] | None = None) -> None:
        """For a result, caches has those that the call was given."""
        super().__init__(role)
        self.theirs: list[torch.Tensor] = []
        self.forms: list[Form] = []
        self._given = caches

    def take(self, value: Any, depth: int = 0) -> Rebuild:
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, torch.dtype | torch.device | torch.Size):
            self.text.append(repr(value))
            return lambda _: value
        if isinstance(value, Value) or (hasattr(value, "__array_interface__") and value.shape):
            raise Uncapturable(f"{self.role} is a {type(value).__name__}, and not a torch.Tensor")
        if self._given is None and (is_cache(value) or isinstance(value, _KNOWN_BY_IDENTITY)):
            self.text.append("object")
            self.objects.append(value)
            return lambda _: value
        if self._given is not None and any(value is each for each in self._given):
            place = list(map(id, self._given)).index(id(value))
            self.text.append(f"cache {place}")
            return lambda supply: supply.caches[place]  # type: ignore[attr-defined]
        kind = type(value)
        if isinstance(value, Mapping) and kind is not dict:
            self.text.append(kind.__qualname__)
            entries = super().take(dict(value), depth + 1)
            is_record = hasattr(kind, "__dataclass_fields__")
            return lambda supply: kind(**entries(supply)) if is_record else kind(entries(supply))
        if self._given is not None and kind.__module__ == "transformers.cache_utils":
            self.text.append(kind.__qualname__)
            attributes = super().take(vars(value), depth + 1)
            return lambda supply: _instance(kind, attributes(supply))
        if self._given is not None and isinstance(value, type):
            self.text.append(value.__qualname__)
            return lambda _: value
        return super().take(value, depth)

    def _tensor(self, tensor: torch.Tensor) -> Rebuild:
        if not fits(tensor) or tensor.is_meta:
            raise Uncapturable(f"{self.role} is a tensor of a kind that meshcast lacks")
        form = tensor._form if type(tensor) is Tensor else Form.of(tensor)
        same = next((i for i, each in enumerate(self.theirs) if each is tensor), -1)
        self.text.append(f"{type(tensor) is Tensor} {same}")
        self.theirs.append(tensor)
        self.forms.append(form)
        if form.extent() != tensor.numel():
            form = Form.contiguous(form.shape, form.dtype)
        return lambda values: wrapper(next(values), form)


def _instance(kind: type, attributes: dict[str, Any]) -> object:
    made: object = object.__new__(kind)
    vars(made).update(attributes)
    return made


class Supply(Iterator[Value]):
    """What a result is made from."""

    def __init__(self, values: Any, caches: list[Any]) -> None:
        self._values, self.caches = iter(values), caches

    def __next__(self) -> Value:
        return next(self._values)
