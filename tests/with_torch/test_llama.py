"""Tiny random models of each family and setting give what the transformers library does."""

import numpy as np
import pytest
import torch
import transformers

import meshcast as mc
from meshcast import dist, nn
from meshcast.models import GPT2, Bert, Llama
from mpikit import run_script
from pykit import XLA

SIZES = {"vocab_size": 67, "hidden_size": 48, "intermediate_size": 70, "num_hidden_layers": 3}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 64}
SIZES |= {"initializer_range": 0.3, "bos_token_id": None, "eos_token_id": None}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
SLIDING = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
SETTINGS = {
    "llama": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 6, "pad_token_id": 3}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
    "one key head": ("llama", {"num_key_value_heads": 1, "head_dim": 32, "rms_norm_eps": 0.1}),
    "linear": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}),
    "llama3": ("llama", {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 16}}),
    "yarn": ("llama", {"rope_scaling": YARN, "rope_theta": 500.0}),
    "mistral": ("mistral", {"sliding_window": 5}),
    "qwen2": ("qwen2", SLIDING),
    "qwen3": ("qwen3", {"head_dim": 10, "rope_scaling": YARN | {"beta_fast": 8}} | SLIDING),
}
IDS = np.random.default_rng(0).integers(0, 67, (3, 11))
MASK = (np.arange(11) >= [[0], [4], [10]]).astype(np.int64)


def saved(folder, kind, settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for p in model.parameters():
        if p.ndim == 1:
            p.data += 0.3 * torch.randn_like(p)
    model.save_pretrained(folder)
    return model


def generated(peer, mask=None, **options):
    mask = torch.tensor(np.ones_like(IDS) if mask is None else mask)
    return peer.generate(torch.tensor(IDS), attention_mask=mask, max_new_tokens=12, **options)


def assert_close(got, want, tolerance=1e-4):
    want = want.detach().numpy() if isinstance(want, torch.Tensor) else want
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance)


def check(model, peer):
    compiled, real = mc.compile(model), MASK == 1
    want = peer(torch.tensor(IDS)).logits
    padded = peer(torch.tensor(IDS), attention_mask=torch.tensor(MASK)).logits
    for _ in "eager", "fused":
        assert_close(compiled(IDS), want)
        assert_close(compiled(IDS, attention_mask=MASK).numpy()[real], padded[real])
        assert compiled.op_counts()["fused_multi_transformer"] == 1, compiled.explain()
        np.testing.assert_array_equal(model.generate(IDS, 12), generated(peer))
        got = model.generate(IDS, 12, attention_mask=MASK)
        np.testing.assert_array_equal(got, generated(peer, MASK))
    for caches in model.new_caches(), [nn.KVCache() for _ in model.layers]:
        parts = [compiled(part, caches=caches) for part in np.split(IDS, [3, 6, 9, 10], axis=1)]
        assert_close(mc.concat(parts, axis=1), want)


@pytest.mark.parametrize("ranks", [0, 2, 3, 5])
@pytest.mark.parametrize("name", SETTINGS)
def test_each_family_and_setting(name, ranks, tmp_path):
    peer = saved(tmp_path, *SETTINGS[name])
    mesh = dist.ProcessMesh(list(range(ranks))) if ranks else None
    model = Llama.from_pretrained(tmp_path, mesh=mesh)
    assert list(model.state_dict()) == list(peer.state_dict())
    check(model, peer)


@pytest.mark.parametrize(("name", "ranks"), [("biases", 0), ("qwen3", 3)])
def test_on_xla(name, ranks, tmp_path):
    peer = saved(tmp_path, *SETTINGS[name])
    with mc.default_device(XLA):
        mesh = dist.ProcessMesh(list(range(ranks))) if ranks else None
        model = Llama.from_pretrained(tmp_path, mesh=mesh)
        assert {p.device for p in model.parameters()} == {XLA}
        check(model, peer)


def test_in_a_job(tmp_path):
    peer = saved(tmp_path / "model", *SETTINGS["qwen3"])
    source = f"""
        model = mc.models.Llama.from_pretrained("model", mesh=ProcessMesh(list(range(count))))
        for _ in range(2):
            say(model.generate({IDS.tolist()}, 12, attention_mask={MASK.tolist()}).tolist())
        model.save_pretrained("copy")
    """
    lines = run_script(tmp_path, source, 3).succeeded()
    assert lines == [str(generated(peer, MASK).tolist())] * 6
    copy = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "copy")
    torch.testing.assert_close(copy.state_dict(), peer.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["tied", "qwen3"])
def test_gradients(name, tmp_path):
    peer = saved(tmp_path, *SETTINGS[name])
    model = Llama.from_pretrained(tmp_path, mesh=dist.ProcessMesh([0, 1, 2]))
    mc.sin(model(IDS)).mean().backward()
    peer(torch.tensor(IDS)).logits.sin().mean().backward()
    for key, p in model.named_parameters():
        assert_close(p.grad, peer.get_parameter(key).grad, 1e-5)


def test_the_penalty_and_several_stop_tokens(tmp_path):
    peer, model = saved(tmp_path, "llama", {}), Llama.from_pretrained(tmp_path)
    want = generated(peer, repetition_penalty=1.7)
    assert (want != generated(peer)).any()
    np.testing.assert_array_equal(model.generate(IDS, 12, repetition_penalty=1.7), want)
    stops = generated(peer)[[0, 1, 2], [13, 15, 16]].tolist()
    want = generated(peer, eos_token_id=stops, pad_token_id=0)
    assert want.shape[1] < 23
    np.testing.assert_array_equal(model.generate(IDS, 12, eos_token_id=stops, pad_token_id=0), want)


def test_gpt2_takes_padding_on_the_left(tmp_path):
    peer = saved(tmp_path, "gpt2", {})
    with pytest.warns(UserWarning, match="intermediate_size"):
        model = GPT2.from_pretrained(tmp_path)
    for _ in "eager", "fused":
        got = model.generate(IDS, 12, attention_mask=MASK)
        np.testing.assert_array_equal(got, generated(peer, MASK))
    assert_close(model(IDS, attention_mask=MASK)[1, 4:], peer(torch.tensor(IDS[1:2, 4:])).logits[0])


@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize(
    ("kind", "config"),
    [
        (Llama, SIZES | {"model_type": "qwen2", "tie_word_embeddings": True}),
        (Llama, SIZES),
        (GPT2, {"vocab_size": 67, "n_embd": 48, "n_head": 6, "n_layer": 2}),
        (Bert, {key: SIZES[key] for key in list(SIZES)[:5]}),
    ],
)
def test_transformers_opens_what_is_saved(kind, config, quantize, tmp_path):
    model = kind(config).eval()
    dist.parallelize(model, dist.ProcessMesh([0, 1, 2], ["tp"]), model.tensor_parallel_plan())
    if quantize:
        nn.quantize(model, quantize)
    model.save_pretrained(tmp_path, max_shard_bytes=40_000)
    opener = transformers.AutoModel if kind is Bert else transformers.AutoModelForCausalLM
    peer, report = opener.from_pretrained(tmp_path, output_loading_info=True)
    assert not report["unexpected_keys"]
    assert all("pooler" in key for key in report["missing_keys"])
    again = kind.from_pretrained(tmp_path)
    assert_close(again(IDS), peer(torch.tensor(IDS))[0])
    for key, value in model.state_dict().items():
        np.testing.assert_array_equal(again.state_dict()[key], value)
