"""Gives PyTorch's views, which see writes, to meshcast's tensors, which are values."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from .. import _go, _replay
from .._generated.main import arange, broadcast_to, reshape
from .._tensor import Tensor as Value
from .._tensor import tensor_op
from ..nn import Parameter
from ._context import staged
from ._host import cast, from_plain, plainly, to_plain, twin

_reshape = tensor_op("reshape")


class Form(NamedTuple):
    """What PyTorch knows of a tensor, apart from its offset."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Form:
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @classmethod
    def contiguous(cls, shape: tuple[int, ...], dtype: torch.dtype) -> Form:
        strides, step = [], 1
        for length in reversed(shape):
            strides.append(step)
            step *= max(length, 1)
        return cls(shape, tuple(reversed(strides)), dtype)

    def packed(self) -> Form:
        """Returns the form itself, unless it spans more or less storage than it has elements."""
        is_packed = self.extent() == math.prod(self.shape)
        return self if is_packed else Form.contiguous(self.shape, self.dtype)

    def empty(self, device: str = "cpu") -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)

    def extent(self) -> int:
        """Counts the elements of storage from the first to the last."""
        steps = zip(self.shape, self.strides, strict=True)
        return 0 if 0 in self.shape else 1 + sum((length - 1) * step for length, step in steps)


class _Held(Value):
    """A handle that a store writes to in place, and so shares with no other."""


# When the estimate in progress began, by the clock of a store's birth.
estimate_began = ContextVar("estimate_began", default=0)


class Store:
    """The value behind a tensor and all its views."""

    # A held store keeps its handle and its layout. A temporary takes whatever is written to it.
    is_held = False
    version = 0
    born = 0
    # The memory that data_ptr last showed.
    mirror: torch.Tensor | None = None
    # In a capture: whether an eager call would have had a plain tensor here, and who hears writes.
    is_plain = False
    on_write: Callable[[Store], None] | None = None

    def __init__(self, value: Value, form: Form) -> None:
        self.value = value if type(value) is Value else twin(value)
        self.form = form

    def hold(self, *, as_parameter: bool = False) -> Value:
        """Returns the handle that has the value from now on, for a plan, optimizer or program."""
        if as_parameter and not isinstance(self.value, Parameter):
            self.keep(Parameter._adopt(_go.parameter_new(self.value, False)))
        elif not self.is_held:
            self.keep(twin(self.value))
        return self.value

    def keep(self, handle: Value) -> None:
        """Takes a handle that something else may write to."""
        if type(handle) is Value:
            handle.__class__ = _Held
        self.value, self.is_held = handle, True

    def write(self, new: Value) -> None:
        """Replaces every element."""
        if not self.is_held:
            self._keep_through_a_dry_run()
            self.value = new if type(new) is Value else twin(new)
        elif self.value.device == "meta" != new.device:
            self.value = build_like(self.value, new)
        else:
            self.value.copy_(new)
        self.changed()

    def write_at(self, key: Any, new: Value) -> None:
        """Replaces the elements at an index, in place if nothing else reads the old ones."""
        if not self.is_held:
            self._keep_through_a_dry_run()
            self.value = twin(self.value)
        self.value[key] = new
        self.changed()

    def _keep_through_a_dry_run(self) -> None:
        if self.born < estimate_began.get():
            _replay.on_failure(functools.partial(self._take_back, self.value))

    def _take_back(self, old: Value) -> None:
        self.value, self.is_held = old, False
        self.changed()

    def changed(self) -> None:
        self.version += 1
        self.mirror = None
        if self.on_write is not None:
            self.on_write(self)

    def on_host(self) -> torch.Tensor:
        """Returns a plain copy, with the strides that PyTorch believes the elements to have."""
        plain = to_plain(self.value)
        with plainly():
            if plain.stride() == self.form.strides:
                return plain
            spread = torch.zeros(self.form.extent(), dtype=self.form.dtype, device="cpu")
            steps = self.form.strides
            first = tuple(slice(None if step else 1) for step in steps)
            whole = spread.as_strided(self.form.shape, steps)
            whole[first].copy_(plain[first])
            return whole


def build_like(meta: Value, new: Value) -> Value:
    """Gives a meta handle a value, in its own layout, and returns it."""
    _go.tensors_load([_go.NamedTensor("self", meta)], [], [_go.NamedTensor("self", new)], True)
    return meta


class View:
    """One step from a store, or from another view, to some of its elements."""

    __slots__ = ("_cached", "_version", "parent")

    def __init__(self, parent: View | None) -> None:
        self.parent = parent
        self._cached: Value
        self._version = -1

    def take(self, base: Value) -> Value:
        raise NotImplementedError

    def put(self, base: Callable[[], Value], new: Value) -> Value | None:
        """Returns the base with these elements replaced, or None if the step has no inverse."""
        return None

    def copied(self) -> View:
        """Returns the same steps, for another store."""
        made = last = copy.copy(self)
        while last.parent is not None:
            last._version, last.parent = -1, copy.copy(last.parent)
            last = last.parent
        last._version = -1
        return made

    def read(self, store: Store) -> Value:
        """Takes only the steps whose last result is stale. A held store may change unseen."""
        stale, view = [], self.parent
        if self._version == store.version and not store.is_held:
            return self._cached
        while view is not None and (store.is_held or view._version != store.version):
            stale.append(view)
            view = view.parent
        value = store.value if view is None else view._cached
        for view in (*reversed(stale), self):
            value = view.take(value)
            if not store.is_held:
                view._cached, view._version = value, store.version
        return value

    def write(self, store: Store, new: Value) -> None:
        """Carries new elements back to the store."""
        view: View | None = self
        value = new
        while view is not None:
            parent = view.parent
            if parent is None and isinstance(view, Index):
                store.write_at(view.key, value)
                return
            whole = view.put(lambda p=parent: store.value if p is None else p.read(store), value)  # type: ignore[misc]
            if whole is None:
                self._scatter(store, new)
                return
            view, value = parent, whole
        store.write(value)

    def _scatter(self, store: Store, new: Value) -> None:
        steps, view = [], self.parent
        while view is not None:
            steps.append(view)
            view = view.parent
        shape = store.form.shape
        places = reshape(arange(store.value.size), shape)
        for view in (*reversed(steps), self):
            places = view.take(places)
        flat = twin(reshape(store.value, (-1,)))
        flat[places] = broadcast_to(new, places.shape)
        store.write(reshape(flat, shape))


class Step(View):
    """A view that is one function, and may have another as its inverse."""

    __slots__ = ("_back", "take")

    def __init__(
        self,
        parent: View | None,
        take: Callable[[Value], Value],
        back: Callable[[Value], Value] | None = None,
    ) -> None:
        self.parent, self._version = parent, -1
        self.take, self._back = take, back  # type: ignore[method-assign,assignment]

    def put(self, base: Callable[[], Value], new: Value) -> Value | None:
        return None if self._back is None else self._back(new)


class Reshape(Step):
    """The elements of a view that has the old shape, in another."""

    __slots__ = ("old",)

    def __init__(self, parent: View | None, old: tuple[int, ...], new: tuple[int, ...]) -> None:
        super().__init__(parent, lambda v: _reshape(v, new), lambda v: _reshape(v, old))
        self.old = old


class Index(View):
    """The elements at an index."""

    __slots__ = ("key",)

    def __init__(self, parent: View | None, key: Any) -> None:
        self.parent, self._version, self.key = parent, -1, key

    def take(self, base: Value) -> Value:
        return base[self.key]

    def put(self, base: Callable[[], Value], new: Value) -> Value:
        whole = twin(base())
        whole[self.key] = new
        return whole


class Bits(View):
    """The store's memory as another dtype. Only PyTorch can read it so, on the host."""

    __slots__ = ("form", "offset", "root")

    def __init__(self, root: Form, form: Form, offset: int) -> None:
        super().__init__(None)
        self.root, self.form, self.offset = root, form, offset

    def on_host(self, base: Value) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns a plain copy of the whole, and this view of that."""
        whole = Store(base, self.root).on_host()
        return whole, placed_in(whole, self.form, self.offset)

    def take(self, base: Value) -> Value:
        _go.admit_fallback("view.dtype", "PyTorch")
        return from_plain(self.on_host(base)[1])

    def put(self, base: Callable[[], Value], new: Value) -> Value:
        _go.admit_fallback("view.dtype", "PyTorch")
        (whole, part), given = self.on_host(old := base()), to_plain(new)
        with plainly():
            part.copy_(given)
        return like(old, from_plain(whole))


def placed_in(whole: torch.Tensor, form: Form, offset: int) -> torch.Tensor:
    """Returns a plain tensor on the memory of another."""
    with plainly():
        empty = torch.empty(0, dtype=form.dtype, device="cpu")
        return empty.set_(whole.untyped_storage(), offset, form.shape, form.strides)


def like(old: Value, new: Value) -> Value:
    """Returns new elements, broadcast and cast, with the layout and the device of the old ones."""
    # A pipeline's rehearsal must make the calls that its micro-batches will.
    if old.device == "meta" and staged.get() is None:
        return broadcast_to(cast(new, old.dtype), old.shape)
    return twin(old).copy_(new)
