"""The Tensor class. Its operators are in C, and the methods that are ops are generated."""

from __future__ import annotations

import json
import operator
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from . import _api, _asarray, _c, _dtypes
from ._device import CPU, Device, check_device
from ._errors import ArgumentTypeError, ArgumentValueError, Error, renamed, wrong_type
from ._generated.methods import Methods
from ._index import as_index
from ._inspection import API_VERSIONS
from ._mesh import Placement, ProcessMesh, described_mesh, described_placement
from ._nested import require_memory_for_lists

if TYPE_CHECKING:
    from ._types import Ints, Operand, TensorLike

_copy = _c.in_place_op("copy_")
_getitem = _c.op("getitem")
_setitem = _c.in_place_op("setitem")
_matrix_transpose = _c.op("matrix_transpose")
_permute_dims = _c.op("permute_dims")
_reshape = _c.op("reshape")


class HookHandle:
    """What ``register_hook`` returns. The hook stays on when this is dropped."""

    def __init__(self, handle: int) -> None:
        self._hook = _api.Handle(handle)

    def remove(self) -> None:
        """Takes the hook off its tensor."""
        _api.call("RemoveHook", self._hook._word)


class Tensor(Methods):
    """A dense or distributed array. Make one with ``mc.asarray`` or a creation function.

    Tensors are values: a write changes the tensor that it is made on and no other.
    """

    # NumPy's operators then leave ``ndarray + tensor`` to the tensor.
    __array_priority__ = 1000

    if not TYPE_CHECKING:

        def __new__(cls, *args: object, **kwargs: object) -> Self:
            raise ArgumentTypeError("Tensor: make one with mc.asarray or a creation function")

    @property
    def device(self) -> Device:
        """Where the tensor computes, which is always ``"cpu"``."""
        return CPU

    def to_device(self, device: Device, /, *, stream: None = None) -> Self:
        """Returns the tensor, which is on the only device already."""
        check_device("to_device", device)
        if stream is not None:
            raise wrong_type("to_device", "stream", "None", stream)
        return self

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

    def reshape(self, shape: Ints, *lengths: int) -> Tensor:
        """Returns the elements in a new shape, given as a tuple or as separate lengths."""
        return _reshape(self, (shape, *lengths) if lengths else shape)

    def __getitem__(self, key: Any) -> Tensor:
        return _getitem(self, key if type(key) is int else as_index("getitem", key))

    def __setitem__(self, key: Any, value: Any) -> None:
        if not isinstance(value, Tensor | int | float):
            value = _asarray.as_value("setitem", "value", value, self.dtype)
        _setitem(self, value, key if type(key) is int else as_index("setitem", key))

    def __len__(self) -> int:
        if not self.ndim:
            raise ArgumentTypeError("len: a 0-d tensor has no length")
        return self.shape[0]

    # Layout

    def is_dist(self) -> bool:
        """Returns whether the tensor is on a mesh."""
        return self._is_dist

    @property
    def process_mesh(self) -> ProcessMesh | None:
        """The tensor's mesh, or None if it is dense."""
        description = _api.call("TensorMesh", self._handle)
        return described_mesh(description) if description else None

    @property
    def placements(self) -> list[Placement] | None:
        """The placement on each mesh dim, or None if the tensor is dense."""
        pairs = json.loads(_api.call("TensorPlacements", self._handle))
        return pairs and [described_placement(*pair) for pair in pairs]

    def local_shards(self) -> dict[int, Tensor]:
        """Returns the piece on each of this process's ranks, dense and detached."""
        local = json.loads(_api.scoped("LocalShards", self._handle))
        return dict(zip(local["Ranks"], map(_c.adopt, local["Shards"]), strict=True))

    # Writing

    def copy_(self, src: Operand) -> Self:
        """Takes the values of src, broadcast and cast, and keeps its own layout."""
        _copy(self, src)
        return self

    def fill_(self, value: Operand) -> Self:
        """Sets every element to the value."""
        return self._fill("fill_", value)

    def zero_(self) -> Self:
        """Sets every element to zero."""
        return self._fill("zero_", 0)

    def _fill(self, op: str, value: Operand) -> Self:
        try:
            return self.copy_(value)
        except Error as error:
            raise renamed(error, op, src="value") from None

    # Reading

    def numpy(self) -> NDArray[Any]:
        """Returns the global value, read-only and without a copy where possible.

        NumPy has no bfloat16, so that arrives as float32.
        """
        readable = self.astype(_dtypes.float32) if self.dtype is _dtypes.bfloat16 else self
        return np.asarray(memoryview(readable))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        array = self.numpy()
        if copy is False and dtype is not None and array.dtype != dtype:
            raise ArgumentValueError(f"__array__: {self.dtype} needs a copy to become {dtype}")
        return array.astype(array.dtype if dtype is None else dtype, copy=bool(copy))

    def tolist(self) -> Any:
        """Returns the global value as nested lists."""
        require_memory_for_lists("tolist", self.shape)
        return self.numpy().tolist()

    def item(self) -> Any:
        """Returns the only element as a Python number."""
        return self._only_element("item")

    def _only_element(self, op: str) -> Any:
        if self.size != 1:
            raise ArgumentValueError(
                f"{op}: the tensor must have one element, got shape {self.shape}"
            )
        return self.numpy().item()

    def __bool__(self) -> bool:
        return bool(self._only_element("bool"))

    def __int__(self) -> int:
        return int(self._only_element("int"))

    def __float__(self) -> float:
        return float(self._only_element("float"))

    def __complex__(self) -> complex:
        return complex(self._only_element("complex"))

    def __index__(self) -> int:
        if self.ndim or self.dtype._numpy.kind not in "iu":
            raise ArgumentTypeError(
                f"index: the tensor must be a 0-d integer, got {self.dtype.name} {self.shape}"
            )
        return operator.index(self.item())

    def __format__(self, spec: str) -> str:
        if not _api.text("format", "spec", spec):
            return str(self)
        number = self._only_element("format")
        try:
            return format(number, spec)
        except (ValueError, OverflowError) as error:
            raise ArgumentValueError(f"format: spec does not suit {self.dtype}: {error}") from None

    def __repr__(self) -> str:
        layout = f", placements={self.placements}, mesh={self.process_mesh}" * self._is_dist
        grad = ", requires_grad=True" * self.requires_grad
        # Reading a distributed value would communicate.
        values = f"shape={self.shape}"
        if not self._is_dist or not self.ndim:
            values = np.array2string(self.numpy(), separator=", ", prefix="Tensor(")
        return f"Tensor({values}, dtype={self.dtype.name}{layout}{grad})"

    # Gradients

    @property
    def requires_grad(self) -> bool:
        """Whether backward reaches the tensor. It can be set on a leaf."""
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        _api.call("SetRequiresGrad", self._handle, _api.flag("requires_grad", "value", value))

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Sets ``requires_grad``, and returns the tensor."""
        self.requires_grad = requires_grad
        return self

    @property
    def is_leaf(self) -> bool:
        """Whether the tensor was not computed from one that requires a gradient."""
        return bool(_api.call("IsLeaf", self._handle))

    @property
    def grad(self) -> Tensor | None:
        """The gradient that backward has collected for a leaf. It is dense if the leaf is."""
        grad: Tensor | None = _c.adopt(_api.call("GetGrad", self._handle))
        return grad

    @grad.setter
    def grad(self, value: TensorLike | None) -> None:
        grad = _asarray.as_optional_tensor("grad", "value", value)
        _api.scoped("SetGrad", self._handle, 0 if grad is None else grad._handle)

    def backward(
        self,
        gradient: TensorLike | None = None,
        retain_graph: bool | None = False,
        create_graph: bool = False,
    ) -> None:
        """Adds the tensor's gradient to every leaf that it depends on.

        ``gradient`` is the seed, which a tensor with one element does not need.
        """
        seed = _asarray.as_optional_tensor("backward", "gradient", gradient)
        create = _api.flag("backward", "create_graph", create_graph)
        retain = retain_graph is not None and _api.flag("backward", "retain_graph", retain_graph)
        seed_handle = 0 if seed is None else seed._handle
        _api.scoped("Backward", self._handle, seed_handle, retain or create, create)

    def register_hook(self, hook: Callable[[Tensor], TensorLike | None]) -> HookHandle:
        """Has backward call hook with the gradient. A result other than None replaces it."""
        if not callable(hook):
            raise wrong_type("register_hook", "hook", "callable", hook)
        name = f"the result of {getattr(hook, '__name__', 'the hook')}"
        callback = _api.callback(
            lambda grads: [_asarray.as_optional_tensor("hook", name, hook(grads[0]))]
        )
        return HookHandle(_api.call("RegisterHook", self._handle, callback._word))
