"""Keeps the keys and values of a transformers DynamicCache in KVCaches, for compiled decoding.

In a capture, the model gets stand-ins that only transformers' own mask and attention functions
take. A model that does anything else with them raises, and then runs eagerly on its own cache.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from transformers import cache_utils, masking_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import meshcast as mc

from .._guards import Uncapturable
from .._tensor import Tensor as Value
from ._context import capturing
from ._host import OURS, from_plain
from ._tensor import Tensor, plain_of, read, value_of, wrapped

_KINDS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
_UNKNOWN = object()
_registries = threading.RLock()


class _Held:
    """What a layer has in the place of its tensors."""

    def __init__(self, pads: list[int]) -> None:
        self.cache, self.length = mc.nn.KVCache(), 0
        # How many of each row's first tokens are padding, or nothing if none are.
        self.pads = pads
        self.heads, self.dtype = 0, mc.float32
        self.call: Decoding | None = None
        # The first keys and values that the layer had, since a later mask may show them again.
        self.masked: list[Value] = []

    def tensors(self) -> list[Tensor]:
        """Returns the keys and the values. Padding that a program added is zeros."""
        found = []
        for i, stored in enumerate(self.cache.__getstate__()["_cache"][:2]):
            whole = stored[:, :: stored.shape[1] // self.heads].astype(self.dtype)
            if self.pads:
                rows = [whole[i : i + 1, :, : self.length - n] for i, n in enumerate(self.pads)]
                widths = [[(0, 0), (0, 0), (n, 0), (0, 0)] for n in self.pads]
                whole = mc.concat(list(map(mc.pad, rows, widths)))
            if self.masked:
                first = self.masked[i][:, :, : self.length]
                whole = mc.concat([first, whole[:, :, first.shape[2] :]], axis=2)
            found.append(wrapped(whole))
        return found


class _Pending(NamedTuple):
    """New keys or values, on their way to attention."""

    held: _Held
    value: Value


def _given_back(name: str) -> property:
    def get(layer: Any) -> Any:
        return getattr(_give_back(layer), name)

    return property(get, lambda layer, new: setattr(_give_back(layer), name, new))


class _Mapped:
    """The members of a layer that is mapped. Any use of its tensors makes it ordinary again."""

    _held: _Held
    keys, values = _given_back("keys"), _given_back("values")
    cumulative_length = _given_back("cumulative_length")

    def get_seq_length(self) -> Any:
        return self._held.length if self._held.call is None else self._held.call.length

    def get_mask_sizes(self, *args: Any) -> Any:
        return _give_back(self).get_mask_sizes(*args) if self._held.call is None else (_UNKNOWN, 0)

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._held.call is None:
            return _give_back(self).update(keys, values, *args, **kwargs)
        return _Pending(self._held, read(keys)), _Pending(self._held, read(values))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _give_back(self).__reduce_ex__(protocol)


def _mapped_kind(kind: type) -> type:
    """Python lets an object change only to a class with the same first base."""
    members = {k: v for k, v in vars(_Mapped).items() if k not in ("__dict__", "__weakref__")}
    return type(kind.__name__, (kind,), {**members, "_layer_type": None})


_MAPPED = {kind: _mapped_kind(kind) for kind in _KINDS}


def _give_back(layer: Any) -> Any:
    held: _Held = layer._held
    if held.call is not None:
        raise Uncapturable("the model reads its cache's tensors")
    tensors = held.tensors() if held.length else None
    layer.__class__, layer.is_initialized = type(layer).__bases__[0], False
    del layer._held
    layer.keys = layer.values = None
    if layer.is_sliding:
        layer.cumulative_length = 0
    if tensors is not None:
        layer.update(*tensors)
    return layer


def _take(layer: Any, pads: list[int]) -> _Held:
    """Moves a layer's tensors into a KVCache."""
    if "_held" in vars(layer):
        if layer._held.pads == pads:
            return layer._held
        _give_back(layer)
    if type(layer) not in _KINDS or getattr(layer, "record_past", False):
        raise Uncapturable(f"the cache has a {type(layer).__name__}")
    held, length = _Held(pads), layer.get_seq_length()
    if length:
        keys, values = value_of(layer.keys), value_of(layer.values)
        if keys.shape != values.shape or keys.shape[2] != length:
            raise Uncapturable(
                "the cache has dropped tokens, or its keys and values differ in shape"
            )
        mask = mc.arange(length) >= mc.asarray(pads)[:, None] if pads else None
        held.cache.attend(keys, keys, values, mask=mask, window=1)
        held.masked = [each[:, :, : max(pads)] for each in (keys, values) if pads]
        held.length, held.heads, held.dtype = length, keys.shape[1], keys.dtype
    del layer.keys, layer.values
    layer.__class__, layer._held = _MAPPED[type(layer)], held
    return held


class _Mask:
    """Stands for an attention mask, which is longer in each call."""

    ndim = 2

    def __init__(self, rows: int) -> None:
        self.shape = rows, _UNKNOWN

    def to(self, *_: object, **__: object) -> _Mask:
        return self

    def view(self, *shape: int) -> _Mask:
        if shape != (self.shape[0], -1):
            raise Uncapturable("the model reshapes its mask")
        return self


class _Causal(NamedTuple):
    """Stands for the mask that transformers would make."""

    window: int | None


def _same_function(a: Any, b: Any) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same_function, a, b))
    if not isinstance(a, types.FunctionType) or not isinstance(b, types.FunctionType):
        return type(a) is type(b) is int and a == b
    cells = [tuple(cell.cell_contents for cell in each.__closure__ or ()) for each in (a, b)]
    return a.__code__ is b.__code__ and _same_function(*cells)


class Decoding:
    """One compiled call's use of a cache."""

    def __init__(self, cache: Any, mask: torch.Tensor | None, layers: int) -> None:
        if type(cache) is not cache_utils.DynamicCache or cache.offloading:
            raise Uncapturable(f"the cache is a {type(cache).__name__}, and not a DynamicCache")
        past = cache.get_seq_length()
        self.cache, self.past, self.pads = cache, past, list[int]()
        self.new_mask: Value | None = None
        self.mask = None if mask is None else _Mask(len(mask))
        self.tokens = None if mask is None else mask.shape[1] - past
        if mask is not None:
            self._read_mask((plain_of(mask) if isinstance(mask, Tensor) else mask).numpy() != 0)
        while cache.layer_class_to_replicate is not None and len(cache.layers) < layers:
            cache.layers.append(cache.layer_class_to_replicate())
        earlier = [min(count, past) for count in self.pads] if past else []
        self.held = [_take(layer, earlier) for layer in cache.layers]
        if any(each.length != past for each in self.held):
            raise Uncapturable("the cache's layers differ in length")
        # What each layer is given: tokens, heads and dtype.
        self.added: dict[int, tuple[int, int, mc.DType]] = {}
        self.length: Tensor

    def _read_mask(self, real: Any) -> None:
        if (real[:, :-1] > real[:, 1:]).any():
            raise Uncapturable("the mask has padding after a token")
        if not real.all():
            self.pads = (~real).sum(1).tolist()
        if not real[:, self.past :].all():
            self.new_mask = mc.asarray(real[:, self.past :], device="cpu")

    def inputs(self) -> list[Value]:
        length = from_plain(torch.tensor(self.past))
        return [length] if self.new_mask is None else [length, self.new_mask]

    def describe(self) -> object:
        return len(self.held), self.mask and (self.mask.shape[0], self.tokens)

    def undo(self) -> None:
        for held in self.held:
            held.cache.truncate(held.length)

    def commit(self, added: dict[int, tuple[int, int, mc.DType]]) -> None:
        for place, (tokens, heads, dtype) in added.items():
            held = self.held[place]
            held.length, held.heads, held.dtype = self.past + tokens, heads, dtype
            held.pads, self.cache.layers[place].is_initialized = self.pads, True

    @contextlib.contextmanager
    def capturing(self, inputs: list[Value]) -> Iterator[None]:
        """Has transformers' functions for "sdpa" take the stand-ins in a block."""
        self.length, self.new_mask = wrapped(inputs[0]), [*inputs, None][1]
        registries = ALL_ATTENTION_FUNCTIONS, masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
        with _registries, contextlib.ExitStack() as stack:
            for registry, ours in zip(registries, (self._attend, self._make_mask), strict=True):
                theirs = registry["sdpa"]
                stack.callback(registry.__setitem__, "sdpa", theirs)
                registry["sdpa"] = functools.partial(ours, theirs)
            for held in self.held:
                held.call = self
                stack.callback(setattr, held, "call", None)
            yield

    def _make_mask(self, theirs: Any, *args: Any, **options: Any) -> Any:
        if options.get("kv_length") is not _UNKNOWN:
            return theirs(*args, **options)
        window, usual = options.get("local_size"), masking_utils.causal_mask_function
        usual = masking_utils.sliding_window_causal_mask_function(window) if window else usual
        if not _same_function(options["mask_function"], usual):
            raise Uncapturable("the model's mask is neither causal nor a sliding window")
        if options["attention_mask"] is not self.mask or self.tokens not in (
            None,
            options["q_length"],
        ):
            raise Uncapturable(
                "the mask is no argument whose name has 'mask', or has a wrong length"
            )
        return _Causal(window)

    def _attend(self, theirs: Any, module: Any, query: Any, *args: Any, **options: Any) -> Any:
        if capturing.get() is None or not isinstance(args[0], _Pending):
            return theirs(module, query, *args, **options)
        keys, values, mask = args[0], args[1], args[2] if args[2:] else options["attention_mask"]
        place = self.held.index(keys.held)
        is_causal = options.get("is_causal") is not False and getattr(module, "is_causal", True)
        has_more = any(options.get(name) is not None for name in ("softcap", "position_bias"))
        if not isinstance(mask, _Causal) or not is_causal or has_more or options.get("dropout"):
            raise Uncapturable("the model's attention is more than a KVCache does")
        if place in self.added or len(args) > 3:
            raise Uncapturable("the model attends twice to one layer of its cache")
        q, k, v = read(query), keys.value, values.value
        if torch.is_autocast_enabled("cpu"):
            q, k, v = (each.astype(OURS[torch.get_autocast_dtype("cpu")]) for each in (q, k, v))
        scale = options.get("scaling")
        mixed = keys.held.cache.attend(q, k, v, scale, self.new_mask, mask.window)
        self.added[place] = mixed.shape[2], keys.value.shape[1], keys.value.dtype
        return wrapped(mc.swapaxes(mixed, 1, 2)), None


def new_cache(model: Any) -> Any:
    return cache_utils.DynamicCache(config=model.config)
