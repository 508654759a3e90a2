"""The subclass of torch.Tensor whose elements are meshcast's."""

from __future__ import annotations

import copy
import itertools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol, Self

import numpy as np
import torch

from .. import _go, _replay
from .._errors import wrong_type
from .._mesh import Partial, Placement, ProcessMesh
from .._tensor import Tensor as Value
from ._context import capturing
from ._host import OURS, THEIRS, fits, from_plain, plainly, to_plain, twin
from ._storage import Bits, Form, Store, View, estimate_began, like, placed_in

now = itertools.count(1).__next__

_CPU = torch.device("cpu")
_make = torch.Tensor._make_wrapper_subclass
_DATA, _GRAD = vars(torch._C.TensorBase)["data"], vars(torch._C.TensorBase)["grad"]
_OWN = frozenset(
    {"_store", "_view", "_form", "_offset", "_companion", "_siblings", "_given_grad", "_earlier"}
)
unobserved = torch._C.DisableTorchFunction


class Reducer(Protocol):
    """Sums the gradients of a sharded optimizer's parameters."""

    def reduce_grads(self) -> None: ...


class Tensor(torch.Tensor):
    """A PyTorch tensor that runs on meshcast. To PyTorch it is whole, and on the CPU."""

    _store: Store
    _form: Form
    _view: View | None = None
    _offset = 0
    # For a parameter, what shares out its optimizer's work.
    _companion: Callable[[], Reducer | None] = staticmethod(lambda: None)
    # A weak reference to what lists the parameters whose gradients are summed with its own.
    _siblings: Callable[[], Callable[[], Iterable[Any]] | None] = staticmethod(lambda: None)
    # For a gradient that backward has just made, the one that it has yet to be added to.
    _earlier: Tensor
    # A plain tensor or a view that the user has made the gradient stays as they hold it.
    _given_grad: Callable[[], torch.Tensor | None] = staticmethod(lambda: None)

    # Models read these two often, and PyTorch's own would go through __torch_function__.
    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._form.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self._form.dtype

    @property
    def process_mesh(self) -> ProcessMesh | None:
        """The tensor's mesh, or None if it is dense."""
        return value_of(self).process_mesh

    @property
    def placements(self) -> list[Placement] | None:
        """The placement on each mesh dim, or None if the tensor is dense."""
        return value_of(self).placements

    @property
    def data(self) -> torch.Tensor:
        with unobserved():
            return _DATA.__get__(self)

    @data.setter
    def data(self, new: torch.Tensor) -> None:
        if not isinstance(new, torch.Tensor):
            raise wrong_type("data", "the new value", "a tensor", new)
        if (capture := capturing.get()) is not None:
            capture.refuse("the call assigns to a tensor's data")
        if new is self:
            return
        old = self._store
        if not isinstance(new, Tensor):
            value = from_plain(new)
            if value.shape == self._form.shape and value.device != "meta":
                value = like(value_of(self).astype(value.dtype), value)
            new = wrapped(value)
        become(self, new)
        if old.is_held and self._view is None:
            self._store.hold(as_parameter=isinstance(self, torch.nn.Parameter))

    @property
    def grad(self) -> torch.Tensor | None:
        if (capture := capturing.get()) is not None:
            capture.grads.note_read(self)
        if (grad := unplaced_grad(self)) is not None:
            _place_grad(self, grad)
        return grad_of(self)

    @grad.setter
    def grad(self, new: torch.Tensor | None) -> None:
        if (capture := capturing.get()) is not None:
            capture.grads.note_replaced(self)
        set_grad(self, new)
        self.__dict__.pop("_given_grad", None)
        if new is not None and (not isinstance(new, Tensor) or new._view is not None):
            self._given_grad = weakref.ref(new)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def tolist(self) -> Any:
        return plain_of(self).tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray[Any, Any]:
        """Returns the global value. It is read-only, since a write would not reach the tensor."""
        plain = plain_of(self)
        with plainly():
            array = plain.requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False
        return array

    def __dlpack__(self, **options: Any) -> Any:
        return value_of(self).__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return value_of(self).__dlpack_device__()

    def untyped_storage(self) -> torch.UntypedStorage:
        """Returns a copy on the host, which tied tensors share. safetensors saves through this."""
        store, now = self._store, self._store.on_host()
        with plainly():
            if store.mirror is None:
                store.mirror = now
            else:
                store.mirror.untyped_storage().copy_(now.untyped_storage())
            return store.mirror.untyped_storage()

    def data_ptr(self) -> int:
        return self.untyped_storage().data_ptr() + self._offset * self._form.dtype.itemsize

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if not self._form.shape else format(repr(self), spec)

    def __repr__(self, *, tensor_contents: object = None) -> str:
        shown = repr(value_of(self) if self._form.dtype in OURS else plain_of(self))
        with unobserved():
            node, is_tracked = self.grad_fn, self.requires_grad
        end = f", grad_fn=<{type(node).__name__}>" if node else ", requires_grad=True" * is_tracked
        return f"meshcast.torch.Tensor({shown[shown.index('(') + 1 : -1]}{end})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        if not self.is_leaf:
            raise RuntimeError("Only Tensors created explicitly by the user support deepcopy")
        store = self._store
        if id(store) not in memo:
            memo[id(store)] = wrapper(twin(store.value), store.form)._store
            if store.is_held:
                memo[id(store)].hold(as_parameter=isinstance(self, torch.nn.Parameter))
        view = self._view and self._view.copied()
        made = memo[id(self)] = view_wrapper(memo[id(store)], view, self._form, self._offset)
        made.__dict__.update(copy.deepcopy(users_attributes(self), memo))
        set_grad(made.requires_grad_(self.requires_grad), copy.deepcopy(grad_of(self), memo))
        return made

    def __copy__(self) -> Self:
        made = self.detach().requires_grad_(self.requires_grad)
        made.__dict__.update(users_attributes(self))
        return made

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A pickle has a plain tensor, so that what torch.save writes opens without meshcast."""
        plain, attributes = plain_of(self), users_attributes(self)
        with plainly():
            plain.requires_grad_(self.requires_grad)
            if attributes.pop("_is_param", False):
                plain = torch.nn.Parameter(plain, self.requires_grad)
            vars(plain).update(attributes)
            return plain.__reduce_ex__(protocol)


def _define_operator(name: str, function: Callable[..., Any], *, is_reflected: bool) -> None:
    """PyTorch's operators turn any TypeError into "unsupported operand", a ConversionError too."""
    theirs = getattr(torch.Tensor, name)

    def operate(self: Tensor, other: object) -> Any:
        if not isinstance(other, torch.Tensor):
            return theirs(self, other)
        return function(other, self) if is_reflected else function(self, other)

    setattr(Tensor, name, operate)


for _name, _function in {
    **{name: name for name in ("add", "sub", "mul", "matmul", "pow")},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    **{"truediv": "div", "floordiv": "floor_divide", "mod": "remainder"},
}.items():
    _define_operator(f"__{_name}__", getattr(torch, _function), is_reflected=False)
    _define_operator(f"__r{_name}__", getattr(torch, _function), is_reflected=True)
for _name in "eq", "ne", "lt", "le", "gt", "ge":
    _define_operator(f"__{_name}__", getattr(torch, _name), is_reflected=False)


def users_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if name not in _OWN}


def grad_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """Returns the gradient as backward left it."""
    with unobserved():
        return _GRAD.__get__(tensor)


def set_grad(tensor: torch.Tensor, grad: torch.Tensor | None) -> None:
    with unobserved():
        _GRAD.__set__(tensor, grad)


def unplaced_grad(leaf: Tensor) -> Tensor | None:
    """Returns the gradient, with a store of its own, if it is as backward's last op made it."""
    grad = grad_of(leaf)
    if grad is None or leaf._view is not None or grad is leaf._given_grad():
        return None
    if not isinstance(grad, Tensor):
        if not fits(grad) or grad.requires_grad:
            return None
        set_grad(leaf, grad := wrapper(read(grad), leaf._form._replace(dtype=grad.dtype)))
    elif grad._view is not None and grad._form.dtype in OURS:
        become(grad, wrapper(read(grad), grad._form))
    return None if grad._store.is_held or grad._view is not None else grad


def _place_grad(leaf: Tensor, grad: Tensor) -> None:
    if (companion := leaf._companion()) is not None:
        companion.reduce_grads()
    elif _is_pending(leaf, grad):
        siblings = leaf._siblings() or tuple
        # The leaf comes last, unless its model still has it.
        leaves = {id(each): each for each in (*siblings(), leaf) if type(each) is Tensor}
        _sum_grads(list(leaves.values()))
    elif leaf._store.is_held and grad._form.dtype is leaf._form.dtype:
        handle = leaf._store.value
        handle.grad = grad._store.value
        placed, handle.grad = handle.grad, None
        assert placed is not None
        grad._store.keep(twin(placed))


def _is_pending(leaf: Tensor, grad: Tensor) -> bool:
    placements = grad._store.value.placements or ()
    is_alike = leaf._store.is_held and grad._form.dtype is leaf._form.dtype
    return is_alike and any(isinstance(each, Partial) for each in placements)


def _sum_grads(leaves: list[Tensor]) -> None:
    found = ((leaf, unplaced_grad(leaf)) for leaf in leaves if leaf._companion() is None)
    pairs = [(leaf, grad) for leaf, grad in found if grad is not None and _is_pending(leaf, grad)]
    sums = _go.grads_sum([p._store.value for p, _ in pairs], [g._store.value for _, g in pairs])
    for (_, grad), total in zip(pairs, sums, strict=True):
        grad._store.keep(total)


def wrapper(value: Value, form: Form) -> Tensor:
    """Returns a tensor with a store of its own."""
    made: Tensor = _make(Tensor, form.shape, form.strides, 0, dtype=form.dtype, device=_CPU)
    made._store, made._form = Store(value, form), form
    made._store.born = now()
    return made


def wrapped(value: Value) -> Tensor:
    """Is wrapper for a contiguous tensor."""
    return wrapper(value, Form.contiguous(value.shape, THEIRS[value.dtype]))


def view_wrapper(store: Store, view: View | None, form: Form, offset: int) -> Tensor:
    made: Tensor = _make(Tensor, form.shape, form.strides, offset, dtype=form.dtype, device=_CPU)
    made._store, made._view, made._form, made._offset = store, view, form, offset
    return made


def become(tensor: Tensor, other: Tensor) -> None:
    """Has a tensor show another's elements, and keeps its identity and its place in the graph."""
    if tensor._store.born < estimate_began.get():
        old = view_wrapper(tensor._store, tensor._view, tensor._form, tensor._offset)
        _replay.on_failure(lambda: _show(tensor, old))
    _show(tensor, other)


def _show(tensor: Tensor, other: Tensor) -> None:
    if (tensor._form, tensor._offset) != (other._form, other._offset):
        with plainly(), torch.inference_mode(tensor.is_inference()):
            _DATA.__set__(tensor, view_wrapper(other._store, None, other._form, other._offset))
    tensor._store, tensor._view = other._store, other._view
    tensor._form, tensor._offset = other._form, other._offset


def value_of(tensor: torch.Tensor) -> Value:
    """Returns what a tensor holds now. A plain one is copied, and the casting layer places it."""
    if type(tensor) is not Tensor:
        return from_plain(tensor)
    view = tensor._view
    return tensor._store.value if view is None else view.read(tensor._store)


def read(tensor: torch.Tensor) -> Value:
    """Is value_of above the ops, where a capture has not yet put in its stand-ins."""
    capture = capturing.get()
    return value_of(tensor if capture is None else capture.stand_in(tensor))


def plain_of(tensor: Tensor) -> torch.Tensor:
    """Returns the global value as a plain tensor."""
    if isinstance(tensor._view, Bits):
        return placed_in(tensor._store.on_host(), tensor._form, tensor._offset)
    return to_plain(value_of(tensor))


def write(tensor: torch.Tensor, new: Value) -> None:
    """Replaces a tensor's elements with others of its shape and dtype."""
    if not isinstance(tensor, Tensor):
        write_plain(tensor, to_plain(new))
    elif tensor._view is None:
        tensor._store.write(new)
    else:
        tensor._view.write(tensor._store, new)


def write_plain(tensor: torch.Tensor, new: torch.Tensor) -> None:
    """PyTorch has counted the write already, so this is no part of the graph or the version."""
    with plainly():
        tensor.data.copy_(new)


def wrap_if_it_fits(plain: torch.Tensor, device: str = "cpu") -> torch.Tensor:
    """Returns a copy on meshcast, or for a kind that meshcast lacks, the tensor itself."""
    if not fits(plain) or not plain.is_cpu:
        return plain
    value, form = from_plain(plain), Form.of(plain)
    value = value if device == "cpu" else value.to_device(device)  # type: ignore[arg-type]
    return wrapper(value, form.packed())
