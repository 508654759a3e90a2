"""The Python state that a compiled function depends on: what its code names, and its modules."""

from __future__ import annotations

import array
import collections
import contextlib
import contextvars
import enum
import functools
import hashlib
import itertools
import marshal
import random
import sys
import threading
import types
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np

from . import _c, _code, _go
from ._custom_op import CustomOp
from ._tensor import Tensor
from .nn import KVCache, Module
from .optim import Optimizer
from .optim._schedule import Schedule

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
_FOLLOWED = (KVCache, Optimizer, Schedule)
_FOLLOWED_NAMES = frozenset(
    {"param_groups", "_parameters", "_stage", "_optimizer", "_cache", "_factor", "last_epoch"}
    | {"_warned_of", "_own", "_live_groups"}
)
_WRAPPERS = (collections.UserDict, collections.UserList, collections.ChainMap, threading.local)
# These give access to something else, which may change or be replaced.
_CONTENTS: dict[type, Callable[[Any], object]] = {
    bytearray: zlib.crc32,
    array.array: zlib.crc32,
    memoryview: lambda view: zlib.crc32(view.tobytes()),
    contextvars.ContextVar: lambda variable: variable.get(None),
    weakref.ref: lambda reference: reference(),
    weakref.WeakMethod: lambda reference: reference(),
    weakref.WeakKeyDictionary: dict,
    weakref.WeakValueDictionary: dict,
    types.MappingProxyType: dict,
    type({}.keys()): tuple,
    type({}.values()): tuple,
    type({}.items()): tuple,
    types.BuiltinMethodType: lambda method: method.__self__,
    types.MethodWrapperType: lambda method: method.__self__,
    type(functools.cache(int)): lambda cached: cached.__wrapped__,
    functools.partial: lambda partial: (partial.func, partial.args, partial.keywords),
    functools.partialmethod: lambda partial: (partial.func, partial.args, partial.keywords),
    functools.cached_property: lambda cached: cached.func,
    CustomOp: lambda op: (op._infer, op._backward),
}

# A place where state is kept: its holder's id, and a name or, for all of a container, None.
Place: TypeAlias = tuple[int, str | None]


class Uncapturable(Exception):
    """A value cannot be told apart from others, or cannot be made again."""


def describe_plain(value: object) -> str:
    """A generator's repr has an address, which a later one could have too."""
    if isinstance(value, _c.Token) and type(value).__repr__ is object.__repr__:
        return str(value._word)
    return repr(value)


class Guards:
    """What one compiled function has been seen to use."""

    survey_type: type[Survey] | None = None

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        # The modules, hooks and compiled functions' guards that it ran but does not name.
        self.found: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        # How each of those looked at first. Only a change counts, so finding one spoils no program.
        self._first_looks: dict[int, bytes] = {}
        self._lost = 0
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
        survey = (self.survey_type or Survey)(self, detailed)
        # A replay sends the options only after Go has checked its own guards.
        survey.marks.append([each._moments() for each in self.optimizers.values()])
        for root in (self.function, *given):
            survey.marks.append(survey.mark(root))
        if self.found or self._first_looks:
            self._survey_found(survey)
        survey.mark_large_attributes()
        survey.marks.append(self._lost)
        return survey

    def _survey_found(self, survey: Survey) -> None:
        found = {self.serial(each): each for each in self.found.values()}
        for serial, each in found.items():
            look = survey.look_at(each)
            if self._first_looks.setdefault(serial, look) != look:
                survey.marks.append((serial, look))
        for serial in self._first_looks.keys() - found.keys():
            # Another may have taken its place.
            self._first_looks.pop(serial, None)
            self._lost += 1


class Survey:
    """One look at the state. Its marks are equal to another's just if nothing has changed."""

    def __init__(self, guards: Guards, detailed: bool) -> None:
        self.guards = guards
        self.marks: list[object] = []
        # Only a capture needs to know which place has which mark.
        self.places: dict[Place, tuple[object, object]] | None = {} if detailed else None
        self.unrepeatable = ""
        self.tensors: list[Tensor] = []
        # Holding what was seen keeps its id from going to another object.
        self._seen: dict[int, object] = {}
        self._waiting: list[object] = []
        self._items = 0
        self._large: list[tuple[object, str, object]] = []
        self._functions: list[types.FunctionType] = []
        self._method_names: dict[int, str] = {}
        self._namespaces: list[types.ModuleType] = []
        self._done: set[Place] = set()
        self._instance_dicts: list[dict[str, object]] = []

    def text(self) -> str:
        """Code may read a tensor's dtype, say, without applying an op to it."""
        metadata = _go.tensors_metadata_digest(self.tensors) if self.tensors else 0
        return hashlib.sha256(_encoded((self.marks, metadata))).hexdigest()

    def holders_of_weights(self) -> list[object]:
        """Lists the tensors and modules. Once one of them is gone, no look is like this one."""
        return [*self.tensors, *(each for each in self._seen.values() if isinstance(each, Module))]

    def mark_large_attributes(self) -> None:
        """Surveys the tables that the function may read. A tokenizer's would slow every call."""
        while self._large or self._namespaces:
            named = self._named_by_running_code()
            read: list[tuple[object, str, object]] = []
            large, self._large = self._large, []
            for each in large:
                (read if self._may_be_read(*each[:2], named) else self._large).append(each)
            for scope in map(vars, self._namespaces):
                names = sorted(named.intersection(scope))
                places = [name for name in names if (id(scope), name) not in self._done]
                read += [(scope, name, scope[name]) for name in places]
            if not read:
                return
            for holder, name, value in read:
                self._done.add((id(holder), name))
                if (id(holder), name) not in self.guards.written:
                    self._note(holder, name, self.mark(value))

    def _may_be_read(self, holder: object, name: str, named: set[str]) -> bool:
        """Operators run unnamed, but not those of a data set that only lies beside a model."""
        if name in named or name not in _code.named_by_operators(type(holder)):
            return name in named
        dicts = self._instance_dicts
        ways = [way for each in dicts for way, value in each.items() if value is holder]
        return not ways or not named.isdisjoint(ways)

    def _named_by_running_code(self) -> set[str]:
        """A method can run if code that can run names it."""
        named, count = {"", "forward", "__call__"}, 0
        while count < len(named):
            count = len(named)
            for function in self._functions:
                if self._method_names.get(id(function), "") in named:
                    named.update(_code.names_in(function.__code__))
        return named

    def mark(self, root: object) -> object:
        """Surveys all that can be reached from a value, and returns the value's own mark."""
        own = self._shallow(root)
        while self._waiting:
            self._open(self._waiting.pop())
        return own

    def look_at(self, root: object) -> bytes:
        """Is mark, but sums up the new marks and leaves them out."""
        outer, self.marks = self.marks, []
        self.marks.append(self.mark(root))
        own, self.marks = self.marks, outer
        return hashlib.sha256(_encoded(own)).digest()

    def objects(self) -> list[Any]:
        return list(self._seen.values())

    def has_seen(self, value: object) -> bool:
        return id(value) in self._seen

    def _shallow(self, value: Any, depth: int = 0) -> object:
        kind = type(value)
        if kind in _ATOMS:
            return value
        if isinstance(value, Tensor):
            self.tensors.append(value)
            if value.__dict__:
                self._queue(value)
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
        if isinstance(value, type):
            # Code that has a class may call it.
            return self._class(value), tuple(map(self._shallow, _code.constructors(value)))
        self._queue(value)
        # A container is known by what it holds, so that an equal one needs no new capture.
        is_data = kind in (list, dict, set, np.ndarray)
        return {kind.__name__: -1 if is_data else self.guards.serial(value)}

    def _class(self, kind: type) -> int:
        self._queue(kind)
        return self.guards.serial(kind)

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
        self.marks += name, mark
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
        self._instance_dicts.append(entries)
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
            self.marks += name, each if type(each) in _ATOMS else self._shallow(each)

    def _open(self, value: Any) -> None:
        if (id(value), None) in self.guards.written:
            return
        if isinstance(value, Module | Tensor) and not _code.is_users(type(value).__module__):
            self._attributes(value)
        elif isinstance(value, Guards):
            self.marks.append(self._shallow((value.function, *value.found.values())))
        elif isinstance(value, types.FunctionType):
            self._open_function(value)
        elif type(value) in _CONTENTS:
            self._note(value, None, self._shallow(_CONTENTS[type(value)](value)))
        elif isinstance(value, functools.partial):
            self.marks.append(self._shallow(_CONTENTS[functools.partial](value)))
        elif isinstance(value, types.ModuleType):
            if _code.is_users(value.__name__):
                self._namespaces.append(value)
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
        if _code.is_users(scope.get("__name__", "")):
            read = _code.globals_in(code, scope)
            self._functions.append(function)
            self._attributes(function)
            self._entries(scope, read)
            self._note(function, "__code__", self.guards.serial(code))
            for name in _code.imports_in(code):
                self._queue(_code.imported(name, scope))
            if _code.looks_up_modules(code, read):
                self._queue(sys.modules.get(scope.get("__name__", "")))
        self.marks.append(self._shallow((function.__defaults__, function.__kwdefaults__)))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            # A variable that is not assigned yet has an empty cell.
            with contextlib.suppress(ValueError):
                if name != "__class__":
                    self._entries(cell, [(name, cell.cell_contents)])

    def _open_class(self, namespace: type) -> None:
        if _code.is_users(namespace.__module__):
            members = [
                (name, _code.function_of(member))
                for name, member in vars(namespace).items()
                if not name.startswith(("__", "_abc_")) or _code.is_operator(name, member)
            ]
            for name, member in members:
                self._method_names.setdefault(id(member), name)
            self._entries(namespace, members)
            self.marks.append(tuple(map(self._class, namespace.__bases__)))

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
        is_users = _code.is_users(kind.__module__)
        if is_users:
            self.marks.append(self._class(kind))
            slots = [name for name in _code.slots_of(kind) if hasattr(value, name)]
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
