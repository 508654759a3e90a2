"""The key-value cache for decoding."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .. import _api, _c

if TYPE_CHECKING:
    from .._types import Tensor, TensorLike


class KVCache:
    """Holds the keys and values that one attention layer has seen.

    It is sharded by batch and head as they are, grows as needed and is written in place.
    Passed to a compiled function, its length is a run-time value.
    """

    def __init__(self) -> None:
        self._cache = _api.Handle(_api.call("NewKVCache"))

    def attend(
        self, query: TensorLike, key: TensorLike, value: TensorLike, scale: float | None = None
    ) -> Tensor:
        """Adds keys and values, and returns causal attention over all that the cache then holds.

        All three are (batch, heads, tokens, width). There is no gradient.
        """
        return self._op("AttendToKVCache", query, key, value, scale)

    def positions(self, count: int, limit: int | None = None) -> Tensor:
        """Returns the positions of the next count tokens, or IndexError if they pass the limit."""
        return self._op("KVCachePositions", count, limit)

    def _op(self, name: str, *args: object) -> Tensor:
        result: Tensor = _c.adopt(_api.with_arguments(name, self._cache._word, packed=args))
        return result

    @property
    def length(self) -> int:
        """The number of tokens held. A call that reads it cannot be compiled; use ``positions``."""
        return int(_api.scoped("KVCacheLength", self._cache._word))

    def truncate(self, length: int) -> None:
        """Forgets all but the first tokens."""
        _api.scoped(
            "TruncateKVCache", self._cache._word, _api.integer("truncate", "length", length)
        )
