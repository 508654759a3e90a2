"""Real checkpoints against the transformers library. `make test-models` downloads and runs them.

The file's name keeps it out of a plain pytest run.
"""

import sys

import numpy as np
import pytest
import torch
import transformers

from mpikit import ROOT, launch

MINILM, DISTILGPT2 = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
NAMES = [MINILM, "google-bert/bert-base-uncased", DISTILGPT2, "openai-community/gpt2"]
TEXTS = ["A cat sleeps on the warm windowsill.", "The kitten naps.", "Interest rates rose again."]
PROMPTS = ["The capital of France is", "Once upon a time there"]
# Ranks in the mesh, and processes under mpiexec.
LAYOUTS = [(0, 0), (2, 0), (3, 0), (5, 0), (2, 2), (3, 3), (5, 5)]


@torch.no_grad()
def expected(name):
    """Returns the inputs, and what transformers makes of them."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if "gpt2" not in name:
        inputs = tokenizer(TEXTS, TEXTS[1:] + TEXTS[:1], padding=True, return_tensors="pt")
        model = transformers.BertModel.from_pretrained(name)
        return dict(inputs), {"output": model(**inputs).last_hidden_state}
    ids = tokenizer(PROMPTS, return_tensors="pt").input_ids
    model = transformers.GPT2LMHeadModel.from_pretrained(name)
    mask = torch.ones_like(ids)
    tokens = model.generate(ids, attention_mask=mask, max_new_tokens=32, do_sample=False)
    return {"input_ids": ids}, {"output": model(ids).logits, "tokens": tokens}


@pytest.fixture(scope="module", params=NAMES)
def reference(request):
    return request.param, *expected(request.param)


@pytest.mark.parametrize(("ranks", "processes"), LAYOUTS)
def test_a_model_agrees(reference, ranks, processes, tmp_path):
    name, inputs, want = reference
    np.savez(tmp_path / "inputs", **{key: value.numpy() for key, value in inputs.items()})
    script = ROOT / "tests" / "models" / "ours.py"
    command = [sys.executable, script, name, ranks, "inputs.npz", "results"]
    launch(command, processes, timeout=900, cwd=tmp_path).succeeded()
    output = want["output"].numpy()
    for process in range(processes or 1):
        with np.load(tmp_path / f"results{process}.npz") as got:
            for how in "compiled", "eager":
                bound = 1e-4 * np.abs(output).max()
                np.testing.assert_allclose(got[f"output {how}"], output, 0, bound, strict=True)
                if "tokens" in want:
                    np.testing.assert_array_equal(got[f"tokens {how}"], want["tokens"].numpy())


def example(name, processes, *arguments):
    run = launch([sys.executable, ROOT / "examples" / name, *arguments], processes, timeout=900)
    run.succeeded()
    return run.stdout


@pytest.mark.parametrize("processes", [0, 2])
def test_the_generate_example(processes):
    tokens = expected(DISTILGPT2)[1]["tokens"][0]
    want = transformers.AutoTokenizer.from_pretrained(DISTILGPT2).decode(tokens)
    got = example("generate.py", processes, "--model", DISTILGPT2, "--mesh", 2, PROMPTS[0])
    assert got == want + "\n"


@torch.no_grad()
def test_the_embed_example():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    model = transformers.BertModel.from_pretrained(MINILM)
    means = [model(**tokenizer(text, return_tensors="pt"))[0].mean(1) for text in TEXTS]
    want = [torch.cosine_similarity(means[i], means[j]).item() for i, j in [(0, 1), (0, 2), (1, 2)]]
    lines = example("embed.py", 0, "--mesh", 3, *TEXTS).splitlines()
    assert [float(line.split()[0]) for line in lines[3:]] == pytest.approx(want, abs=6e-4)
