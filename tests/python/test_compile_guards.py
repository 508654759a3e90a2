"""A compiled call follows what it depends on, however it reaches that."""

import array
import contextvars
import dataclasses
import functools
import gc
import sys
import threading
import types
import weakref
from importlib import import_module as find

import pytest

import meshcast as mc
from meshcast import dist, nn

STORIES = []
GAIN = 0.0


def story(make):
    """make returns a function of x that multiplies by a gain, and what sets the gain."""
    STORIES.append(make)
    return make


def setter(holder, name="gain"):
    return functools.partial(setattr, holder, name)


def item_setter(holder, key):
    return functools.partial(holder.__setitem__, key)


class Scale(nn.Module):
    def __init__(self, gain=0.0):
        self.gain = gain

    def forward(self, x):
        return x * self.gain


@story
def an_attribute():
    module = Scale()
    return module, setter(module)


@story
def a_global_as_an_attribute_of_the_own_module():
    def own():
        return sys.modules[__name__]

    return lambda x: x * own().GAIN, item_setter(globals(), "GAIN")


@story
def a_child_in_a_plain_list():
    module = nn.Identity()
    module.parts = [Scale()]
    return lambda x: module.parts[0](x), lambda gain: module.parts.__setitem__(0, Scale(gain))


@story
def a_gradient_that_is_assigned():
    w = nn.Parameter(mc.ones(2))
    return lambda x: x * (w.grad * 1), lambda gain: setattr(w, "grad", mc.full(2, gain))


@story
def a_gradient_from_backward():
    w = nn.Parameter(mc.ones(2))

    def assign(gain):
        w.grad = None
        if gain != 2:
            (w * gain).sum().backward()

    return lambda x: x * (2 if w.grad is None else w.grad), assign


@story
def a_tensors_attribute():
    w = nn.Parameter(mc.ones(2))
    return lambda x: x * w.gain, setter(w)


@story
def an_inherited_slot():
    base = type("Base", (), {"__slots__": ("gain",), "__module__": __name__})
    options = type("Options", (base,), {"__slots__": (), "__module__": __name__})()
    return lambda x: x * options.gain, setter(options)


@story
def a_global_of_an_operator():
    class Gained:
        def __mul__(self, x):
            return x * GAIN

    gained = Gained()
    return lambda x: gained * x, item_setter(globals(), "GAIN")


@story
def a_global_of_a_constructor():
    class Gained(Scale):
        def __init__(self):
            super().__init__(GAIN)

    return lambda x: Gained()(x), item_setter(globals(), "GAIN")


@dataclasses.dataclass
class Table:
    rows: list

    def __getitem__(self, i):
        return self.rows[i]


@story
def a_long_list_behind_an_operator():
    holder = types.SimpleNamespace(table=Table([0.0] * 300))
    return lambda x: x * holder.table[7], item_setter(holder.table.rows, 7)


@story
def a_module_of_a_package():
    package, options = types.ModuleType("package"), types.ModuleType("package.options")
    package.options = options
    return lambda x: x * package.options.gain, setter(options)


@story
def a_module_that_is_imported_in_the_call():
    def function(x):
        from options_of_a_story import gain

        return x * gain

    sys.modules["options_of_a_story"] = options = types.ModuleType("options_of_a_story")
    return function, setter(options)


@story
def a_bound_method_of_a_dict():
    options = {}
    get = options.get
    return lambda x: x * get("gain"), item_setter(options, "gain")


@story
def a_view_of_a_dict():
    options = {}
    proxy = types.MappingProxyType(options)
    return lambda x: x * proxy["gain"], item_setter(options, "gain")


@story
def a_weak_reference():
    options = Table([])
    reference = weakref.ref(options)
    return lambda x: x * reference().gain, setter(options)


@story
def a_buffer():
    gains = array.array("d", [0])
    return lambda x: x * gains[0], item_setter(gains, 0)


@story
def a_context_variable():
    gain = contextvars.ContextVar("gain")
    return lambda x: x * gain.get(), gain.set


@story
def a_threads_own_attribute():
    options = threading.local()
    return lambda x: x * options.gain, setter(options)


@story
def a_function_that_is_reloaded():
    def function(x):
        return x

    return function, lambda gain: setattr(
        function, "__code__", eval(f"lambda x: x*{gain}").__code__
    )


@story
def a_custom_ops_gradient():
    identity, gains = mc.custom_op("identity", "...->...")(lambda x: x * 1), [0.0]
    identity.register_backward(lambda grad, x: grad * gains[0])

    def function(x):
        with mc.enable_grad():
            leaf = x.detach().requires_grad_()
            return mc.autograd.grad(identity(leaf).sum(), leaf)[0]

    return function, item_setter(gains, 0)


@story
def a_learning_rate():
    optimizer = mc.optim.SGD([nn.Parameter(mc.ones(2))], lr=0.5)
    return lambda x: x * optimizer.param_groups[0]["lr"], item_setter(optimizer._groups[0], "lr")


@story
def a_learning_rate_in_a_state_dict():
    optimizer = mc.optim.SGD([nn.Parameter(mc.ones(2))], lr=0.5)
    assign = item_setter(optimizer.param_groups[0], "lr")
    return lambda x: x * optimizer.state_dict()["param_groups"][0]["lr"], assign


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("make", STORIES)
def test_a_change_is_seen(make, train):
    function, assign = make()
    compiled, x = mc.compile(function, train=train), mc.ones(2)
    for gain in 2.0, 5.0, 2.0, 3.0:
        assign(gain)
        assert [compiled(x).tolist() for _ in range(3)] == [[gain, gain]] * 3
    if "learning_rate" not in make.__name__ and (train or make is not a_custom_ops_gradient):
        assert compiled.eager_calls == 0, compiled.explain()
        assert compiled.captures <= 4


def test_a_data_set_beside_a_model_is_not_looked_at():
    trainer = types.SimpleNamespace(model=Scale(2.0), samples=Table([object()] * 70_000))
    compiled = mc.compile(lambda x: trainer.model(x), strict=True)
    assert [compiled(mc.ones(())).item() for _ in range(2)] == [2, 2]


def test_an_arguments_gradient_is_read():
    w, compiled = nn.Parameter(mc.ones(2)), mc.compile(lambda w: w.grad * 2)
    for gain, is_frozen in (2.0, False), (5.0, False), (3.0, True), (4.0, True):
        w.requires_grad_(not is_frozen).grad = mc.full(2, gain)
        assert compiled(w).tolist() == [2 * gain] * 2


def test_a_gradient_is_cleared_in_every_call():
    layer = nn.Linear(2, 2)
    compiled = mc.compile(lambda x: (layer.zero_grad(), x + 1)[1])
    for _ in range(3):
        layer(mc.ones(2)).sum().backward()
        compiled(mc.ones(2))
        assert layer.weight.grad is None


def test_constants_follow_the_default_device():
    compiled = mc.compile(lambda: mc.ones(2) * 3)
    for device in "meta", "meta", "cpu", "cpu", "meta":
        with mc.default_device(device):
            assert compiled().device == device


@pytest.mark.parametrize("train", [False, True])
def test_settings_inside_the_call_hold_in_a_replay(train):
    mesh = dist.ProcessMesh([0, 1])

    def function(x):
        with mc.default_device("meta"):
            absent = mc.ones(2), mc.randn(2), mc.arange(2), mc.asarray([1.0])
        return *absent, x * dist.dtensor_from_fn(mc.ones, mesh, [dist.Shard(0)], (2,))

    compiled, x = mc.compile(function, train=train), mc.ones(2)
    for _ in range(3):
        got, want = ([(t.device, t.placements) for t in f(x)] for f in (compiled, function))
        assert got == want


@pytest.mark.parametrize("fate", ["dropped", "in a cycle", "kept"])
def test_a_module_that_the_call_builds_needs_no_new_capture(fate):
    kept = []

    def function(x):
        softmax = nn.Softmax(-1)
        softmax.__dict__["itself"] = softmax if fate == "in a cycle" else None
        kept.append(softmax if fate == "kept" else weakref.ref(softmax))
        return softmax(x)

    compiled = mc.compile(function)
    gc.disable()
    try:
        for i in range(200):
            assert compiled(mc.ones(2 + i % 2 * 2))[0].item() == 1 / (2 + i % 2 * 2)
    finally:
        gc.enable()
    assert len(kept) == compiled.captures == 2
    assert fate == "kept" or [each() for each in kept] == [None, None]


def test_an_attribute_does_not_guard_the_global_of_its_name(monkeypatch):
    settings = types.SimpleNamespace(GAIN=2.0)
    fast = mc.compile(lambda x: x * settings.GAIN)
    for unrelated in 1.0, 3.0, 5.0:
        monkeypatch.setitem(globals(), "GAIN", unrelated)
        assert fast(mc.ones(2)).tolist() == [2.0, 2.0]
    assert fast.captures == 1


def scaled(x):
    return x * GAIN


@pytest.mark.parametrize("step", [lambda x: x.scaled(), lambda x: x * find(__name__).GAIN])
def test_a_global_is_guarded_however_it_is_reached(step, monkeypatch):
    monkeypatch.setattr(mc.Tensor, "scaled", scaled, raising=False)
    fast = mc.compile(step)
    for gain in 2.0, 2.0, 5.0:
        monkeypatch.setitem(globals(), "GAIN", gain)
        assert fast(mc.ones(2)).tolist() == [gain, gain]
