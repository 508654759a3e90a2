"""Extends the guards of a compiled function to PyTorch's modules, tensors and optimizers."""

from __future__ import annotations

import hashlib
import itertools
import operator
import re
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as modules
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from .._compile import Compiled
from .._guards import Guards, Survey
from .._tensor import Tensor as Value
from ..optim._groups import moments_of
from ._host import fits, from_plain
from ._storage import Form
from ._tensor import Tensor, unobserved, users_attributes

_ATOMS = (type(None), bool, int, float, str)
_TABLES = frozenset(name for name, each in vars(nn.Module()).items() if isinstance(each, dict))
_IGNORED = _TABLES | {"_non_persistent_buffers_set", "_compiled_call_impl", "_flat_weight_refs"}
_GLOBAL_HOOKS = (
    *(each for name, each in vars(modules).items() if re.fullmatch("_global_.*_hooks", name)),
    _global_optimizer_pre_hooks,
    _global_optimizer_post_hooks,
)
_TIMES = ("pre", "post")
# Code that names one of these reads or sets what a replay could not.
_UNREPEATABLE = ("param_groups", "get_last_lr", "last_epoch", "manual_seed", "set_rng_state")


def is_cache(value: object) -> bool:
    caches = sys.modules.get("transformers.cache_utils")
    return caches is not None and isinstance(value, caches.Cache)


def _is_plain_data(value: object) -> bool:
    return type(value) in _ATOMS or (type(value) is tuple and all(map(_is_plain_data, value)))


class Tree:
    """A module and all below it. To find that none has changed takes no Python for each."""

    def __init__(self, root: nn.Module, guards: Guards) -> None:
        self.modules = list(root.modules())
        self.tables: list[dict[Any, Any]] = []
        for module in self.modules:
            self.tables += vars(module), *(vars(module)[name] for name in sorted(_TABLES))
        self.values = self._values()
        self.before = [dict(table) for table in self.tables]
        tensors: dict[int, torch.Tensor] = {}
        others: dict[int, object] = {id(type(each)): type(each) for each in self.modules}
        marks: list[object] = []
        members = set(map(id, self.modules))
        for name, value in itertools.chain.from_iterable(map(dict.items, self.tables)):
            if name in _IGNORED:
                continue
            if _is_plain_data(value):
                marks += name, value
            elif isinstance(value, nn.Module) and id(value) in members:
                marks += name, [guards.serial(value)]
            else:
                found = tensors if isinstance(value, torch.Tensor) else others
                marks += name, [len(tensors), len(others), id(value) in found and id(value)]
                found[id(value)] = value
        self.tensors, self.others = tensors, tuple(others.values())
        tables = (each for each in self.modules if isinstance(each, nn.Embedding | nn.EmbeddingBag))
        self.has_sparse_grads = any(each.sparse for each in tables)
        self.digest = hashlib.sha256(ascii([guards.serial(root), marks]).encode()).digest()

    def _values(self) -> list[object]:
        return list(itertools.chain.from_iterable(map(dict.values, filter(None, self.tables))))

    def is_current(self) -> bool:
        values = self._values()
        return len(values) == len(self.values) and all(map(operator.is_, values, self.values))

    def changes(self) -> dict[str, bool]:
        """Names what has changed, and says of each whether a replay may leave it as it is."""
        found = {}
        for old, new in zip(self.before, self.tables, strict=True):
            for name in old.keys() | new.keys():
                if old.get(name) is not new.get(name):
                    are_data = _is_plain_data(old.get(name)) and _is_plain_data(new.get(name))
                    if not are_data or old.get(name) != new.get(name):
                        found[str(name)] = are_data and name != "training"
        return found


class Look(Survey):
    """A survey that also lists what it meets of PyTorch's."""

    guards: TorchGuards

    def __init__(self, guards: Guards, detailed: bool) -> None:
        super().__init__(guards, detailed)
        self.trees: dict[int, Tree] = {}
        self.theirs: dict[int, torch.Tensor] = {}
        self.optimizers: dict[int, torch.optim.Optimizer] = {}
        self.schedules: dict[int, Any] = {}
        self.generators: dict[int, torch.Generator] = {}
        self.caches: dict[int, Any] = {}
        # A tensor on the memory of each plain one.
        self.shared: dict[int, Value] = {}
        self.marks.append(self._hooks(*_GLOBAL_HOOKS))

    def _hooks(self, *tables: dict[int, Any] | None) -> list[object]:
        """Leaves out our own, such as that of another thread's capture."""
        hooks = (hook for table in filter(None, tables) for hook in table.values())
        is_ours = re.compile(r"meshcast\.torch\.").match
        return [self._shallow(h) for h in hooks if not is_ours(str(getattr(h, "__module__", "")))]

    def _shallow(self, value: Any, depth: int = 0) -> object:
        if type(value) in _ATOMS:
            return value
        if isinstance(value, torch.Tensor):
            self.theirs[id(value)] = value
            return self._tensor(value)
        if isinstance(value, nn.Module):
            return self._module(value)
        if isinstance(value, torch.dtype | torch.device):
            return repr(value)
        if isinstance(value, Compiled):
            return self._shallow(value._guards.function)
        if is_cache(value):
            self.caches[id(value)] = value
            return ["cache"]
        if type(value).__module__.startswith("accelerate."):
            self.unrepeatable = "it names accelerate's objects, which count steps in Python"
        marks: list[object] = []
        if isinstance(value, torch.optim.Optimizer):
            self.optimizers[id(value)] = value
            groups = [list(map(self._shallow, group["params"])) for group in value.param_groups]
            # accelerate's wrapper has no hooks.
            hooks = self._hooks(*(vars(value).get(f"_optimizer_step_{at}_hooks") for at in _TIMES))
            marks = [groups, moments_of(value.param_groups), hooks]
        elif isinstance(value, torch.optim.lr_scheduler.LRScheduler):
            self.schedules[id(value)] = value
            marks = [self._shallow(value.optimizer)]
        elif isinstance(value, torch.Generator):
            self.generators[id(value)] = value
        else:
            return super()._shallow(value, depth)
        return self.guards.serial(value), marks

    def _module(self, module: nn.Module) -> object:
        if (key := id(module)) not in self.trees:
            tree = self.guards.trees.get(key)
            if tree is None or not tree.is_current():
                tree = Tree(module, self.guards)
            self.trees[key] = tree
            self.theirs |= tree.tensors
            self.marks += [self._tensor(each) for each in tree.tensors.values()]
            self.marks += map(self._shallow, tree.others)
        return self.trees[key].digest

    def _tensor(self, tensor: torch.Tensor) -> object:
        if not self.has_seen(tensor):
            self._seen[id(tensor)] = tensor
            self._entries(tensor, users_attributes(tensor).items())
            if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
                hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
                self.marks += self._hooks(*hooks)
        return self._elements(tensor)

    def _elements(self, tensor: torch.Tensor) -> object:
        """A program reads a handle, or a plain tensor's memory, anew in each replay."""
        if type(tensor) is Tensor:
            store = tensor._store
            handle = store.value if store.is_held else store.hold()
            view = tensor._view and self.guards.serial(tensor)
            return handle._handle, view, tensor.requires_grad
        if not fits(tensor) or tensor.is_meta:
            return self.guards.serial(tensor)
        mark = tensor.data_ptr(), Form.of(tensor)
        known, shared = self.guards.shared.get(id(tensor), (None, None))
        if shared is None or known != mark:
            shared = from_plain(tensor, borrow=True)
        self.guards.shared[id(tensor)], self.shared[id(tensor)] = (mark, shared), shared
        return shared._handle, tensor.requires_grad

    def leaves(self) -> list[Tensor]:
        with unobserved():
            found = (each for each in self.theirs.values() if type(each) is Tensor)
            return [each for each in found if each.is_leaf and each.requires_grad]

    def unrepeatable_name(self) -> str:
        """Returns a name in the user's code by which a step may do more than a replay would."""
        can_run = self._named_by_running_code()
        return next((name for name in _UNREPEATABLE if name in can_run), "")


class TorchGuards(Guards):
    """Keeps what is costly to find from one call to the next."""

    survey_type = Look

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self.trees: dict[int, Tree] = {}
        self.shared: dict[int, tuple[object, Value]] = {}

    def look(self, given: Iterable[object], *, detailed: bool = False) -> Look:
        with unobserved():
            look = self.survey(given, detailed=detailed)
        assert isinstance(look, Look)
        self.trees = look.trees
        if len(self.shared) > len(look.shared):
            self.shared = {key: self.shared[key] for key in look.shared}
        return look
