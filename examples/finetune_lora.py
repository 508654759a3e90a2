"""Fine-tunes a language model with peft's LoRA on a mesh, and saves the adapter.

    python examples/finetune_lora.py --text book.txt --output adapter
    MESHCAST_DEVICE=cuda mpiexec -n 3 python examples/finetune_lora.py

Without the three lines that are marked, it is a plain PyTorch script. It needs the extra [torch],
transformers and peft, and downloads the model once.
"""

import argparse
import pydoc_data.topics
from pathlib import Path

import peft
import torch
import transformers

import meshcast.torch as mct  # meshcast
from meshcast.dist import ProcessMesh  # meshcast


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tunes a language model with LoRA.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="what to learn; by default, Python's manual")
    parser.add_argument("--output", default="adapter", help="the folder for the adapter")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=64)
    args = parser.parse_args()

    text = args.text.read_text() if args.text else "\n".join(pydoc_data.topics.topics.values())
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < args.length:
        parser.error(f"the text has {len(tokens)} tokens, fewer than --length")
    windows = tokens.unfold(0, args.length, 1)

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, lora)
    mct.parallelize(model, ProcessMesh([0, 1, 2], dim_names=["tp"]))  # meshcast
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)

    model.train()
    for step in range(args.steps):
        ids = windows[torch.randint(len(windows), (args.batch,))]
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.5f}", flush=True)
    model.save_pretrained(args.output)


if __name__ == "__main__":
    main()
