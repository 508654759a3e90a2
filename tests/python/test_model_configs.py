"""Each setting of a config does what it does in transformers, is refused, or gets a warning."""

import math

import numpy as np
import pytest

import meshcast as mc
import modelkit as kit
from isolated import allow_only, isolated
from meshcast import dist
from meshcast.models import GPT2, Bert
from modelkit import assert_close, token_ids
from pykit import refused

IDS = token_ids(0)


def test_gpt2_takes_berts_names_for_its_sizes_and_prefers_them():
    aliases = {
        "hidden_size": kit.WIDTH,
        "num_attention_heads": kit.HEADS,
        "num_hidden_layers": kit.LAYERS,
        "max_position_embeddings": kit.POSITIONS,
    }
    others = {"n_embd": 8, "n_head": 2, "n_layer": 5, "n_positions": 9}
    without = {key: value for key, value in kit.GPT2.items() if key not in others}
    weights = kit.gpt2_weights()
    for config in without | aliases, without | aliases | others:
        assert_close(GPT2(config, weights).eval()(IDS), kit.gpt2(weights, IDS))


@pytest.mark.parametrize("name", kit.ACTIVATIONS)
def test_each_activation(name):
    weights = kit.bert_weights()
    bert = Bert(kit.BERT | {"hidden_act": name}, weights).eval()
    compiled = mc.compile(bert)
    with mc.no_grad():
        for run in bert, compiled, compiled:
            assert_close(run(IDS), kit.bert(weights, IDS, activation=name))
    weights = kit.gpt2_weights()
    gpt = GPT2(kit.GPT2 | {"activation_function": name}, weights).eval()
    assert_close(gpt(IDS), kit.gpt2(weights, IDS, activation=name))


def test_a_key_that_is_not_known_to_be_harmless_gets_one_warning(tmp_path):
    usual = {"n_ctx": 1024, "summary_type": "cls_index", "torch_dtype": "float32", "num_beams": 1}
    usual |= {"is_causal": True, "eos_token_id": 3, "task_specific_params": {"a": [math.nan]}}
    GPT2(kit.GPT2 | usual | {"dtype": np.float32, "n_layer": np.int64(1)})
    odd = kit.GPT2 | usual | {"rotary_dim": 4, "repetition_penalty": 1.3}
    with pytest.warns(UserWarning, match=': "repetition_penalty", "rotary_dim"$') as caught:
        GPT2.from_pretrained(kit.write_folder(tmp_path, odd, kit.gpt2_weights()))
    assert [(w.category, w.filename) for w in caught] == [(UserWarning, __file__)]


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize(
    ("setting", "frozen"),
    [
        ({}, [0]),
        ({"pad_token_id": 5}, [5]),
        ({"pad_token_id": -1}, [36]),
        ({"pad_token_id": None}, []),
    ],
)
def test_berts_padding_row_gets_no_gradient(setting, frozen, ranks):
    weights, ids = kit.bert_weights(), np.arange(38).reshape(2, 19) % kit.VOCABULARY
    model = Bert(kit.BERT | setting, weights).eval()
    if ranks > 1:
        mesh = dist.ProcessMesh(list(range(ranks)), ["tp"])
        dist.parallelize(model, mesh, model.tensor_parallel_plan())
    hidden = model(ids)
    assert_close(hidden, kit.bert(weights, ids))
    mc.square(hidden).sum().backward()
    assert np.flatnonzero(~model.tokens.weight.grad.numpy().any(axis=1)).tolist() == frozen
    with mc.default_device("meta"):
        unbuilt = Bert(kit.BERT | setting)
    for fresh in Bert(kit.BERT | setting), unbuilt.materialize():
        assert np.flatnonzero(~fresh.tokens.weight.numpy().any(axis=1)).tolist() == frozen


def test_a_padding_token_outside_the_vocabulary_gets_a_warning():
    with pytest.warns(UserWarning, match="pad_token_id is 37"):
        assert Bert(kit.BERT | {"pad_token_id": 37}).tokens.padding_idx is None


def test_gpt2s_projections_into_the_residual_start_smaller():
    mc.manual_seed(0)
    config = {"n_embd": 64, "n_inner": 64, "n_head": 1, "n_layer": 8, "initializer_range": 0.4}
    layer = GPT2(kit.GPT2 | config).layers[3]
    found = [part.weight.numpy().std() for part in (layer.query, layer.up, layer.out, layer.down)]
    np.testing.assert_allclose(found, [0.4, 0.4, 0.1, 0.1], rtol=0.05)


@isolated
def test_a_config_that_cannot_be_built_is_refused_at_once():
    allow_only(1 << 30)
    mc.manual_seed(0)
    before = mc.rand(()).item()
    mc.manual_seed(0)
    for kind, key in (GPT2, "n_layer"), (GPT2, "num_hidden_layers"), (Bert, "num_hidden_layers"):
        for device in "cpu", "meta":
            with mc.default_device(device), refused(mc.CheckpointError, kind.__name__, key):
                kind({key: 10**9})
    for config in {"n_layer": 10**4}, {"vocab_size": 10**12}, {"n_inner": 10**8, "n_embd": 12}:
        with refused(MemoryError, "GPT2"):
            GPT2(config)
    doubled, circle = [0], []
    for _ in range(40):
        doubled = [doubled, doubled]
    circle.append(circle)
    for value in doubled, circle, 10**30, 10**5000:
        with refused(mc.CheckpointError, "Bert"):
            Bert({"hidden_size": value})
    # No weight was drawn.
    assert mc.rand(()).item() == before
