"""One program serves all lengths, and a compiled function keeps nothing that is gone."""

import gc
import weakref

import pytest

import meshcast as mc
import modelkit
from meshcast import nn
from meshcast.models import GPT2, Bert
from meshcast.nn import functional as F
from pykit import GRID, assert_close, kinds, values
from transformer_kit import WIDTH, Style, Transformer

SHAPES = [(2, tokens) for tokens in range(2, 22)] + [(3, 5), (4, 9)]


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize(
    "style", [Style(mask="causal"), Style(attention="scale_q", mask="both", plain=True)]
)
def test_one_program_serves_every_length(style, is_sharded):
    model = Transformer(style, style)
    compiled = mc.compile(model.shard(GRID) if is_sharded else model, strict=True)
    for seed, shape in enumerate(SHAPES + SHAPES[::-1]):
        x, keep = mc.asarray(values(*shape, WIDTH, seed=seed)), mc.ones(shape, dtype=mc.bool)
        with mc.trace() as trace:
            got = compiled(x, keep)
        assert_close(got, Transformer(style, style)(x, keep).numpy())
        if seed >= len(SHAPES):
            assert kinds(trace) == ["all_reduce"] * 4 * is_sharded
    assert compiled.captures == 1, compiled.explain()


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_a_model_serves_every_length_and_follows_its_weights(name):
    weights = getattr(modelkit, f"{name}_weights")()
    model = Bert(modelkit.BERT, weights) if name == "bert" else GPT2(modelkit.GPT2, weights)
    compiled = mc.compile(model.eval(), strict=True)
    for seed in range(3):
        for shape in SHAPES:
            ids = mc.asarray(modelkit.token_ids(seed, *shape))
            got, want = compiled(ids), model(ids)
            modelkit.assert_close(got[0], want[0].numpy())
        with mc.no_grad():
            for parameter in model.parameters():
                parameter *= 0.9
    assert compiled.captures == 1, compiled.explain()


def test_what_python_makes_of_a_length_is_kept_for_that_length():
    def attend(x):
        tokens = x.shape[2]
        mixed = F.scaled_dot_product_attention(x, x, x) * tokens + mc.asarray([float(tokens)])
        return (mc.tanh(mixed) if tokens % 2 else -mixed)[:, :, tokens // 2 :], tokens

    compiled = mc.compile(attend, strict=True)
    for seed, tokens in enumerate([*range(2, 30)] * 2):
        x = mc.asarray(values(1, 2, tokens, 4, seed=seed))
        got, count = compiled(x)
        assert_close(got, attend(x)[0].numpy())
        assert count == tokens
    assert compiled.captures == 2


@pytest.mark.parametrize("how", ["argument", "replaced child", "looked up"])
def test_a_module_that_is_gone_is_let_go_with_its_weights(how):
    holder = nn.Sequential(nn.Identity())
    compiled = mc.compile(
        {
            "argument": lambda x, layer: layer(x),
            "replaced child": lambda x, _: holder(x),
            "looked up": lambda x, _: holder[0](x),
        }[how]
    )
    gc.collect()
    before = mc.memory_stats()["live_bytes"]
    for _ in range(4):
        holder[0] = layer = nn.Linear(512, 512)
        for _ in range(2):
            compiled(mc.ones(512), layer if how == "argument" else None)
    gone = weakref.ref(layer)
    holder[0] = layer = nn.Identity()
    gc.collect()
    assert gone() is None
    assert mc.memory_stats()["live_bytes"] - before < 512 * 512
