"""Meshes, placements, and the functions that put tensors on them."""

from .._generated.dist import *  # noqa: F403
from .._generated.dist import __all__ as _generated
from .._mesh import Partial, Placement, ProcessMesh, Replicate, Shard
from ._place import shard_tensor
from ._process import barrier, process_count, process_index, set_timeout
from ._visualize import visualize

__all__ = [
    "Partial",
    "Placement",
    "ProcessMesh",
    "Replicate",
    "Shard",
    "barrier",
    "process_count",
    "process_index",
    "set_timeout",
    "shard_tensor",
    "visualize",
]
__all__ += _generated
