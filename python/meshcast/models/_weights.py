"""Makes layers around a checkpoint's tensors, or around random ones."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from .. import _api, nn
from .._asarray import as_stored
from .._device import get_default_device
from .._dtypes import float32
from .._errors import CheckpointError, wrong_type
from .._generated.main import full, randn
from .._inspection import isdtype
from .._nested import require_memory
from .._site import warn
from .._tensor import Tensor
from ._config import Settings

_OLD_NAMES = {".gamma": ".weight", ".beta": ".bias"}
# PyTorch's wrappers for compiling, sharding and recomputing add these anywhere in a name.
_WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
# What a layer's objects take, at least, whatever its width.
_LAYER_BYTES = 16 << 10


class Naming(NamedTuple):
    """How a family's checkpoints name their weights."""

    # What a task's model puts before the names.
    prefix: str
    # A name that every checkpoint has.
    landmark: str
    # What comes before a layer's number.
    layers: str


def _outer_prefix(op: str, naming: Naming, names: Iterable[str]) -> str:
    """Returns what a wrapper of the whole model has put before its names, such as "module."."""
    found = {
        f".{name}".removesuffix(naming.landmark).removesuffix(f".{naming.prefix}").strip(".")
        for name in names
        if f".{name}".endswith(f".{naming.landmark}")
    }
    if len(found) > 1 and "" not in found:
        raise CheckpointError(f"{op}: the weights hold several models, under {sorted(found)}")
    return f"{min(found)}." if found and "" not in found else ""


class Weights:
    """Hands out tensors by their Hugging Face names, with or without prefixes."""

    def __init__(self, op: str, settings: Settings, naming: Naming, stored: object) -> None:
        self.op, self.settings, self.naming = op, settings, naming
        self.is_random = stored is None
        self.unused: dict[str, Tensor] = {}
        if not isinstance(stored, Mapping | None):
            raise wrong_type(op, "weights", "a dict from names to tensors", stored)
        if stored is None:
            self._require_memory()
            return
        names = {
            key: _WRAPPERS.sub("", _api.text(op, "each key of weights", key)) for key in stored
        }
        outer = _outer_prefix(op, naming, names.values())
        for key, value in stored.items():
            name = names[key].removeprefix(outer).removeprefix(naming.prefix)
            name = re.sub(r"\.(gamma|beta)$", lambda old: _OLD_NAMES[old[0]], name)
            if name in self.unused:
                raise CheckpointError(f"{op}: the weight {name} is there under two names")
            self.unused[name] = as_stored(op, f"weights[{key!r}]", value)

    def _require_memory(self) -> None:
        """Refuses at once a model of which each layer fits, but not all."""
        on_host = self.settings.parameters if get_default_device() in ("cpu", "xla_cpu") else 0
        require_memory(
            self.op, int(on_host) * float32.itemsize + self.settings.layers * _LAYER_BYTES
        )

    def take(
        self, name: str, *shape: int, fill: float | None = None, joins_residual: bool = False
    ) -> Tensor:
        """Returns a float32 tensor. Without a checkpoint it is random, unless fill is given."""
        if self.is_random:
            settings = self.settings
            deviation = settings.residual_deviation if joins_residual else settings.deviation
            return randn(shape) * deviation if fill is None else full(shape, fill)
        if (found := self.unused.pop(name, None)) is None:
            raise CheckpointError(f"{self.op}: the weight {name} is missing")
        if found.shape != shape or not isdtype(found.dtype, "real floating"):
            raise CheckpointError(
                f"{self.op}: the weight {name} is {found.dtype.name} {found.shape}, "
                f"but the config needs floats of shape {shape}"
            )
        return found.astype(float32)

    def refuse_unused(self, pattern: str) -> None:
        """Raises if a weight that matches was not taken, since the model would not be the same.

        A config may ask for only the first layers, though, as transformers allows.
        """
        layers, left_out = self.settings.layers, []
        for name in filter(re.compile(pattern).fullmatch, self.unused):
            number = re.match(rf"{re.escape(self.naming.layers)}([0-9]{{1,9}})\.", name)
            if not number or int(number[1]) < layers:
                raise CheckpointError(f"{self.op}: the config has no place for the weight {name}")
            left_out.append(name)
        if left_out:
            warn(
                f"{self.op}: the config has fewer layers than the weights, {layers}, "
                f"so {len(left_out)} weights such as {left_out[0]} are left out",
                UserWarning,
            )

    def place(self, model: nn.Module) -> None:
        """Takes a model whose weights were read on the host to the default device."""
        device = get_default_device()
        if device not in ("cpu", "meta") and all(p.device == "cpu" for p in model.parameters()):
            model.to(device=device)

    def bias(self, layer: str, width: int) -> Tensor:
        return self.take(f"{layer}.bias", width, fill=0.0)

    def linear(self, name: str, inputs: int, outputs: int) -> nn.Linear:
        return linear_of(self.take(f"{name}.weight", outputs, inputs), self.bias(name, outputs))

    def embedding(
        self, name: str, rows: int, width: int, padding: int | None = None
    ) -> nn.Embedding:
        layer = nn.Embedding(0, width)
        layer.num_embeddings, layer.padding_idx = rows, padding
        table = self.take(f"{name}.weight", rows, width)
        if self.is_random and padding is not None:
            table[padding] = 0
        layer.weight = nn.Parameter(table)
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
