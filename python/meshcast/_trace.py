"""Records what a block of code converted, moved and ran."""

from __future__ import annotations

import functools
import os
from typing import NamedTuple, NoReturn, Self

from . import _c, _go
from ._errors import not_copied
from ._mesh import Placement, ProcessMesh, described_mesh, described_placement
from ._paths import encoded_path


class Conversion(NamedTuple):
    """A dense argument that was treated as replicated."""

    op: str
    argument: str
    mesh: ProcessMesh
    site: str
    """The user's line, as ``file:line``."""


class Collective(NamedTuple):
    """One logical exchange between ranks."""

    kind: str
    mesh_dim: str | None
    """The name of the mesh dim, or None between meshes."""
    nbytes: int
    """The largest buffer that one rank puts in or takes out."""
    op: str
    site: str
    no_rule: bool
    """Whether the op had to gather because it has no sharding rule."""


class Layout(NamedTuple):
    """Where a tensor lay. Both are None for a dense one."""

    mesh: ProcessMesh | None
    placements: list[Placement] | None


class TracedOp(NamedTuple):
    """One op, with a layout for each of its tensors."""

    op: str
    within: str
    """The op that the user called, of which this may be a step."""
    site: str
    inputs: list[Layout]
    """The operands as they were given."""
    planned: list[Layout]
    """The operands after conversion and resharding. Empty if the op ran as the ops that follow."""
    outputs: list[Layout]


class Transfer(NamedTuple):
    """A copy between devices."""

    op: str
    nbytes: int
    """The size of this process's shards, with replicas counted once."""
    site: str
    source: str
    target: str


class Action(NamedTuple):
    """A pipeline stage's work on one micro-batch."""

    kind: str
    """It is "forward", "backward", or "weights" for the part of that which is left until later."""
    stage: int
    microbatch: int
    position: int
    """The stage's place along the pipeline's mesh dim."""
    start: float
    end: float
    """When this process did its part, in seconds since it began."""


class Fallback(NamedTuple):
    """An op that ``meshcast.torch`` gathered, and PyTorch ran."""

    op: str
    site: str


class FusedGroup(NamedTuple):
    """Ops that ran as one pass over memory."""

    ops: list[str]
    stored: int
    """How many results were written to memory. The other ops' never were."""
    forwarded: int
    """How many reads took a value directly from the op that made it."""
    site: str


class DroppedStore(NamedTuple):
    """An op that never ran, because its result was overwritten or freed unread."""

    op: str
    site: str


class Trace:
    """What the calling thread did inside ``with mc.trace() as t:``."""

    def __init__(self) -> None:
        self._trace = _go.trace_new()

    def __enter__(self) -> Self:
        _go.sync()
        _c.set_scope(_go.scope_with_trace(self._trace))
        return self

    def __exit__(self, *exception: object) -> None:
        if not _c.forked():
            _c.set_scope(_go.scope_without_trace(self._trace))
            _go.sync()

    def __reduce__(self) -> NoReturn:
        raise not_copied(
            self, "copied or pickled", "keep its lists, such as collectives, or save it"
        )

    @property
    def conversions(self) -> list[Conversion]:
        """The implicit conversions, in order."""
        rows = _go.trace_conversions(self._trace)
        meshes = {grid: described_mesh(grid) for grid in {row.mesh for row in rows}}
        return [Conversion(op, name, meshes[grid], site) for op, name, grid, site in rows]

    @property
    def collectives(self) -> list[Collective]:
        """The collectives, in order."""
        rows = _go.trace_collectives(self._trace)
        return [Collective(row.kind, row.mesh_dim or None, *row[2:]) for row in rows]

    @property
    def ops(self) -> list[TracedOp]:
        """The ops and their placements, in the order in which they began."""
        mesh_of = functools.cache(described_mesh)

        def layout(of: _go.Layout) -> Layout:
            if not of.placements:
                return Layout(None, None)
            return Layout(mesh_of(of.mesh), [described_placement(p) for p in of.placements])

        return [
            TracedOp(*row[:3], *([layout(of) for of in layouts] for layouts in row[3:]))
            for row in _go.trace_ops(self._trace)
        ]

    @property
    def transfers(self) -> list[Transfer]:
        """The copies between devices, in order."""
        rows = _go.trace_transfers(self._trace)
        return [Transfer(*row) for row in rows]

    @property
    def schedule(self) -> list[Action]:
        """The actions of pipelines, in order."""
        return [Action(*row) for row in _go.trace_schedule(self._trace)]

    @property
    def fallbacks(self) -> list[Fallback]:
        """The ops that PyTorch ran on gathered tensors, in order."""
        return [Fallback(*row) for row in _go.trace_fallbacks(self._trace)]

    @property
    def fused_groups(self) -> list[FusedGroup]:
        """The passes that ran more than one op, in order."""
        rows = _go.trace_fused_groups(self._trace)
        return [FusedGroup(list(row.ops), *row[1:]) for row in rows]

    @property
    def dropped_stores(self) -> list[DroppedStore]:
        """The ops that never had to run."""
        rows = _go.trace_dropped_stores(self._trace)
        return [DroppedStore(*row) for row in rows]

    @property
    def launches(self) -> int:
        """The number of compute kernels run. A fused group counts once, on all ranks together."""
        return _go.trace_launches(self._trace)

    def summary(self) -> str:
        """Returns a table of what was converted and moved, by source line."""
        return _go.trace_summary(self._trace)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a timeline of ops, conversions and collectives, which ui.perfetto.dev opens."""
        _go.trace_save(self._trace, encoded_path("save", path))


def trace() -> Trace:
    """Returns a context manager that records this thread's conversions and collectives."""
    return Trace()
