"""Sources of random tensors."""

from __future__ import annotations

from typing import Any, Self

from . import _api, _c, _go_core


def _seed_bits(op: str, seed: int) -> int:
    """Takes any seed of 64 bits, signed or not."""
    unsigned = isinstance(seed, int) and 2**63 <= seed < 2**64
    return _api.integer(op, "seed", seed - 2**64 if unsigned else seed) % 2**64


class Generator(_c.Token):
    """A source for ``generator=``. Values depend on the seed, never on layouts or threads."""

    __slots__ = ()

    def __init__(self, seed: int) -> None:
        self._take(_go_core.generator_new(_seed_bits("Generator", seed)))

    def manual_seed(self, seed: int) -> Self:
        """Restarts the generator from a seed."""
        _go_core.generator_seed(self, _seed_bits("manual_seed", seed))
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        seed, draws = _go_core.generator_position(self)
        return _restore, (type(self), seed, draws), getattr(self, "__dict__", None) or None


def _restore(kind: type[Generator], seed: int, draws: int) -> Generator:
    """Returns a pickled generator. Pickles name this function, so its arguments must not change."""
    generator = kind.__new__(kind)
    Generator.__init__(generator, seed)
    _go_core.generator_skip(generator, draws)
    return generator


def manual_seed(seed: int) -> None:
    """Restarts the generator that functions use when they are given none."""
    _go_core.manual_seed(_seed_bits("manual_seed", seed))
