"""Modules that hold other modules, or parameters."""

from __future__ import annotations

from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import TYPE_CHECKING, Any, Self

from .. import _api
from .._errors import MissingKeyError, OutOfRangeError, wrong_type
from ._module import Module
from ._parameter import Parameter

if TYPE_CHECKING:
    from .._types import TensorLike


def _pick(holder: Module, items: list[Any], index: int | slice) -> Any:
    op = type(holder).__name__
    kind = "parameters" if isinstance(holder, ParameterList) else "modules"
    try:
        return items[index]
    except IndexError:
        raise OutOfRangeError(f"{op}: index {index} is outside {len(items)} {kind}") from None
    except (TypeError, ValueError):
        raise wrong_type(op, "index", "an integer or a slice of integers", index) from None


class _Container(Module):
    def _by_name(self) -> dict[str, Module]:
        return dict(self._members(Module))

    def _put(self, name: str, module: Module) -> None:
        if not isinstance(module, Module):
            raise wrong_type(type(self).__name__, "each member", "a Module", module)
        self.add_module(name, module)

    def __len__(self) -> int:
        return len(self._by_name())


class ModuleList(_Container):
    """Holds modules under the names 0, 1 and so on."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(() if modules is None else modules)

    def append(self, module: Module) -> Self:
        """Adds a module at the end."""
        return self.extend([module])

    def extend(self, modules: Iterable[Module]) -> Self:
        """Adds modules at the end."""
        try:
            modules = iter(modules)
        except TypeError:
            raise wrong_type(type(self).__name__, "modules", "iterable", modules) from None
        for index, module in enumerate(modules, len(self)):
            self._put(str(index), module)
        return self

    def __iter__(self) -> Iterator[Any]:
        return iter(self._by_name().values())

    def __getitem__(self, index: int | slice) -> Any:
        found = _pick(self, list(self), index)
        return self._of(found) if isinstance(index, slice) else found

    def __setitem__(self, index: int, module: Module) -> None:
        position = _api.integer(type(self).__name__, "index", index)
        self._put(_pick(self, list(self._by_name()), position), module)

    def __delitem__(self, index: int | slice) -> None:
        """Removes modules, and numbers the rest again."""
        names = list(members := self._by_name())
        _pick(self, names, index)
        del names[index]
        for name in members:
            delattr(self, name)
        self.extend(members[name] for name in names)

    def _of(self, modules: list[Module]) -> Module:
        return ModuleList(modules)


class Sequential(ModuleList):
    """Calls its modules in turn. One dict of them gives them names."""

    def __init__(self, *modules: Any) -> None:
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self._put(name, module)
        else:
            super().__init__(modules)

    def forward(self, input: Any) -> Any:
        """Passes each module's result to the next."""
        for module in self:
            input = module(input)
        return input

    def _of(self, modules: list[Module]) -> Module:
        return Sequential(*modules)


class ModuleDict(_Container):
    """Holds modules by name."""

    def __init__(self, modules: Mapping[str, Module] | None = None) -> None:
        if not isinstance(modules, Mapping | ModuleDict | None):
            raise wrong_type("ModuleDict", "modules", "a dict", modules)
        for name, module in (modules or {}).items():
            self._put(name, module)

    def __getitem__(self, name: str) -> Any:
        if _api.text("ModuleDict", "name", name) not in self._by_name():
            raise MissingKeyError(f"ModuleDict: there is no module {name!r}")
        return self._by_name()[name]

    def __setitem__(self, name: str, module: Module) -> None:
        self._put(name, module)

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name())

    def keys(self) -> KeysView[str]:
        """Returns the names."""
        return self._by_name().keys()

    def values(self) -> ValuesView[Module]:
        """Returns the modules."""
        return self._by_name().values()

    def items(self) -> ItemsView[str, Module]:
        """Returns the names with their modules."""
        return self._by_name().items()


class ParameterList(Module):
    """Holds parameters under the names 0, 1 and so on. A plain tensor becomes one."""

    def __init__(self, values: Iterable[TensorLike] | None = None) -> None:
        self.extend(() if values is None else values)

    def _put(self, index: int, value: TensorLike) -> None:
        self.register_parameter(
            str(index), value if isinstance(value, Parameter) else Parameter(value)
        )

    def append(self, value: TensorLike) -> Self:
        """Adds a parameter at the end."""
        return self.extend([value])

    def extend(self, values: Iterable[TensorLike]) -> Self:
        """Adds parameters at the end."""
        if not isinstance(values, Iterable) or hasattr(values, "shape"):
            raise wrong_type("ParameterList", "values", "an iterable of tensors", values)
        for index, value in enumerate(values, len(self)):
            self._put(index, value)
        return self

    def __len__(self) -> int:
        return len(self._members(Parameter))

    def __iter__(self) -> Iterator[Parameter]:
        return (parameter for _, parameter in self._members(Parameter))

    def __getitem__(self, index: int | slice) -> Any:
        found = _pick(self, list(self), index)
        return ParameterList(found) if isinstance(index, slice) else found

    def __setitem__(self, index: int, value: TensorLike) -> None:
        position = _api.integer("ParameterList", "index", index)
        self._put(_pick(self, list(range(len(self))), position), value)
