"""Reads what a user's functions and classes name, for the guards of a compiled function."""

from __future__ import annotations

import dis
import functools
import importlib.util
import itertools
import os
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

_CONSTRUCTORS = frozenset({"__new__", "__init__", "__post_init__"})
_NOT_OPERATORS = _CONSTRUCTORS | {"__repr__", "__del__", "__getstate__", "__setstate__"}
_WAYS_TO_A_MODULE = frozenset(
    {"import_module", "__import__", "getmodule", "globals", "__globals__", "f_globals"}
)
_LIBRARIES = (
    os.path.dirname(__file__) + os.sep,
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
)


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> tuple[str, ...]:
    """Lists the globals, attributes and strings that code names, in the functions inside it too."""
    texts = [each for each in code.co_consts if isinstance(each, str) and each.isidentifier()]
    inner = [names_in(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    return tuple(dict.fromkeys(itertools.chain(code.co_names, texts, *inner)))


@functools.lru_cache(maxsize=4096)
def _bare_names_in(code: types.CodeType) -> frozenset[str]:
    """Is names_in without the attributes."""
    steps = dis.get_instructions(code)
    own = [each.argval for each in steps if "GLOBAL" in each.opname or "_NAME" in each.opname]
    texts = [each for each in code.co_consts if isinstance(each, str) and each.isidentifier()]
    inner = [_bare_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    return frozenset().union(own, texts, *inner)


def globals_in(code: types.CodeType, scope: dict[str, Any]) -> list[tuple[str, Any]]:
    """Lists the globals that code may read.

    ``output.loss`` does not read a global ``loss``. But ``x.scaled()`` may call a global
    ``scaled`` that the user has put on a library's class, where no guard looks.
    """
    bare = _bare_names_in(code)
    named = ((name, scope[name]) for name in names_in(code) if name in scope)
    return [(name, value) for name, value in named if name in bare or callable(value)]


def looks_up_modules(code: types.CodeType, read: list[tuple[str, Any]]) -> bool:
    """Reports whether code, with the globals that it reads, may get hold of its own module."""
    names, values = set(names_in(code)), [value for _, value in read]
    functions = types.FunctionType, types.BuiltinFunctionType
    names.update(each.__name__ for each in values if isinstance(each, functions))
    has_sys = "sys" in names or any(each is sys for each in values)
    has_table = ("modules" in names and has_sys) or any(each is sys.modules for each in values)
    return has_table or not _WAYS_TO_A_MODULE.isdisjoint(names)


@functools.lru_cache(maxsize=4096)
def imports_in(code: types.CodeType) -> tuple[str, ...]:
    """Lists the modules that code imports as it runs, a relative one with its dots."""
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    own = [
        "." * steps[i - 2].argval + step.argval
        for i, step in enumerate(steps)
        if step.opname == "IMPORT_NAME"
    ]
    inner = [imports_in(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    return tuple(itertools.chain(own, *inner))


def imported(name: str, scope: dict[str, Any]) -> types.ModuleType | None:
    """Returns the module that an import among some globals means, if it has been loaded."""
    try:
        return sys.modules.get(importlib.util.resolve_name(name, scope.get("__package__")))
    except ImportError:
        return None


@functools.lru_cache(maxsize=4096)
def is_users(module_name: str) -> bool:
    """Libraries are taken to stay as they are."""
    file = getattr(sys.modules.get(module_name), "__file__", None)
    if file is None:
        return module_name.partition(".")[0] not in sys.stdlib_module_names
    return not file.startswith(_LIBRARIES)


def function_of(member: object) -> object:
    """Returns the function behind a class's member, or else the member."""
    if isinstance(member, staticmethod | classmethod):
        return member.__func__
    return member.fget if isinstance(member, property) else member


def is_operator(name: str, member: object) -> bool:
    """Reports whether a class's member is a method that runs without being named."""
    return name.startswith("__") and name not in _NOT_OPERATORS and callable(member)


def _users_members(kind: type) -> Iterator[tuple[str, Any]]:
    for base in kind.__mro__:
        if is_users(base.__module__):
            yield from ((name, function_of(member)) for name, member in vars(base).items())


def constructors(kind: type) -> list[object]:
    """Lists the user's functions that a call of a class may run."""
    return [member for name, member in _users_members(kind) if name in _CONSTRUCTORS]


def named_by_operators(kind: type) -> set[str]:
    """Returns what the user's operators of a class name."""
    operators = [member for name, member in _users_members(kind) if is_operator(name, member)]
    codes = [each.__code__ for each in operators if isinstance(each, types.FunctionType)]
    return set().union(*map(names_in, codes))


def slots_of(kind: type) -> list[str]:
    """Lists the slots of a class and of its bases."""
    if not hasattr(kind, "__slots__"):
        return []
    members = (member for base in kind.__mro__ for member in vars(base).values())
    return [each.__name__ for each in members if type(each) is types.MemberDescriptorType]
