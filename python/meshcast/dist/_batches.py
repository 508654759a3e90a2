"""Walks batches, and places them on a mesh."""

from __future__ import annotations

import collections
import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

from .. import _go
from .._errors import ArgumentValueError, wrong_type
from .._mesh import ProcessMesh, dim_name
from .._nested import MAX_NESTED_ELEMENTS, expanded_size
from ._plan import Cut


def require_bounded(op: str, batch: object) -> None:
    """Refuses lists that stand in one another so often that no walk of them would end."""
    if expanded_size(batch, per_item=1) > MAX_NESTED_ELEMENTS:
        raise ArgumentValueError(
            f"{op}: a batch's lists must have at most {MAX_NESTED_ELEMENTS} items in all"
        )


def mapped(batch: Any, change: Callable[[Any], Any], *, as_dicts: bool = False) -> Any:
    """Changes each tensor or array, in lists, tuples and dicts too.

    A UserDict, such as a tokenizer gives, keeps its class unless as_dicts is set.
    """
    if hasattr(batch, "__dlpack__"):
        return change(batch)
    if isinstance(batch, Mapping):
        keeps_class = isinstance(batch, collections.UserDict) and not as_dicts
        made: Any = copy.copy(batch) if keeps_class else {}
        made.update({key: mapped(each, change, as_dicts=as_dicts) for key, each in batch.items()})
        return made
    if isinstance(batch, list | tuple):
        rebuild = getattr(batch, "_make", type(batch))
        return rebuild(mapped(each, change, as_dicts=as_dicts) for each in batch)
    return batch


def tensors_in(batch: Any) -> list[Any]:
    found: list[Any] = []
    mapped(batch, found.append)
    return found


def _shard(cut: Callable[[Any], Any], batch: Any) -> Any:
    require_bounded("shard_dataloader", batch)
    return mapped(batch, cut, as_dicts=True)


class _ShardedBatches:
    def __init__(self, batches: Any, shard: Callable[[Any], Any]) -> None:
        self._batches, self._shard = batches, shard

    def __iter__(self) -> Iterator[Any]:
        return map(self._shard, self._batches)

    def __len__(self) -> int:
        if not isinstance(self._batches, Sized):
            raise wrong_type("len", "the batches", "sized", self._batches)
        return len(self._batches)


def shard_dataloader(
    batches: Iterable[Any], mesh: ProcessMesh, mesh_dim: str | int
) -> Iterable[Any]:
    """Returns the batches with axis 0 of each tensor or array sharded along a mesh dim.

    A batch may nest them in tuples, lists and dicts. Every process must get the same batches.
    """
    name = dim_name("shard_dataloader", mesh, mesh_dim)
    return sharded_batches(batches, Cut(_go.shard_batch, mesh, name))


def sharded_batches(batches: Iterable[Any], cut: Callable[[Any], Any]) -> Iterable[Any]:
    """Returns the batches with cut applied to each tensor or array."""
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise wrong_type("shard_dataloader", "batches", "iterable", batches)
    shard = functools.partial(_shard, cut)
    if isinstance(batches, Iterator):
        return map(shard, batches)
    return _ShardedBatches(batches, shard)
