"""python -m bench.llama.transformers_load FOLDER DTYPE"""

import sys

import torch
import transformers
from transformers import LlamaForCausalLM

from . import report, seconds


def load(folder: str, dtype: str) -> None:
    model = LlamaForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
    # A weight may only be mapped, and is then read when it is first used.
    for p in model.parameters():
        p.detach().view(-1)[:: 4096 // p.element_size()].sum()


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    report({"load": seconds(lambda: load(*sys.argv[1:]))})
