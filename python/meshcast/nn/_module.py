"""The tree of modules."""

from __future__ import annotations

import copy
import textwrap
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self, SupportsIndex, TypeVar, cast, get_args

from .. import _api, _go
from .._asarray import as_stored
from .._device import Device, named_device
from .._dtypes import DType
from .._errors import (
    ArgumentTypeError,
    ArgumentValueError,
    MissingAttributeError,
    UndefinedError,
    wrong_type,
)
from .._foreign import warn_if_foreign_member
from .._replay import dry_run, watcher
from .._tensor import Tensor, as_optional_tensor
from ._parameter import Parameter

if TYPE_CHECKING:
    from .._types import TensorLike

_Member = TypeVar("_Member")


# The modules that have been given members or asked for them, by id.
# A parameter does not know which ones hold it.
_modules: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()


def models_with(given: Iterable[Tensor]) -> list[list[tuple[str, Parameter]]]:
    """Lists the parameters of each model that has any of these, a tied one under each name."""
    known = {id(each) for each in given}
    modules = [module for ref in _modules.valuerefs() if (module := ref()) is not None]
    children = {id(child) for module in modules for _, child in module._members(Module)}
    roots = (module for module in modules if id(module) not in children)
    models = (list(Module.named_parameters(root, remove_duplicate=False)) for root in roots)
    return [named for named in models if any(id(each) in known for _, each in named)]


class IncompatibleKeys(NamedTuple):
    """What ``load_state_dict`` returns."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class RemovableHandle:
    """What registering a module's hook returns. The hook stays on when this is dropped."""

    def __init__(self, hooks: dict[RemovableHandle, Any]) -> None:
        self._hooks = hooks

    def remove(self) -> None:
        """Takes the hook off its module."""
        self._hooks.pop(self, None)

    def __copy__(self) -> Self:
        return self


class _Reduced:
    """Has copy.copy treat a module as it would if that had no __copy__."""

    def __init__(self, module: Module) -> None:
        self.module = module

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        return self.module.__reduce_ex__(protocol)


def named_tensors(entries: Iterable[tuple[str, Tensor]]) -> list[_go.NamedTensor]:
    """Lists tensors with their names, for Go."""
    return [_go.NamedTensor(*entry) for entry in entries]


def note_models(models: Iterable[Sequence[tuple[str, Tensor]]]) -> None:
    """Tells Go how models name their parameters, by which stage 3 finds their blocks."""
    # The order decides between models that share parameters, so each process must have the same.
    for named in sorted(filter(None, models), key=lambda named: [name for name, _ in named]):
        _go.note_model(named_tensors(named))


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _distinct(entries: Iterable[tuple[str, _Member]], on: bool) -> Iterator[tuple[str, _Member]]:
    seen: dict[int, _Member] = {}
    for name, member in entries:
        if not on or id(member) not in seen:
            seen[id(member)] = member
            yield name, member


class Module:
    """The base of layers and models. Define ``forward``, and call the module.

    Attributes that are a ``Parameter`` or a ``Module`` are its parameters and children.
    """

    training: bool = True
    # While shard_layer runs, a plain tensor may be assigned to a parameter.
    _placing = False
    # Whether each buffer is in the state dict.
    _buffer_names: Mapping[str, bool] = {}
    _pre_hooks: Mapping[RemovableHandle, Callable[..., Any]] = {}
    _post_hooks: Mapping[RemovableHandle, Callable[..., Any]] = {}

    def _undefined(self, *args: Any, **kwargs: Any) -> Any:
        """Computes the module's result."""
        raise UndefinedError(f"{type(self).__name__} must define forward")

    forward: Callable[..., Any] = _undefined

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (watch := watcher.get()) is not None:
            watch(self)
        if (names := dry_run.get()) is not None and not names.begins(self):
            return names.call(self, args, kwargs)
        for hook in tuple(self._pre_hooks.values()):
            if (changed := hook(self, args)) is not None:
                args = changed if isinstance(changed, tuple) else (changed,)
        result = self.forward(*args, **kwargs)
        for hook in tuple(self._post_hooks.values()):
            if (changed := hook(self, args, result)) is not None:
                result = changed
        return result

    def __setattr__(self, name: str, value: Any) -> None:
        op = type(self).__name__
        is_parameter = isinstance(vars(self).get(name), Parameter) and not self._placing
        if is_parameter and not isinstance(value, Parameter | None):
            raise ArgumentTypeError(
                f"{op}: {name} is a parameter, so it cannot become a {type(value).__name__}; "
                "wrap a tensor in nn.Parameter"
            )
        if name in self._buffer_names:
            value = as_optional_tensor(op, name, value)
        elif not isinstance(value, Module | Tensor):
            warn_if_foreign_member(op, name, value)
        else:
            _modules[id(self)] = self
        super().__setattr__(name, value)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    # Members

    def _register(self, op: str, name: str, value: object, kind: type) -> None:
        if not _api.text(op, "name", name) or "." in name or hasattr(type(self), name):
            raise ArgumentValueError(f"{op}: name must be new and have no dot, got {name!r}")
        if value is not None and not isinstance(value, kind):
            raise wrong_type(op, name, f"a {kind.__name__} or None", value)
        setattr(self, name, value)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Sets an attribute that is a parameter."""
        self._register("register_parameter", name, param, Parameter)

    def add_module(self, name: str, module: Module | None) -> None:
        """Sets an attribute that is a child."""
        self._register("add_module", name, module, Module)

    def register_buffer(
        self, name: str, tensor: TensorLike | None, persistent: bool = True
    ) -> None:
        """Sets an attribute that is not trained but, if persistent, is in the state dict."""
        op = "register_buffer"
        kept = _api.flag(op, "persistent", persistent)
        self._register(op, name, as_optional_tensor(op, "tensor", tensor), Tensor)
        self._buffer_names = {**self._buffer_names, name: kept}

    def _members(self, kind: type[_Member]) -> list[tuple[str, _Member]]:
        return [(name, value) for name, value in vars(self).items() if isinstance(value, kind)]

    def _own_buffers(self) -> list[tuple[str, Tensor]]:
        return [entry for entry in self._members(Tensor) if entry[0] in self._buffer_names]

    def _walk(self, prefix: str, above: tuple[Module, ...]) -> Iterator[tuple[str, Module]]:
        if not above:
            # A copy was given no attribute.
            _modules[id(self)] = self
        yield prefix, self
        path = (*above, self)
        for name, child in self._members(Module):
            if not any(child is ancestor for ancestor in path):
                yield from child._walk(_join(prefix, name), path)

    def _collect(
        self, own: Callable[[Module], list[tuple[str, _Member]]], prefix: str, recurse: bool
    ) -> Iterator[tuple[str, _Member]]:
        for path, module in self._walk(prefix, ()) if recurse else [(prefix, self)]:
            yield from ((_join(path, name), member) for name, member in own(module))

    def named_modules(
        self, *, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        """Yields this module and all below it, with their dotted names."""
        return _distinct(self._walk(prefix, ()), remove_duplicate)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """Yields the modules directly below this one, with their names."""
        return _distinct(self._members(Module), True)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """Yields the parameters with their dotted names, and a tied one under its first."""
        found = self._collect(lambda module: module._members(Parameter), prefix, recurse)
        return _distinct(found, remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """Yields the buffers with their dotted names."""
        return _distinct(self._collect(Module._own_buffers, prefix, recurse), remove_duplicate)

    def modules(self) -> Iterator[Module]:
        """Yields this module and all below it."""
        return (module for _, module in self.named_modules())

    def children(self) -> Iterator[Module]:
        """Yields the modules directly below this one."""
        return (module for _, module in self.named_children())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """Yields each parameter once."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """Yields each buffer once."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def get_submodule(self, target: str) -> Module:
        """Returns the module with a dotted name."""
        _api.text("get_submodule", "target", target)
        for name, module in self._walk("", ()):
            if name == target:
                return module
        raise MissingAttributeError(
            f"get_submodule: {type(self).__name__} has no module {target!r}"
        )

    # State

    def _all_tensors(self) -> list[tuple[str, Tensor]]:
        """Includes those kept as plain attributes, which would be of no use on meta either."""
        return list(self._collect(lambda module: module._members(Tensor), "", True))

    def _own_blocks(self) -> list[tuple[str, Tensor]]:
        """Lists the blocks of each attribute that is a quantised weight."""
        return []

    def _cast_blocks(self, dtype: DType) -> None:
        """Has those stand for weights of another dtype."""

    def _own_weights(self) -> list[tuple[str, Tensor]]:
        return [*self._own_blocks(), *self._members(Parameter)]

    def _own_state(self, dequantized: dict[int, Tensor]) -> list[tuple[str, Tensor]]:
        for name, blocks in self._own_blocks():
            dequantized[id(blocks)] = dequantized.get(id(blocks), getattr(self, name))
        buffers = [entry for entry in self._own_buffers() if self._buffer_names[entry[0]]]
        return [(name, dequantized.get(id(t), t)) for name, t in self._own_weights()] + buffers

    def _quantized(self) -> list[tuple[str, tuple[Module, Tensor]]]:
        return list(self._collect(lambda m: [(k, (m, t)) for k, t in m._own_blocks()], "", True))

    def _state_to_fill(self) -> dict[str, Tensor]:
        """Is ``state_dict``, with a stand-in that can be written for each quantised weight."""
        state, stand_ins = self.state_dict(), dict[int, Tensor]()
        for name, (_, blocks) in self._quantized():
            if name in state:
                state[name] = stand_ins.setdefault(
                    id(blocks), _go.parameter_new(state[name], False)
                )
        return state

    def state_dict(self, *, prefix: str = "") -> dict[str, Tensor]:
        """Returns the live parameters and persistent buffers, a tied one under each name.

        Deepcopy it for a snapshot. A quantised weight gives its values, which are not live.
        """
        _api.text("state_dict", "prefix", prefix)
        dequantized: dict[int, Tensor] = {}
        found = self._collect(lambda module: module._own_state(dequantized), "", True)
        return {prefix + name: tensor for name, tensor in found}

    def load_state_dict(
        self, state_dict: Mapping[str, TensorLike], strict: bool = True
    ) -> IncompatibleKeys:
        """Takes values of any layout or library, and keeps its own layouts, dtypes and ties.

        With ``strict``, the keys must match. A failed load changes nothing.
        A tied tensor takes the value of its last name, with a warning if the others differ.
        A module on ``meta`` is built by it, with whatever tensors the dict lacks.
        """
        op = "load_state_dict"
        if not isinstance(state_dict, Mapping):
            raise wrong_type(op, "state_dict", "a dict", state_dict)
        sources = [
            (_api.text(op, "each key", name), as_stored(op, name, value))
            for name, value in state_dict.items()
        ]
        targets, buffers = self._state_to_fill(), self._all_tensors()
        lists = named_tensors(targets.items()), named_tensors(buffers), named_tensors(sources)
        names = _go.tensors_load(*lists, _api.flag(op, "strict", strict))
        given = {name for name, _ in sources} & targets.keys()
        for name, (layer, blocks) in self._quantized():
            if name in given:
                loaded = [("", _go.quantize(targets[name], layer._coding.kind))]
                _go.tensors_load(named_tensors([("", blocks)]), [], named_tensors(loaded), True)
        return IncompatibleKeys(list(names.missing), list(names.unexpected))

    # Changes to the whole tree

    def train(self, mode: bool = True) -> Self:
        """Turns dropout and the like on, or with False, off."""
        self.training = _api.flag("train", "mode", mode)
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """Is ``train(False)``."""
        return self.train(False)

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Calls fn on each module, children first."""
        if not callable(fn):
            raise wrong_type("apply", "fn", "callable", fn)
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def to(self, dtype: DType | Device | None = None, *, device: Device | None = None) -> Self:
        """Casts the floating-point parameters and buffers, or moves all to a device, in place.

        As in PyTorch, the name of a device may stand first.
        """
        if isinstance(dtype, str) and device is None and dtype in get_args(Device):
            dtype, device = None, dtype
        if not isinstance(dtype, DType) and (dtype is not None or device is None):
            raise wrong_type("to", "dtype", "a dtype", dtype)
        tensors = [*self.parameters(), *self.buffers()]
        if device is not None:
            _go.tensors_move(tensors, named_device("to", device))
        if dtype is not None:
            _go.tensors_cast(tensors, dtype)
            for module in self.modules():
                module._cast_blocks(dtype)
        return self

    def materialize(self, device: Device | None = None) -> Self:
        """Builds each parameter and buffer that is on ``meta``, in place and in its present layout.

        They get the values that building on the CPU from the same seed gives, and a process makes
        only its own shards. None means the default device, or ``"cpu"`` if that is ``"meta"``.
        """
        op = "materialize"
        if device is not None and named_device(op, device) == "meta":
            raise ArgumentValueError(f"{op}: device must be one that holds values, got 'meta'")
        tensors = self._all_tensors()
        _go.tensors_materialize(named_tensors(tensors), device or "meta")
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Thaws the parameters, or with False, freezes them."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forgets the parameters' gradients, or makes them zero."""
        for parameter in self.parameters():
            if set_to_none:
                parameter.grad = None
            elif (grad := parameter.grad) is not None:
                grad.zero_()

    # Hooks

    def _add_hook(self, op: str, attribute: str, hook: Callable[..., Any]) -> RemovableHandle:
        if not callable(hook):
            raise wrong_type(op, "hook", "callable", hook)
        hooks = vars(self).setdefault(attribute, {})
        hooks[handle := RemovableHandle(hooks)] = hook
        return handle

    def register_forward_pre_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Has each call start with ``hook(module, args)``, whose result may replace args."""
        return self._add_hook("register_forward_pre_hook", "_pre_hooks", hook)

    def register_forward_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Has each call end with ``hook(module, args, result)``, which may replace the result."""
        return self._add_hook("register_forward_hook", "_post_hooks", hook)

    def __copy__(self) -> Self:
        """Shares the parameters and the children, but not the lists of hooks."""
        twin: Any = copy.copy(_Reduced(self))
        for name in vars(twin).keys() & {"_pre_hooks", "_post_hooks"}:
            vars(twin)[name] = dict(vars(twin)[name])
        return cast(Self, twin)

    def __setstate__(self, state: Any) -> None:
        """Is what Python would do, and lets an optimizer that is copied next find its model."""
        attributes, slots = state if isinstance(state, tuple) else (state, None)
        vars(self).update(attributes or {})
        for name, value in (slots or {}).items():
            setattr(self, name, value)
        _modules[id(self)] = self

    def extra_repr(self) -> str:
        """Returns the settings that ``repr`` shows."""
        return ""

    def __repr__(self) -> str:
        children = "".join(f"({name}): {child!r}\n" for name, child in self._members(Module))
        body = f"\n{textwrap.indent(children, '  ')}" if children else ""
        return f"{type(self).__name__}({self.extra_repr()}{body})"
