"""The Python state that a compiled function depends on: what its code names, and its modules."""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import hashlib
import itertools
import marshal
import os
import random
import sys
import sysconfig
import types
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np

from . import _c
from ._tensor import Tensor
from .nn import KVCache, Module
from .optim import Optimizer, WarmupCosineLR

MAX_DEPTH = 16
MAX_ITEMS = 1 << 16
# Values that their repr describes whole, and that cannot change.
PLAIN = (type(None), bool, int, float, str, bytes, slice, np.generic, enum.Enum, _c.Token)

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_SIZED = frozenset({list, tuple, dict, set, np.ndarray})
_MAX_ARRAY_BYTES = 64 << 20
# An attribute with more items than this is guarded only if code that can run names it.
_MANY_ITEMS = 256
# A program follows these by itself, apart from what users add to them.
_FOLLOWED = (KVCache, Optimizer, WarmupCosineLR)
_FOLLOWED_NAMES = frozenset(
    {"param_groups", "_parameters", "_stage", "_optimizer", "_cache", "_factor", "last_epoch"}
)
_WRAPPERS = (collections.UserDict, collections.UserList, collections.ChainMap)
_LIBRARIES = (
    os.path.dirname(__file__) + os.sep,
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
)

# A place where state is kept: its holder's id, and a name or, for all of a container, None.
Place: TypeAlias = tuple[int, str | None]


class Uncapturable(Exception):
    """A value cannot be told apart from others, or cannot be made again."""


def describe_plain(value: object) -> str:
    """A generator's repr has an address, which a later one could have too."""
    if isinstance(value, _c.Token) and type(value).__repr__ is object.__repr__:
        return str(value._word)
    return repr(value)


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[str, ...]:
    """Lists the globals, attributes and strings that code names, in the functions inside it too."""
    texts = [each for each in code.co_consts if isinstance(each, str) and each.isidentifier()]
    inner = [_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    return tuple(dict.fromkeys(itertools.chain(code.co_names, texts, *inner)))


@functools.lru_cache(maxsize=4096)
def _is_users(module_name: str) -> bool:
    """Libraries are taken to stay as they are."""
    file = getattr(sys.modules.get(module_name), "__file__", None)
    if file is None:
        return module_name.partition(".")[0] not in sys.stdlib_module_names
    return not file.startswith(_LIBRARIES)


class Guards:
    """What one compiled function has been seen to use."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        # The modules, hooks and compiled functions' guards that it ran but does not name.
        self.found: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self.optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        # The places that the function writes, with their holders, which keep the ids taken.
        self.written: dict[Place, object] = {}
        self._serials: dict[int, tuple[int, object]] = {}
        self._count = itertools.count()

    def serial(self, value: object) -> int:
        """Is an id that no later object gets."""
        key, serials = id(value), self._serials
        if key not in serials:
            try:
                keeper: object = weakref.ref(value, lambda _: serials.pop(key, None))
            except TypeError:
                keeper = value
                if len(serials) > MAX_ITEMS:
                    serials.clear()
            serials[key] = next(self._count), keeper
        return serials[key][0]

    def survey(self, given: Iterable[object] = (), *, detailed: bool = False) -> Survey:
        """Looks at the state as it is now."""
        survey = Survey(self, detailed)
        # A replay sends the options only after Go has checked its own guards.
        survey.marks.append([each._moments() for each in self.optimizers.values()])
        for root in (self.function, *given, *self.found.values()):
            survey.marks.append(survey.mark(root))
        survey.mark_large_attributes()
        return survey


class Survey:
    """One look at the state. Its marks are equal to another's just if nothing has changed."""

    def __init__(self, guards: Guards, detailed: bool) -> None:
        self.guards = guards
        self.marks: list[object] = []
        # Only a capture needs to know which place has which mark.
        self.places: dict[Place, tuple[object, object]] | None = {} if detailed else None
        self.unrepeatable = ""
        # Holding what was seen keeps its id from going to another object.
        self._seen: dict[int, object] = {}
        self._waiting: list[object] = []
        self._items = 0
        self._large: list[tuple[object, str, object]] = []
        self._functions: list[types.FunctionType] = []
        self._method_names: dict[int, str] = {}

    def text(self) -> str:
        return hashlib.sha256(_encoded(self.marks)).hexdigest()

    def mark_large_attributes(self) -> None:
        """Surveys the tables that the function may read. A tokenizer's would slow every call."""
        while self._large:
            named = self._named_by_running_code()
            read = [each for each in self._large if each[1] in named]
            if not read:
                return
            self._large = [each for each in self._large if each[1] not in named]
            for holder, name, value in read:
                self._note(holder, name, self.mark(value))

    def _named_by_running_code(self) -> set[str]:
        """A method can run if it is special, or if code that can run names it."""
        named, count = {"", "forward"}, 0
        while count < len(named):
            count = len(named)
            for function in self._functions:
                name = self._method_names.get(id(function), "")
                if name in named or name.startswith("__"):
                    named.update(_names_in(function.__code__))
        return named

    def mark(self, root: object) -> object:
        """Surveys all that can be reached from a value, and returns the value's own mark."""
        own = self._shallow(root)
        while self._waiting:
            self._open(self._waiting.pop())
        return own

    def has_seen(self, value: object) -> bool:
        return id(value) in self._seen

    def _shallow(self, value: Any, depth: int = 0) -> object:
        kind = type(value)
        if kind in _ATOMS:
            return value
        if isinstance(value, Tensor):
            return [value._handle]
        if isinstance(value, Module):
            self._queue(value)
            return {"module": self.guards.serial(value)}
        if isinstance(value, PLAIN) or kind is range:
            return kind.__name__, describe_plain(value)
        if isinstance(value, tuple | frozenset) and depth < MAX_DEPTH:
            return tuple(self._shallow(item, depth + 1) for item in self._counted(value))
        if kind is types.MethodType:
            self._method_names[id(value.__func__)] = ""
            return self._shallow(value.__self__), self._shallow(value.__func__)
        self._queue(value)
        # A container is known by what it holds, so that an equal one needs no new capture.
        is_data = kind in (list, dict, set, np.ndarray)
        return {kind.__name__: -1 if is_data else self.guards.serial(value)}

    def _queue(self, value: object) -> None:
        if id(value) not in self._seen:
            self._seen[id(value)] = value
            self._waiting.append(value)

    def _counted(self, items: Any) -> Any:
        self._items += len(items)
        if self._items > 16 * MAX_ITEMS or len(items) > MAX_ITEMS:
            raise Uncapturable(f"it names a {type(items).__name__} that is too long to guard")
        return items

    def _note(self, holder: object, name: str | None, mark: object) -> None:
        self.marks.append((name, mark))
        if self.places is not None:
            self.places[id(holder), name] = holder, _encoded(mark)

    def _entries(self, holder: object, entries: Iterable[tuple[str, object]]) -> None:
        written = self.guards.written
        for name, value in entries:
            if not written or (id(holder), name) not in written:
                self._note(holder, name, value if type(value) in _ATOMS else self._shallow(value))

    def _attributes(self, holder: object) -> None:
        """This is most of a replay's time in Python, so the usual case takes few calls."""
        entries = getattr(holder, "__dict__", {}).copy()
        if isinstance(holder, _FOLLOWED):
            entries = {name: each for name, each in entries.items() if name not in _FOLLOWED_NAMES}
        if not _SIZED.isdisjoint(map(type, entries.values())) and not isinstance(holder, _WRAPPERS):
            for name in [name for name, each in entries.items() if _is_large(each)]:
                if (id(holder), name) not in self.guards.written:
                    self._large.append((holder, name, entries.pop(name)))
        if self.places is not None or self.guards.written:
            self._entries(holder, entries.items())
            return
        for name, each in entries.items():
            self.marks.append((name, each if type(each) in _ATOMS else self._shallow(each)))

    def _open(self, value: Any) -> None:
        if (id(value), None) in self.guards.written:
            return
        if isinstance(value, Module) and not _is_users(type(value).__module__):
            self._attributes(value)
        elif isinstance(value, Guards):
            self.marks.append(self._shallow((value.function, *value.found.values())))
        elif isinstance(value, types.FunctionType):
            self._open_function(value)
        elif isinstance(value, functools.partial):
            self.marks.append(self._shallow((value.func, value.args, value.keywords)))
        elif isinstance(value, type):
            self._open_class(value)
        elif isinstance(value, np.ndarray):
            self._note(value, None, _checksum(value))
        elif is_generator(value):
            self._note(value, None, hash(repr(_random_state(value))))
        elif isinstance(value, Iterator):
            self.unrepeatable = "it names an iterator, which a replay would not advance"
        else:
            self._open_object(value)

    def _open_function(self, function: types.FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        if _is_users(scope.get("__name__", "")):
            names = _names_in(code)
            self._functions.append(function)
            self._attributes(function)
            self._entries(scope, [(name, scope[name]) for name in names if name in scope])
            for namespace in map(scope.get, names):
                if isinstance(namespace, types.ModuleType) and _is_users(namespace.__name__):
                    found = vars(namespace)
                    self._entries(found, [(name, found[name]) for name in names if name in found])
        self.marks.append(self._shallow((function.__defaults__, function.__kwdefaults__)))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            # A variable that is not assigned yet has an empty cell.
            with contextlib.suppress(ValueError):
                self._entries(cell, [(name, cell.cell_contents)])

    def _open_class(self, namespace: type) -> None:
        if _is_users(namespace.__module__):
            members = [
                (name, _function_of(member))
                for name, member in vars(namespace).items()
                if not name.startswith(("__", "_abc_")) or name == "__call__"
            ]
            for name, member in members:
                self._method_names.setdefault(id(member), name)
            self._entries(namespace, members)
            self.marks.append(self._shallow(namespace.__bases__))

    def _open_object(self, value: Any) -> None:
        kind = type(value)
        if kind in (list, dict) and len(value) > _MANY_ITEMS and (digest := _digest(value)):
            self._note(value, None, digest)
        elif isinstance(value, dict):
            # Each key is a place, so that the others stay guarded when the call writes to one.
            keys = map(self._shallow, self._counted(value))
            names = [key if type(key) is str and key else repr(key) for key in keys]
            self._entries(value, [("", tuple(value)), *zip(names, value.values(), strict=True)])
        elif isinstance(value, list | set) or kind.__name__ == "deque":
            self._note(value, None, self._shallow(tuple(self._counted(value))))
        is_users = _is_users(kind.__module__)
        if is_users:
            self.marks.append(self._shallow(kind))
            slots = [name for name in getattr(kind, "__slots__", ()) if hasattr(value, name)]
            self._entries(value, [(name, getattr(value, name)) for name in slots])
        is_record = kind.__name__.endswith(("Namespace", "Config"))
        if is_users or is_record or isinstance(value, (Module, *_FOLLOWED, *_WRAPPERS)):
            self._attributes(value)

    def changes(self, later: Survey) -> dict[Place, object]:
        """Returns the places that differ in a later look, with their holders. Both are detailed."""
        before, after = self.places or {}, later.places or {}
        known = {holder for holder, _ in before}
        return {
            place: holder
            for place, (holder, mark) in after.items()
            if place[0] in known and before.get(place, (None, None))[1] != mark
        }


def _function_of(member: object) -> object:
    if isinstance(member, staticmethod | classmethod):
        return member.__func__
    return member.fget if isinstance(member, property) else member


def _is_large(value: Any) -> bool:
    kind = type(value)
    if kind is np.ndarray:
        return bool(value.size > _MANY_ITEMS or value.dtype.hasobject)
    return kind in _SIZED and len(value) > _MANY_ITEMS


def _encoded(marks: Any) -> bytes:
    try:
        # Later versions of this format depend on reference counts.
        return marshal.dumps(marks, 2)
    except ValueError:
        # An attribute's name may be a subclass of str.
        return ascii(marks).encode()


def _digest(container: Any) -> bytes | None:
    """Sums up a container of numbers and strings, many times faster than a walk would."""
    values = container.values() if isinstance(container, dict) else ()
    if {*map(type, container), *map(type, values)} <= _ATOMS:
        return hashlib.sha256(_encoded(container)).digest()
    return None


def _checksum(array: np.ndarray[Any, Any]) -> object:
    if array.nbytes > _MAX_ARRAY_BYTES or array.dtype.hasobject:
        raise Uncapturable("it names a NumPy array that is too large to guard, or holds objects")
    return array.shape, array.dtype.str, zlib.crc32(array.tobytes())


def _random_state(generator: Any) -> object:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.Random):
        return generator.getstate()
    return [np.asarray(part).tobytes() for part in generator.get_state()]


def is_generator(holder: object) -> bool:
    """Reports whether a place's holder is one of Python's or NumPy's random generators."""
    return isinstance(holder, np.random.Generator | np.random.RandomState | random.Random)


def global_random_state() -> object:
    """Changes with each draw from Python's and NumPy's own generators."""
    return random.getstate(), _random_state(np.random)
