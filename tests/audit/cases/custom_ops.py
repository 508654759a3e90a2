"""Custom ops in Python and from a library, with and without a sharding rule."""

import numpy as np

import meshcast as mc
from audit import Family, case, reals, takes_no_tensors
from ckit import example_ops

# It takes the kernel that mc.custom_op hands it.
takes_no_tensors("CustomOp.__init__")


def add_product(**rule):
    @mc.custom_op("product", **rule)
    def product(x, *, weights):
        return np.asarray(x) @ np.asarray(weights[0])

    product.register_backward(lambda grad, x, *, weights: (grad @ weights[0].T, x.T @ grad))

    @case(Family.CUSTOM_OPS, "mc.custom_op", "CustomOp.__call__")
    def custom_op_arguments(x=reals(5, 7), w=reals(7, 5)):
        return product(x, weights=[w])


add_product(signature="ik,kj->ij", split="ij", summed="k")
add_product()


@case(Family.CUSTOM_OPS, "CustomOp.__call__", follows="x")
def custom_op_gradient(x=reals(5, 7), gradient=reals(5, 7)):
    double = mc.custom_op("double", "ij->ij", split="ij")(lambda x: x * 2)
    double.register_backward(lambda grad, x: gradient)
    return mc.grad(double(x).sum(), x)


@case(Family.CUSTOM_OPS, "testing.check_op", meets=False)
def check_op(x=reals(2)):
    mc.testing.check_op(mc.sin, x)


@case(Family.CUSTOM_OPS, "mc.load_op_library")
def library_op(x=reals(5, 7, dtype="float32"), w=reals(7, dtype="float32")):
    return example_ops().row_scale(x, w, gain=3)
