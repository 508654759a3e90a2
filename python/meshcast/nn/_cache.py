"""The key-value cache for decoding."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .. import _api, _go

if TYPE_CHECKING:
    from .._dtypes import DType
    from .._types import Tensor, TensorLike


class KVCache:
    """Holds the keys and values that one attention layer has seen.

    It is sharded by batch and head as they are, grows as needed and is written in place.
    Passed to a compiled function, its length is a run-time value. A copy grows apart from it.

    With a ``window``, a query sees only that many tokens, its own included, and older ones are
    dropped. ``dtype`` is what they are stored in, such as bfloat16.
    """

    # The first tokens, as far as a model's generate knows them, and the revision of that model.
    _tokens: Any = None
    _revision = 0
    _truncations = 0

    def __init__(self, window: int | None = None, dtype: DType | None = None) -> None:
        self._cache = _go.kv_cache_new_with(window, dtype)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_cache": _go.kv_cache_contents(self._cache)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _cache=_go.kv_cache_from_contents(state["_cache"]))

    def attend(
        self,
        query: TensorLike,
        key: TensorLike,
        value: TensorLike,
        scale: float | None = None,
        mask: TensorLike | None = None,
        window: int | None = None,
    ) -> Tensor:
        """Adds keys and values, and returns causal attention over all that the cache then holds.

        All three are (batch, heads, tokens, width), and each key head may serve a group of query
        heads. ``mask`` is (batch, tokens), and false or 0 at padding. No query sees the padding,
        now or later, and its own results are zeros. With ``window``, these queries see only that
        many tokens, their own included. There is no gradient.
        """
        return _go.kv_cache_attend_masked(self._cache, query, key, value, scale, mask, window)

    def positions(
        self, count: int, limit: int | None = None, mask: TensorLike | None = None
    ) -> Tensor:
        """Returns the positions of the next count tokens, or IndexError if they pass the limit.

        With a mask, here or in an earlier ``attend``, they are (batch, count), and each row counts
        only its own real tokens.
        """
        return _go.kv_cache_positions_masked(self._cache, count, limit, mask)

    @property
    def length(self) -> int:
        """The number of tokens added, padding and dropped ones included.

        A call that reads it cannot be compiled; use ``positions``.
        """
        return _go.kv_cache_length(self._cache)

    def truncate(self, length: int) -> None:
        """Forgets all but the first tokens.

        Past its window, a cache can forget only the last call's tokens, or all.
        """
        _go.kv_cache_truncate(self._cache, _api.integer("truncate", "length", length))
        self._tokens = None if self._tokens is None else self._tokens[:, :length]
        self._truncations += 1
