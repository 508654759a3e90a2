"""The KV cache, the fused transformer and the models on XLA, against the CPU."""

import numpy as np
import pytest

import meshcast as mc
import modelkit as kit
from meshcast import dist, nn
from meshcast.models import GPT2, Bert
from pykit import XLA, assert_close, on_line, values
from transformer_kit import WIDTH, Style, Transformer

FUSED = "fused_multi_transformer"
# Three heads leave one of four ranks with none.
LINE = dist.ProcessMesh([0, 1, 2, 3], ["tp"])
GRID = dist.ProcessMesh([[0, 1], [2, 3]], ["dp", "tp"])


def to_host(trace):
    return [t for t in trace.transfers if t.target == "cpu"]


def attend(cache, seed, tokens, device=XLA, dtype=mc.float32):
    made = (values(2, 2, tokens, 4, seed=3 * seed + i) for i in range(3))
    return cache.attend(*(mc.asarray(x, dtype=dtype).to_device(device) for x in made))


@pytest.mark.parametrize(
    ("style", "mesh"),
    [
        (Style(mask="padding", attention="scale_q", activation="relu", plain=True), None),
        (Style(pre_norm=True, mask="both", attention="einsum", activation="tanh"), LINE),
        (Style(pre_norm=True, mask="causal", qkv="interleaved"), GRID),
    ],
)
def test_a_fused_layer_has_the_results_and_collectives_of_the_cpu(style, mesh):
    seen = []
    for device in "cpu", XLA:
        with mc.default_device(device):
            model = Transformer(style)
            step = mc.compile(model if mesh is None else model.shard(mesh))
            x, keep = mc.asarray(values(3, 5, WIDTH)), mc.asarray(values(3, 5) > -0.5)
            if mesh is GRID:
                x, keep = (dist.shard_tensor(t, mesh, {"dp": dist.Shard(0)}) for t in (x, keep))
            step(x, keep)
            with mc.trace() as trace:
                y = step(x, keep)
        assert (y.device, step.op_counts()[FUSED], to_host(trace)) == (device, 1, [])
        seen.append((y.numpy(), y.placements, [(c.kind, c.op) for c in trace.collectives]))
    kit.assert_close(seen[1][0], seen[0][0])
    assert seen[0][1:] == seen[1][1:]


@pytest.mark.parametrize(("weights", "inputs"), [(XLA, XLA), (XLA, "cpu"), ("cpu", XLA)])
def test_a_large_weight_is_packed_only_where_it_is_used(weights, inputs):
    x, layer = values(2, 1024), nn.Linear(1024, 1024)
    want = layer(mc.asarray(x)).numpy()
    step = mc.compile(layer.to(weights))
    for _ in range(2):
        got = step(mc.asarray(x, device=inputs))
    kit.assert_close(got.numpy(), want)
    assert ("packed_linear" in step.op_counts()) == (weights == XLA)


def test_a_layer_on_the_cpu_is_not_fused_for_a_device():
    model, x = Transformer(Style()), mc.asarray(values(1, 3, WIDTH))
    step, keep = mc.compile(model), mc.ones((1, 3), dtype=mc.bool)
    for _ in range(2):
        got = step(x.to_device(XLA), keep)
    kit.assert_close(got.numpy(), model(x, keep).numpy())
    assert "not on one device" in step.explain()


def test_a_cache_follows_its_keys_between_devices_and_dtypes():
    ours, theirs = nn.KVCache(), nn.KVCache()
    steps = [(XLA, mc.bfloat16), (XLA, mc.float32), ("cpu", mc.bfloat16), (XLA, mc.float32)]
    before = "none"
    for seed, (device, dtype) in enumerate(steps):
        with mc.trace() as trace:
            got = attend(ours, seed, 3, device, dtype)
        want = attend(theirs, seed, 3, "cpu", dtype)
        assert (got.device, got.dtype) == (device, dtype)
        moved = [t.target for t in trace.transfers if t.op == "cached_attention"]
        assert moved == ([] if before in ("none", device) else [device] * 2)
        error = (got.astype(mc.float32) - want).numpy()
        assert np.abs(error).max() <= 4 * max(mc.finfo(dtype).eps, 1e-6)
        before = device


@pytest.mark.parametrize("place", [lambda x: x, on_line], ids=["dense", "sharded"])
def test_forgotten_tokens_do_not_leak(place):
    x = values(3, 2, 2, 4)
    results = []
    for device in "cpu", XLA:
        cache, good = nn.KVCache(), place(mc.asarray(x, device=device))
        cache.attend(good, good, good)
        for bad in np.nan, np.inf:
            cache.attend(good, good * bad, good * bad)
        cache.truncate(1)
        results.append(cache.attend(good, good * 2, good * 3))
    assert_close(results[1], results[0].numpy())
    assert np.isfinite(results[1].numpy()).all()


def test_a_cache_that_a_bad_id_spoiled_raises_until_it_is_emptied():
    cache, table = nn.KVCache(), mc.asarray(values(3, 4), device=XLA)
    bad = nn.functional.embedding(mc.asarray([[[3]]], device=XLA), table)
    for keys in bad, table[None, None, :1]:
        with pytest.raises(IndexError, match="embedding"):
            cache.attend(keys, keys, keys).numpy()
    cache.truncate(0)
    assert_close(attend(cache, 0, 3), attend(nn.KVCache(), 0, 3, "cpu").numpy())


def test_bert_is_as_in_numpy(tmp_path):
    weights, ids = kit.bert_weights(), kit.token_ids(0)
    mask = (np.arange(7) < [[7], [3]]).astype(np.int64)
    with mc.default_device(XLA):
        model = Bert.from_pretrained(kit.write_folder(tmp_path / "bert", kit.BERT, weights))
        step = mc.compile(model)
        for _ in range(2):
            with mc.trace() as trace:
                got = step(ids, mask)
            kit.assert_close(got.numpy(), kit.bert(weights, ids, mask))
            assert (got.device, to_host(trace)) == (XLA, [])
    assert {p.device for p in model.parameters()} == {XLA}
    assert step.op_counts()[FUSED] == 1


def test_a_sharded_gpt2_generates_as_in_numpy(tmp_path):
    weights, ids = kit.gpt2_weights(), kit.token_ids(0)
    model = GPT2.from_pretrained(kit.write_folder(tmp_path / "gpt2", kit.GPT2, weights)).to(XLA)
    dist.parallelize(model, dist.ProcessMesh([0, 1], ["tp"]), model.tensor_parallel_plan())
    got = model.generate(ids, 9)
    assert got.device == XLA
    np.testing.assert_array_equal(got, kit.greedy(weights, ids, 9))
