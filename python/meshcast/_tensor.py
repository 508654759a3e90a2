"""The Tensor class. Its operators are in C, and the methods that are ops are generated."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable, Iterator
from numbers import Integral
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn, Self, cast

import numpy as np

from . import _api, _c, _go_core, _pickle, _replay
from ._converting import as_value, converted
from ._errors import (
    ArgumentTypeError,
    ArgumentValueError,
    Error,
    MissingAttributeError,
    not_copied,
    renamed,
    wrong_type,
)
from ._foreign import Foreign, Size, explains_keywords
from ._generic import Ints, TensorLike
from ._index import as_index
from ._reading import Reading
from ._writing import Writing

# These are the C module's, with the class of the tensors that it makes.
tensor_op: Callable[[str], Callable[..., Tensor]] = _c.op
tuple_op: Callable[[str], Callable[..., tuple[Tensor, ...]]] = _c.tuple_op

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")

_expand_dims = tensor_op("expand_dims")
_getitem = tensor_op("getitem")
_matrix_transpose = tensor_op("matrix_transpose")
_permute_dims = tensor_op("permute_dims")
_reshape = tensor_op("reshape")


def _in_order(first: object, second: object) -> bool:
    are_integers = isinstance(first, Integral) and isinstance(second, Integral)
    return are_integers and first in (0, -2) and second in (1, -1)


def _refused(name: str, remedy: str) -> property:
    def refuse(self: object, *_: object) -> NoReturn:
        raise MissingAttributeError(f"{type(self).__name__} has no {name}: {remedy}")

    return property(refuse, refuse, doc=f"Raises AttributeError: {remedy}.")


class HookHandle:
    """What ``register_hook`` returns. The hook stays on when this is dropped."""

    def __init__(self, handle: _api.Handle) -> None:
        self._hook = handle

    def remove(self) -> None:
        """Takes the hook off its tensor."""
        _go_core.remove_hook(self._hook)

    def __copy__(self) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise not_copied(self, "deep-copied or pickled", "a tensor's copy has none of its hooks")


class Tensor(Reading["Tensor"], Writing["Tensor"], Foreign):
    """A dense or distributed array. Make one with ``mc.asarray`` or a creation function.

    Tensors are values: a write changes the tensor that it is made on and no other.
    """

    # NumPy's operators then leave ``ndarray + tensor`` to the tensor.
    __array_priority__ = 1000

    # Assigning to these, as in PyTorch or Paddle, would otherwise change nothing, in silence.
    data = _refused("data", "read it with detach(), and write it with copy_ under no_grad")
    stop_gradient = _refused("stop_gradient", "use requires_grad, which is its opposite")
    trainable = _refused("trainable", "use requires_grad")

    if not TYPE_CHECKING:
        size = Size()

        def __new__(cls, *args: object, **kwargs: object) -> Self:
            raise ArgumentTypeError("Tensor: make one with mc.asarray or a creation function")

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version is not None and api_version not in API_VERSIONS:
            raise ArgumentValueError(
                f"__array_namespace__: api_version must be in {API_VERSIONS}, got {api_version!r}"
            )
        return sys.modules[__package__]

    @property
    def T(self) -> Tensor:
        """The tensor with its axes reversed."""
        return _permute_dims(self, tuple(range(self.ndim))[::-1])

    @property
    def mT(self) -> Tensor:
        """The tensor with its last two axes exchanged."""
        return _matrix_transpose(self)

    def reshape(self, shape: Ints, *lengths: int, copy: bool | None = None) -> Tensor:
        """Returns the elements in a new shape, given as a tuple or as separate lengths."""
        return _reshape(self, (shape, *lengths) if lengths else shape, copy)

    def transpose(self, axes: Ints | None = None, /, *more: int) -> Tensor:
        """Returns the tensor with its axes in the given order, or reversed, as in NumPy.

        To exchange two axes, as PyTorch's ``transpose`` does, use ``swapaxes``.
        """
        # On a matrix PyTorch exchanges these two, and NumPy would leave them.
        if len(more) == 1 and (self.ndim > 2 or (self.ndim == 2 and _in_order(axes, more[0]))):
            raise ArgumentValueError(
                f"transpose: axes must be the new order of all {self.ndim} axes, as in NumPy, got "
                f"{(axes, *more)}; to exchange two use swapaxes, and to keep the order give a tuple"
            )
        try:
            return self.T if axes is None else _permute_dims(self, (axes, *more) if more else axes)
        except Error as error:
            raise renamed(error, "transpose") from None

    @explains_keywords
    def unsqueeze(self, axis: int) -> Tensor:
        """Returns the tensor with a new axis of length 1 at that position."""
        try:
            return _expand_dims(self, axis)
        except Error as error:
            raise renamed(error, "unsqueeze") from None

    def __getitem__(self, key: Any) -> Tensor:
        return _getitem(self, key if type(key) is int else as_index("getitem", key))

    def __iter__(self) -> Iterator[Tensor]:
        if not self.ndim:
            raise ArgumentTypeError("iter: a 0-d tensor has no rows")
        return (_getitem(self, i) for i in range(len(self)))

    def __contains__(self, value: Any) -> bool:
        if isinstance(value, list | tuple):
            value = as_value("contains", "value", value, None)
        equal = self == value
        return isinstance(equal, Tensor) and bool(equal.any())

    def __len__(self) -> int:
        if not self.ndim:
            raise ArgumentTypeError("len: a 0-d tensor has no length")
        return self.shape[0]

    def __repr__(self) -> str:
        parts = [f"dtype={self.dtype.name}"]
        here = cast("Tensor | None", _go_core.tensor_read_here(self))
        if here is None or not 0 < self.size <= np.get_printoptions()["threshold"]:
            parts.insert(0, f"shape={self.shape}")
        if here is not None:
            values = here.numpy()
            parts.insert(0, np.array2string(values, separator=", ", prefix="Tensor("))
        if self.device != "cpu":
            parts.append(f"device={self.device!r}")
        if self._is_dist:
            parts += [f"placements={self.placements}", f"mesh={self.process_mesh}"]
        return f"Tensor({', '.join(parts)}{', requires_grad=True' * self.requires_grad})"

    # Copies

    def __copy__(self) -> Tensor:
        twin = _pickle.as_leaf(type(self), self.detach().astype(self.dtype), self.requires_grad)
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = memo[id(self)] = self.__copy__()
        vars(twin).update(copy.deepcopy(vars(self), memo))
        if (grad := self.grad) is not None:
            twin.grad = grad
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        layout = (self.process_mesh, self.placements) if self._is_dist else None
        described = type(self), self.numpy(), self.dtype, layout, self.requires_grad
        if self.device != "cpu":
            return _pickle.restore_on, (self.device, *described), vars(self) or None
        return _pickle.restore, described, vars(self) or None

    # Gradients

    @property
    def requires_grad(self) -> bool:
        """Whether backward reaches the tensor. It can be set on a leaf."""
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        _go_core.set_requires_grad(self, _api.flag("requires_grad", "value", value))

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Sets ``requires_grad``, and returns the tensor."""
        self.requires_grad = requires_grad
        return self

    @property
    def is_leaf(self) -> bool:
        """Whether the tensor was not computed from one that requires a gradient."""
        return _go_core.tensor_is_leaf(self)

    @property
    def grad(self) -> Tensor | None:
        """The gradient that backward has collected for a leaf. It is dense if the leaf is."""
        return cast("Tensor | None", _go_core.get_grad(self))

    @grad.setter
    def grad(self, value: TensorLike[Tensor] | None) -> None:
        _go_core.set_grad(self, as_optional_tensor("grad", "value", value))

    def backward(
        self,
        gradient: TensorLike[Tensor] | None = None,
        retain_graph: bool | None = False,
        create_graph: bool = False,
    ) -> None:
        """Adds the tensor's gradient to every leaf that it depends on.

        ``gradient`` is the seed, which a tensor with one element does not need.
        """
        seed = as_optional_tensor("backward", "gradient", gradient)
        create = _api.flag("backward", "create_graph", create_graph)
        retain = retain_graph is not None and _api.flag("backward", "retain_graph", retain_graph)
        _go_core.backward(self, seed, _api.RETAIN_GRAPH * retain | _api.CREATE_GRAPH * create)

    def register_hook(self, hook: Callable[[Tensor], TensorLike[Tensor] | None]) -> HookHandle:
        """Has backward call hook with the gradient. A result other than None replaces it."""
        if not callable(hook):
            raise wrong_type("register_hook", "hook", "callable", hook)
        name = f"the result of {getattr(hook, '__name__', 'the hook')}"
        # A compiled step makes its own hooks anew at each capture, and must guard only the others.
        is_outside = _replay.watcher.get() is None

        def run(grads: tuple[Tensor, ...]) -> list[Tensor | None]:
            if is_outside:
                _replay.tell_watcher(guarded)
            return [as_optional_tensor("hook", name, hook(grads[0]))]

        guarded, callback = functools.partial(hook), _api.callback(run)
        return HookHandle(_go_core.register_hook(self, callback))


def as_tensor(op: str, name: str, value: object) -> Tensor:
    """Checks an argument that must be a tensor or a NumPy array."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, np.ndarray | np.generic):
        return cast(Tensor, converted(op, name, value))
    raise wrong_type(op, name, "a tensor", value)


def as_optional_tensor(op: str, name: str, value: object) -> Tensor | None:
    """Is as_tensor that keeps None."""
    return None if value is None else as_tensor(op, name, value)
