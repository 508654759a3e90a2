"""Measured ratios, and how they are written."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    """One line of the report. The target is the largest acceptable ratio."""

    work: str
    ours: float
    peer: float
    peer_name: str
    target: float | None
    unit: str = "s"
    # Our share of the most that the machine can compute or read, as peaks.py words it.
    of_peak: str = ""

    @property
    def ratio(self) -> float:
        return self.ours / self.peer

    @property
    def missed(self) -> bool:
        return self.target is not None and self.ratio > self.target

    def __str__(self) -> str:
        target = "" if self.target is None else f"{self.target:g}" + " (missed)" * self.missed
        ours, peer = (quantity(value, self.unit) for value in (self.ours, self.peer))
        cells = self.work, ours, self.peer_name, peer, f"{self.ratio:.3g}", target, self.of_peak
        return f"| {' | '.join(cells)} |"


@dataclass(frozen=True)
class Table:
    """A suite's rows, and what they were measured on."""

    title: str
    method: str
    processor: str
    blas: str
    rows: list[Row]


HEADER = "| Work | meshcast | Peer | Peer's | Ratio | Target | Of peak |\n|" + "---|" * 7

_PREFIXES = {
    "s": [(1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")],
    "B": [(2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB"), (1, "B")],
}


def quantity(value: float, unit: str) -> str:
    """Formats seconds, bytes or a count."""
    scales = _PREFIXES.get(unit, [(1, unit)])
    scale, name = next((each for each in scales if value >= each[0]), scales[-1])
    return f"{float(f'{value / scale:.3g}'):g} {name}".strip()
