"""Placing, reading and assigning."""

import contextlib
import io

import numpy as np

import meshcast as mc
from audit import Family, case, indices, reals, takes_no_tensors
from audit.engine import FOREIGN
from meshcast import dist

takes_no_tensors("ProcessMesh.__init__")


def members(names):
    return [f"Tensor.{name}" for name in names.split()]


@case(Family.ASSIGNMENT, "Tensor.copy_", writes="x")
def copy(x=reals(5, 7), src=reals(7)):
    x.copy_(src)


@case(Family.ASSIGNMENT, "Tensor.fill_", writes="x")
def fill(x=reals(5, 7), value=reals()):
    x.fill_(value)


@case(Family.ASSIGNMENT, "Tensor.zero_", writes="x")
def zero(x=reals(5, 7)):
    x.zero_()


@case(Family.FUNCTIONS, *members("T mT reshape"))
def rearrange(x=reals(5, 7)):
    return x.T, x.mT, x.reshape(7, 5)


@case(Family.READING, "mc.asarray", "dist.shard_tensor", "dist.reshard")
def place(x=reals(5, 7)):
    moved = (
        dist.shard_tensor(x, FOREIGN, [dist.Shard(1)]),
        dist.reshard(x, FOREIGN, [dist.Partial()]),
    )
    assert all(t.process_mesh == FOREIGN for t in moved)
    return moved, mc.asarray(x), mc.asarray(x, mc.float32), mc.asarray(x, copy=True)


@case(Family.READING, *members("numpy tolist __array__"))
def read_values(x=reals(5, 7)):
    return x.numpy(), x.tolist(), np.array(x), np.asarray(memoryview(x))


@case(Family.READING, *members("item __bool__ __int__ __float__ __format__ __index__"))
def read_one_value(x=indices(9, 1, 1, low=1)):
    return x.item(), bool(x), int(x), float(x), f"{x:d}", range(9)[x.sum()]


@case(Family.READING, *members("shape ndim size dtype device __len__ __hash__ is_leaf"))
def read_metadata(x=reals(5, 7)):
    assert x.device == x.detach().device
    return x.shape, x.ndim, x.size, str(x.dtype), len(x), x in {x}, x.is_leaf


@case(Family.READING, "dist.visualize", *members("is_dist process_mesh placements local_shards"))
@case(Family.READING, "Tensor.__repr__")
def read_layout(x=reals(5, 7)):
    with mc.trace() as t, contextlib.redirect_stdout(io.StringIO()):
        dist.visualize(x)
        assert x.is_dist() == bool(x.process_mesh) == bool(x.placements) == ("mesh" in repr(x))
        pieces = x.local_shards().values()
    assert not t.collectives
    assert not any(piece.is_dist() for piece in pieces)
    assert all(np.isin(piece.numpy(), whole).all() for whole in [x.numpy()] for piece in pieces)
