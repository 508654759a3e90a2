"""Makes layers around a checkpoint's tensors, or around random ones. Go says which those are."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from .. import _api, _go, nn
from .._asarray import as_stored
from .._device import get_default_device
from .._dtypes import DType, float32
from .._errors import CheckpointError, blamed, wrong_type
from .._generated.main import concat, full, randn, split, zeros
from .._nested import require_memory
from .._site import warn
from .._tensor import Tensor
from ..nn._module import named_tensors
from ._config import Config

# What a layer's objects take, at least, whatever its width.
_LAYER_BYTES = 16 << 10


class Unread(NamedTuple):
    """Stands for weights that are read later, into parameters that are on meta until then."""

    dtype: DType


class Weights:
    """Hands out a model's parameters by name."""

    def __init__(self, op: str, config: Config, stored: object) -> None:
        self.op, self.settings, self.stored = op, config.settings, stored
        if not isinstance(stored, Mapping | Unread | None):
            raise wrong_type(op, "weights", "a dict from names to tensors", stored)
        if not isinstance(stored, Mapping):
            self._require_memory()
        listed = _go.model_weights(config.family, config.text)
        self.listed = {name: each for each in listed for name in each.parameters}
        self.parts: dict[str, Tensor] = {}
        if isinstance(stored, Unread):
            self.shapes = dict(_go.model_parameters(config.family, config.text))
        elif isinstance(stored, Mapping):
            found = iter(self._matched(config, stored))
            self.found = {each.key: _parts_of(each, found) for each in listed}

    def _require_memory(self) -> None:
        """Refuses at once a model of which each layer fits, but not all."""
        is_drawn_here = self.stored is None and get_default_device() in ("cpu", "xla_cpu")
        on_host = int(self.settings.parameters) if is_drawn_here else 0
        require_memory(self.op, on_host * float32.itemsize + self.settings.layers * _LAYER_BYTES)

    def _matched(self, config: Config, stored: Mapping[object, object]) -> list[Tensor]:
        op = self.op
        tensors = {
            _api.text(op, "each key of weights", key): as_stored(op, f"weights[{key!r}]", value)
            for key, value in stored.items()
        }
        try:
            match = _go.model_match(config.family, config.text, named_tensors(tensors.items()))
        except CheckpointError as error:
            raise blamed(error, op) from None
        found = [tensors[key] for key in match.keys]
        if match.second_copy and (tensors[match.second_copy] != found[0]).any():
            raise CheckpointError(f"{op}: {match.complaint}")
        for warning in match.warnings:
            warn(f"{op}: {warning}", UserWarning)
        return found

    def _whole(self, weight: _go.ModelWeight) -> Tensor:
        if self.stored is not None:
            parts = [part.astype(float32) for part in self.found[weight.key]]
            is_whole = parts[0].ndim == len(weight.shape)
            return parts[0] if is_whole else concat(parts).reshape(weight.shape)
        if weight.start in ("ones", "zeros"):
            return full(weight.shape, float(weight.start == "ones"))
        settings, is_usual = self.settings, weight.start == "drawn"
        return randn(weight.shape) * (
            settings.deviation if is_usual else settings.residual_deviation
        )

    def take(self, name: str) -> Tensor:
        """Returns a float32 tensor, or one on meta if the weights are unread."""
        if isinstance(self.stored, Unread):
            return zeros(self.shapes[name], dtype=self.stored.dtype, device="meta")
        weight = self.listed[name]
        count = len(weight.parameters)
        if count == 1 and not weight.is_transposed:
            return self._whole(weight)
        if name not in self.parts:
            parts = split(self._whole(weight), count, axis=-1)
            self.parts.update(
                zip(weight.parameters, (part.T.clone() for part in parts), strict=True)
            )
        return self.parts.pop(name)

    def place(self, model: nn.Module) -> None:
        """Takes a model whose weights were read on the host to the default device."""
        device = get_default_device()
        if device not in ("cpu", "meta") and all(p.device == "cpu" for p in model.parameters()):
            model.to(device=device)

    def linear(self, name: str) -> nn.Linear:
        bias = f"{name}.bias"
        weight = self.take(f"{name}.weight")
        return linear_of(weight, self.take(bias) if bias in self.listed else None)

    def head(self, name: str, table: nn.Embedding) -> nn.Linear:
        return linear_of(table.weight, None) if self.settings.is_tied else self.linear(name)

    def embedding(self, name: str, padding: int | None = None) -> nn.Embedding:
        rows, width = self.listed[f"{name}.weight"].shape
        layer = nn.Embedding(0, width)
        layer.num_embeddings, layer.padding_idx = rows, padding
        table = self.take(f"{name}.weight")
        if self.stored is None and padding is not None:
            table[padding] = 0
        layer.weight = nn.Parameter(table)
        return layer

    def layer_norm(self, name: str) -> nn.LayerNorm:
        layer = nn.LayerNorm(self.settings.width, self.settings.eps)
        layer.weight = nn.Parameter(self.take(f"{name}.weight"))
        layer.bias = nn.Parameter(self.take(f"{name}.bias"))
        return layer

    def rms_norm(self, name: str) -> nn.RMSNorm:
        gain = self.take(f"{name}.weight")
        layer = nn.RMSNorm(gain.shape, self.settings.eps)
        layer.weight = nn.Parameter(gain)
        return layer


def _parts_of(weight: _go.ModelWeight, found: Iterator[Tensor]) -> list[Tensor]:
    """Takes the next tensor, or for a stack of experts that is stored as matrices, all those."""
    first = next(found)
    return [first, *islice(found, math.prod(weight.shape) // first.size - 1)]


def linear_of(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    """Starts from an empty layer, which has no random values to draw. A parameter stays tied."""
    layer = nn.Linear(0, 0, bias=False)
    layer.out_features, layer.in_features = weight.shape
    layer.weight = weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight)
    layer.bias = None if bias is None else nn.Parameter(bias)
    return layer


def as_checkpoint(op: str, config: Config, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns a model's tensors as transformers stores them. It refuses to leave any out."""
    stored, kept = {}, set()
    for weight in _go.model_weights(config.family, config.text):
        if missing := [name for name in weight.parameters if name not in state]:
            raise CheckpointError(f"{op}: the model has no {missing[0]}, which its config needs")
        parts = [state[name] for name in weight.parameters]
        kept |= set(map(id, parts))
        parts = [part.T if weight.is_transposed else part for part in parts]
        stored[weight.key] = whole = parts[0] if len(parts) == 1 else concat(parts, axis=-1)
        if whole.shape != tuple(weight.shape):
            raise CheckpointError(
                f"{op}: {weight.key} has shape {whole.shape}, but the config needs {weight.shape}"
            )
    if others := [name for name, tensor in state.items() if id(tensor) not in kept]:
        raise CheckpointError(f"{op}: the config has no place for the model's {others[0]}")
    return stored
