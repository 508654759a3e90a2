"""What the models share."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import ClassVar, Self

from .. import dist, nn
from .._asarray import as_tensor, from_foreign
from .._errors import (
    ArgumentTypeError,
    ArgumentValueError,
    CheckpointError,
    OutOfRangeError,
    renamed,
)
from .._generated.main import swapaxes
from .._inspection import isdtype
from .._site import warn
from .._tensor import Tensor
from ._config import Settings, read_settings
from ._hub import Files


class Pretrained(nn.Module):
    """A model that is made from a config and weights, and whose layers are in ``layers``."""

    _model_type: ClassVar[str]

    @classmethod
    def from_pretrained(
        cls, name_or_folder: str | os.PathLike[str], *, revision: str | None = None
    ) -> Self:
        """Loads a Hugging Face folder, or a model of the Hub by name, as float32 in eval mode."""
        files = Files(name_or_folder, revision)
        config = files.config()
        op = f"from_pretrained: {files.name}"
        settings, _ = read_settings(op, cls._model_type, config)
        make: Callable[..., Self] = cls
        weights = files.tensors(settings.weights_file)
        try:
            return make(config, weights).eval()
        except CheckpointError as error:
            raise renamed(error, op) from None

    def _read(self, op: str, config: object) -> Settings:
        settings, warnings = read_settings(op, self._model_type, config)
        for warning in warnings:
            warn(f"{op}: {warning}", UserWarning)
        return settings

    def tensor_parallel_plan(self) -> dict[str, dist.ParallelStyle]:
        """Returns the plan for ``dist.parallelize``: heads, hidden units and the vocabulary."""
        by_output, by_input = dist.ColWiseParallel(), dist.RowWiseParallel()
        plan: dict[str, dist.ParallelStyle] = {"tokens": by_input}
        plan |= {f"layers.*.{name}": by_output for name in ("query", "key", "value", "up")}
        return plan | {f"layers.*.{name}": by_input for name in ("out", "down")}


def as_rows(op: str, name: str, value: object) -> Tensor:
    """Takes nested lists too, which is what a tokenizer gives."""
    return from_foreign(op, name, value) if isinstance(value, list) else as_tensor(op, name, value)


def as_ids(op: str, name: str, value: object) -> Tensor:
    """Checks an argument that must be integers of shape (batch, tokens)."""
    ids = as_rows(op, name, value)
    if ids.ndim != 2 or not ids.shape[1]:
        raise ArgumentValueError(
            f"{op}: {name} must have shape (batch, tokens), with a token or more, got {ids.shape}"
        )
    if not isdtype(ids.dtype, "integral"):
        raise ArgumentTypeError(f"{op}: {name} must hold integers, got {ids.dtype.name}")
    return ids


def require_positions(op: str, tokens: int, table: nn.Embedding) -> None:
    if tokens > table.num_embeddings:
        raise OutOfRangeError(
            f"{op}: the sequence would have {tokens} tokens, "
            f"but the model has only {table.num_embeddings} positions"
        )


def split_heads(x: Tensor, heads: int) -> Tensor:
    batch, tokens, width = x.shape
    return swapaxes(x.reshape((batch, tokens, heads, width // heads)), 1, 2)


def merge_heads(x: Tensor) -> Tensor:
    batch, heads, tokens, width = x.shape
    return swapaxes(x, 1, 2).reshape((batch, tokens, heads * width))
