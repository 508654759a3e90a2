"""Tiny random models, which stand in for those that the manual downloads."""

import json
import shutil

from meshcast.models import GPT2, Bert, Llama
from mpikit import ROOT

SIZES = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 1, "vocab_size": 16}
MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": (Llama, {"intermediate_size": 64}),
    "openai-community/gpt2": (GPT2, {}),
    "sentence-transformers/all-MiniLM-L6-v2": (Bert, {"intermediate_size": 64}),
}
TOKENIZER = ROOT / "tokenizer" / "testdata" / "wordpiece.json"
CHAT = {"chat_template": "{% for each in messages %}{{ each.content }}{% endfor %}"}
COMMIT = "0" * 40


def fill_hub_cache(cache):
    """Each model is also in folders/NAME."""
    for name, (kind, sizes) in MODELS.items():
        folder = cache / "folders" / name
        kind(SIZES | sizes).save_pretrained(folder)
        shutil.copy(TOKENIZER, folder / "tokenizer.json")
        (folder / "tokenizer_config.json").write_text(json.dumps(CHAT))
        entry = cache / f"models--{name.replace('/', '--')}"
        shutil.copytree(folder, entry / "snapshots" / COMMIT)
        (entry / "refs").mkdir()
        (entry / "refs" / "main").write_text(COMMIT)
