"""Backward, grad, hooks, no_grad and Function."""

import numpy as np
import pytest

import meshcast as mc
from meshcast import dist
from pykit import assert_close, leaf, on_line, refused, values

X, Y = values(5, 2), values(5, 2, seed=1)
LEAVES = pytest.mark.parametrize("new", [leaf, lambda data: on_line(leaf(data))])


def function(forward, backward):
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Mine", (mc.autograd.Function,), methods).apply


@LEAVES
def test_backward_accumulates_until_the_graph_is_freed(new):
    x = new(X)
    loss = (x * x).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert_close(x.grad, 4 * X)
    assert x.grad.placements == x.placements
    with refused(RuntimeError, "backward", "retain_graph", unchanged=[x]):
        loss.backward()


@LEAVES
def test_grad_gives_second_derivatives_and_leaves_grad_alone(new):
    x, unused = new(X), new(Y)
    first, nothing = mc.grad(x**3, [x, unused], Y, create_graph=True, allow_unused=True)
    assert_close(first, 3 * X**2 * Y)
    assert_close(mc.grad(first.sum(), x)[0], 6 * X * Y)
    assert nothing is x.grad is None


@LEAVES
def test_hooks_replace_the_gradient_until_removed(new):
    x = new(X)
    handle = x.register_hook(lambda grad: grad * 2)
    (x * on_line(Y)).sum().backward()
    assert_close(x.grad, 2 * Y)
    handle.remove()
    x.grad = None
    (x * Y).sum().backward()
    assert_close(x.grad, Y)


def test_a_hooks_own_exception_comes_through():
    x = leaf(X)
    x.register_hook(lambda grad: {}["mine"])
    with pytest.raises(KeyError, match="mine"):
        x.sum().backward()
    assert x.grad is None


def test_no_grad_as_block_and_decorator():
    x = leaf(X)

    @mc.no_grad()
    def steps():
        yield x * 2

    with pytest.raises(ZeroDivisionError), mc.no_grad():
        assert not (x * 2).requires_grad
        with mc.enable_grad():
            assert (x * 2).requires_grad
        raise ZeroDivisionError
    running = steps()
    assert not next(running).requires_grad
    assert mc.is_grad_enabled()


@LEAVES
def test_function_with_saved_tensors_has_a_second_derivative(new):
    def forward(ctx, power, x):
        ctx.power = power
        ctx.save_for_backward(x)
        return x**power

    def backward(ctx, grad):
        return None, grad * ctx.power * ctx.saved_tensors[0] ** (ctx.power - 1)

    x = new(X)
    (first,) = mc.grad(function(forward, backward)(3, x).sum(), x, create_graph=True)
    assert_close(first, 3 * X**2)
    assert_close(mc.grad(first.sum(), x)[0], 6 * X)


def test_function_converts_lists_and_keywords_and_returns_several_results():
    def forward(ctx, pair, *, bias):
        assert all(t.is_dist() for t in (*pair, bias))
        return pair[0] + bias, "label", pair[1] * 2

    def backward(ctx, first, label, second):
        assert label is None
        return [first, second * 2], first

    a, b, bias = on_line(leaf(X)), leaf(Y), leaf(X)
    first, label, second = function(forward, backward)([a, b], bias=bias)
    assert label == "label"
    assert_close(second, 2 * Y)
    (first * Y).sum().backward()
    for tensor, want in (a, Y), (b, 0 * Y), (bias, Y):
        assert_close(tensor.grad, want)
    assert not bias.grad.is_dist()


def test_needs_input_grad_follows_the_parameters_not_the_call():
    def forward(ctx, a, b):
        ctx.seen = ctx.needs_input_grad
        return a + b, ctx.seen

    assert function(forward, None)(b=leaf(X), a=mc.asarray(Y))[1] == (False, True)


@pytest.mark.parametrize(
    ("builtin", "backward"),
    [
        (ValueError, lambda ctx, g: g),
        (ValueError, lambda ctx, g: (g, g, None)),
        (ValueError, lambda ctx, g: ([g], g, None)),
        (ValueError, lambda ctx, g: ([g, g], g, g)),
        (TypeError, lambda ctx, g: ([g, g], "text", None)),
    ],
)
def test_function_refuses_gradients_that_do_not_fit(builtin, backward):
    a, b, c = leaf(X), leaf(X), leaf(X)
    y = function(lambda ctx, pair, c, k: pair[0] + pair[1] + c * k, backward)([a, b], c, 1)
    with refused(builtin, "Mine", "gradient", unchanged=[a, b, c]):
        y.backward(np.ones_like(X))


def test_function_refuses_a_gradient_of_the_wrong_shape():
    x = leaf(X)
    y = function(lambda ctx, x: x * 1, lambda ctx, grad: grad.T)(x)
    with refused(ValueError, "Mine_backward", "of x", "(2, 5)", unchanged=[x]):
        y.backward(X)


@LEAVES
def test_a_leaf_that_was_frozen_for_a_while_keeps_its_graphs_and_hooks(new):
    x = new(X)
    x.register_hook(lambda grad: grad * 10)
    earlier = (x * x).sum()
    x.requires_grad = False
    frozen = (x * 7).sum()
    x.requires_grad = True
    (earlier + frozen + x.sum()).backward()
    assert_close(x.grad, 10 * (2 * X + 1))
    later, x.grad = x.sum(), None
    x.requires_grad = False
    later.backward()
    assert x.grad is None


@LEAVES
def test_a_hook_that_writes_to_the_gradient_must_return_it(new):
    def mask(grad):
        grad[0] = 0

    x = new(X)
    x.register_hook(mask)
    x.register_hook(lambda grad: grad.mul_(2))
    with pytest.warns(UserWarning, match="return the argument"):
        x.backward(Y)
    assert_close(x.grad, 2 * Y)


def test_a_fill_value_gets_its_gradient():
    value = mc.asarray(2.0, requires_grad=True)
    like = dist.shard_tensor(np.ones((5, 2), "float32"), dist.ProcessMesh([0, 1]), [dist.Shard(0)])
    (mc.full((3,), value).sum() + mc.full_like(like, value).sum()).backward()
    assert float(value.grad) == 13
