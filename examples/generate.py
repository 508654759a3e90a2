"""Continues a text with GPT-2.

    python examples/generate.py "The capital of France is"
    python examples/generate.py --mesh 3 --temperature 0.8 --top-p 0.9 "Once upon a time"
    mpiexec -n 2 python examples/generate.py --mesh 2 "The capital of France is"

It needs the extra [models], and downloads the model once.
"""

import argparse

from pretrained import load, parser_for, say

import meshcast as mc
from meshcast.models import GPT2


def run(args: argparse.Namespace) -> None:
    model, tokenizer = load(GPT2, args)
    end = model.config.get("eos_token_id")
    tokens = model.generate(
        [tokenizer.encode(args.text).ids or [end or 0]],
        args.tokens,
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        generator=mc.Generator(args.seed),
        eos_token_id=end,
    )
    say(tokenizer.decode(tokens.tolist()[0]))


if __name__ == "__main__":
    parser = parser_for(__doc__, "openai-community/gpt2")
    add = parser.add_argument
    add("text")
    add("--tokens", type=int, default=32, help="how many to add")
    add("--temperature", type=float, default=0.0, help="0, the default, is greedy")
    add("--top-k", type=int, help="draw from this many of the likeliest tokens")
    add("--top-p", type=float, help="draw from the likeliest tokens with this much probability")
    add("--seed", type=int, default=0)
    try:
        run(parser.parse_args())
    except mc.Error as error:
        parser.exit(1, f"{error}\n")
