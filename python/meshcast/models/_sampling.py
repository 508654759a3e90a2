"""Chooses the next token from logits."""

from __future__ import annotations

import math

from .. import _api
from .._dtypes import float64
from .._errors import ArgumentValueError, wrong_type
from .._generated.main import argmax, cumulative_sum, log, rand, topk, where
from .._generated.main import min as smallest
from .._random import Generator
from .._tensor import Tensor
from ..nn import functional as F

_OP = "generate"


class Sampler:
    """Is greedy at temperature 0. Tokens that tie with the last one kept are kept too."""

    def __init__(
        self, temperature: float, top_k: int | None, top_p: float | None, generator: object
    ) -> None:
        self.temperature = _api.number(_OP, "temperature", temperature)
        self.top_k = None if top_k is None else _api.integer(_OP, "top_k", top_k)
        self.top_p = None if top_p is None else _api.number(_OP, "top_p", top_p)
        if not isinstance(generator, Generator | None):
            raise wrong_type(_OP, "generator", "a Generator", generator)
        self.generator = generator
        if not 0 <= self.temperature < math.inf:
            raise ArgumentValueError(f"{_OP}: temperature must be 0 or more, got {temperature}")
        if self.top_k is not None and self.top_k < 1:
            raise ArgumentValueError(f"{_OP}: top_k must be at least 1, got {top_k}")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise ArgumentValueError(f"{_OP}: top_p must be above 0 and at most 1, got {top_p}")
        if not self.temperature and (top_k, top_p) != (None, None):
            raise ArgumentValueError(f"{_OP}: top_k and top_p need a temperature above 0")

    def __call__(self, logits: Tensor) -> Tensor:
        """Returns an index into the last axis, which it keeps."""
        if not self.temperature:
            return argmax(logits, -1, keepdims=True)
        scores = logits.astype(float64)
        scores = (scores - scores.max(axis=-1, keepdims=True)) / self.temperature
        if self.top_k is not None or self.top_p is not None:
            scores = where(scores < self._least_kept(scores), -math.inf, scores)
        # The largest score plus Gumbel noise is a draw from the softmax.
        uniform = rand(scores.shape, dtype=float64, generator=self.generator)
        return argmax(scores - log(-log(uniform)), -1, keepdims=True)

    def _least_kept(self, scores: Tensor) -> Tensor:
        vocabulary = scores.shape[-1]
        best = topk(scores, min(self.top_k or vocabulary, vocabulary)).values
        if self.top_p is not None:
            shares = F.softmax(best)
            best = where(cumulative_sum(shares, axis=-1) - shares < self.top_p, best, math.inf)
        return smallest(best, axis=-1, keepdims=True)
