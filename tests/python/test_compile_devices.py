"""A KV cache gives the CPU's answer on other devices, and its shapes and collectives on meta."""

import itertools

import numpy as np
import pytest

import meshcast as mc
from meshcast import dist, nn
from pykit import XLA
from transformer_kit import WIDTH, Style, Transformer

LINE = dist.ProcessMesh([0, 1], ["tp"])
# The last step outgrows the cache's first buffers on the CPU.
BOUNDS = [0, 5, 6, 7, 8, 70]


def decode(device, mesh, wrap):
    """Returns the result and the collectives of each step."""
    model = Transformer(Style(pre_norm=True, mask="causal")).to(device)
    if mesh is not None:
        model.shard(mesh)
    x = np.random.default_rng(0).standard_normal((2, BOUNDS[-1], WIDTH), np.float32)
    step, caches, steps = wrap(model), [nn.KVCache()], []
    for first, stop in itertools.pairwise(BOUNDS):
        with mc.trace() as t:
            y = step(mc.asarray(x[:, first:stop], device=device), caches=caches)
        assert (y.device, caches[0].length) == (device, stop)
        steps.append((y, [(c.kind, c.op, c.mesh_dim) for c in t.collectives]))
    if isinstance(step, mc.Compiled):
        assert (step.captures, step.eager_calls) == (1, 0)
    return steps


@pytest.mark.parametrize("device", ["meta", XLA])
@pytest.mark.parametrize("mesh", [None, LINE])
@pytest.mark.parametrize("wrap", [mc.no_grad(), mc.compile], ids=["eager", "compiled"])
def test_decoding_is_as_on_the_cpu(device, mesh, wrap):
    # Layers on meta are not fused.
    on_cpu = decode("cpu", mesh, mc.no_grad() if device == "meta" else wrap)
    for (got, moves), (want, cpu_moves) in zip(decode(device, mesh, wrap), on_cpu, strict=True):
        assert (got.shape, got.dtype, got.placements) == (want.shape, want.dtype, want.placements)
        assert moves == cpu_moves
        if device != "meta":
            np.testing.assert_allclose(
                got.numpy(), want.numpy(), atol=3e-5 * abs(want).max().item()
            )


def test_a_meta_cache_takes_no_memory_and_follows_the_layout():
    cache, q = nn.KVCache(), mc.zeros((64, 64, 1 << 16, 128), device="meta")
    cache.attend(q, q, q)
    q = dist.shard_tensor(q, LINE, [dist.Shard(1)])
    y = cache.attend(q, q, q)
    assert (y.shape, y.placements, cache.length) == (q.shape, q.placements, 1 << 17)


def test_meta_keys_never_pass_for_real_ones():
    real, absent = mc.ones((1, 2, 3, 4)), mc.ones((1, 2, 3, 4), device="meta")
    cache = nn.KVCache()
    cache.attend(real, real, real)
    with pytest.raises(mc.DeviceError, match="meta keys cannot be written to a cache"):
        cache.attend(real, absent, real)
    assert cache.length == 3
    cache.truncate(0)
    cache.attend(absent, absent, absent)
    assert cache.attend(real, real, real).device == "meta"
    cache.truncate(0)
    np.testing.assert_allclose(cache.attend(real, real, real), real, atol=1e-6)


def test_a_fused_layer_that_is_replayed_on_a_meta_cache_gives_meta():
    model, x = Transformer(Style(mask="causal")), mc.ones((1, 2, WIDTH))
    step, cache = mc.compile(model), nn.KVCache()
    step(x, caches=[nn.KVCache()])
    with mc.no_grad():
        model(x.to_device("meta"), caches=[cache])
    assert step(x, caches=[cache]).device == "meta"
    assert (step.op_counts(), step.captures) == ({"fused_multi_transformer": 1}, 1)
