"""Tiny models from transformers, each with a batch, and their comparison with plain PyTorch."""

import copy

import torch
import transformers as tf

import meshcast as mc
import meshcast.torch as mct
from meshcast import dist

ROW = dist.ProcessMesh([0, 1, 2], dim_names=["tp"])
# A job of three processes has too few ranks for the square.
GRID = dist.ProcessMesh([[0, 1], [2, 3]] if dist.process_count() == 1 else [[0]], ["dp", "tp"])
MESHES = {"dense": None, "3": ROW, "2x2": GRID}
COLUMNS, ROWS = dist.ColWiseParallel(), dist.RowWiseParallel()
VOCABULARY = 101

DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ENCODER = {key: DECODER[key] for key in list(DECODER)[1:5]}


def plan(columns, rows):
    return dict.fromkeys(columns.split(), COLUMNS) | dict.fromkeys(rows.split(), ROWS)


def text(seed=0, tokens=7):
    """The second row is padded on the left."""
    ids = torch.randint(3, VOCABULARY, (3, tokens), generator=torch.Generator().manual_seed(seed))
    mask = torch.ones_like(ids)
    mask[1, :2] = 0
    labels = ids.clone()
    labels[1, :3] = -100
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def audio():
    return {"input_features": torch.randn(3, 10, 20), "labels": text()["labels"]}


def images():
    return {"pixel_values": torch.randn(3, 3, 32, 32), "labels": torch.tensor([0, 1, 1])}


def llama(dropout=0.0, **more):
    return tf.LlamaForCausalLM(tf.LlamaConfig(**DECODER | more, attention_dropout=dropout))


def qwen3(dropout=0.0):
    config = tf.Qwen3Config(**DECODER, attention_dropout=dropout, tie_word_embeddings=True)
    return tf.Qwen3ForCausalLM(config)


def mixtral(dropout=0.0):
    config = tf.MixtralConfig(**DECODER, attention_dropout=dropout, num_local_experts=4)
    return tf.MixtralForCausalLM(config)


def gpt2(dropout=0.0):
    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
    tokens = {key: DECODER[key] for key in DECODER if "token" in key or "range" in key}
    config = tf.GPT2Config(vocab_size=VOCABULARY, n_embd=32, n_layer=2, n_head=4, **rates, **tokens)
    return tf.GPT2LMHeadModel(config)


def bert(dropout=0.0):
    rates = dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], dropout)
    return tf.BertForMaskedLM(tf.BertConfig(vocab_size=VOCABULARY, **ENCODER, **rates))


def t5(dropout=0.0):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 56, "num_layers": 2, "num_heads": 4}
    config = tf.T5Config(
        vocab_size=VOCABULARY, **sizes, dropout_rate=dropout, decoder_start_token_id=0
    )
    return tf.T5ForConditionalGeneration(config)


def whisper(dropout=0.0):
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 56}
    config = tf.WhisperConfig(
        vocab_size=VOCABULARY,
        num_mel_bins=10,
        d_model=32,
        max_source_positions=10,
        max_target_positions=24,
        dropout=dropout,
        init_std=0.2,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
        **{key: DECODER[key] for key in DECODER if "token" in key},
        **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()},
    )
    return tf.WhisperForConditionalGeneration(config)


def vit(dropout=0.0):
    config = tf.ViTConfig(image_size=32, patch_size=8, hidden_dropout_prob=dropout, **ENCODER)
    return tf.ViTForImageClassification(config)


def resnet(dropout=0.0):
    config = tf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    return tf.ResNetForImageClassification(config)


# Each has a maker, a batch and a plan. None is the model's own.
MODELS = {
    "llama": (llama, text, None),
    "qwen3": (qwen3, text, None),
    "mixtral": (mixtral, text, None),
    "gpt2": (gpt2, text, plan("*.c_attn *.c_fc lm_head", "*.c_proj *.wte")),
    "bert": (bert, text, plan("*.query *.key *.value *.intermediate.dense", "*.output.dense")),
    "t5": (t5, text, plan("*.q *.k *.v *.wi", "*.o *.wo")),
    "whisper": (whisper, audio, plan("*.[qkv]_proj *.fc1", "*.out_proj *.fc2")),
    "vit": (vit, images, plan("*.[qkv]_proj *.fc1", "*.o_proj *.fc2")),
    "resnet": (resnet, images, plan("*.layer.0.convolution", "*.layer.1.convolution")),
}


def pair(name, mesh, device=None, **options):
    """Returns a plain model, its twin on meshcast, and a batch."""
    make, batch, own = MODELS[name]
    torch.manual_seed(0)
    plain = make(**options)
    ours = mct.parallelize(copy.deepcopy(plain), mesh, mesh and own, device=device)
    return plain, ours, batch()


def on(mesh, batch):
    """Shards a batch, if the mesh has a dim for that."""
    return next(iter(mct.shard_dataloader([batch], mesh, "dp"))) if mesh is GRID else batch


def assert_close(ours, plain, tolerance=1e-4):
    if isinstance(plain, dict):
        assert list(ours) == list(plain)
        ours, plain = list(ours.values()), list(plain.values())
    if isinstance(plain, list | tuple):
        for each in zip(ours, plain, strict=True):
            assert_close(*each, tolerance)
    elif plain is None:
        assert ours is None
    else:
        found, wanted = mct.unshard(ours.detach()), mct.unshard(plain.detach())
        torch.testing.assert_close(found, wanted, rtol=0, atol=tolerance, equal_nan=True)


def grads(model):
    return {name: p.grad for name, p in model.named_parameters()}


def train_step(model, batch):
    """Returns the loss, the gradients and the next weights."""
    # With a tiny eps, a gradient that is only rounding would move a weight by the whole rate.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3)
    loss = model(**batch).loss
    loss.backward()
    found = {name: None if g is None else g.clone() for name, g in grads(model).items()}
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss, found, dict(model.state_dict())


def without_fallbacks(function, *args, **kwargs):
    with mc.trace() as trace:
        result = function(*args, **kwargs)
    assert trace.fallbacks == []
    return result
