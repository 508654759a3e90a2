"""Safetensors files and Hugging Face model folders."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from . import _api, _go
from ._asarray import as_stored
from ._errors import ArgumentValueError, wrong_type
from ._paths import encoded_path

if TYPE_CHECKING:
    from ._tensor import Tensor

PathLike: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]


def save(
    tensors: Mapping[str, Any],
    path: PathLike,
    *,
    metadata: Mapping[str, str] | None = None,
    max_shard_bytes: int | None = None,
) -> None:
    """Writes tensors or arrays as one safetensors file, which replaces any old one whole.

    If the path is a folder or ends in a slash, or with ``max_shard_bytes``, it writes a Hugging
    Face model folder. If any tensor is distributed, every process must call it.
    """
    given: tuple[object, object] = tensors, metadata
    if not isinstance(given[0], Mapping):
        raise wrong_type("save", "tensors", "a dict from names to tensors", tensors)
    if not isinstance(given[1], Mapping | None):
        raise wrong_type("save", "metadata", "a dict of strings", metadata)
    names = [_api.text("save", "each key of tensors", name) for name in tensors]
    values = [as_stored("save", f"tensors[{name!r}]", tensors[name]) for name in names]
    texts = {
        _api.text("save", "each key of metadata", key): _api.text(
            "save", f"metadata[{key!r}]", text
        )
        for key, text in (metadata or {}).items()
    }
    limit = 0
    if max_shard_bytes is not None:
        limit = _api.integer("save", "max_shard_bytes", max_shard_bytes)
        if limit < 1:
            raise ArgumentValueError(f"save: max_shard_bytes must be positive, got {limit}")
    where = encoded_path("save", path)
    pairs = [_go.Pair(key, text) for key, text in texts.items()]
    _go.file_save(list(map(_go.NamedTensor, names, values)), where, pairs, limit)


def load(path: PathLike) -> dict[str, Tensor]:
    """Returns the tensors of a safetensors file, a model folder or a checkpoint, all dense.

    They are on the default device, or on the CPU if that is meta.
    """
    return dict(_go.file_load(encoded_path("load", path)))
