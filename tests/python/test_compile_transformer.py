"""The fused transformer pass finds a layer however it is spelled, and changes no result."""

import itertools
import random

import numpy as np
import pytest

import meshcast as mc
from meshcast import dist, nn
from transformer_kit import CHOICES, WIDTH, Style, Transformer

FUSED = "fused_multi_transformer"
MESHES = [None] + [dist.ProcessMesh(list(range(n)), ["tp"]) for n in (2, 3, 5)]
GRID = dist.ProcessMesh([[0, 1], [2, 3]], ["dp", "tp"])


def inputs(seed, batch=3, tokens=11):
    rng = np.random.default_rng(seed)
    keep = rng.random((batch, tokens)) < 0.7
    keep[:, 0] = True
    return mc.asarray(rng.standard_normal((batch, tokens, WIDTH), np.float32)), mc.asarray(keep)


def assert_same(got, want):
    want = np.asarray(want)
    np.testing.assert_allclose(got, want, rtol=0, atol=3e-5 * np.nanmax(np.abs(want)))


def random_style(rng):
    return Style(**{name: rng.choice(options) for name, options in CHOICES.items()})


@pytest.mark.parametrize("seed", range(60))
def test_any_spelling_becomes_one_op_with_two_all_reduces_a_layer(seed):
    rng = random.Random(seed)
    styles, mesh = [random_style(rng) for _ in range(3)], [*MESHES, GRID][seed % 5]
    dense, model = Transformer(*styles), Transformer(*styles)
    compiled = mc.compile(model if mesh is None else model.shard(mesh))
    shape = rng.choice([(3, 11), (1, 1), (2, 4), (1, 60)])
    for call in range(2):
        x, keep = inputs(call, *shape)
        want = dense(x, keep)
        if mesh is GRID:
            x, keep = (dist.shard_tensor(t, mesh, {"dp": dist.Shard(0)}) for t in (x, keep))
        with mc.trace() as t:
            got = compiled(x, keep)
        assert_same(got, want)
    counts = compiled.op_counts()
    assert counts.get(FUSED) == 1, compiled.explain()
    assert not {"matmul", "linear", "softmax", "layer_norm", "gelu"} & set(counts)
    expected = [] if mesh is None else [("all_reduce", "tp")] * 6
    if mesh is GRID and got.placements != x.placements:
        # Eager ops spread a batch of one along its tokens, and the result is placed as theirs is.
        expected.append(("all_to_all", "dp"))
    assert [(c.kind, c.mesh_dim) for c in t.collectives] == expected
    with mc.no_grad():
        assert got.placements == model(x, keep).placements


@pytest.mark.parametrize(
    ("flaw", "reason"),
    [
        ("leak", "the result of its softmax is used elsewhere"),
        ("heads", "the split into heads mixes tokens"),
        ("axis", "softmax is not over the keys"),
        ("activation", "multiply stands where"),
        ("residual", "two operands that should be one tensor are not"),
    ],
)
def test_a_layer_that_nearly_matches_is_left_alone(flaw, reason):
    good = Style(pre_norm=True, attention="scale_q")
    model = Transformer(good, Style(pre_norm=True, attention="scale_q", flaw=flaw))
    compiled = mc.compile(model)
    for call in range(2):
        got, want = compiled(*inputs(call)), model(*inputs(call))
        for pair in zip(got, want, strict=True) if flaw == "leak" else [(got, want)]:
            assert_same(*pair)
    assert (compiled.op_counts()[FUSED], compiled.op_counts()["softmax"]) == (1, 1)
    assert reason in compiled.explain()


@pytest.mark.parametrize("pre_norm", [False, True])
@pytest.mark.parametrize("plain", [False, True])
def test_explain_blames_the_activation_however_the_layer_is_spelled(pre_norm, plain):
    compiled = mc.compile(Transformer(Style(pre_norm=pre_norm, plain=plain, flaw="activation")))
    compiled(*inputs(0))
    assert "left alone: multiply stands where" in compiled.explain()


@pytest.mark.parametrize("attention", ["call", "scale_q"])
def test_a_query_that_sees_nothing_gets_what_it_does_eagerly(attention):
    model = Transformer(Style(attention=attention, mask="both"))
    compiled = mc.compile(lambda x, bias: model(x, bias))
    x, keep = inputs(0)
    keep[1] = False
    if attention == "scale_q":
        model.layers[0].weigh = lambda q, k, v, keep: (
            nn.functional.softmax(mc.where(keep[:, None, None], q @ k.mT, -np.inf)) @ v
        )
    compiled(x, keep)
    assert_same(compiled(x, keep), model(x, keep))
    assert np.isnan(model(x, keep).numpy()).any() == (attention == "scale_q")
    assert FUSED in compiled.op_counts()


def test_dropout_in_training_is_not_fused():
    model = Transformer(Style(attention="scale_q"))
    compiled, (x, keep) = mc.compile(model), inputs(0)
    model.train()
    results = []
    for function in compiled, compiled, model:
        mc.manual_seed(5)
        results.append(function(x, keep))
    assert_same(results[1], results[2])
    assert FUSED not in compiled.op_counts()
    model.eval()
    for function in compiled, compiled, model:
        results.append(function(x.astype(mc.float64), keep))
    np.testing.assert_allclose(results[-2], results[-1], atol=1e-12, strict=True)
    assert FUSED in compiled.op_counts()


def test_packed_weights_are_shared_by_shapes_and_follow_changes():
    model = Transformer(Style(), Style(qkv="split"))
    compiled = mc.compile(model)
    compiled(*inputs(0))
    packed = mc.memory_stats()["live_bytes"]
    for tokens in range(1, 6):
        compiled(*inputs(0, 1, tokens))
    assert mc.memory_stats()["live_bytes"] == packed
    with mc.no_grad():
        model.layers[0].up.weight *= 2
        model.layers[1].qkv.bias[3] = 5
    assert_same(compiled(*inputs(1)), model(*inputs(1)))
    model.load_state_dict({name: t * 0.5 for name, t in model.state_dict().items()})
    assert_same(compiled(*inputs(1)), model(*inputs(1)))
    model.shard(MESHES[1])
    assert compiled(*inputs(1)).is_dist()
    assert_same(compiled(*inputs(2)), model(*inputs(2)))


@pytest.mark.parametrize("mesh", [*MESHES, GRID])
@pytest.mark.parametrize("use_compile", [False, True])
def test_decoding_with_a_cache_matches_the_whole_sequence(mesh, use_compile):
    styles = Style(pre_norm=True, qkv="split", mask="causal"), Style(mask="causal", plain=True)
    x, keep = inputs(0, 2, 150)
    want, model, captures = Transformer(*styles)(x, keep), Transformer(*styles), []
    model.register_forward_hook(lambda *_: captures.append(1))
    if mesh is not None:
        model.shard(mesh)
    if mesh is GRID:
        x = dist.shard_tensor(x, mesh, {"dp": dist.Shard(0)})
    step = mc.compile(model) if use_compile else mc.no_grad()(model)
    caches = [nn.KVCache(), nn.KVCache()]
    bounds = [0, 20, *range(21, 141), 150]
    parts = [step(x[:, a:b], caches=caches) for a, b in itertools.pairwise(bounds)]
    assert_same(mc.concat(parts, axis=1), want)
    caches[0].truncate(100)
    caches[1].truncate(100)
    step(x[:, 100:101], caches=caches)
    with mc.trace() as t:
        assert_same(step(x[:, 101:102], caches=caches), want.numpy()[:, 101:102])
    assert caches[0].length == 102
    if use_compile:
        assert len(captures) == 3
        assert step.op_counts() == {FUSED: 1}
        assert [c.kind for c in t.collectives if c.op == FUSED] == ["all_reduce"] * 4 * bool(mesh)


@pytest.mark.parametrize(("between", "nodes"), [("nothing", 1), ("result", 2), ("cache", 2)])
def test_layers_are_joined_unless_something_comes_between(between, nodes):
    layers = [Transformer(Style(mask="causal")) for _ in range(4)]

    def function(x, caches):
        seen = []
        for i, layer in enumerate(layers):
            x = layer(x, caches=caches[i : i + 1])
            if i == 1 and between != "nothing":
                seen.append(x if between == "result" else caches[1].positions(1))
        return [x, *seen]

    compiled = mc.compile(function)
    ours, eager = ([nn.KVCache() for _ in layers] for _ in range(2))
    for call in range(3):
        x = inputs(call)[0]
        for pair in zip(compiled(x, ours), function(x, eager), strict=True):
            assert_same(*pair)
    assert compiled.op_counts()[FUSED] == nodes
    assert f"consecutive layers: {4 - nodes} joined" in compiled.explain()


def test_a_cache_refuses_what_does_not_fit_and_keeps_what_it_has():
    cache, q = nn.KVCache(), mc.randn((1, 2, 3, 4))
    cache.attend(q, q, q)
    with pytest.raises(ValueError, match=r"cached_attention: the cache holds .*\(1, 2, 3, 4\)"):
        cache.attend(*[mc.randn((2, 2, 1, 4))] * 3)
    with pytest.raises(ValueError, match="cached_attention: key must have one shape"):
        cache.attend(q, q[0], q)
    with pytest.raises(IndexError, match="5 tokens, but there are only 4 positions"):
        cache.positions(2, limit=4)
    with pytest.raises(RuntimeError, match="no gradient"):
        nn.KVCache().attend(mc.randn((1, 2, 3, 4), requires_grad=True), q, q).sum().backward()
    assert (cache.length, cache.positions(2).tolist()) == (3, [3, 4])
