"""Finds the entry points that take tensors."""

import functools
import importlib
import inspect
import re

import meshcast as mc
from ckit import prototypes
from meshcast import _go
from packagekit import module_names

# Whatever may hold a tensor counts, so that a loose annotation hides nothing.
_MAY_HOLD_TENSORS = re.compile(r"Tensor|Operand|Param|Module|Optimizer|Any|object|_empty")
_NOT_OPERATIONS = {"__class_getitem__", "__init_subclass__", "__new__", "__init__"}


def _home(value):
    return getattr(value, "__module__", None) or ""


def _ours(value):
    return _home(value).startswith("meshcast")


def _modules():
    yield "mc", mc
    for found in module_names():
        if "._" not in found:
            name = found.removeprefix("meshcast.").replace("nn.functional", "F")
            yield name, importlib.import_module(found)


def _takes_tensors(function):
    parameters = inspect.signature(function).parameters.values()
    annotations = [str(p.annotation) for p in parameters if p.name not in ("self", "cls")]
    # A loader's argument is a path, but what it returns takes tensors.
    return any(map(_MAY_HOLD_TENSORS.search, annotations)) or function is mc.load_op_library


def _members(cls):
    """Yields what the class defines or has from a private base."""
    for base in filter(_ours, cls.__mro__):
        if base is not cls and _is_exported(base):
            return
        for name, member in vars(base).items():
            if (
                re.fullmatch(r"[^_].*|__\w+__", name)
                and inspect.getattr_static(cls, name) is member
            ):
                yield name, getattr(member, "__func__", member)


def _is_exported(cls):
    return any(getattr(module, cls.__name__, None) is cls for _, module in _modules())


def _class_entries(cls):
    for name, member in _members(cls):
        if cls is mc.Tensor:
            is_operation = callable(member) or inspect.isdatadescriptor(member)
            if is_operation and name not in _NOT_OPERATIONS | {"__dict__", "__weakref__"}:
                yield name, member
        elif name in ("__init__", "__call__", "__setitem__") or not name.startswith("_"):
            function = member.fset if isinstance(member, property) else member
            if inspect.isfunction(function) and _takes_tensors(function):
                yield name, member


def python_entries():
    """Returns each public callable that takes tensors, by every name that it has."""
    entries = {}
    for prefix, module in _modules():
        listed = getattr(module, "__all__", ())
        for name, value in inspect.getmembers(module):
            # A package offers whatever it imports, and a module what it defines.
            own = hasattr(module, "__path__") or _home(value) == module.__name__
            exposed = name in listed or (own and _ours(value) and not name.startswith("_"))
            if exposed and inspect.isclass(value):
                entries |= {f"{name}.{member}": found for member, found in _class_entries(value)}
            elif exposed and callable(value) and _takes_tensors(value):
                entries[f"{prefix}.{name}"] = value
    return entries


def _holds_tensors(annotations, seen=()):
    """Looks into the records of the handle-level API too. An mc_value is an object there."""
    words = set(re.findall(r"\w+", str(annotations))) - set(seen)
    records = [getattr(_go, word) for word in words if hasattr(getattr(_go, word, 0), "_fields")]
    return bool(words & {"Tensor", "object"}) or any(
        _holds_tensors(list(record.__annotations__.values()), (*seen, *words)) for record in records
    )


@functools.cache
def c_entries():
    """Returns the functions of meshcast.h that may be given a tensor, or work on an optimizer's."""
    tensor = r"const mc_(value|handle) \*|mc_handle (?!\*|(scope|trace|mesh|hook|handle|op)\b)"
    generated, entries = prototypes(generated=True), {}
    for name, parameters in prototypes().items():
        if name in generated:
            taken = inspect.signature(getattr(_go, name.removeprefix("mc_"))).parameters
            counts = _holds_tensors([p.annotation for p in taken.values()]) or "optimizer" in taken
        else:
            counts = re.search(tensor, ", ".join(parameters))
        if counts:
            entries[name] = name
    return entries


def unaudited(covered):
    """Returns the entry points that none of the covered names reaches."""
    entries = python_entries() | c_entries()
    reached = {id(entries[name]) for name in covered if name in entries}
    return sorted(name for name, entry in entries.items() if id(entry) not in reached)
