"""A user's own Llama fuses however it is spelled, in any dtype, and changes no result."""

import gc
import math
import random

import numpy as np
import pytest

import meshcast as mc
from meshcast import dist, nn
from meshcast.nn import functional as F
from pykit import XLA, swept

FUSED = "fused_multi_transformer"
WIDTH, HEADS, HEAD, HIDDEN, HALF = 40, 6, 16, 96, 8
GRID = dist.ProcessMesh([[0, 1], [2, 3]], ["dp", "tp"])
MESHES = [None, *(dist.ProcessMesh(list(range(n)), ["tp"]) for n in (2, 3, 5)), GRID]


def rotate_half(x, c, s):
    c, s = mc.concat([c, c], axis=-1), mc.concat([s, s], axis=-1)
    return x * c + mc.concat([-x[..., HALF:], x[..., :HALF]], axis=-1) * s


def halves(x, c, s):
    a, b = mc.split(x, 2, axis=-1)
    return mc.concat([a * c - b * s, s * a + c * b], axis=-1)


def interleaved(x, c, s):
    even, odd = x[..., 0::2], x[..., 1::2]
    return mc.stack([even * c - odd * s, even * s + odd * c], axis=-1).reshape(x.shape)


def pairs(x, c, s):
    wide = x.astype(mc.result_type(x, mc.float32))
    a, b = mc.unstack(wide.reshape((*x.shape[:-1], HALF, 2)), axis=-1)
    turned = mc.stack([b * -1, a], axis=-1).reshape(x.shape)
    return (wide * mc.repeat(c, 2, axis=-1) + turned * mc.repeat(s, 2, axis=-1)).astype(x.dtype)


def rolled(x, c, s):
    return mc.roll(x, HALF, axis=-1) * mc.concat([-s, s], axis=-1) + mc.tile(c, (1, 1, 1, 2)) * x


FLAWS = {
    "one head": lambda x, c, s: halves(x, c * mc.arange(x.shape[1]).reshape((-1, 1, 1)), s),
    "tokens": lambda x, c, s: x * mc.tile(c, (2,)) + mc.roll(x, 1, axis=2) * mc.tile(s, (2,)),
    "heads": lambda x, c, s: x * mc.tile(c, (2,)) + mc.roll(x, 1, axis=1) * mc.tile(s, (2,)),
    "twice": lambda x, c, s: halves(halves(x, c, s), c, s),
    "squares": lambda x, c, s: halves(x, c, s) * x,
    "half scaled": lambda x, c, s: mc.concat([x[..., :HALF] * 2, x[..., HALF:]], axis=-1),
    "rounded": lambda x, c, s: halves(x, c, s).astype(mc.bfloat16).astype(mc.float32),
}
CHOICES = {
    "rotate": [rotate_half, halves, interleaved, pairs, rolled],
    "rotates_first": [False, True],
    "key_heads": [1, 2, 3, 6],
    "head_norms": [False, True],
    "norm": ["call", "spelled", "bare"],
    "attention": ["grouped", "repeat", "broadcast", "five axes", "cache"],
    "window": [None, 3],
    "joint": [False, True],
    "silu": [F.silu, lambda x: x * F.sigmoid(x), lambda x: x / (1 + mc.exp(-x))],
    "own_tables": [False, True],
    "bias": [False, True],
}


class Norm(nn.Module):
    def __init__(self, width, how):
        self.weight, self.how = nn.Parameter(1 + 0.3 * mc.randn(width)), how

    def forward(self, x):
        wide = x.astype(mc.result_type(x, mc.float32))
        if self.how == "call":
            return F.rms_norm(x, x.shape[-1:], self.weight, 1e-3)
        if self.how == "bare":
            return F.rms_norm(wide, x.shape[-1:], eps=1e-3).astype(x.dtype) * self.weight
        scale = mc.rsqrt((wide**2).mean(axis=-1, keepdims=True) + 1e-3)
        return self.weight * (wide * scale).astype(x.dtype)


class Layer(nn.Module):
    def __init__(self, style):
        vars(self).update(style)
        self.sizes = [n * HEAD for n in (HEADS, self.key_heads, self.key_heads)]
        for name, sizes in ("qkv", self.sizes), ("gate_up", [HIDDEN] * 2):
            parts = [
                nn.Linear(WIDTH, n, self.bias) for n in ([sum(sizes)] if self.joint else sizes)
            ]
            self.add_module(name, nn.ModuleList(parts))
        self.out = nn.Linear(HEADS * HEAD, WIDTH, self.bias)
        self.down = nn.Linear(HIDDEN, WIDTH, self.bias)
        self.norms = nn.ModuleList(Norm(n, self.norm) for n in (WIDTH, WIDTH, HEAD, HEAD))

    def project(self, layers, x, cuts):
        return mc.split(layers[0](x), cuts, axis=-1) if self.joint else [f(x) for f in layers]

    def heads(self, x, norm, c, s):
        x = x.reshape((*x.shape[:2], -1, HEAD))
        x = norm(x) if self.head_norms else x
        if self.rotates_first:
            return mc.swapaxes(self.rotate(x, c[:, :, None], s[:, :, None]), 1, 2)
        return self.rotate(mc.swapaxes(x, 1, 2), c[:, None], s[:, None])

    def attend(self, q, k, v, cache, real):
        batch, _, tokens, _ = q.shape
        if self.attention == "cache":
            return cache.attend(q, k, v, mask=real, window=self.window)
        back, group = mc.arange(tokens)[:, None] - mc.arange(tokens), HEADS // self.key_heads
        allowed = (back >= 0) & (back < (self.window or tokens))
        if self.attention == "grouped":
            by_head = mc.where(allowed, -back * mc.arange(HEADS).reshape((-1, 1, 1)) / 9, -math.inf)
            return F.scaled_dot_product_attention(q, k, v, by_head.astype(q.dtype), enable_gqa=True)
        five, shape = (batch, self.key_heads, group, tokens, HEAD), q.shape
        if self.attention == "repeat":
            k, v = (mc.repeat(x, group, axis=1) for x in (k, v))
        elif self.attention == "broadcast":
            k, v = (mc.broadcast_to(x[:, :, None], five).reshape(shape) for x in (k, v))
        else:
            q, k, v = q.reshape(five), k[:, :, None], v[:, :, None]
        scores = mc.where(allowed, q @ k.mT / math.sqrt(HEAD), -math.inf)
        weights = F.softmax(scores.astype(mc.result_type(scores, mc.float32))).astype(q.dtype)
        return (weights @ v).reshape(shape)

    def forward(self, x, tables, cache, real):
        cuts = [self.sizes[0], sum(self.sizes[:2])]
        q, k, v = self.project(self.qkv, self.norms[0](x), cuts)
        q, k = self.heads(q, self.norms[2], *tables), self.heads(k, self.norms[3], *tables)
        v = mc.swapaxes(v.reshape((*x.shape[:2], -1, HEAD)), 1, 2)
        mixed = mc.swapaxes(self.attend(q, k, v, cache, real), 1, 2)
        x = x + self.out(mixed.reshape((*x.shape[:2], -1)))
        gate, up = self.project(self.gate_up, self.norms[1](x), 2)
        return x + self.down(up * self.silu(gate))


class Model(nn.Module):
    def __init__(self, style):
        mc.manual_seed(0)
        self.layers = nn.ModuleList(Layer(style) for _ in range(3))

    def forward(self, x, places, caches=(None,) * 3, real=None):
        def tables():
            angles = places[..., None] * 0.5 ** mc.arange(HALF, dtype=mc.float32)
            return mc.cos(angles).astype(x.dtype), mc.sin(angles).astype(x.dtype)

        shared = tables()
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer(x, tables() if layer.own_tables else shared, cache, real)
        return x

    def shard(self, mesh):
        plan = dict.fromkeys(["*.qkv.*", "*.gate_up.*"], dist.ColWiseParallel())
        plan |= dict.fromkeys(["*.out", "*.down"], dist.RowWiseParallel())
        return self if mesh is None else dist.parallelize(self, mesh, plan)


def compare(seed, dtype=mc.float32, kind=None, tolerance=2e-5, device="cpu"):
    rng = random.Random(seed)
    style = {name: rng.choice(options) for name, options in CHOICES.items()}
    mesh, (batch, tokens) = MESHES[seed % 5], rng.choice([(2, 7), (1, 1), (3, 1), (2, 19)])
    exact, model = Model(style).to(dtype), Model(style).to(dtype, device=device).shard(mesh)
    if kind:
        exact.load_state_dict(nn.quantize(model, kind).state_dict())
    exact, compiled = exact.to(mc.float64), mc.compile(model)
    theirs, ours = ([nn.KVCache() for _ in range(3)] for _ in range(2))
    for _ in range(3):
        x = mc.randn((batch, tokens, WIDTH)).astype(dtype)
        places = mc.randint(0, 50, (batch if seed % 2 else 1, tokens))
        real = mc.rand((batch, tokens)) < 0.8 if seed % 3 else None
        with mc.no_grad():
            want = exact(x.astype(mc.float64), places, theirs, real).numpy()
        with mc.trace() as t:
            got = compiled(x.to_device(device), places, ours, real)
        assert got.dtype == dtype
        np.testing.assert_allclose(got.astype(mc.float64), want, 0, tolerance * np.abs(want).max())
    counts = compiled.op_counts()
    assert counts.get(FUSED) == 1, (style, compiled.explain())
    assert not {"matmul", "linear", "quantized_linear", "softmax", "rms_norm"} & set(counts)
    assert counts["rotary_tables"] == 1
    assert [c.kind for c in t.collectives if c.op == FUSED] == ["all_reduce"] * (6 if mesh else 0)


@pytest.mark.parametrize("seed", range(60))
def test_any_spelling_becomes_one_op_with_two_all_reduces_a_layer(seed):
    compare(seed)


OTHER_FORMS = [
    (mc.float64, None, 1e-12),
    (mc.bfloat16, None, 0.03),
    (mc.float16, None, 0.004),
    (mc.float32, "int8", 1e-4),
    (mc.float32, "int4", 0.02),
    (mc.bfloat16, "int8", 0.03),
    (mc.float64, "int4", 0.02),
]


@pytest.mark.parametrize("seed", range(100, 108))
@pytest.mark.parametrize(("dtype", "kind", "tolerance"), OTHER_FORMS)
def test_in_any_dtype_and_quantised(dtype, kind, tolerance, seed):
    compare(seed, dtype, kind, tolerance)


@pytest.mark.parametrize("seed", [0, 1, *map(swept, range(2, len(OTHER_FORMS)))])
def test_on_xla(seed):
    compare(seed, *OTHER_FORMS[seed], device=XLA)


@pytest.mark.parametrize("flaw", FLAWS)
def test_what_is_nearly_a_rotation_is_left_alone(flaw):
    style = {name: options[0] for name, options in CHOICES.items()}
    model = Model(style | {"rotate": FLAWS[flaw], "key_heads": 3})
    compiled = mc.compile(model)
    for _ in range(2):
        given = mc.randn((2, 5, WIDTH)), mc.arange(5)[None]
        np.testing.assert_allclose(compiled(*given), model(*given), atol=1e-5)
    assert FUSED not in compiled.op_counts()
    assert "left alone" in compiled.explain()


@pytest.mark.parametrize("mesh", [None, MESHES[2]])
@pytest.mark.parametrize(
    ("dtype", "kind"), [(mc.float32, None), (mc.bfloat16, None), (mc.float32, "int4")]
)
def test_a_program_keeps_no_copy_of_the_weights(dtype, kind, mesh):
    sizes = {"hidden_size": 192, "intermediate_size": 384, "num_attention_heads": 6}
    model = mc.models.Llama(
        sizes | {"num_key_value_heads": 3, "num_hidden_layers": 2, "vocab_size": 6000}
    )
    model = model.to(dtype) if kind is None else nn.quantize(model, kind)
    if mesh:
        dist.parallelize(model, mesh, model.tensor_parallel_plan())
    gc.collect()
    mc.sync()
    before = mc.memory_stats()["live_bytes"]
    model.generate([[1, 2, 3]], 4)
    assert model._compiled_step.op_counts()[FUSED] == 1
    assert mc.memory_stats()["live_bytes"] == before
