"""Small random Hugging Face folders, and BERT and GPT-2 in NumPy that read them as they lie."""

import json
import math

import numpy as np
from safetensors.numpy import save_file

VOCABULARY, POSITIONS, LAYERS, HEADS, WIDTH, HIDDEN = 37, 24, 2, 3, 12, 22
BERT = {
    "model_type": "bert",
    "vocab_size": VOCABULARY,
    "max_position_embeddings": POSITIONS,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "layer_norm_eps": 0.01,
}
GPT2 = {
    "model_type": "gpt2",
    "vocab_size": VOCABULARY,
    "n_positions": POSITIONS,
    "n_layer": LAYERS,
    "n_head": HEADS,
    "n_embd": WIDTH,
    "n_inner": HIDDEN,
    "layer_norm_epsilon": 0.01,
}

LLAMA = {
    "vocab_size": VOCABULARY,
    "num_hidden_layers": 1,
    "num_attention_heads": HEADS,
    "num_key_value_heads": 1,
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "tie_word_embeddings": True,
}


def _draw(tables, layers, bias_axis):
    shapes = {f"{name}.weight": shape for name, shape in (tables | layers).items()}
    shapes |= {f"{name}.bias": (shape[bias_axis],) for name, shape in layers.items()}
    rng = np.random.default_rng(0)
    return {name: 0.5 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def bert_weights():
    rows = {"word": VOCABULARY, "position": POSITIONS, "token_type": 2}
    tables = {f"embeddings.{name}_embeddings": (count, WIDTH) for name, count in rows.items()}
    layer = {f"attention.self.{name}": (WIDTH, WIDTH) for name in ("query", "key", "value")}
    layer |= {"attention.output.dense": (WIDTH, WIDTH), "attention.output.LayerNorm": (WIDTH,)}
    layer |= {"intermediate.dense": (HIDDEN, WIDTH), "output.dense": (WIDTH, HIDDEN)}
    layer |= {"output.LayerNorm": (WIDTH,)}
    layers = {f"encoder.layer.{i}.{k}": shape for i in range(LAYERS) for k, shape in layer.items()}
    others = {"embeddings.LayerNorm": (WIDTH,), "pooler.dense": (WIDTH, WIDTH)}
    return _draw(tables, layers | others, 0)


def gpt2_weights():
    layer = {"ln_1": (WIDTH,), "attn.c_attn": (WIDTH, 3 * WIDTH), "attn.c_proj": (WIDTH, WIDTH)}
    layer |= {"ln_2": (WIDTH,), "mlp.c_fc": (WIDTH, HIDDEN), "mlp.c_proj": (HIDDEN, WIDTH)}
    layers = {f"h.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer.items()}
    tables = {"wte": (VOCABULARY, WIDTH), "wpe": (POSITIONS, WIDTH)}
    weights = _draw(tables, layers | {"ln_f": (WIDTH,)}, -1)
    # These keep greedy generation from settling on one token.
    weights["wpe.weight"] *= 8
    weights["ln_f.bias"] *= 0.1
    return weights | {"h.0.attn.bias": np.tri(POSITIONS, dtype=np.float32)[None, None]}


def llama_weights():
    layer = {f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qo"}
    layer |= {f"self_attn.{name}_proj": (WIDTH // HEADS, WIDTH) for name in "kv"}
    layer |= {f"mlp.{name}_proj": (HIDDEN, WIDTH) for name in ("gate", "up")}
    layer |= {f"{name}_layernorm": (WIDTH,) for name in ("input", "post_attention")}
    layer |= {"mlp.down_proj": (WIDTH, HIDDEN)}
    shapes = {f"model.layers.0.{name}": shape for name, shape in layer.items()}
    return _draw(
        shapes | {"model.embed_tokens": (VOCABULARY, WIDTH), "model.norm": (WIDTH,)}, {}, 0
    )


def write_folder(folder, config, weights):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")
    return folder


def token_ids(seed, batch=2, tokens=7):
    return np.random.default_rng(seed).integers(0, VOCABULARY, (batch, tokens))


def assert_close(got, want):
    assert got.shape == want.shape
    np.testing.assert_allclose(got, want, rtol=0, atol=2e-5 * np.abs(want).max())


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


ACTIVATIONS = {
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu_new": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
    "gelu_fast": lambda x: x * (1 + np.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))) / 2,
    "quick_gelu": lambda x: x / (1 + np.exp(-1.702 * x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "linear": lambda x: x,
}


def _norm(w, name, x):
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 0.01)
    return x * w[f"{name}.weight"] + w[f"{name}.bias"]


def _attend(q, k, v, allowed):
    heads = []
    for q1, k1, v1 in zip(*(np.split(x, HEADS, -1) for x in (q, k, v)), strict=True):
        scores = q1 @ k1.swapaxes(1, 2) / math.sqrt(WIDTH // HEADS)
        heads.append(softmax(np.where(allowed, scores, -np.inf)) @ v1)
    return np.concatenate(heads, -1)


def bert(w, ids, mask=None, types=0, activation="gelu", layers=LAYERS):
    def dense(name, x):
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    x = w["embeddings.word_embeddings.weight"][ids].astype(np.float64)
    x += w["embeddings.position_embeddings.weight"][: ids.shape[1]]
    x += w["embeddings.token_type_embeddings.weight"][types]
    x = _norm(w, "embeddings.LayerNorm", x)
    for at in (f"encoder.layer.{i}" for i in range(layers)):
        q, k, v = (dense(f"{at}.attention.self.{name}", x) for name in ("query", "key", "value"))
        mixed = _attend(q, k, v, True if mask is None else mask[:, None] == 1)
        x = x + dense(f"{at}.attention.output.dense", mixed)
        x = _norm(w, f"{at}.attention.output.LayerNorm", x)
        hidden = ACTIVATIONS[activation](dense(f"{at}.intermediate.dense", x))
        x = _norm(w, f"{at}.output.LayerNorm", x + dense(f"{at}.output.dense", hidden))
    return x


def gpt2(w, ids, activation="gelu_new", layers=LAYERS):
    def dense(name, x):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    x = w["wte.weight"][ids].astype(np.float64) + w["wpe.weight"][: ids.shape[1]]
    for at in (f"h.{i}" for i in range(layers)):
        q, k, v = np.split(dense(f"{at}.attn.c_attn", _norm(w, f"{at}.ln_1", x)), 3, -1)
        x = x + dense(f"{at}.attn.c_proj", _attend(q, k, v, np.tri(ids.shape[1], dtype=bool)))
        hidden = ACTIVATIONS[activation](dense(f"{at}.mlp.c_fc", _norm(w, f"{at}.ln_2", x)))
        x = x + dense(f"{at}.mlp.c_proj", hidden)
    return _norm(w, "ln_f", x) @ w.get("lm_head.weight", w["wte.weight"]).T


def greedy(w, ids, count):
    for _ in range(count):
        ids = np.concatenate([ids, gpt2(w, ids)[:, -1:].argmax(-1)], axis=1)
    return ids
