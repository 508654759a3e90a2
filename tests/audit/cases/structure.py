"""In-place methods, views, copies, exchange with other libraries, and local computation."""

import copy
import pickle

import numpy as np
import pytest

import meshcast as mc
from audit import Family, case, flags, indices, reals
from meshcast import dist


def in_place(name):
    register = case(Family.OPERATORS, f"Tensor.{name}", writes="x")
    register(lambda x=reals(5, 7, low=0.5), y=reals(7, low=0.5): getattr(x, name)(y))


for method in "add_", "sub_", "mul_", "div_", "pow_", "clip_":
    in_place(method)


def with_two_operands(name):
    register = case(Family.OPERATORS, f"Tensor.{name}", writes="x")
    register(lambda x=reals(5, 7), y=reals(7), z=reals(5, 7, low=0.5): getattr(x, name)(y, z))


for method in "addcmul_", "addcdiv_", "lerp_":
    with_two_operands(method)


@case(Family.ASSIGNMENT, "Tensor.masked_fill_", writes="x")
def masked_write(x=reals(5, 7), mask=flags(7)):
    x.masked_fill_(mask, 2.0)


@case(Family.ASSIGNMENT, "Tensor.scatter_", "Tensor.scatter_add_", writes="x")
def scattered_writes(x=reals(5, 7), index=indices(5, 1, 7), source=reals(1, 7)):
    x.scatter_(0, index, source).scatter_add_(0, index, source)


@case(Family.ASSIGNMENT, "Tensor.index_add_", writes="x")
def added_rows(x=reals(5, 7), index=indices(5, 3), source=reals(3, 7)):
    x.index_add_(0, index, source, alpha=2)


@case(Family.FUNCTIONS, "mc.median", "linalg.diagonal")
def middles(x=reals(5, 7)):
    return mc.median(x), *mc.median(x, 1), mc.linalg.diagonal(x, offset=1)


@case(Family.FUNCTIONS, "mc.allclose")
def closeness(x=reals(5, 7), y=reals(7)):
    return mc.allclose(x, y), mc.allclose(x, y, atol=100.0)


@case(Family.OPERATORS, "Tensor.neg_", "Tensor.abs_", "Tensor.sqrt_", "Tensor.exp_", writes="x")
def unary_writes(x=reals(5, 7)):
    x.neg_().abs_().sqrt_().exp_()


@case(Family.FUNCTIONS, "Tensor.transpose", "Tensor.unsqueeze")
def other_spellings_of_views(x=reals(5, 7)):
    return x.transpose(), x.transpose(1, 0), x.unsqueeze(1)


@case(Family.FUNCTIONS, "Tensor.squeeze_", "Tensor.unsqueeze_")
def change_axes_in_place(x=reals(5, 1, 7)):
    return (x * x).unsqueeze_(0).squeeze_(2), (-x).squeeze_()


@case(Family.FUNCTIONS, "mc.broadcast_arrays")
def broadcast_together(x=reals(5, 1), y=reals(7)):
    return tuple(mc.broadcast_arrays(x, y))


@case(Family.INDEXING, "Tensor.__iter__", "Tensor.__delitem__")
def rows(x=reals(3, 7)):
    with pytest.raises(TypeError):
        del x[0]
    return tuple(x)


@case(Family.INDEXING, "Tensor.__contains__")
def membership(x=reals(5, 7), y=reals(7)):
    return y in x


@case(Family.READING, "Tensor.__copy__", "Tensor.__deepcopy__", "Tensor.__reduce__")
def copies(x=reals(5, 7)):
    return [t.numpy() for t in (copy.copy(x), copy.deepcopy(x), pickle.loads(pickle.dumps(x)))]


@case(
    Family.READING,
    "Tensor.__dlpack__",
    "Tensor.__dlpack_device__",
    "Tensor.__array_function__",
    "mc.from_dlpack",
)
def exchange(x=reals(5, 7)):
    assert x.__dlpack_device__()[0] == (2 if x.device == "cuda" else 1)
    return np.from_dlpack(x, device="cpu"), np.sum(x, 0), mc.from_dlpack(x).numpy()


@case(Family.CALLBACKS, "mc.recompute")
def recompute_a_product(x=reals(5, 7), w=reals(7)):
    return mc.recompute(lambda a, b: mc.tanh(a * b), x, w)


@case(Family.CALLBACKS, "dist.local_map")
def local_product(x=reals(5, 7), w=reals(7)):
    mesh = x.process_mesh or w.process_mesh
    whole = [dist.Replicate()] * (mesh.ndim if mesh else 1)
    return dist.local_map(mc.multiply, [whole], [whole, whole])(x, w)


@case(Family.READING, "dist.dtensor_from_fn", "dist.dtensor_from_local")
def placed_by_hand(x=reals(6, 7)):
    mesh, dense = dist.ProcessMesh([0, 1]), dist.unshard_dtensor(x)
    made = dist.dtensor_from_fn(lambda: x, mesh, [dist.Shard(1)])
    joined = dist.dtensor_from_local({0: dense[:3], 1: dense[3:]}, mesh, [dist.Shard(0)])
    return made.numpy(), joined.numpy()
