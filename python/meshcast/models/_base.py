"""What the models share."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

from .. import _api, _go, dist, nn
from .._asarray import from_foreign
from .._dtypes import DType, float32
from .._errors import (
    ArgumentTypeError,
    ArgumentValueError,
    CheckpointError,
    OutOfRangeError,
    renamed,
    wrong_type,
)
from .._files import save
from .._generated.main import swapaxes
from .._inspection import isdtype
from .._paths import encoded_path
from .._scope import no_grad
from .._site import warn
from .._tensor import Tensor, as_tensor
from ..dist._plan import plan_of
from ..nn._module import named_tensors
from ..nn._quantize import Kind, checked_kind
from ._config import Config, read_config
from ._hub import Files, write_config
from ._progress import progress_bar
from ._weights import Unread, Weights, as_checkpoint

_CLASSES = {"bert": "BertModel", "gpt2": "GPT2LMHeadModel"} | {
    name.lower(): f"{name}ForCausalLM" for name in ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3")
}


class Pretrained(nn.Module):
    """A model that is made from a config and weights, and whose layers are in ``layers``."""

    _family: ClassVar[str]
    # A pickle of an earlier release has only the config.
    _config_text = ""

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        *,
        revision: str | None = None,
        dtype: DType | None = None,
        mesh: dist.ProcessMesh | None = None,
        quantize: Kind | None = None,
    ) -> Self:
        """Loads a Hugging Face folder, or a model of the Hub by name, in eval mode.

        The dtype is float32 by default. With a mesh, the model's plan is applied on its "tp" dim,
        or its only one, and each process reads only its shards. ``quantize`` is as in ``nn``.
        """
        op = "from_pretrained"
        unread, mesh_dim = Unread(_float_dtype(op, dtype)), _plan_dim(op, mesh)
        kind = quantize if quantize is None else checked_kind(op, "quantize", quantize)
        files = Files(name_or_folder, revision)
        given = files.config()
        op = f"{op}: {files.name}"
        config = read_config(op, cls._family, given)
        where = files.weights(config.settings.weights_file)
        make: Callable[..., Self] = cls
        model = make(given, unread).eval()
        if mesh is not None:
            dist.parallelize(model, mesh, model.tensor_parallel_plan(), mesh_dim)
        if kind is not None:
            nn.quantize(model, kind)
        try:
            model._load(config, where, unread.dtype, os.path.basename(files.name.rstrip("/")))
        except CheckpointError as error:
            raise renamed(error, op) from None
        return model

    def _load(self, config: Config, where: bytes, dtype: DType, label: str) -> None:
        held = dict(self._collect(nn.Module._own_weights, "", True))
        total = sum({id(t): t.size * t.dtype.itemsize for t in held.values()}.values())
        with progress_bar(f"Loading {label}", total) as advance:

            def count(done: tuple[Tensor, ...]) -> list[Tensor]:
                if advance is not None:
                    advance(done[0].size * done[0].dtype.itemsize)
                return []

            progress = None if advance is None else _api.callback(count)
            tensors = named_tensors(held.items())
            warnings = _go.model_load(config.family, config.text, where, tensors, dtype, progress)
        for warning in warnings:
            warn(f"from_pretrained: {warning}", UserWarning)

    def save_pretrained(
        self, folder: str | os.PathLike[str], *, max_shard_bytes: int | None = None
    ) -> None:
        """Writes a folder that transformers opens. Quantised weights are written dequantised.

        If the model is on a mesh, every process must call it.
        """
        op = "save_pretrained"
        path = os.fsdecode(encoded_path(op, folder))
        built_from = json.loads(self._config_text) if self._config_text else self.config
        config = read_config(op, self._family, built_from)
        with no_grad():
            tensors = as_checkpoint(op, config, self.state_dict())
        written = json.loads(config.text)
        for key in "transformers_weights", "torch_dtype":
            written.pop(key, None)
        kind, dtype = config.settings.type, next(iter(tensors.values())).dtype
        written |= {"model_type": kind, "architectures": [_CLASSES[kind]], "dtype": dtype.name}
        save(tensors, os.path.join(path, ""), max_shard_bytes=max_shard_bytes)
        write_config(op, path, written)

    def _begin(self, op: str, config: Mapping[str, Any], weights: object) -> Weights:
        read = read_config(op, self._family, config)
        for warning in read.warnings:
            warn(f"{op}: {warning}", UserWarning)
        # The text is what gets saved, since no later edit of a dict changes the model.
        self.config, self._config_text = dict(config), read.text
        return Weights(op, read, weights)

    def tensor_parallel_plan(self) -> dict[str, dist.ParallelStyle]:
        """Returns the plan for ``dist.parallelize``: heads, vocabulary, and units or experts."""
        return plan_of(_go.model_plan(self._family, self._has_experts()))

    def _has_experts(self) -> bool:
        return False


def _float_dtype(op: str, dtype: object) -> DType:
    if dtype is None:
        return float32
    if not isinstance(dtype, DType) or not isdtype(dtype, "real floating"):
        raise wrong_type(op, "dtype", "a floating-point dtype", dtype)
    return dtype


def _plan_dim(op: str, mesh: object) -> str:
    if mesh is None:
        return ""
    if not isinstance(mesh, dist.ProcessMesh):
        raise wrong_type(op, "mesh", "a ProcessMesh", mesh)
    if "tp" not in mesh.dim_names and mesh.ndim > 1:
        raise ArgumentValueError(
            f'{op}: mesh must have a dim "tp" or only one, got {mesh.dim_names}'
        )
    return "tp" if mesh.ndim > 1 else mesh.dim_names[0]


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
