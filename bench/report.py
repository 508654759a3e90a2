"""Keeps each suite's latest rows, and writes them as tables, a chart and the manual's headlines."""

from __future__ import annotations

import json
import os
import platform
import re
import sys
from collections import Counter
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

from . import headlines, processor
from .causes import cause_of
from .chart import draw
from .launch import ROOT
from .row import HEADER, Row, Table
from .suites import CAPPED, SUITES

RESULTS = Path(__file__).parent / "results"
HEAD = """# Benchmark tables

`make bench ARGS=--publish` writes this page. [Benchmarks](benchmarks.md) has the method, the chart
and the main rows. A ratio is meshcast's figure over the peer's, and a target is the largest ratio
that we accept."""
START, END = "<!-- make bench ARGS=--publish writes from here -->", "<!-- to here -->"
PEERS = {
    "torch": "PyTorch",
    "jax": "JAX",
    "onnxruntime": "ONNX Runtime",
    "llama-cpp-python": "llama-cpp-python",
    "paddlepaddle": "Paddle",
    "transformers": "transformers",
}


def keep(name: str, table: Table) -> None:
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps(asdict(table)))


def forget(name: str) -> None:
    (RESULTS / f"{name}.json").unlink(missing_ok=True)


def kept() -> dict[str, Table]:
    tables = {}
    for name in SUITES:
        if (path := RESULTS / f"{name}.json").exists():
            saved = json.loads(path.read_text())
            tables[name] = Table(**saved | {"rows": [Row(**row) for row in saved["rows"]]})
    return tables


def machine(tables: dict[str, Table]) -> str:
    cores, vectors = len(os.sched_getaffinity(0)), " with AVX-512" * processor.has_avx512()
    peers = ", ".join(f"{label} {metadata.version(package)}" for package, label in PEERS.items())
    libraries = Counter(table.blas for table in tables.values()).most_common(1)
    return (
        f"Measured on {cores} cores of {processor.name()}{vectors}, under {platform.system()} and "
        f"Python {platform.python_version()}.\nPeers: {peers}."
        + "".join(f" PyTorch's products are {name}'s." for name, _ in libraries)
    )


def section(name: str, table: Table) -> str:
    """Writes a table, and below it why its targets are missed."""
    missed = (cause_of(name.removesuffix(CAPPED), row) for row in table.rows if row.missed)
    causes = "\n".join(f"- {cause}" for cause in dict.fromkeys(missed) if cause)
    parts = [f"## {table.title}", table.method, "\n".join([HEADER, *map(str, table.rows)])]
    return "\n\n".join(filter(None, [*parts, causes and f"Misses:\n\n{causes}"]))


def write(page: Path = RESULTS / "tables.md", head: str = "# Benchmark tables") -> Path:
    """Writes every table on a page, and the chart beside it."""
    tables = kept()
    page.parent.mkdir(exist_ok=True)
    draw({name: table.rows for name, table in tables.items()}, page.parent / "benchmarks.svg")
    sections = (section(name, table) for name, table in tables.items())
    page.write_text("\n\n".join([head, machine(tables), *sections]) + "\n")
    return page


def fill(page: Path, *parts: str) -> None:
    """Replaces the generated part of a page that is otherwise written by hand."""
    new = "\n\n".join([START, *parts, END])
    text, count = re.subn(f"(?s){START}.*{END}", lambda _: new, page.read_text())
    if count != 1:
        sys.exit(f"{page} has lost its lines {START} and {END}")
    page.write_text(text)


def publish() -> Path:
    tables = kept()
    here = [name for name, table in tables.items() if table.processor == processor.name()]
    if missing := [name for name in SUITES if name not in here]:
        sys.exit(f"the manual needs every suite from this processor: first run {' '.join(missing)}")
    if unexplained := [
        f"\n  {name}: {row}"
        for name, table in tables.items()
        for row in table.rows
        if row.missed and not cause_of(name.removesuffix(CAPPED), row)
    ]:
        sys.exit(
            f"profile these misses, and explain them in bench/causes.py:{''.join(unexplained)}"
        )
    chart = "![Each ratio over its target](benchmarks.svg)"
    fill(ROOT / "docs" / "benchmarks.md", machine(tables), headlines.table(tables), chart)
    fill(ROOT / "README.md", headlines.table(tables, for_readme=True))
    return write(ROOT / "docs" / "benchmark-tables.md", HEAD)
