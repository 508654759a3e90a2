"""Backward, what happens inside it, and the callbacks that it runs."""

import meshcast as mc
from audit import Family, case, reals


def gradient_of(leaf):
    assert (leaf.grad.process_mesh, leaf.grad.placements) == (leaf.process_mesh, leaf.placements)
    assert leaf.grad.device == leaf.device
    return leaf.grad


@case(Family.ASSIGNMENT, "Tensor.grad", follows="x")
def set_grad(x=reals(5, 7), value=reals(5, 7)):
    x.grad = value
    return gradient_of(x)


@case(Family.BACKWARD, "Tensor.requires_grad", "Tensor.requires_grad_")
def new_leaf(x=reals(5, 7)):
    leaf = x.detach().requires_grad_()
    (leaf * leaf).sum().backward()
    return gradient_of(leaf), leaf.requires_grad


@case(Family.BACKWARD, "Tensor.backward", follows="x")
def backward_seed(x=reals(5, 7), seed=reals(5, 7)):
    mc.tanh(x).backward(seed)
    return gradient_of(x)


@case(Family.BACKWARD, "mc.grad", follows="x")
def grad_seed(x=reals(5, 7), seed=reals(5, 7)):
    return mc.grad(mc.tanh(x), x, seed, create_graph=True)


@case(Family.BACKWARD, "mc.grad", meets=False, crosses_meshes=True)
def grad_of_unrelated_outputs(x=reals(5, 7), y=reals(7), z=reals()):
    return mc.grad([mc.sin(t).sum() for t in (x, y, z)], [z, y, x], create_graph=True)


@case(Family.INSIDE_BACKWARD, "Tensor.backward", follows="x w")
def saved_tensors_and_constants(x=reals(5, 7), w=reals(7, low=0.5)):
    (mc.maximum(x, w).max(axis=0) ** w).mean().backward()
    return gradient_of(x), gradient_of(w)


@case(Family.INSIDE_BACKWARD, "Tensor.grad", follows="w")
def accumulation(w=reals(7), x=reals(5, 7)):
    (w * w).sum().backward()
    (x * w).sum().backward()
    (w * w).sum().backward()
    return gradient_of(w)


@case(Family.INSIDE_BACKWARD, "mc.grad", follows="x w")
def second_derivatives(x=reals(5, 7), w=reals(7, 5)):
    first = mc.grad(mc.tanh(x @ w).sum(), [x, w], create_graph=True)
    return mc.grad([(g * g).sum() for g in first], [x, w], create_graph=True)


@case(Family.CALLBACKS, "Tensor.register_hook", follows="x")
def hook_on_a_leaf(x=reals(5, 7), replacement=reals(5, 7)):
    x.register_hook(lambda grad: replacement.detach())
    (x * x).sum().backward()
    return gradient_of(x)


@case(Family.CALLBACKS, "Tensor.register_hook", follows="x")
def hook_on_a_result(x=reals(5, 7), replacement=reals(5, 7)):
    y = mc.sin(x)
    y.register_hook(lambda grad: replacement.detach())
    y.sum().backward()
    return gradient_of(x)


class Affine(mc.autograd.Function):
    @staticmethod
    def forward(ctx, x, scales, *, shift):
        assert x.process_mesh == scales[0].process_mesh == shift.process_mesh
        ctx.save_for_backward(x, scales[0])
        return x * scales[0] + shift

    @staticmethod
    def backward(ctx, grad):
        x, scale = ctx.saved_tensors
        return grad * scale, [(grad * x).sum(axis=0)], grad.sum(axis=0)


@case(Family.CALLBACKS, "Function.apply", "FunctionCtx.save_for_backward")
def function_arguments(x=reals(5, 7), scale=reals(7), shift=reals(7)):
    return Affine.apply(x, [scale], shift=shift)


def returning(result, gradient):
    """Returns a Function whose two directions give what the callables do."""
    directions = {"forward": lambda ctx, x: result(x), "backward": lambda ctx, g: gradient(g)}
    return type("Returning", (mc.autograd.Function,), directions)


@case(Family.CALLBACKS, "Function.forward")
def function_result(x=reals(5, 7), result=reals(5, 7)):
    return returning(lambda _: result, mc.sin).apply(x)


@case(Family.CALLBACKS, "Function.backward", follows="x")
def function_gradient(x=reals(5, 7), gradient=reals(5, 7)):
    returning(mc.sin, lambda _: gradient).apply(x).sum().backward()
    return gradient_of(x)
