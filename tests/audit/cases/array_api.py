"""The array API's functions that have no generated wrapper."""

import meshcast as mc
from audit import Family, case, indices, reals


@case(Family.FUNCTIONS, "mc.einsum")
def einsum_operands(x=reals(5, 7), y=reals(7, 5), z=reals(5)):
    return mc.einsum("ij,jk,k->i", x, y, z)


@case(Family.FUNCTIONS, "mc.tensordot")
def tensordot_count(x=reals(5, 7), y=reals(7, 5)):
    return mc.tensordot(x, y, axes=1)


@case(Family.FUNCTIONS, "mc.meshgrid")
def meshgrid_arguments(x=reals(5), y=reals(7)):
    return mc.meshgrid(x, y, indexing="ij")


@case(Family.FUNCTIONS, "mc.astype", "Tensor.to_device", "Tensor.__array_namespace__")
def cast_and_move(x=reals(5, 7)):
    xp = x.__array_namespace__()
    return xp.astype(x, xp.float32), xp.astype(x, x.dtype, copy=False), x.to_device(x.device)


@case(Family.FUNCTIONS, "mc.full", "Tensor.__complex__")
def full_of_a_tensor(value=reals()):
    return mc.full((5, 7), value), complex(value)


@case(Family.READING, "mc.result_type", "mc.can_cast", "mc.finfo", "mc.iinfo", meets=False)
def dtype_queries(x=reals(5, 7), n=indices(3, 7)):
    return mc.result_type(x, n).name, mc.can_cast(x, mc.float32), mc.finfo(x).eps, mc.iinfo(n).max
