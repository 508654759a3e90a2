"""The key-value cache for decoding."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .. import _api, _go

if TYPE_CHECKING:
    from .._types import Tensor, TensorLike


class KVCache:
    """Holds the keys and values that one attention layer has seen.

    It is sharded by batch and head as they are, grows as needed and is written in place.
    Passed to a compiled function, its length is a run-time value. A copy grows apart from it.
    """

    def __init__(self) -> None:
        self._cache = _go.kv_cache_new()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_cache": _go.kv_cache_contents(self._cache)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _cache=_go.kv_cache_from_contents(state["_cache"]))

    def attend(
        self, query: TensorLike, key: TensorLike, value: TensorLike, scale: float | None = None
    ) -> Tensor:
        """Adds keys and values, and returns causal attention over all that the cache then holds.

        All three are (batch, heads, tokens, width). There is no gradient.
        """
        return _go.kv_cache_attend(self._cache, query, key, value, scale)

    def positions(self, count: int, limit: int | None = None) -> Tensor:
        """Returns the positions of the next count tokens, or IndexError if they pass the limit."""
        return _go.kv_cache_positions(self._cache, count, limit)

    @property
    def length(self) -> int:
        """The number of tokens held. A call that reads it cannot be compiled; use ``positions``."""
        return _go.kv_cache_length(self._cache)

    def truncate(self, length: int) -> None:
        """Forgets all but the first tokens."""
        _go.kv_cache_truncate(self._cache, _api.integer("truncate", "length", length))
