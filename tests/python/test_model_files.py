"""from_pretrained reads the forms that checkpoints come in, and names what it cannot use."""

import json
import shutil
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
IN_NUMPY = {Bert: kit.bert, GPT2: kit.gpt2}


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
        (GPT2, "is_causal", False),
        (Bert, "is_causal", True),
        (GPT2, "num_attention_heads", 5),
        (GPT2, "sliding_window", 4),
        (Bert, "pad_token_id", "0"),
        (Bert, "per_layer_config", {"0": {"hidden_act": "relu"}}),
        (Bert, "configuration_files", ["config.4.0.0.json"]),
        (Bert, "transformers_weights", "../model.safetensors"),
    ],
)
def test_an_unsupported_setting_is_named(tmp_path, kind, name, value):
    config, weights = MODELS[kind]
    with refused(mc.CheckpointError, "from_pretrained", name, repr(value), "not supported"):
        kind.from_pretrained(write_folder(tmp_path, config | {name: value}, weights))


@pytest.mark.parametrize(
    ("kind", "name"),
    [(Bert, "encoder.layer.1.output.dense.bias"), (GPT2, "h.1.attn.c_attn.weight")],
)
def test_a_weight_that_does_not_fit_is_named(tmp_path, kind, name):
    config, weights = MODELS[kind]
    for settings, stored, words in [
        (config, {key: w for key, w in weights.items() if key != name}, [name, "is missing"]),
        (config, weights | {name: np.ones(5, np.float32)}, [name, "(5,)"]),
        (config, weights | {name: weights[name].astype(np.int8)}, [name, "int8"]),
        (config, weights | {f"{name}_scale": weights[name]}, ["no place for", f"{name}_scale"]),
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
    for text, problem in ("{", "JSON"), ("[]", "JSON object"), (" " * 2**25, "at most"):
        (tmp_path / "config.json").write_text(text)
        with refused(mc.CheckpointError, "from_pretrained", "config.json", problem):
            Bert.from_pretrained(tmp_path)
    write_folder(tmp_path, kit.BERT, {}).joinpath("model.safetensors").unlink()
    with refused(mc.CheckpointError, "from_pretrained", "model.safetensors"):
        Bert.from_pretrained(tmp_path)


def test_a_name_is_fetched_file_by_file(tmp_path, monkeypatch):
    config, weights = MODELS[Bert]
    write_parts(tmp_path, config, weights)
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


def write_parts(folder, config, weights):
    write_folder(folder, config, {}).joinpath("model.safetensors").unlink()
    mc.save(weights, folder, max_shard_bytes=4000)
    return folder


def test_a_cached_model_in_several_files_loads_by_name_offline(tmp_path):
    config, weights = MODELS[Bert]
    for name in "whole", "holed", "adapted":
        cached, commit = tmp_path / f"models--someone--{name}", "0" * 40
        (cached / "snapshots").mkdir(parents=True)
        write_parts(cached / "snapshots" / commit, config, weights)
        (cached / "refs").mkdir()
        (cached / "refs" / "main").write_text(commit)
    next(tmp_path.glob("*holed/snapshots/*/model-00002-*")).unlink()
    next(tmp_path.glob("*adapted/snapshots/*")).joinpath("adapter_config.json").write_text("{}")
    source = f"""
        hidden = mc.models.Bert.from_pretrained("someone/whole")({IDS.tolist()})
        say(hidden.tolist())
        for name in "holed", "adapted", "absent":
            try:
                mc.models.Bert.from_pretrained(f"someone/{{name}}")
            except mc.CheckpointError as error:
                say(name, str(error).splitlines()[0])
    """
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path), "HF_HOME": str(tmp_path)}
    hidden, *errors = run_script(tmp_path, source, processes=0, **offline).succeeded()
    assert_close(np.array(json.loads(hidden)), kit.bert(weights, IDS))
    for error, file in zip(errors, ["config.json", "adapter_config", "model-00002"], strict=True):
        assert file in error


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize(
    "wrapper", ["module.", "_orig_mod.", "model.", "module._orig_mod.encoder.", "0.auto_model."]
)
def test_a_wrappers_prefix_is_dropped(tmp_path, kind, wrapper):
    config, weights = MODELS[kind]
    for own in "", {Bert: "bert.", GPT2: "transformer."}[kind]:
        stored = {
            wrapper + own + name.replace(".1.", ".1._checkpoint_wrapped_module."): w
            for name, w in weights.items()
        }
        model = kind.from_pretrained(write_folder(tmp_path, config, stored))
        assert_close(model(IDS), IN_NUMPY[kind](weights, IDS))


def test_a_wrapper_has_one_model_and_its_head():
    config, weights = MODELS[GPT2]
    head = {"lm_head.weight": -weights["wte.weight"]}
    stored = {f"module.transformer.{name}": w for name, w in weights.items()}
    stored["module.lm_head.weight"] = head["lm_head.weight"]
    untied = GPT2(config | {"tie_word_embeddings": False}, stored).eval()
    assert_close(untied(IDS), kit.gpt2(weights | head, IDS))
    with refused(mc.CheckpointError, "GPT2", "several models", "teacher"):
        GPT2(config, stored | {f"teacher.{name}": w for name, w in weights.items()})


@pytest.mark.parametrize("kind", MODELS)
def test_a_config_may_lack_its_type_and_have_a_null_position_type(tmp_path, kind):
    config, weights = MODELS[kind]
    config = {key: value for key, value in config.items() if key != "model_type"}
    config |= {"position_embedding_type": None} if kind is Bert else {}
    model = kind.from_pretrained(write_folder(tmp_path, config, weights))
    assert_close(model(IDS), IN_NUMPY[kind](weights, IDS))
    with pytest.warns(UserWarning, match="no model_type.*RobertaModel"):
        kind(config | {"architectures": ["RobertaModel"]}, weights)


@pytest.mark.parametrize(("kind", "key"), [(Bert, "num_hidden_layers"), (GPT2, "n_layer")])
def test_a_config_may_take_only_the_first_layers(tmp_path, kind, key):
    config, weights = MODELS[kind]
    with pytest.warns(UserWarning, match="fewer layers") as caught:
        model = kind.from_pretrained(write_folder(tmp_path, config | {key: 1}, weights))
    assert [warning.filename for warning in caught] == [__file__]
    assert_close(model(IDS), IN_NUMPY[kind](weights, IDS, layers=1))


def test_an_index_may_list_a_tied_head_and_leave_a_weight_out(tmp_path):
    config, weights = MODELS[GPT2]
    path = write_parts(tmp_path, config, weights) / "model.safetensors.index.json"
    places = json.loads(path.read_text())["weight_map"]
    places["lm_head.weight"] = places["wte.weight"]
    del places["ln_f.bias"]
    path.write_text(json.dumps({"weight_map": places}))
    assert_close(GPT2.from_pretrained(tmp_path)(IDS), kit.gpt2(weights, IDS))
    with refused(mc.CheckpointError, "load", "lm_head.weight"):
        mc.load(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    with refused(mc.CheckpointError, "from_pretrained", "lm_head.weight is missing"):
        GPT2.from_pretrained(tmp_path)


def test_a_config_may_name_the_file_of_its_weights(tmp_path):
    config, weights = MODELS[Bert]
    write_folder(tmp_path, config | {"transformers_weights": "tuned.safetensors"}, weights)
    shutil.move(tmp_path / "model.safetensors", tmp_path / "tuned.safetensors")
    mc.save({name: -w for name, w in weights.items()}, tmp_path)
    assert_close(Bert.from_pretrained(tmp_path)(IDS), kit.bert(weights, IDS))


def test_a_folder_with_an_adapter_is_refused(tmp_path):
    (write_folder(tmp_path, *MODELS[Bert]) / "adapter_config.json").write_text("{}")
    for _ in "beside a model", "alone":
        with refused(mc.CheckpointError, "from_pretrained", "adapter_config.json"):
            Bert.from_pretrained(tmp_path)
        (tmp_path / "config.json").unlink(missing_ok=True)


def test_importing_brings_in_no_hub_client(tmp_path):
    source = "say(mc.models.Bert.__name__, {'huggingface_hub', 'tokenizers'} & set(sys.modules))"
    assert run_script(tmp_path, source, processes=0).succeeded() == ["Bert set()"]
