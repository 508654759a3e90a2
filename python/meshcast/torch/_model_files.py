"""Fills a model from safetensors files, through transformers if it is one of theirs."""

from __future__ import annotations

import copy
import os
from typing import Any

import torch
from torch import nn

import meshcast as mc

from .. import _site
from .._errors import CheckpointError
from ._host import fits
from ._plan import convert, placed
from ._storage import build_like
from ._tensor import Tensor, value_of

_MODEL_FILES = (b"model.safetensors", b"model.safetensors.index.json")


def is_model_file(path: bytes) -> bool:
    """Tells a safetensors file or a model's folder from one of our checkpoints."""
    return any(map(os.path.isfile, [path, *(os.path.join(path, name) for name in _MODEL_FILES)]))


def _mapped(model: nn.Module, path: str) -> dict[str, torch.Tensor]:
    """Returns tensors on the files' pages, of which only those that are copied are ever read."""
    if os.path.isdir(path) and hasattr(model, "config") and hasattr(model, "from_pretrained"):
        # transformers knows the names in its files, and the buffers that they leave out.
        options = {"config": copy.deepcopy(model.config), "output_loading_info": True}
        options["config"].dtype = None
        with torch.device("cpu"):
            twin, report = type(model).from_pretrained(path, **options, dtype="auto")
        if missing := sorted(report["missing_keys"]):
            raise CheckpointError(f"load_state_dict: {path} has no {missing[0]}")
        return {**dict(twin.named_buffers(remove_duplicate=False)), **twin.state_dict()}
    from safetensors.torch import load_file

    names = sorted(os.listdir(path)) if os.path.isdir(path) else []
    files = [os.path.join(path, name) for name in names if name.endswith(".safetensors")]
    return {key: t for file in files or [path] for key, t in load_file(file).items()}


def load_model_file(model: nn.Module, where: bytes) -> None:
    """Fills a model in its present layout. It checks every name and shape first."""
    path = os.fsdecode(where)
    try:
        stored = _mapped(model, path)
    except (OSError, CheckpointError):
        raise
    except Exception as error:
        raise CheckpointError(f"load_state_dict: {path} cannot be read: {error}") from error
    wanted = model.state_dict(keep_vars=True)
    named = {**dict(model.named_buffers(remove_duplicate=False)), **wanted}
    sources = {id(named[key]): (key, source) for key, source in stored.items() if key in named}
    for key, target in named.items():
        if id(target) not in sources and key in wanted:
            raise CheckpointError(f"load_state_dict: {path} has no {key}")
        if id(target) in sources and (shape := sources[id(target)][1].shape) != target.shape:
            raise CheckpointError(
                f"load_state_dict: {key} has shape {tuple(target.shape)}, "
                f"but {tuple(shape)} in {path}"
            )
    convert(model)
    targets = {**dict(model.named_buffers(remove_duplicate=False)), **model.state_dict()}
    for key, source in sources.values():
        _fill(targets[key], source)
    build_buffers(model)


def _fill(target: torch.Tensor, source: torch.Tensor) -> None:
    if not isinstance(target, Tensor) or target._view is not None or not fits(source):
        target.copy_(source)
        return
    old = target._store.value
    new = placed(source, old, None if old.device == "meta" else old.device).astype(old.dtype)
    if old.device == "meta":
        with mc.default_device(new.device):
            build_like(old, new)
    else:
        target._store.write(new)


def build_buffers(model: nn.Module) -> None:
    """Has transformers compute the buffers that no file holds, if they are still on meta."""
    unbuilt = []
    for prefix, module in model.named_modules():
        buffers = module._buffers.items()
        meta = {n: t for n, t in buffers if isinstance(t, Tensor) and value_of(t).device == "meta"}
        made = _initialised(model, prefix, module) if meta else {}
        for name, target in meta.items():
            if name in made:
                _fill(target, made[name])
            else:
                unbuilt.append(f"{prefix}.{name}".lstrip("."))
    if unbuilt:
        _site.warn(
            f"load_state_dict: {len(unbuilt)} buffers are in no file, and stay on meta, such as "
            f"{unbuilt[0]}; give them values with copy_",
            RuntimeWarning,
        )


def _initialised(model: nn.Module, prefix: str, module: nn.Module) -> dict[str, torch.Tensor]:
    """Returns the buffers that the nearest model's initialiser writes, in a stand-in."""
    path = prefix.split(".") if prefix else []
    owners = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path) + 1)]
    owners = [each for each in owners if hasattr(type(each), "_init_weights")]

    def blank(tensors: dict[str, Any], device: str) -> dict[str, Any]:
        present = {name: t for name, t in tensors.items() if t is not None}
        blanks = {n: torch.zeros(t.shape, dtype=t.dtype, device=device) for n, t in present.items()}
        return tensors | blanks

    if not owners:
        return {}
    # The stand-in has tensors of its own, so no loaded weight can be written.
    members: dict[int, Any] = {}
    for child in module.modules():
        for tensors in child._parameters, child._buffers:
            device = "cpu" if tensors is module._buffers else "meta"
            members[id(tensors)] = blank(tensors, device)
    stand_in = copy.deepcopy(module, members)
    with torch.no_grad(), torch.random.fork_rng([]), torch.device("cpu"):
        owners[-1]._init_weights(stand_in)
    buffers = stand_in._buffers.items()
    return {name: t for name, t in buffers if t is not None and t._version}
