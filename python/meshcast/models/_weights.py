"""Makes layers around a checkpoint's tensors, or around random ones."""

from __future__ import annotations

import re
from collections.abc import Mapping

from .. import _api, nn
from .._asarray import as_tensor
from .._device import get_default_device
from .._dtypes import float32
from .._errors import CheckpointError, wrong_type
from .._generated.main import full, randn
from .._inspection import isdtype
from .._tensor import Tensor
from ._config import Config

_OLD_NAMES = {".gamma": ".weight", ".beta": ".bias"}


class Weights:
    """Hands out tensors by their Hugging Face names, with or without the model's prefix."""

    def __init__(self, config: Config, prefix: str, stored: object) -> None:
        self.op, self.deviation = config.op, config.number("initializer_range", 0.02)
        self.is_random = stored is None
        self.unused: dict[str, Tensor] = {}
        if not isinstance(stored, Mapping | None):
            raise wrong_type(self.op, "weights", "a dict from names to tensors", stored)
        for key, value in (stored or {}).items():
            name = _api.text(self.op, "each key of weights", key).removeprefix(prefix)
            name = re.sub(r"\.(gamma|beta)$", lambda old: _OLD_NAMES[old[0]], name)
            if name in self.unused:
                raise CheckpointError(f"{self.op}: the weight {name} is there under two names")
            self.unused[name] = as_tensor(self.op, f"weights[{key!r}]", value)

    def take(self, name: str, *shape: int, fill: float | None = None) -> Tensor:
        """Returns a float32 tensor. Without a checkpoint it is random, unless fill is given."""
        if self.is_random:
            return randn(shape) * self.deviation if fill is None else full(shape, fill)
        if (found := self.unused.pop(name, None)) is None:
            raise CheckpointError(f"{self.op}: the weight {name} is missing")
        if found.shape != shape or not isdtype(found.dtype, "real floating"):
            raise CheckpointError(
                f"{self.op}: the weight {name} is {found.dtype.name} {found.shape}, "
                f"but the config needs floats of shape {shape}"
            )
        return found.astype(float32)

    def refuse_unused(self, pattern: str) -> None:
        """Raises if a weight that matches was not taken, since the model would not be the same."""
        for name in self.unused:
            if re.fullmatch(pattern, name):
                raise CheckpointError(f"{self.op}: the config has no place for the weight {name}")

    def place(self, model: nn.Module) -> None:
        """Takes a model whose weights were read on the host to the default device."""
        device = get_default_device()
        if device not in ("cpu", "meta") and all(p.device == "cpu" for p in model.parameters()):
            model.to(device=device)

    def bias(self, layer: str, width: int) -> Tensor:
        return self.take(f"{layer}.bias", width, fill=0.0)

    def linear(self, name: str, inputs: int, outputs: int) -> nn.Linear:
        return linear_of(self.take(f"{name}.weight", outputs, inputs), self.bias(name, outputs))

    def embedding(self, name: str, rows: int, width: int) -> nn.Embedding:
        layer = nn.Embedding(0, width)
        layer.num_embeddings = rows
        layer.weight = nn.Parameter(self.take(f"{name}.weight", rows, width))
        return layer

    def norm(self, name: str, width: int, eps: float) -> nn.LayerNorm:
        layer = nn.LayerNorm(width, eps)
        layer.weight = nn.Parameter(self.take(f"{name}.weight", width, fill=1.0))
        layer.bias = nn.Parameter(self.bias(name, width))
        return layer


def linear_of(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    """Starts from an empty layer, which has no random values to draw. A parameter stays tied."""
    layer = nn.Linear(0, 0, bias=False)
    layer.out_features, layer.in_features = weight.shape
    layer.weight = weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight)
    layer.bias = None if bias is None else nn.Parameter(bias)
    return layer
