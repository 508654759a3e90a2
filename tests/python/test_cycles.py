"""Python's collector frees cycles through the graph, but no callback that can still run."""

import gc
import threading
import weakref

import pytest

import meshcast as mc
from isolated import isolated
from pykit import leaf, on_line, values

X = values(4, 4)


class Keeps(mc.autograd.Function):
    @staticmethod
    def forward(ctx, x, box):
        ctx.box = box
        ctx.save_for_backward(x)
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


class Box:
    """A hook that keeps whatever is set on it."""

    def __call__(self, grad):
        self.ran = True
        return grad * 2


scale = mc.custom_op("scale")(lambda x, box: x * 2)
scale.register_backward(lambda grad, x, box: grad * 2)


# Each ties a box into a cycle, and returns a tensor through which w's gradient is 2.
def own_tensor(w, box):
    box.y = w * 1
    box.y.register_hook(box)
    return box.y + 0


def own_leaf(w, box):
    box.w = w
    w.register_hook(box)
    return w + 0


def later_tensors(w, box):
    y = w * on_line(mc.ones(w.shape))
    y.register_hook(box)
    box.tensors = y, y * y, mc.tanh(y) + y, y + 0
    return box.tensors[-1] + 0


def two_hooks(w, box):
    other, box.y = Box(), w * 0.5
    box.z = box.y * 1
    other.box = box
    box.y.register_hook(other)
    box.z.register_hook(box)
    return box.z + 0


def function_result(w, box):
    box.result = Keeps.apply(w, box)
    return box.result + 0


def custom_op_result(w, box):
    box.result = scale(w, box)
    return box.result + 0


def own_gradient(w, box):
    y = own_tensor(w, box)
    box.other = leaf(X)
    (box.other * y).sum().backward(create_graph=True)
    box.grad, w.grad = box.other.grad, None
    return y


CYCLES = [
    own_tensor,
    own_leaf,
    later_tensors,
    two_hooks,
    function_result,
    custom_op_result,
    own_gradient,
]


def handles():
    gc.collect()
    return mc.memory_stats()["handles"]


@pytest.mark.parametrize("tie", CYCLES)
def test_a_cycle_lives_as_long_as_it_can_run(tie):
    tie(leaf(X), Box())
    baseline = handles()
    w, box = leaf(X), Box()
    result, box, w = tie(w, box), weakref.ref(box), [w]
    gc.collect()
    assert box() is not None
    result.sum().backward(retain_graph=True)
    assert (w.pop().grad.numpy() == 2).all()
    gc.collect()
    assert box() is not None
    del result
    assert handles() == baseline
    assert box() is None


def test_a_ctx_may_hold_its_own_output():
    class Exp(mc.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.result = mc.exp(x)
            contexts.append(weakref.ref(ctx))
            return ctx.result

    contexts = []
    result = Exp.apply(leaf(X))
    contexts[0]().final = result
    del result
    gc.collect()
    assert contexts[0]() is None


@isolated
def test_a_finalizer_may_revive_the_graph_alone():
    class Reviver(Box):
        def __del__(self):
            revived.append(self.y + 0)

    revived, w = [], leaf(X)
    own_tensor(w, Reviver())
    gc.collect()
    gc.collect()
    revived[0].sum().backward()
    assert (w.grad.numpy() == 2).all()


@isolated
def test_collecting_while_other_threads_run_backward():
    def train(tie):
        for _ in range(40):
            w = leaf(values(200, 200) if tie is not own_gradient else X)
            tie(w, Box()).sum().backward()
            assert (w.grad.numpy() == 2).all()

    gc.freeze()
    threads = [threading.Thread(target=train, args=[tie]) for tie in CYCLES]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        gc.collect()
    gc.collect()
    assert not any(isinstance(anything, Box) for anything in gc.get_objects())
