"""A KVCache with groups, padding, a window and 16-bit storage gives what a plain loop does."""

import copy
import pickle
import random

import numpy as np
import pytest

import meshcast as mc
from meshcast import _go, dist, nn
from pykit import XLA, programs

GRID = dist.ProcessMesh([[0, 1], [2, 3]], ["dp", "tp"])


def line(ranks):
    return dist.ProcessMesh(list(range(ranks)), ["tp"])


class Plain:
    """Keeps every token, and attends for one query at a time."""

    def __init__(self, window=None, dtype=None):
        self.window, self.dtype, self.tokens = window, dtype, []

    def stored(self, x):
        return mc.asarray(x).astype(self.dtype or mc.float32).astype(mc.float64).numpy()

    def positions(self, mask):
        before = sum(real for _, _, real in self.tokens) + np.zeros(len(mask), int)
        return np.maximum(before[:, None] + mask.cumsum(1) - 1, 0)

    def attend(self, q, k, v, mask):
        k, v = (np.repeat(self.stored(x), q.shape[1] // k.shape[1], axis=1) for x in (k, v))
        out = np.zeros(q.shape)
        for t in range(q.shape[2]):
            self.tokens.append((k[:, :, t], v[:, :, t], mask[:, t]))
            tokens = zip(*self.tokens, strict=True)
            keys, values, real = (np.stack(x, -2 + (x[0].ndim == 1)) for x in tokens)
            for b in np.flatnonzero(mask[:, t]):
                seen = np.flatnonzero(real[b])[-(self.window or 0) :]
                scores = np.einsum("hd,hsd->hs", q[b, :, t], keys[b][:, seen]) / q.shape[3] ** 0.5
                weights = np.exp(scores - scores.max(1, keepdims=True))
                weights /= weights.sum(1, keepdims=True)
                out[b, :, t] = np.einsum("hs,hsd->hd", weights, values[b][:, seen])
        return out


def draw(rng, tokens, heads=6, key_heads=2, batch=3, width=8):
    counts = heads, key_heads, key_heads
    return [rng.standard_normal((batch, n, tokens, width), np.float32) for n in counts]


def step(q, k, v, mask, cache):
    return cache.positions(q.shape[2], mask=mask), cache.attend(q, k, v, mask=mask)


def follow(seed, device, lengths):
    choose, rng = random.Random(seed).choice, np.random.default_rng(seed)
    window, dtype = [None, 1, 5, 70][seed % 4], choose([None, mc.bfloat16, mc.float16])
    heads, mesh = choose([(6, 2), (9, 3), (10, 1), (2, 2)]), choose([None, line(2), line(5), GRID])
    cache, plain, padded = nn.KVCache(window, dtype), Plain(window, dtype), seed % 3 > 0
    run = choose([mc.compile, mc.no_grad()])(step)
    for call, tokens in enumerate(lengths):
        arrays, real = draw(rng, tokens, *heads), np.ones((3, tokens), bool)
        mask = None
        if padded and call % 4 < 2:
            real = rng.random((3, tokens)) < np.array([[0.3], [0.9], [1]])
            mask = mc.asarray(real.astype(choose([bool, np.int64])), device=device)
            for x in arrays:
                x.swapaxes(1, 2)[~real] = np.nan
        given = [mc.asarray(x, device=device) for x in arrays]
        # The layout changes on the way, and with it the copies of each key head.
        if mesh is not None and call != 3:
            cuts = [dist.Shard(0), dist.Shard(1)][-mesh.ndim :]
            given = [dist.shard_tensor(x, mesh, cuts) for x in given]
        elif mesh is not None:
            given = [dist.shard_tensor(x, mesh, [dist.Replicate()] * mesh.ndim) for x in given]
        places, got = run(*given, mask, cache)
        want = plain.positions(real)
        np.testing.assert_array_equal(places, want if padded else want[0])
        np.testing.assert_allclose(got, plain.attend(*arrays, real), rtol=0, atol=1e-5)
        if call % 3 == 1 and tokens > 1:
            del plain.tokens[-2:]
            cache.truncate(len(plain.tokens))
        if call % 5 == 2:
            cache = choose([copy.copy, lambda c: pickle.loads(pickle.dumps(c))])(cache)
        assert cache.length == len(plain.tokens)


@pytest.mark.parametrize("seed", range(24))
def test_any_run_of_calls_gives_what_a_plain_loop_does(seed):
    follow(seed, "cpu", [7, 3, 1, 1, 110, 1, 1, 20, 0, 1, 40, 1, 1])


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_on_xla_too(seed):
    follow(seed, XLA, [130, 130, 1, 1, 130, 1])


@pytest.mark.parametrize("device", ["cpu", XLA])
def test_a_window_bounds_the_memory_and_the_programs(device):
    rng, cache, plain = np.random.default_rng(0), nn.KVCache(window=9), Plain(9)
    # One row is mostly padding, so its window reaches far back.
    real = np.array([[True] * 100, [True] + [False] * 99])
    for call in range(30):
        arrays = draw(rng, 100, 2, 1, 2, 16)
        got = cache.attend(*(mc.asarray(x, device=device) for x in arrays), mask=real).numpy()
        if call < 7:
            np.testing.assert_allclose(got, plain.attend(*arrays, real), rtol=0, atol=1e-5)
            before = programs()
        assert len(pickle.dumps(cache)) < 256 * 2 * 16 * 4 * 2 + 4000
    assert (cache.length, programs()) == (3000, before)
    assert cache.positions(1).tolist() == [[3000], [30]]


def test_a_window_gives_back_the_room_of_a_long_prompt():
    cache, before = nn.KVCache(window=8), mc.memory_stats()["live_bytes"]
    for tokens in 2000, 1:
        cache.attend(*[mc.randn((1, 1, tokens, 64))] * 3)
    assert mc.memory_stats()["live_bytes"] - before <= 2 * 64 * 64 * 4


def test_16_bit_storage_takes_half_the_memory():
    x, taken = mc.randn((1, 2, 256, 64)), []
    for dtype in None, mc.bfloat16:
        before, cache = mc.memory_stats()["live_bytes"], nn.KVCache(dtype=dtype)
        cache.attend(x, x, x)
        taken.append(mc.memory_stats()["live_bytes"] - before)
        del cache
    assert taken[0] == 2 * taken[1] > 0


@pytest.mark.parametrize(("key_heads", "copies"), [(4, 1), (2, 2), (1, 4)])
def test_ranks_beyond_the_key_heads_share_the_query_heads(key_heads, copies):
    mesh, cache, arrays = line(4), nn.KVCache(), draw(np.random.default_rng(0), 5, 8, key_heads)
    cut = dist.Shard(1) if copies == 1 else dist.Replicate()
    q = dist.shard_tensor(arrays[0], mesh, [dist.Shard(1)])
    k, v = (dist.shard_tensor(x, mesh, [cut]) for x in arrays[1:])
    with mc.trace() as t:
        got = cache.attend(q, k, v)
    assert (list(t.collectives), got.placements) == ([], q.placements)
    np.testing.assert_allclose(got, Plain().attend(*arrays, np.ones((3, 5), bool)), atol=1e-5)


def test_a_compiled_step_sees_that_a_cache_has_had_a_mask():
    run, q = mc.compile(step), mc.randn((2, 1, 1, 4))
    plain, padded = nn.KVCache(), nn.KVCache()
    padded.attend(q, q, q, mask=np.array([[1], [0]]))
    for call in range(3):
        assert run(q, q, q, None, plain)[0].tolist() == [call]
        assert run(q, q, q, None, padded)[0].tolist() == [[call + 1], [call]]
    assert (run.captures, run.eager_calls) == (2, 0)


def test_an_empty_copy_keeps_the_settings():
    arrays = draw(np.random.default_rng(0), 6)
    cache = pickle.loads(pickle.dumps(nn.KVCache(2, mc.bfloat16)))
    want = Plain(2, mc.bfloat16).attend(*arrays, np.ones((3, 6), bool))
    np.testing.assert_allclose(cache.attend(*arrays), want, rtol=0, atol=1e-5)


def test_bad_input_is_refused_and_loses_nothing():
    cache, (q, k, v) = nn.KVCache(4, mc.float16), draw(np.random.default_rng(0), 5)
    for _ in range(2):
        cache.attend(q, k, v, mask=np.tri(3, 5, 2))
    want = copy.copy(cache).attend(q, k, v)
    keys, values, record = _go.kv_cache_contents(cache._cache)
    for error, message, call in [
        (ValueError, "window must be at least 1", lambda: nn.KVCache(0)),
        (TypeError, "window must be", lambda: nn.KVCache(2.5)),
        (TypeError, "dtype must be a floating-point", lambda: nn.KVCache(dtype=mc.int8)),
        (ValueError, "divides that of query", lambda: cache.attend(q[:, :5], k, v)),
        (ValueError, "one number of heads", lambda: cache.attend(q, k, v[:, :1])),
        (ValueError, r"holds .*\(3, 2, 10, 8\)", lambda: cache.attend(q, q, q)),
        (
            ValueError,
            r"\(3, 5\), got \(3, 15\)",
            lambda: cache.attend(q, k, v, 1, np.ones((3, 15))),
        ),
        (ValueError, "only 1 for a token", lambda: cache.attend(q, k, v, 1, np.full((3, 5), -1e9))),
        (TypeError, "stores float16", lambda: cache.attend(q.astype(float), k, v)),
        (ValueError, "the cache's 3 rows", lambda: cache.positions(5, mask=np.ones((2, 5)))),
        (
            ValueError,
            r"mask must be \(batch, 4\)",
            lambda: cache.positions(4, mask=np.ones((3, 5))),
        ),
        (IndexError, "11 tokens", lambda: cache.positions(1, limit=10)),
        (ValueError, "0 or at least 5", lambda: cache.truncate(4)),
        (ValueError, "describe", lambda: _go.kv_cache_from_contents([keys, values, record[:7]])),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert cache.positions(1, 10, np.array([[1], [1], [0]])).tolist() == [[6], [8], [9]]
    np.testing.assert_array_equal(cache.attend(q, k, v), want)
