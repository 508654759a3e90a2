"""Runs examples/finetune_lora.py beside the plain script that is left without its marked lines."""

import re
import sys

import peft
import torch
import transformers as tf

from mpikit import ROOT, launch

EXAMPLE = ROOT / "examples/finetune_lora.py"


def assert_as_the_plain_script(model, folder, *options, processes=0):
    lines = EXAMPLE.read_text().splitlines(keepends=True)
    kept = [line for line in lines if not line.endswith("# meshcast\n")]
    assert len(lines) - len(kept) == 3
    assert "meshcast" not in "".join(kept)
    (folder / "plain.py").write_text("".join(kept))
    losses, logits, ids = [], [], torch.arange(3, 19)[None]
    for script, count in (folder / "plain.py", 0), (EXAMPLE, processes):
        output = folder / script.stem
        command = [sys.executable, script, "--model", model, "--output", output, *options]
        run = launch(command, count, timeout=900)
        run.succeeded()
        found = dict(re.findall(r"step (\d+): loss (\d+\.\d{5})", run.stdout))
        losses.append(torch.tensor(list(map(float, found.values()))))
        base = tf.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        untuned = base(ids).logits
        logits.append(peft.PeftModel.from_pretrained(base, output)(ids).logits)
    assert len(losses[0]) > 2
    torch.testing.assert_close(losses[1], losses[0], rtol=0, atol=1e-4)
    # Adam turns the rounding in a tiny gradient into a whole step, so weights agree less closely.
    learnt = (logits[0] - untuned).abs().max().item()
    assert (logits[1] - logits[0]).abs().max().item() < 1e-2 * learnt
    return losses
