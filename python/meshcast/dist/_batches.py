"""Places batches on a mesh."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

from .. import _go
from .._errors import ArgumentValueError, wrong_type
from .._mesh import ProcessMesh
from .._nested import MAX_NESTED_ELEMENTS, expanded_size
from ._plan import Cut, dim_name


def _shard(cut: Callable[[Any], Any], batch: Any) -> Any:
    if expanded_size(batch, per_item=1) > MAX_NESTED_ELEMENTS:
        raise ArgumentValueError(
            f"shard_dataloader: a batch's lists must have at most {MAX_NESTED_ELEMENTS} items "
            "in all"
        )
    return _shard_each(cut, batch)


def _shard_each(cut: Callable[[Any], Any], batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return {key: _shard_each(cut, value) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        rebuild = getattr(batch, "_make", type(batch))
        return rebuild(_shard_each(cut, item) for item in batch)
    return cut(batch)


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
    """Returns the batches with cut applied to all that they hold."""
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise wrong_type("shard_dataloader", "batches", "iterable", batches)
    shard = functools.partial(_shard, cut)
    if isinstance(batches, Iterator):
        return map(shard, batches)
    return _ShardedBatches(batches, shard)
