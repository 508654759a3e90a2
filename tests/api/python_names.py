"""The public Python names: each module's __all__, and the classes that those lead to."""

import ast
import functools
import importlib
import inspect
import re
from typing import Generic

import meshcast as mc
from meshcast._foreign import Foreign
from packagekit import module_names

# Only Python calls these, and its versions differ in which it adds to a class.
_MACHINERY = re.compile(
    r"__(annotate\w*|(release_)?buffer|replace|repr|post_init|(set|del)attr"
    r"|reduce(_ex)?|getnewargs|class_getitem|[gs]etstate)__"
)
# Users get their instances from functions.
_NOT_CONSTRUCTED = {"Compiled", "CustomOp", "DType", "FunctionCtx", "Placement", "Tensor"}


def _is_ours(value):
    return str(getattr(value, "__module__", "")).partition(".")[0] == "meshcast"


@functools.cache
def _modules():
    return [mc, *(importlib.import_module(m) for m in module_names() if not m.endswith("__"))]


def members(cls, exported):
    """Yields what the class defines or has from a base that is not exported."""
    is_constructed = cls in exported and cls.__name__ not in _NOT_CONSTRUCTED
    for base in cls.__mro__:
        if not _is_ours(base) or base is Foreign or (base is not cls and base in exported):
            continue
        if any(base in other.__mro__ for other in cls.__mro__[1:] if other in exported):
            continue
        for name, member in vars(base).items():
            function = getattr(member, "__func__", member)
            is_special = re.fullmatch(r"__\w+__", name) and inspect.isroutine(function)
            if name in ("__init__", "__new__"):
                is_special = is_constructed and inspect.isfunction(function)
            is_public = not name.startswith("_") or (is_special and not _MACHINERY.match(name))
            if is_public and inspect.getattr_static(cls, name) is member:
                yield name, function


def objects():
    """Returns everything public by its dotted name. A class that is only returned has no module."""
    modules = _modules()
    found = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in modules
        if "._" not in module.__name__
        for name in module.__all__
    }
    exported = {value for value in found.values() if inspect.isclass(value)}
    hidden = {
        name: value
        for module in modules
        for name, value in vars(module).items()
        if inspect.isclass(value) and _is_ours(value) and name == value.__name__
        if value not in exported and not value.__module__.startswith("meshcast._go")
    }
    queue = list(found.items())
    for name, value in queue:
        more = []
        if inspect.isclass(value):
            more = [(f"{name}.{member}", each) for member, each in members(value, exported)]
        elif inspect.isfunction(function := getattr(value, "fget", value)):
            words = re.findall(r"\w+", str(function.__annotations__.get("return")))
            more = [(word, hidden.pop(word)) for word in words if word in hidden]
        queue += more
    return dict(queue)


def _as_users_see(annotation):
    """The bases of Tensor pass it to aliases, in which a type checker shows it in place."""
    return re.sub(
        r"\b(TensorLike|Operand|\w+Result)\[Tensor]", r"\1", annotation.replace("_t.", "")
    )


def _signature(function):
    def spelled(annotation):
        if annotation is inspect.Signature.empty:
            return annotation
        text = getattr(annotation, "__forward_arg__", annotation)
        return _Source(_as_users_see(getattr(text, "__name__", str(text))))

    signature = inspect.signature(function)
    parameters = [
        p.replace(annotation=spelled(p.annotation)) for p in signature.parameters.values()
    ]
    text = signature.replace(
        parameters=parameters, return_annotation=spelled(signature.return_annotation)
    )
    return re.sub(r"<[^<>]*>", "...", str(text))


class _Source(str):
    __repr__ = str.__str__


def describe(value):
    if inspect.ismodule(value):
        return "module"
    if inspect.isclass(value):
        bases = [b.__name__ for b in value.__mro__[1:-1] if _is_promised_base(b)]
        return f"class({', '.join(bases)})"
    if inspect.isroutine(value):
        return f"def {_signature(value)}"
    if isinstance(value, property):
        result = _as_users_see(str(value.fget.__annotations__.get("return")))
        return f"{'attribute' if value.fset else 'read-only'} {result}"
    return "attribute" if inspect.isdatadescriptor(value) else f"value {type(value).__name__}"


def _is_promised_base(base):
    public = (module for module in _modules() if "._" not in module.__name__)
    if base is Generic:
        return False
    return not _is_ours(base) or any(base.__name__ in module.__all__ for module in public)


def names():
    return {name: describe(value) for name, value in objects().items()}


def _parsed(description):
    """Returns the positional parameters, the others by name, and the result."""
    function = ast.parse(f"def f{description.removeprefix('def ')}: ...").body[0]
    a = function.args

    def entry(kind, parameter, default):
        return kind, ast.unparse(parameter), default and ast.unparse(default)

    ordered = [("only", p) for p in a.posonlyargs] + [("either", p) for p in a.args]
    defaults = [None] * (len(ordered) - len(a.defaults)) + a.defaults
    positional = [entry(*p, default) for p, default in zip(ordered, defaults, strict=True)]
    named = {entry("keyword", *pair) for pair in zip(a.kwonlyargs, a.kw_defaults, strict=True)}
    named |= {(k, ast.unparse(p), "()") for k, p in (("*", a.vararg), ("**", a.kwarg)) if p}
    return positional, named, function.returns and ast.unparse(function.returns)


def _accepts(new, old):
    """A parameter may gain types, and a default if it had none."""
    (name, _, types), (old_name, _, old_types) = new[1].partition(": "), old[1].partition(": ")
    is_wider = set(old_types.split(" | ")) <= set(types.split(" | "))
    return (new[0], name) == (old[0], old_name) and is_wider and old[2] in (None, new[2])


def extends(was, now):
    """Returns whether a function only accepts more, such as optional parameters after its old."""
    if not (was.startswith("def ") and now.startswith("def ")):
        return False
    (old, old_named, old_result), (new, new_named, new_result) = _parsed(was), _parsed(now)
    if len(new) > len(old) and any(kind == "*" for kind, _, _ in old_named):
        return False
    kept = len(new) >= len(old) and all(map(_accepts, new, old))
    added = {p for p in new_named if not any(_accepts(p, was) for was in old_named)}
    kept = kept and len(new_named - added) == len(old_named) and old_result == new_result
    return kept and all(default for _, _, default in [*new[len(old) :], *added])
