"""Runs a real model, compiled and not: python ours.py NAME RANKS DEVICE INPUTS RESULTS."""

import sys

import numpy as np

import meshcast as mc
from meshcast import dist
from meshcast.models import GPT2, Bert, Llama

NEW_TOKENS = 32


def run(name, ranks, inputs):
    kind = GPT2 if "gpt2" in name else Llama if "SmolLM" in name else Bert
    model = kind.from_pretrained(name, mesh=dist.ProcessMesh(list(range(ranks))) if ranks else None)
    compiled = mc.compile(model)
    # The first call captures, so only the second runs the fused op.
    compiled(**{key: np.ones_like(value) for key, value in inputs.items()})
    with mc.no_grad(), mc.trace() as trace:
        results = {"output compiled": compiled(**inputs), "output eager": model(**inputs)}
    fused = [c.kind for c in trace.collectives if c.op == "fused_multi_transformer"]
    assert compiled.op_counts()["fused_multi_transformer"] == 1, compiled.explain()
    # A Llama's table leaves a sum pending, which the fused op finishes first.
    assert fused == ["all_reduce"] * (2 * len(model.layers) + (kind is Llama) if ranks else 0)
    del compiled
    if kind is not Bert:
        for how in "compiled", "eager":
            tokens = model.generate(inputs["input_ids"], NEW_TOKENS, compile=how == "compiled")
            results[f"tokens {how}"] = tokens
    return {key: value.numpy() for key, value in results.items()}


if __name__ == "__main__":
    name, ranks, device, inputs, results = sys.argv[1:]
    with mc.default_device(device):
        found = run(name, int(ranks), dict(np.load(inputs)))
    np.savez(f"{results}{dist.process_index()}", **found)
