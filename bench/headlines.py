"""The rows that a user would decide by."""

import re
from operator import attrgetter
from typing import NamedTuple

from .row import Row, Table, quantity
from .suites import CAPPED


class Headline(NamedTuple):
    work: str
    suite: str
    # It is matched against "work | peer". Of the rows that match, the fastest peer's counts.
    pattern: str
    in_readme: bool = False


HEADLINES = [
    Headline("A small GPT's step, compiled", "training", "dense, compiled", True),
    Headline("The same, data-parallel", "training", "data-parallel, compiled, 2 processes", True),
    Headline("The same, tensor-parallel", "training", "tensor-parallel, compiled, 2 proc", True),
    Headline("The same, with sharded weights", "stage_3", "the reference GPT, compiled"),
    Headline("The same, as a pipeline", "pipelines", "1F1B, compiled"),
    Headline("transformers' SmolLM2: a step, compiled", "torch_models", "dense, compiled", True),
    Headline("The same, not compiled", "torch_models", "dense, eager"),
    Headline("The same, compiled and tensor-parallel", "torch_models", "parallel, compiled"),
    Headline("transformers' SmolLM2: a token, compiled", "torch_models", "token, compiled", True),
    Headline("The same, not compiled", "torch_models", "token, eager"),
    Headline(
        "Our SmolLM2 in int8: a new token", "llama", r"SmolLM2, int8: a new token \| ll", True
    ),
    Headline("The same in int4", "llama", r"SmolLM2, int4: a new token \| ll"),
    Headline("The same in int8: a prompt token", "llama", "SmolLM2, int8: a prompt token"),
    Headline("BERT-base, 8 x 128 tokens", "models", "8 x 128, compiled", True),
    Headline("MiniLM from Go: a sentence", "serving", "32 in a call"),
    Headline("ResNet-50: a training step", "vision", "a training step"),
    Headline("ResNet-50: inference on 8 images", "vision", "inference, batch 8", True),
    Headline("A matrix product, 2,048 a side", "matmul", r"2048, 2 threads \| (?!the peak)"),
    Headline("`a + b` on 8x8, from Python", "dispatch", "8x8, dense"),
    Headline("Saving 1 GiB", "checkpoint", "^save, 2 processes"),
    Headline("Loading 1 GiB", "checkpoint", "^load, 2 processes"),
    Headline("The same, with warm pages", "checkpoint", "warm pages, 2 processes"),
]


def find(headline: Headline, table: Table) -> Row:
    rows = (r for r in table.rows if re.search(headline.pattern, f"{r.work} | {r.peer_name}"))
    return min(rows, key=attrgetter("peer"))


def table(tables: dict[str, Table], for_readme: bool = False) -> str:
    """Writes the README's few columns and rows, or all of them."""
    columns = ["Work", "Peer", "Our time / the peer's"]
    columns += [] if for_readme else ["Our time", "Of peak", "The ratio at AVX2"]
    lines = [columns, ["---"] * len(columns)]
    for headline in HEADLINES:
        row, capped = find(headline, tables[headline.suite]), tables.get(headline.suite + CAPPED)
        cells = [headline.work, row.peer_name, f"{row.ratio:.2f}", quantity(row.ours, row.unit)]
        cells += [row.of_peak, f"{find(headline, capped).ratio:.2f}" if capped else ""]
        if headline.in_readme or not for_readme:
            lines.append(cells[: len(columns)])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
