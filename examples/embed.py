"""Embeds sentences with BERT, and prints how alike each pair is.

    python examples/embed.py "A cat sleeps." "The kitten naps." "Rates rose."
    python examples/embed.py --mesh 3 "A cat sleeps." "The kitten naps."
    mpiexec -n 2 python examples/embed.py --mesh 2 "A cat sleeps." "The kitten naps."

It needs the extra [models], and downloads the model once.
"""

import argparse
import itertools

from pretrained import load, parser_for, say

import meshcast as mc
from meshcast.models import Bert


def embed(model: Bert, ids: mc.Tensor, mask: mc.Tensor) -> mc.Tensor:
    """Returns unit vectors: each is the mean state of a text's tokens, scaled."""
    total = (model(ids, attention_mask=mask) * mask[..., None]).sum(axis=1)
    unit: mc.Tensor = total / mc.sqrt((total * total).sum(axis=-1, keepdims=True))
    return unit


def run(args: argparse.Namespace) -> None:
    model, tokenizer = load(Bert, args)
    rows = [tokenizer.encode(text).ids for text in args.text]
    longest = max(map(len, rows))
    ids = mc.asarray([row + [0] * (longest - len(row)) for row in rows])
    mask = mc.arange(longest) < mc.asarray([[len(row)] for row in rows])
    vectors = mc.compile(embed)(model, ids, mask).numpy()
    for text, vector in zip(args.text, vectors, strict=True):
        say(f"[{' '.join(f'{x:+.4f}' for x in vector[:4])} ...]  {text}")
    for i, j in itertools.combinations(range(len(rows)), 2):
        say(f"{vectors[i] @ vectors[j]:+.3f}  {args.text[i]} | {args.text[j]}")


if __name__ == "__main__":
    parser = parser_for(__doc__, "sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("text", nargs="+")
    try:
        run(parser.parse_args())
    except mc.Error as error:
        parser.exit(1, f"{error}\n")
