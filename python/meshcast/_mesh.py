"""Meshes and placements."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from . import _api, _c, _go_core
from ._errors import ArgumentTypeError, ArgumentValueError, Error, blamed, wrong_type
from ._nested import checked_array

_MAX_RANKS = 2**16
_Answer = TypeVar("_Answer")


class ProcessMesh(_c.Token):
    """An N-dimensional grid of ranks, given as nested lists of their ids.

    Meshes are equal when their shapes and ids are. Without ``dim_names``, the
    dims are d0, d1 and so on.
    """

    __slots__ = ("_names", "_ranks", "_shape")

    def __init__(self, ids: Any, dim_names: Sequence[str] | None = None) -> None:
        grid = checked_array("ProcessMesh", "ids", ids, limit=_MAX_RANKS)
        if grid.size > _MAX_RANKS:
            raise ArgumentValueError(
                f"ProcessMesh: ids must have at most {_MAX_RANKS} ranks, got {grid.size}"
            )
        if grid.size and grid.dtype.kind not in "iu":
            raise wrong_type("ProcessMesh", "ids", "nested lists of integers", grid.flat[0])
        names = None
        if dim_names is not None:
            if not isinstance(dim_names, list | tuple):
                raise wrong_type("ProcessMesh", "dim_names", "a list of strings", dim_names)
            names = [_api.text("ProcessMesh", "each of dim_names", name) for name in dim_names]
        ranks = [_api.integer("ProcessMesh", "ids", rank) for rank in grid.ravel().tolist()]
        self._own(_go_core.mesh_new(grid.shape, ranks, names))

    def _own(self, handle: _api.Handle) -> None:
        self._take(handle)
        grid = _go_core.mesh_grid(self)
        self._shape: tuple[int, ...] = tuple(grid.shape)
        self._ranks, self._names = tuple(grid.ranks), tuple(grid.names)

    @property
    def shape(self) -> list[int]:
        """The number of ranks along each mesh dim."""
        return list(self._shape)

    @property
    def ndim(self) -> int:
        """The number of mesh dims."""
        return len(self._shape)

    @property
    def process_ids(self) -> list[int]:
        """The rank ids in row-major order."""
        return list(self._ranks)

    @property
    def dim_names(self) -> list[str]:
        """The name of each mesh dim."""
        return list(self._names)

    def get_dim_size(self, name: str | int) -> int:
        """Returns the number of ranks along a mesh dim, given by name or by index."""
        return self._shape[self._dim("get_dim_size", name)]

    def get_mesh_with_dim(self, name: str | int, index: int) -> ProcessMesh:
        """Returns the ranks at one index of a mesh dim, as a mesh without that dim."""
        dim = self._dim("get_mesh_with_dim", name)
        index = _api.integer("get_mesh_with_dim", "index", index)
        return adopted_mesh(self._ask("get_mesh_with_dim", _go_core.mesh_slice, dim, index))

    def __getitem__(self, index: int) -> ProcessMesh:
        return self.get_mesh_with_dim(0, index)

    def _ask(self, op: str, function: Callable[..., _Answer], *args: int | str) -> _Answer:
        try:
            return function(self, *args)
        except Error as error:
            raise blamed(error, op) from None

    def _dim(self, op: str, name: str | int) -> int:
        if isinstance(name, str):
            return self._ask(op, _go_core.mesh_dim, _api.text(op, "name", name))
        if not -self.ndim <= _api.integer(op, "name", name) < self.ndim:
            raise ArgumentValueError(
                f"{op}: the mesh has {self.ndim} dims, so it has no dim {name}"
            )
        return name % self.ndim

    def _nested_ids(self) -> Any:
        return np.reshape(self._ranks, self._shape).tolist()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ProcessMesh):
            return NotImplemented
        return (self._shape, self._ranks) == (other._shape, other._ranks)

    def __hash__(self) -> int:
        return hash((self._shape, self._ranks))

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessMesh, (self._nested_ids(), self._names)

    def __repr__(self) -> str:
        return f"ProcessMesh({self._nested_ids()}, dim_names={self.dim_names})"


def adopted_mesh(handle: _api.Handle) -> ProcessMesh:
    """Returns the mesh that Go gave."""
    mesh = ProcessMesh.__new__(ProcessMesh)
    mesh._own(handle)
    return mesh


def described_mesh(grid: _go_core.Grid) -> ProcessMesh:
    """Returns the mesh that Go described."""
    return adopted_mesh(_go_core.mesh_new(*grid))


def dim_name(op: str, mesh: ProcessMesh, mesh_dim: str | int) -> str:
    """Checks a mesh and one of its dims, which is given by name or by index."""
    if not isinstance(mesh, ProcessMesh):
        raise wrong_type(op, "mesh", "a ProcessMesh", mesh)
    if not isinstance(mesh_dim, str | int):
        raise wrong_type(op, "mesh_dim", "a name or an index", mesh_dim)
    return mesh.dim_names[mesh._dim(op, mesh_dim)]


class Placement(_c.Token):
    """How a tensor lies along one mesh dim. Placements compare by value."""

    __slots__ = ()

    def __init__(self) -> None:
        raise ArgumentTypeError("Placement: use Shard, Replicate or Partial")

    def _arguments(self) -> tuple[int, ...]:
        return ()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Placement):
            return NotImplemented
        return (type(self), self._word) == (type(other), other._word)

    def __hash__(self) -> int:
        return hash((type(self), self._word))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(str, self._arguments()))})"


class Shard(Placement):
    """Cuts an axis of length n over k ranks into chunks of ceil(n/k), the last short or empty."""

    __slots__ = ()

    def __init__(self, dim: int) -> None:
        _c.Token.__init__(self, _api.KIND_SHARD, _api.integer("Shard", "dim", dim))

    @property
    def dim(self) -> int:
        """The axis that is cut."""
        return self._word

    def _arguments(self) -> tuple[int, ...]:
        return (self.dim,)


class Replicate(Placement):
    """Gives every rank the whole tensor."""

    __slots__ = ()

    def __init__(self) -> None:
        _c.Token.__init__(self, _api.KIND_REPLICATE, 0)


class Partial(Placement):
    """Gives every rank an addend of the tensor: a sum that is still pending."""

    __slots__ = ()

    def __init__(self) -> None:
        _c.Token.__init__(self, _api.KIND_PARTIAL, 0)


def described_placement(placement: _go_core.Placement) -> Placement:
    """Returns the placement that Go described."""
    if placement.kind == "shard":
        return Shard(placement.axis)
    return Partial() if placement.kind == "partial" else Replicate()
