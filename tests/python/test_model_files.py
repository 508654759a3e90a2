"""from_pretrained reads the forms that checkpoints come in, and names what it cannot use."""

import sys
import types

import numpy as np
import pytest

import meshcast as mc
import modelkit as kit
from meshcast.models import GPT2, Bert
from modelkit import assert_close, token_ids, write_folder
from mpikit import run_script
from pykit import refused

IDS = token_ids(0)
MODELS = {Bert: (kit.BERT, kit.bert_weights()), GPT2: (kit.GPT2, kit.gpt2_weights())}


def test_bert_with_a_prefix_old_names_and_a_head(tmp_path):
    config, weights = MODELS[Bert]
    stored = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): w
        for name, w in weights.items()
    }
    stored |= {"cls.predictions.bias": np.zeros(3), "bert.embeddings.position_ids": IDS}
    model = Bert.from_pretrained(write_folder(tmp_path, config | {"hidden_act": "relu"}, stored))
    assert_close(model(IDS), kit.bert(weights, IDS, activation="relu"))


def test_gpt2_with_a_prefix_in_half_precision_and_several_files(tmp_path):
    config, weights = MODELS[GPT2]
    halves = {name: w.astype(np.float16) for name, w in weights.items()}
    write_folder(tmp_path, config, {}).joinpath("model.safetensors").unlink()
    mc.save({f"transformer.{name}": w for name, w in halves.items()}, tmp_path, max_shard_bytes=999)
    model = GPT2.from_pretrained(str(tmp_path))
    assert {p.dtype for p in model.parameters()} == {mc.float32}
    assert_close(model(IDS), kit.gpt2(halves, IDS))


def test_the_head_is_tied_unless_the_config_says_otherwise():
    config, weights = MODELS[GPT2]
    both = weights | {"lm_head.weight": weights["wte.weight"]}
    for stored in both, {name: w for name, w in both.items() if name != "wte.weight"}:
        assert_close(GPT2(config, stored).eval()(IDS), kit.gpt2(weights, IDS))
    apart = weights | {"lm_head.weight": -weights["wte.weight"]}
    untied = GPT2(config | {"tie_word_embeddings": False}, apart).eval()
    assert_close(untied(IDS), kit.gpt2(apart, IDS))
    with refused(mc.CheckpointError, "GPT2", "lm_head.weight", "tie_word_embeddings"):
        GPT2(config, apart)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (Bert, "model_type", "roberta"),
        (Bert, "position_embedding_type", "relative_key"),
        (Bert, "is_decoder", True),
        (Bert, "hidden_act", "mish"),
        (Bert, "num_attention_heads", 5),
        (Bert, "hidden_size", "12"),
        (Bert, "pruned_heads", {"0": [1]}),
        (Bert, "layer_norm_eps", None),
        (GPT2, "model_type", "bert"),
        (GPT2, "scale_attn_weights", False),
        (GPT2, "scale_attn_by_inverse_layer_idx", True),
        (GPT2, "add_cross_attention", True),
        (GPT2, "activation_function", ["gelu"]),
        (GPT2, "quantization_config", {"bits": 4}),
        (GPT2, "n_layer", 0),
    ],
)
def test_an_unsupported_setting_is_named(tmp_path, kind, name, value):
    config, weights = MODELS[kind]
    with refused(mc.CheckpointError, "from_pretrained", name, repr(value), "not supported"):
        kind.from_pretrained(write_folder(tmp_path, config | {name: value}, weights))


@pytest.mark.parametrize(
    ("kind", "name", "layers"),
    [
        (Bert, "encoder.layer.1.output.dense.bias", "num_hidden_layers"),
        (GPT2, "h.1.attn.c_attn.weight", "n_layer"),
    ],
)
def test_a_weight_that_does_not_fit_is_named(tmp_path, kind, name, layers):
    config, weights = MODELS[kind]
    for settings, stored, words in [
        (config, {key: w for key, w in weights.items() if key != name}, [name, "is missing"]),
        (config, weights | {name: np.ones(5, np.float32)}, [name, "(5,)"]),
        (config, weights | {name: weights[name].astype(np.int8)}, [name, "int8"]),
        (config | {layers: 1}, weights, ["no place for", ".1."]),
    ]:
        with refused(mc.CheckpointError, "from_pretrained", str(tmp_path), *words):
            kind.from_pretrained(write_folder(tmp_path, settings, stored))


def test_a_bad_folder_is_named(tmp_path):
    with refused(TypeError, "from_pretrained", "name_or_folder"):
        Bert.from_pretrained(3)
    with refused(FileNotFoundError, "from_pretrained", "absent", "not a folder"):
        Bert.from_pretrained(tmp_path / "absent")
    with refused(FileNotFoundError, "from_pretrained", "no config.json"):
        Bert.from_pretrained(tmp_path)
    for text, problem in ("{", "JSON"), ("[]", "JSON object"), ("{}", "no model_type"):
        (tmp_path / "config.json").write_text(text)
        with refused(mc.CheckpointError, "from_pretrained", "config.json", problem):
            Bert.from_pretrained(tmp_path)
    write_folder(tmp_path, kit.BERT, {}).joinpath("model.safetensors").unlink()
    with refused(mc.CheckpointError, "from_pretrained", "model.safetensors"):
        Bert.from_pretrained(tmp_path)


def test_a_name_is_fetched_file_by_file(tmp_path, monkeypatch):
    config, weights = MODELS[Bert]
    write_folder(tmp_path, config, {}).joinpath("model.safetensors").unlink()
    mc.save(weights, tmp_path, max_shard_bytes=4000)
    absent, offline, fetched = type("Absent", (Exception,), {}), ConnectionError, set()

    def download(name, file, revision):
        if (name, revision) != ("someone/small", "v1"):
            raise offline("there is no network")
        if not (tmp_path / file).exists():
            raise absent
        fetched.add(tmp_path / file)
        return str(tmp_path / file)

    errors = types.SimpleNamespace(EntryNotFoundError=absent, LocalEntryNotFoundError=offline)
    hub = types.SimpleNamespace(hf_hub_download=download, errors=errors)
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    with refused(mc.CheckpointError, "from_pretrained", "model_type"):
        GPT2.from_pretrained("someone/small", revision="v1")
    assert fetched == {tmp_path / "config.json"}
    assert_close(Bert.from_pretrained("someone/small", revision="v1")(IDS), kit.bert(weights, IDS))
    assert fetched == set(tmp_path.glob("[!.]*"))
    with refused(FileNotFoundError, "from_pretrained", "someone/else", "no network"):
        Bert.from_pretrained("someone/else")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with refused(ImportError, "from_pretrained", "huggingface_hub", "[models]"):
        Bert.from_pretrained("someone/small")


def test_importing_brings_in_no_hub_client(tmp_path):
    source = "say(mc.models.Bert.__name__, {'huggingface_hub', 'tokenizers'} & set(sys.modules))"
    assert run_script(tmp_path, source, processes=0).succeeded() == ["Bert set()"]
