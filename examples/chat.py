"""Chats with a Llama-family model, one line at a time.

    python examples/chat.py
    python examples/chat.py --quantize int8 --mesh 3 "What is the capital of France?"
    mpiexec -n 2 python examples/chat.py --mesh 2 --device cuda --dtype bfloat16

It needs the extra [models], and downloads the model once.
"""

import argparse
import json
import os
import queue
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from pretrained import file_of, load, parser_for, say

import meshcast as mc
from meshcast import dist
from meshcast.models import Llama


def from_first_process(numbers: list[int], length: int) -> list[int]:
    share = int(os.environ.get("MESHCAST_RANKS_PER_PROCESS", "1"))
    ranks = dist.ProcessMesh(list(range(dist.process_count() * share)))
    own = np.array([numbers if dist.process_index() == 0 else [0] * length], np.int64)
    pieces = dict.fromkeys(ranks.process_ids, own)
    return list(dist.dtensor_from_local(pieces, ranks, [dist.Shard(0)]).tolist()[0])


def typed_lines() -> Iterator[str]:
    """Only the first process has the keyboard. It calls the others often, lest they time out."""
    lines: queue.Queue[bytes] = queue.Queue()

    def read() -> None:
        with open(0, "rb", buffering=0, closefd=False) as keyboard:
            for line in keyboard:
                lines.put(line)
        lines.put(b"")

    if dist.process_index() == 0:
        threading.Thread(target=read, daemon=True).start()
    while True:
        say("> " * sys.stdin.isatty(), end="")
        line, length = None, -1
        while length < 0:
            try:
                line = lines.get(timeout=0.2)
            except queue.Empty:
                line = None
            [length] = from_first_process([-1 if line is None else len(line)], 1)
        if not length:
            return
        yield bytes(from_first_process(list(line or b""), length)).decode(errors="replace").strip()


def template_of(name: str) -> Any:
    """Returns the model's own way to write a conversation, and its special tokens."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    settings = json.loads(file_of(name, "tokenizer_config.json").read_bytes())
    text = settings.get("chat_template") or file_of(name, "chat_template.jinja").read_text()
    special = {
        key: token["content"] if isinstance(token, dict) else token
        for key in ("bos_token", "eos_token")
        if (token := settings.get(key))
    }
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(text, special), special


def run(args: argparse.Namespace) -> None:
    model, tokenizer = load(Llama, args)
    template, special = template_of(args.model)
    ends = [tokenizer.token_to_id(special.get("eos_token", "")), model.config.get("eos_token_id")]
    options = {
        "temperature": args.temperature,
        "top_k": 50 if args.temperature else None,
        "repetition_penalty": args.repetition_penalty,
        "generator": mc.Generator(args.seed),
        "eos_token_id": [int(end) for each in ends if each is not None for end in np.ravel(each)],
        "caches": model.new_caches(),
    }
    messages = []
    for line in filter(None, args.messages or typed_lines()):
        messages.append({"role": "user", "content": line})
        prompt = template.render(messages=messages, add_generation_prompt=True)
        ids, reply, shown = tokenizer.encode(prompt, add_special_tokens=False).ids, [], ""
        for token in model.stream([ids], args.tokens, **options):
            reply += token.tolist()
            # A character may take several tokens.
            text = tokenizer.decode(reply).rstrip("\ufffd")
            say(text[len(shown) :], end="")
            shown = text
        say("")
        messages.append({"role": "assistant", "content": shown})


if __name__ == "__main__":
    parser = parser_for(__doc__, "HuggingFaceTB/SmolLM2-135M-Instruct")
    add = parser.add_argument
    add("messages", nargs="*", help="what to say; by default, each line that you type")
    add("--tokens", type=int, default=256, help="the most in a reply")
    add("--temperature", type=float, default=0.0, help="0, the default, is greedy")
    add("--repetition-penalty", type=float, default=1.0)
    add("--device", default=mc.get_default_device(), help="such as cpu or cuda")
    add("--seed", type=int, default=0)
    try:
        arguments = parser.parse_args()
        with mc.default_device(arguments.device):
            run(arguments)
    except mc.Error as error:
        parser.exit(1, f"{error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "\n")
