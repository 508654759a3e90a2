"""Checkpoints of PyTorch's modules, optimizers and tensors, in meshcast's format."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch

import meshcast as mc

from .. import _go, dist
from .._errors import CheckpointError, Error
from .._files import PathLike
from .._paths import encoded_path
from .._tensor import Tensor as Value
from ..dist._state import is_stateful, outlined
from ._host import fits, from_plain, to_plain, twin
from ._model_files import build_buffers, is_model_file, load_model_file
from ._optim import companion_of
from ._plan import convert
from ._tensor import Tensor, value_of, wrapped, write

_RANDOM = "torch_random_state"
# The optimizers whose state has its parameter's shape.
_ELEMENTWISE = frozenset(
    getattr(torch.optim, name)
    for name in (
        *("SGD", "ASGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam"),
        *("Adagrad", "Adadelta", "RMSprop", "Rprop"),
    )
)


class _Translation:
    """A state with our tensors in the places of PyTorch's, and the way back."""

    def __init__(self, saved: _go.State | None = None) -> None:
        self.saved = saved
        self.handles: dict[int, tuple[torch.Tensor, Value]] = {}
        # By the id of a handle.
        self.tensors: dict[int, torch.Tensor] = {}
        self.copies: list[tuple[torch.Tensor, Value]] = []
        self.modules: list[torch.nn.Module] = []

    def ours(self, value: Any, keys: tuple[object, ...] = ()) -> Any:
        if len(keys) > _MAX_DEPTH:
            raise CheckpointError(f"state holds itself, or is over {_MAX_DEPTH} levels deep")
        if isinstance(value, torch.Tensor):
            return self._handle(value) if fits(value) else value
        if isinstance(value, torch.Generator):
            return _Generator(value)
        if isinstance(value, torch.optim.Optimizer):
            return _Optimizer(self, value, keys)
        if is_stateful(value) and not type(value).__module__.startswith("meshcast."):
            return _Stateful(self, value, keys)
        if isinstance(value, Mapping):
            return {key: self.ours(each, (*keys, key)) for key, each in value.items()}
        if isinstance(value, list | tuple):
            items = [self.ours(each, (*keys, i)) for i, each in enumerate(value)]
            return items if isinstance(value, list) else tuple(items)
        return value

    def _handle(self, tensor: torch.Tensor) -> Value:
        if isinstance(tensor, Tensor) and tensor._view is None:
            handle = tensor._store.hold()
        elif id(tensor) in self.handles:
            handle = self.handles[id(tensor)][1]
        else:
            is_read_only = self.saved is None and not isinstance(tensor, Tensor)
            handle = from_plain(tensor, borrow=True) if is_read_only else twin(value_of(tensor))
            self.copies.append((tensor, handle))
        self.handles[id(tensor)], self.tensors[id(handle)] = (tensor, handle), tensor
        return handle

    def theirs(self, value: Any, old: Any = None) -> Any:
        """Fills the old containers where they can be, as ``dist.load_state_dict`` does."""
        if isinstance(value, _Stateful | _Generator):
            return value.target
        if isinstance(value, Value):
            return self.tensors.get(id(value), value)
        if isinstance(value, dict):
            into = old if isinstance(old, MutableMapping) else {}
            new = {key: self.theirs(each, into.get(key)) for key, each in value.items()}
            for key in [key for key in into if key not in new]:
                del into[key]
            for key, each in new.items():
                into[key] = each
            return into
        if isinstance(value, list | tuple):
            before = old if isinstance(old, list | tuple) and len(old) == len(value) else None
            items = [self.theirs(each, before and before[i]) for i, each in enumerate(value)]
            if isinstance(old, list) and isinstance(value, list):
                old[:] = items
                return old
            return getattr(before, "_make", type(value))(items)
        return value

    def write_copies(self) -> None:
        """Gives plain tensors and views what was loaded for them."""
        while self.copies:
            write(*self.copies.pop())


_MAX_DEPTH = 100


class _Generator:
    def __init__(self, target: torch.Generator) -> None:
        self.target = target

    def state_dict(self) -> dict[str, bytes]:
        return {"state": self.target.get_state().numpy().tobytes()}

    def load_state_dict(self, state: Mapping[str, bytes]) -> None:
        self.target.set_state(torch.frombuffer(bytearray(state["state"]), dtype=torch.uint8))


class _Stateful:
    """A module, a schedule, or anything else with PyTorch's two methods."""

    def __init__(self, translation: _Translation, target: Any, keys: tuple[object, ...]) -> None:
        self.translation, self.target, self.keys = translation, target, keys
        self.is_module = isinstance(target, torch.nn.Module)
        if self.is_module and translation.saved is not None:
            translation.modules.append(target)
            if any(t.is_meta for t in (*target.parameters(), *target.buffers())):
                convert(target)

    def state_dict(self) -> Any:
        options = {"keep_vars": True} if self.is_module else {}
        return self.translation.ours(self.target.state_dict(**options), self.keys)

    def load_state_dict(self, state: Any) -> None:
        self.translation.write_copies()
        if not self.is_module or not all(isinstance(each, Value) for each in state.values()):
            self.target.load_state_dict(self.translation.theirs(state))


class _Optimizer(_Stateful):
    """An optimizer makes its state in its first step, so a load makes room for what was saved."""

    def __init__(self, translation: _Translation, target: Any, keys: tuple[object, ...]) -> None:
        super().__init__(translation, target, keys)
        self.parameters = [p for group in target.param_groups for p in group["params"]]
        self.before = {p: dict(entries) for p, entries in target.state.items()}
        self.has_loaded = False

    def state_dict(self) -> Any:
        state, saved = dict(self.target.state_dict()), self.translation.saved
        if saved is None:
            return self.translation.ours(state, self.keys)
        self._check_kind(saved)
        companion = companion_of(self.target)
        layouts = {} if companion is None else companion.layout_of_state()
        room = {
            i: {key: self._room(each, i, layouts) for key, each in entries.items()}
            for i, entries in outlined(saved, [*self.keys, "state"]).items()
            if i in range(len(self.parameters))
        }
        return self.translation.ours({**state, "state": {}}, self.keys) | {"state": room}

    def _check_kind(self, saved: _go.State) -> None:
        """Another version of PyTorch may have more options or fewer, but not both."""
        name = type(self.target).__name__
        first = outlined(saved, [*self.keys, "param_groups", 0]).keys()
        if (missing := self.target.defaults.keys() - first) and first - self._option_names():
            raise CheckpointError(
                f"the saved optimizer is no {name}: it has no {', '.join(sorted(missing))}"
            )

    def _option_names(self) -> set[str]:
        return {*self.target.param_groups[0], "initial_lr", "param_names"}

    def _room(self, saved: Any, position: int, layouts: dict[int, Value]) -> Any:
        if not isinstance(saved, Value):
            return saved
        like, parameter = saved, self.parameters[position]
        if type(self.target) in _ELEMENTWISE and saved.shape not in ((), tuple(parameter.shape)):
            raise CheckpointError(
                f"the optimizer's parameter {position} has the shape {tuple(parameter.shape)}, "
                f"and its saved state has {saved.shape}"
            )
        if isinstance(parameter, Tensor) and saved.shape == parameter._form.shape:
            like = layouts.get(position, value_of(parameter))
        device = mc.get_default_device() if like.device == "meta" else like.device
        return _go.tensor_template(like, "cpu" if like is saved else device).astype(saved.dtype)

    def load_state_dict(self, state: Any) -> None:
        """A second call undoes the first."""
        groups = self.translation.theirs(state["param_groups"])
        self.target.load_state_dict({"state": {}, "param_groups": groups})
        is_undo, self.has_loaded = self.has_loaded, True
        # PyTorch's own load would copy each tensor, and round it to its parameter's dtype.
        self.target.state.update(self.before if is_undo else self._state(state["state"]))

    def _state(self, loaded: dict[int, dict[str, Any]]) -> dict[torch.Tensor, dict[str, Any]]:
        def theirs(value: Any, key: str, parameter: torch.Tensor) -> Any:
            if not isinstance(value, Value):
                return value
            is_ours = isinstance(parameter, Tensor) and key != "step"
            return wrapped(value) if is_ours else to_plain(value)

        return {
            self.parameters[i]: {k: theirs(v, k, self.parameters[i]) for k, v in entries.items()}
            for i, entries in loaded.items()
        }


def _first_processes(own: bytes) -> bytes:
    """Processes that were never seeded differ, and a checkpoint has one value for a key."""
    if dist.process_count() == 1:
        return own
    ranks = dist.process_count() * int(os.environ.get("MESHCAST_RANKS_PER_PROCESS") or 1)
    mesh = dist.ProcessMesh(list(range(ranks)))
    row = mc.asarray(memoryview(own))[None]
    pieces = dict.fromkeys(_go.mesh_ranks_here(mesh), row)
    return dist.dtensor_from_local(pieces, mesh, [dist.Shard(0)])[0].numpy().tobytes()


def save_state_dict(state: Any, path: PathLike) -> None:
    """Is ``dist.save_state_dict`` for a state that holds PyTorch's objects.

    With a dict, the state of PyTorch's default generator is saved too.
    """
    ours = _Translation().ours(state)
    if isinstance(ours, dict):
        ours[_RANDOM] = _first_processes(_Generator(torch.default_generator).state_dict()["state"])
    dist.save_state_dict(ours, path)


def _holds_tensors(node: _go.State) -> bool:
    return node.kind == "tensor" or any(map(_holds_tensors, node.items))


def load_state_dict(state: Any, path: PathLike, *, random_state: bool | None = None) -> None:
    """Is ``dist.load_state_dict`` for a state that holds PyTorch's objects.

    For a module, ``path`` may also be a safetensors file or a transformers folder. A module that
    is on the meta device is built as it loads, and each process makes only its own shards.
    """
    where = encoded_path("load_state_dict", path)
    if isinstance(state, torch.nn.Module) and is_model_file(where):
        return load_model_file(state, where)
    saved = _go.State("dict")
    with contextlib.suppress(Error):
        # The load reports it, in every process.
        saved = _go.checkpoint_outline(where)
    translation = _Translation(saved)
    ours = translation.ours(state)
    is_dict = isinstance(ours, dict) and isinstance(state, MutableMapping)
    items = {item.key.text: item for item in saved.items if item.key}
    if is_dict and _RANDOM in items and _RANDOM not in state:
        taken = set(map(str, state))
        resumes = all(key in taken for key, item in items.items() if _holds_tensors(item))
        ours |= {_RANDOM: None} if (resumes if random_state is None else random_state) else {}
    dist.load_state_dict(ours, path, random_state=random_state)
    translation.write_copies()
    if is_dict:
        if _RANDOM not in state and (random := ours.pop(_RANDOM, None)) is not None:
            _Generator(torch.default_generator).load_state_dict({"state": random})
        translation.theirs(ours, state)
    for module in translation.modules:
        build_buffers(module)
    return None
