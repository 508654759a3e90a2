"""Turns a state into the tree of docs/checkpoint-format.md, and a loaded tree back into values."""

from __future__ import annotations

import base64
import functools
import json
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .. import _dtypes, _go
from .._asarray import from_foreign
from .._errors import Error
from .._generated.main import zeros
from .._go import State
from .._nested import expanded_size, require_memory
from .._random import Generator
from .._tensor import Tensor
from ..nn import Module
from ..optim import Optimizer

_MAX_DEPTH = 100
# No load reads a longer index, in which a value takes about so many bytes.
_MAX_INDEX_BYTES, _NODE_BYTES = 1 << 30, 24
# A value takes so much memory on its way there, which is not checked for a small state.
_ITEM_BYTES, _SMALL_BYTES = 512, 1 << 20
_PLAIN: dict[type, tuple[_go.StateKind, Callable[[Any], str]]] = {
    type(None): ("none", lambda _: ""),
    bool: ("bool", json.dumps),
    int: ("int", str),
    float: ("float", repr),
    str: ("str", lambda text: text.encode().decode()),
    bytes: ("bytes", lambda data: base64.b64encode(data).decode()),
}
_PARSERS: dict[str, Callable[[str], Any]] = {
    "none": lambda _: None,
    "bool": json.loads,
    "int": int,
    "float": float,
    "str": str,
    "bytes": base64.b64decode,
}
_NUMPY_SCALARS = {"bool", "float16", "float32", "float64"}
_NUMPY_SCALARS |= {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}


@dataclass
class Item:
    """A value of the state, as it was before the load."""

    value: Any
    node: State
    children: dict[Any, Item] = field(default_factory=dict)
    # What state_dict() returned, or the tensor that stands in for a NumPy array.
    inner: Any = None
    # The object's own state dict, if inner has more.
    before: Any = None


def is_stateful(value: object) -> bool:
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return not isinstance(value, type) and all(map(callable, methods))


def _refused(reason: str) -> State:
    return State("refused", reason.encode(errors="replace").decode())


def _fits_in_memory(value: object) -> bool:
    try:
        require_memory("state", expanded_size(value, _ITEM_BYTES))
    except MemoryError:
        return False
    return True


def _plain(value: object) -> State:
    if isinstance(value, np.generic) and value.dtype.name in _NUMPY_SCALARS:
        return _plain(value.item())._replace(scalar_type=value.dtype.name)
    if isinstance(value, np.str_):
        value = str(value)
    if type(value) not in _PLAIN:
        return _refused(
            "must be a tensor, an array, a generator, a plain value, a list, a tuple, a dict, "
            f"or have state_dict and load_state_dict; got {type(value).__name__}"
        )
    name, spell = _PLAIN[type(value)]
    try:
        return State(name, spell(value))
    except ValueError as error:
        return _refused(f"cannot be stored: {error}")


def _parsed(node: State) -> Any:
    value = _PARSERS[node.kind](node.text)
    return np.dtype(node.scalar_type).type(value) if node.scalar_type in _NUMPY_SCALARS else value


class Described:
    """A state, with what Go needs to know of it. Go reports any mistake, in every process."""

    def __init__(self, state: object, source: bytes | None = None) -> None:
        """The source is the checkpoint that will be loaded, if one will."""
        self._source, self._keys = source, list[object]()
        self._around: list[int] = []
        # An array in several places is one tensor, so that Go sees the tie.
        self._arrays: dict[int, tuple[object, Tensor]] = {}
        self._index_bytes = 0
        # What lies beside a refused value is not described, since that might never end.
        self._has_refused = False
        self.root = self._measured(state)

    def _measured(self, value: object) -> Item:
        size = expanded_size(value, _NODE_BYTES)
        self._index_bytes += size
        if self._index_bytes > _MAX_INDEX_BYTES:
            problem = f"is too large for an index of {_MAX_INDEX_BYTES} bytes"
        elif size > _SMALL_BYTES and not _fits_in_memory(value):
            problem = "has more values than there is memory to describe"
        else:
            return self._item(value)
        self._has_refused = True
        return Item(value, _refused(f"{problem}; keep large data in tensors or arrays"))

    def _item(self, value: object) -> Item:
        if self._has_refused:
            return Item(value, _plain(None))
        if id(value) in self._around or len(self._around) > _MAX_DEPTH:
            self._has_refused = True
            return Item(value, _refused(f"holds itself, or is over {_MAX_DEPTH} levels deep"))
        self._around.append(id(value))
        try:
            return self._describe(value)
        finally:
            self._around.pop()

    def _child(self, key: object, value: object) -> Item:
        self._keys.append(key)
        try:
            return self._item(value)
        finally:
            self._keys.pop()

    @functools.cached_property
    def _saved(self) -> State | None:
        try:
            return None if self._source is None else _go.checkpoint_outline(self._source)
        except Error:
            # The load reports it, in every process.
            return None

    def _array(self, array: np.ndarray[Any, Any]) -> Tensor:
        if id(array) not in self._arrays:
            self._arrays[id(array)] = array, _as_tensor(array)
        return self._arrays[id(array)][1]

    def _describe(self, value: Any) -> Item:
        if isinstance(value, Tensor | np.ndarray):
            try:
                tensor = self._array(value) if isinstance(value, np.ndarray) else value
            except Error as error:
                return Item(value, _refused(f"cannot be stored: {str(error).partition(': ')[2]}"))
            return Item(value, State("tensor", tensor=tensor), {}, tensor)
        if isinstance(value, Generator):
            return Item(value, State("generator", generator=value))
        if is_stateful(value):
            state_dict = value._state_to_fill() if isinstance(value, Module) else value.state_dict()
            before = None
            if isinstance(value, Optimizer) and value._own is not None and self._saved is not None:
                # A user's optimizer makes its state in its first step, which may be yet to come.
                saved = outlined(self._saved, [*self._keys, "state"])
                before, state_dict = state_dict, state_dict | {"state": value._own.to_fill(saved)}
            inner = self._measured(state_dict)
            if inner.node.kind not in ("dict", "refused"):
                return Item(value, _refused("has a state_dict that does not return a dict"))
            node = inner.node._replace(text=inner.node.text or "whole")
            return Item(value, node, inner.children, inner, before)
        if isinstance(value, Mapping):
            children = {key: self._child(key, child) for key, child in value.items()}
            items = [child.node._replace(key=_plain(key)) for key, child in children.items()]
            if any(item.key and item.key.kind not in ("str", "int") for item in items):
                return Item(value, _refused("must have only valid strings and integers as keys"))
            return Item(value, State("dict", items=items), children)
        if isinstance(value, list | tuple):
            children = {index: self._child(index, child) for index, child in enumerate(value)}
            kind: _go.StateKind = "list" if isinstance(value, list) else "tuple"
            return Item(value, State(kind, items=[c.node for c in children.values()]), children)
        return Item(value, _plain(value))


def _by_key(node: State) -> dict[Any, State]:
    return {_parsed(item.key) if item.key else i: item for i, item in enumerate(node.items)}


def outlined(node: State, keys: list[object]) -> dict[Any, Any]:
    """Returns the dict at a path of a checkpoint's outline, with zeros on meta for its tensors."""

    def value(node: State) -> Any:
        if node.kind == "tensor":
            dtype = _dtypes.BY_NAME[node.scalar_type]
            return zeros([int(each.text) for each in node.items], dtype=dtype, device="meta")
        if node.kind in _PARSERS:
            return _parsed(node)
        values = {key: value(item) for key, item in _by_key(node).items()}
        return values if node.kind == "dict" else list(values.values())

    for key in keys:
        node = _by_key(node).get(key, State("dict"))
    return value(node) if node.kind == "dict" else {}


def _as_tensor(array: np.ndarray[Any, Any]) -> Tensor:
    try:
        return from_foreign("asarray", "it", array, borrow=True)
    except ValueError:
        return from_foreign("asarray", "it", array)


class Changes:
    """What a load does in Python: calls that may fail and can be undone, then plain writes."""

    def __init__(self, root: Item, loaded: State) -> None:
        self._undo: list[tuple[Any, Any]] = []
        self._writes: list[Callable[[], object]] = []
        self._filled: set[int] = set()
        self._root, self._loaded = root, loaded

    def load_objects(self) -> None:
        """Gives each module, optimizer and the like its loaded state dict."""
        self._value(self._root, self._loaded, in_place=True)

    def undo(self) -> None:
        """Gives them their old state dicts back."""
        for stateful, state_dict in reversed(self._undo):
            stateful.load_state_dict(state_dict)

    def write(self) -> None:
        """Fills the caller's own dicts, lists and arrays."""
        for write in self._writes:
            write()

    def _value(self, old: Item | None, node: State, *, in_place: bool) -> Any:
        mine: Any = old.value if old else None
        kind = node.kind
        if old and isinstance(old.inner, Item):
            before = _snapshot(old.inner) if old.before is None else old.before
            state_dict = self._value(old.inner, node, in_place=False)
            self._undo.append((mine, before))
            mine.load_state_dict(state_dict)
            return mine
        if old and isinstance(mine, np.ndarray):
            if not (in_place and mine.flags.writeable):
                return np.array(old.inner)
            self._writes.append(lambda: np.copyto(mine, old.inner.numpy()))
            return mine
        if kind in ("tensor", "generator"):
            return mine
        if kind in _PARSERS:
            return _parsed(node)
        children, items = old.children if old else {}, node.items
        keys = [_parsed(item.key) if item.key else index for index, item in enumerate(items)]
        values = {
            key: self._value(children.get(key), item, in_place=in_place)
            for key, item in zip(keys, items, strict=True)
        }
        return self._container(kind, mine, values, in_place)

    def _container(self, kind: str, mine: Any, values: dict[Any, Any], in_place: bool) -> Any:
        # One placeholder may stand in several places, as in [[]] * 3.
        in_place = in_place and id(mine) not in self._filled
        self._filled.add(id(mine))
        if kind == "dict" and in_place and isinstance(mine, MutableMapping):
            self._writes.append(lambda: _update(mine, values))
            return mine
        if kind == "dict":
            return values
        items = list(values.values())
        if kind == "list" and in_place and isinstance(mine, list):
            self._writes.append(lambda: mine.__setitem__(slice(None), items))
            return mine
        if kind == "list":
            return items
        named = hasattr(mine, "_make") and len(mine) == len(items)
        return mine._make(items) if named else tuple(items)


def _update(mapping: MutableMapping[Any, Any], values: dict[Any, Any]) -> None:
    # Only a dict in a list of plain values can have keys that were not saved.
    for key in mapping.keys() - values.keys():
        del mapping[key]
    # A Counter's own update would add.
    for key, value in values.items():
        mapping[key] = value


def _snapshot(item: Item) -> Any:
    """Copies the containers and arrays of a state dict, which its object may go on to change."""
    if isinstance(item.inner, Item):
        return item.value
    if isinstance(item.value, np.ndarray):
        return item.value.copy()
    children = {key: _snapshot(child) for key, child in item.children.items()}
    if item.node.kind == "dict":
        return children
    return list(children.values()) if item.node.kind == "list" else item.value
