"""Compiled functions. Go captures and replays; this describes the Python values of a call."""

from __future__ import annotations

import contextlib
import enum
import functools
import json
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from . import _api, _c
from ._asarray import as_tensor
from ._errors import wrong_type
from ._scope import no_grad
from ._tensor import Tensor
from .nn import KVCache, Module
from .nn._module import watcher

_MAX_DEPTH = 16
_MAX_ITEMS = 1 << 16
# Values that their repr describes whole, and that cannot change.
_PLAIN = (type(None), bool, int, float, str, bytes, slice, np.generic, enum.Enum, _c.Token)

_Rebuild = Callable[[Iterator[Tensor]], Any]


class _Uncapturable(Exception):
    """A value cannot be told apart from others, or cannot be made again."""


class _Parts:
    """The tensors and caches inside nested values, and text that describes the rest."""

    def __init__(self, role: str) -> None:
        self.role = role
        self.tensors: list[Tensor] = []
        self.caches: list[KVCache] = []
        self.modules: list[Module] = []
        self.text: list[str] = []

    def take(self, value: Any, depth: int = 0) -> _Rebuild:
        """Returns what makes the value again around other tensors."""
        if depth > _MAX_DEPTH or len(self.text) > _MAX_ITEMS:
            raise _Uncapturable(f"{self.role} nests too deeply or is too long")
        kind = type(value)
        self.text.append(kind.__qualname__ if not isinstance(value, Tensor) else "tensor")
        if isinstance(value, Tensor) or (kind is np.ndarray and self.role == "an argument"):
            self.tensors.append(as_tensor("compile", self.role, value))
            return next
        if kind in (list, tuple) or (isinstance(value, tuple) and hasattr(kind, "_make")):
            items = self._take_all(value, depth)
            return lambda tensors: getattr(kind, "_make", kind)([each(tensors) for each in items])
        is_record = hasattr(kind, "__dataclass_fields__") and hasattr(value, "__dict__")
        if kind is dict or (is_record and not isinstance(value, dict)):
            entries = vars(value) if is_record else value
            keys, items = self._take_all(entries, depth), self._take_all(entries.values(), depth)
            return functools.partial(_rebuild_mapping, kind, list(zip(keys, items, strict=True)))
        if isinstance(value, _PLAIN):
            self.text.append(repr(value) if not isinstance(value, _c.Token) else _token(value))
        elif isinstance(value, KVCache) and self.role == "an argument":
            self.caches.append(value)
        elif isinstance(value, Module):
            self.modules.append(value)
            self.text.append(str(id(value)))
        else:
            raise _Uncapturable(f"{self.role} is a {kind.__name__}, which a replay cannot follow")
        return lambda _: value

    def _take_all(self, values: Any, depth: int) -> list[_Rebuild]:
        self.text.append(str(len(values)))
        return [self.take(value, depth + 1) for value in values]


def _token(value: _c.Token) -> str:
    """A generator's repr has an address, which a later one could have too."""
    return repr(value) if type(value).__repr__ is not object.__repr__ else str(value._word)


def _rebuild_mapping(
    kind: type, entries: list[tuple[_Rebuild, _Rebuild]], tensors: Iterator[Tensor]
) -> Any:
    keys = [key(tensors) for key, _ in entries]
    mapping = dict(zip(keys, [item(tensors) for _, item in entries], strict=True))
    if kind is dict:
        return mapping
    instance: object = object.__new__(kind)
    vars(instance).update(mapping)
    return instance


def _fingerprint(module: Module) -> list[int]:
    """Changes with the module's mode and hooks, and when a tensor or a child is replaced."""
    marks = [int(module.training), *map(id, module._pre_hooks), *map(id, module._post_hooks)]
    for value in vars(module).values():
        if isinstance(value, Tensor):
            marks.append(value._handle)
        elif isinstance(value, Module):
            marks.append(id(value))
    return marks


def _modules_named_by(value: Any, depth: int = 4) -> Iterator[Module]:
    """Finds the modules that a callable refers to, which it may use without calling them."""
    named: list[Any] = []
    if isinstance(value, Module):
        yield value
    elif isinstance(value, types.MethodType):
        named = [value.__self__, value.__func__]
    elif isinstance(value, functools.partial):
        named = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, types.FunctionType):
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        named += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        for cell in value.__closure__ or ():
            # A variable that is not assigned yet has an empty cell.
            with contextlib.suppress(ValueError):
                named.append(cell.cell_contents)
    for each in named if depth else ():
        yield from _modules_named_by(each, depth - 1)


class _Marks:
    """Describes the modules that a compiled function has used, once, when first asked."""

    def __init__(self, owner: Compiled) -> None:
        self.modules, self.known = owner._modules, ""

    def __str__(self) -> str:
        self.known = self.known or str([_fingerprint(m) for m in tuple(self.modules.values())])
        return self.known


class _Body:
    """One call, for Go to run if it has no program."""

    def __init__(
        self, owner: Compiled, arguments: _Parts, rebuild: _Rebuild, marks: _Marks
    ) -> None:
        self.owner, self.text, self.rebuild, self.marks = owner, arguments.text, rebuild, marks
        self.state = _api.Handle(_api.call("NewCallState", self.describe()))
        self.first_seen: dict[int, tuple[Module, list[int]]] = {}
        self.given = arguments.modules
        self.outer = watcher.get()
        self.result: _Rebuild | None = None
        self.refusal = ""

    def describe(self) -> str:
        return f"{self.text!a}{self.marks}"

    def watch(self, root: Module) -> None:
        if self.outer is not None:
            self.outer(root)
        if id(root) not in self.first_seen:
            for module in root.modules():
                self.first_seen.setdefault(id(module), (module, _fingerprint(module)))

    def __call__(self, tensors: tuple[Tensor, ...]) -> list[Tensor]:
        function = self.owner._function
        for module in (*self.given, *_modules_named_by(function)):
            self.watch(module)
        args, kwargs = self.rebuild(iter(tensors))
        token = watcher.set(self.watch)
        try:
            returned = function(*args, **kwargs)
        finally:
            watcher.reset(token)
        results = _Parts("the result")
        try:
            self.result = results.take(returned)
        except _Uncapturable as reason:
            self.result, self.refusal, results.tensors = lambda _: returned, str(reason), []
        for key, (module, before) in self.first_seen.items():
            self.owner._modules[key] = module
            self.owner._hooks.update(module._pre_hooks, module._post_hooks)
            if _fingerprint(module) != before:
                self.refusal = f"the call changes a {type(module).__name__} that it uses"
        # Results of one form share an entry, so there are few.
        label = "" if self.refusal else ascii(results.text)
        if label:
            self.owner._results[label] = self.result
        self.marks.known = ""
        _api.call("SetCallState", self.state._word, self.describe(), label)
        return results.tensors


class Compiled:
    """What ``mc.compile`` returns. Call it as you would call the function or the module."""

    def __init__(self, fn_or_module: Callable[..., Any]) -> None:
        if not callable(fn_or_module):
            raise wrong_type("compile", "fn_or_module", "callable", fn_or_module)
        self._function = fn_or_module
        self._programs = _api.Handle(_api.call("NewCompiled"))
        # The modules that captures have used, and how to make each form of result.
        self._modules: dict[int, Module] = {}
        self._results: dict[str, _Rebuild] = {}
        # Held so that no later hook gets the id of one that a program was captured with.
        self._hooks: set[object] = set()
        self._refusal = ""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(_Marks(self), *args, **kwargs)

    def _for_loop(self) -> Callable[..., Any]:
        """Returns a quicker callable, for a loop that changes no module between its calls."""
        return functools.partial(self._call, _Marks(self))

    def _call(self, marks: _Marks, /, *args: Any, **kwargs: Any) -> Any:
        arguments = _Parts("an argument")
        try:
            rebuild = arguments.take((args, kwargs))
        except _Uncapturable as reason:
            self._refusal = str(reason)
            if any(t.requires_grad for t in arguments.tensors):
                return self._function(*args, **kwargs)
            with no_grad():
                return self._function(*args, **kwargs)
        body = _Body(self, arguments, rebuild, marks)
        callback = _api.callback(body)
        handles = self._programs._word, callback._word, body.state._word
        caches = json.dumps([cache._cache._word for cache in arguments.caches])
        outcome = json.loads(
            _api.scoped("CallCompiled", *handles, _api.ids(arguments.tensors), caches)
        )
        tensors = [_c.adopt(handle) for handle in outcome["Results"]]
        self._refusal = body.refusal
        if body.result is not None:
            return body.result(iter(tensors))
        return self._results[outcome["Label"]](iter(tensors))

    def op_counts(self) -> dict[str, int]:
        """Returns how often each op runs in the last call's program, or nothing if it had none."""
        counts: dict[str, int] = json.loads(_api.call("CompiledOpCounts", self._programs._word))
        return {} if self._refusal else counts

    def explain(self) -> str:
        """Says what each pass did to the last call's program, or why that call ran eagerly."""
        if self._refusal:
            return f"ran eagerly, because {self._refusal}"
        return str(_api.call("ExplainCompiled", self._programs._word))


def compile(fn_or_module: Callable[..., Any]) -> Compiled:
    """Returns a callable for inference that replays the function's ops, optimised, in Go.

    It runs under ``no_grad``. A new shape, dtype, layout, plain argument or training mode
    captures again, and changed weights and buffers are seen. Other Python state is frozen
    at capture. A call that cannot be captured runs eagerly, and ``explain()`` says why.
    """
    return Compiled(fn_or_module)
