"""Draws have the right distribution, and do not depend on the layout or the device."""

import collections
import itertools

import numpy as np
import pytest

import meshcast as mc
from pykit import S0, S1, XLA, on_line, refused

SHARES, COUNT = np.array([0.5, 0.0, 0.3, 0.2], np.float32), 20_000


def assert_frequencies(draws, want):
    seen = collections.Counter(draws)
    assert seen.keys() == {key for key, share in want.items() if share}
    for key, count in seen.items():
        assert abs(count - len(draws) * want[key]) < 4.5 * (len(draws) * want[key]) ** 0.5


def test_multinomial():
    mc.manual_seed(0)
    draws = mc.multinomial(SHARES * 7, COUNT, replacement=True).tolist()
    assert_frequencies(draws, dict(enumerate(SHARES)))
    pairs = mc.multinomial(np.tile(SHARES, (COUNT, 1)), 2).tolist()
    want = {
        (a, b): SHARES[a] * SHARES[b] / (1 - SHARES[a])
        for a, b in itertools.permutations(range(4), 2)
    }
    assert_frequencies([*map(tuple, pairs)], want)


def test_bernoulli_and_randperm():
    mc.manual_seed(0)
    flips = mc.bernoulli(np.tile(np.float32([0, 0.25, 1]), (COUNT, 1))).tolist()
    assert_frequencies([*map(tuple, flips)], {(0, 0, 1): 0.75, (0, 1, 1): 0.25})
    orders = [tuple(mc.randperm(3).tolist()) for _ in range(3000)]
    assert_frequencies(orders, dict.fromkeys(itertools.permutations(range(3)), 1 / 6))


@pytest.mark.parametrize(
    "draw",
    [
        mc.bernoulli,
        mc.rand_like,
        lambda x: mc.randn_like(x) > 0.3,
        lambda x: mc.randint_like(x, 2, 9),
        lambda x: mc.multinomial(x, 3),
        lambda x: mc.multinomial(x, 9, True),
    ],
)
def test_a_draw_is_the_dense_one(draw):
    x, found = mc.asarray(np.random.default_rng(0).random((5, 7), np.float32)), []
    for placed in x, on_line(x, S0), on_line(x, S1), x.to_device(XLA):
        mc.manual_seed(3)
        found.append(draw(placed).tolist())
    assert found == found[:1] * 4


def test_bad_probabilities_are_refused():
    for op, call in [
        ("bernoulli", lambda: mc.bernoulli(mc.asarray([1.5]))),
        ("multinomial", lambda: mc.multinomial(mc.asarray([1.0, -1.0]), 1)),
        ("multinomial", lambda: mc.multinomial(mc.asarray([1.0, np.nan]), 1)),
        ("multinomial", lambda: mc.multinomial(mc.zeros(3), 1, True)),
        ("multinomial", lambda: mc.multinomial(mc.ones(3), 4)),
    ]:
        with refused(ValueError, op):
            call().tolist()
