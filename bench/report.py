"""Keeps each suite's latest rows, and writes them as tables under a chart."""

from __future__ import annotations

import json
import os
import platform
import sys
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path

from .chart import draw
from .row import HEADER, Row
from .suites import SUITES

RESULTS = Path(__file__).parent / "results"
MANUAL = Path(__file__).resolve().parents[1] / "docs" / "benchmarks.md"
MARKER = "<!-- make bench ARGS=--publish writes the rest of this page. -->"
PEERS = {
    "torch": "PyTorch",
    "jax": "JAX",
    "onnxruntime": "ONNX Runtime",
    "llama-cpp-python": "llama-cpp-python",
    "paddlepaddle": "Paddle",
    "transformers": "transformers",
}


@dataclass(frozen=True)
class Table:
    title: str
    method: str
    rows: list[Row]

    def __str__(self) -> str:
        rows = "\n".join([HEADER, *map(str, self.rows)])
        return "\n\n".join(filter(None, [f"### {self.title}", self.method, rows]))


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


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    cpu = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    name = cpu.get("model name", platform.machine())
    family = f" (family {cpu['cpu family']})" if "cpu family" in cpu else ""
    vectors = " with AVX-512" * ("avx512f" in cpu.get("flags", ""))
    peers = ", ".join(f"{label} {metadata.version(package)}" for package, label in PEERS.items())
    return (
        f"Measured on {len(os.sched_getaffinity(0))} cores of {name}{family}{vectors}, under "
        f"{platform.system()} and Python {platform.python_version()}.\nPeers: {peers}."
    )


def write(page: Path = RESULTS / "ratios.md", head: str = "# Benchmarks") -> Path:
    """Writes the page, and its chart beside it."""
    tables, chart = kept(), page.with_suffix(".svg")
    page.parent.mkdir(exist_ok=True)
    draw({table.title: table.rows for table in tables.values()}, chart)
    picture = f"![Each ratio over its target]({chart.name})"
    page.write_text("\n\n".join([head, machine(), picture, *map(str, tables.values())]) + "\n")
    return page


def publish() -> Path:
    if missing := [name for name in SUITES if name not in kept()]:
        sys.exit(f"the manual needs every suite: first run {' '.join(missing)}")
    return write(MANUAL, MANUAL.read_text().partition(MARKER)[0] + MARKER)
