"""A compiled step's arguments, and the Python state that it reads, against the eager step."""

import collections
import dataclasses
import signal
import warnings

import numpy as np
import pytest

import meshcast as mc
from meshcast import nn


def weight_and_update(optimizer_type=mc.optim.SGD):
    w = nn.Parameter(mc.ones((2,)))
    optimizer = optimizer_type([w], lr=0.5)

    def update(scale):
        optimizer.zero_grad()
        (w * scale).sum().backward()
        optimizer.step()

    return w, optimizer, update


def clipping_an_argument(wrap):
    w, optimizer, _ = weight_and_update()

    @wrap
    def step(parameters):
        optimizer.zero_grad()
        (w * 100).sum().backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        with mc.no_grad():
            parameters[0].mul_(0.5)

    return [(step([w]), w.tolist()) for _ in range(3)]


def an_argument_that_is_also_named(wrap):
    total, other, seen = mc.ones((2,)), mc.ones((2,)), []

    @wrap
    def step(x):
        x.add_(1)
        first = total * 1
        total.mul_(2)
        return first + x

    for x in total, total, other, other, total:
        seen.append([t.tolist() for t in (step(x), total, other)])
    return seen


def an_argument_that_becomes_a_leaf(wrap):
    x, step = mc.ones((2,)), wrap(lambda x: (x.requires_grad_() * 3).sum().backward())
    return [(step(x), x.grad.tolist()) for _ in range(3)]


@dataclasses.dataclass
class Progress:
    steps: int
    total: mc.Tensor


def writing_to_containers(wrap):
    @wrap
    def step(sums, log, progress):
        sums["x"] = sums["x"] + progress.total
        log.append(progress.total)
        progress.steps += 1

    sums, log, progress = {"x": mc.zeros(())}, [], Progress(0, mc.ones(()))
    for _ in range(3):
        step(sums, log, progress)
    return sums["x"].item(), [each is progress.total for each in log], progress.steps


def writing_to_an_array(wrap):
    @wrap
    def step(array):
        array *= 2

    array = np.ones(2, np.float32)
    return [(step(array), array.tolist()) for _ in range(3)]


def reading_the_schedule(wrap):
    w, optimizer, update = weight_and_update()
    schedule = mc.optim.WarmupCosineLR(optimizer, 0, 9)
    step = wrap(lambda: update(schedule.last_epoch))
    return [(step(), schedule.step(), w.tolist()) for _ in range(3)]


def changing(make):
    """make gets update and the weight, and returns a step and what sets the number that it uses."""

    def story(wrap):
        w, optimizer, update = weight_and_update(type("Own", (mc.optim.SGD,), {}))
        step, assign = make(update, w, optimizer)
        step = wrap(step)
        return [(assign(number), step(), w.tolist())[-1] for number in (1.0, 1.0, 3.0, 3.0, 1.0)]

    story.__name__ = make.__name__
    return story


@changing
def an_optimizers_attribute(update, _, optimizer):
    return lambda: update(optimizer.gain), lambda n: setattr(optimizer, "gain", n)


@changing
def a_hooks_closure(update, w, _):
    gain = [0.0]
    w.register_hook(lambda grad: grad * gain[0])
    return lambda: update(1), lambda n: gain.__setitem__(0, n)


@changing
def an_inner_compiled_function(update, *_):
    gain = [1.0]
    inner = mc.compile(lambda x: x * gain[0])
    inner(mc.ones(()))
    return lambda: update(inner(mc.ones(()))), lambda n: gain.__setitem__(0, n)


@changing
def a_user_dict(update, *_):
    options = collections.UserDict()
    return lambda: update(options["gain"]), lambda n: options.update(gain=n)


@changing
def a_functions_attribute(update, *_):
    return lambda: update(update.gain), lambda n: setattr(update, "gain", n)


@changing
def a_key_beside_one_that_the_step_writes(update, *_):
    state = {"steps": 0}

    def step():
        state["steps"] += 1
        update(state["gain"])

    return step, lambda n: state.update(gain=n)


class Tabled(nn.Module):
    def __init__(self):
        super().__init__()
        self.gains, self.array = dict.fromkeys(range(70_000), 1.0), np.ones(1000)
        self.unused = np.array([object()] * 3)

    def look_up(self):
        return self.gains[5] * self.array[7].item()

    def forward(self):
        return self.look_up()


@changing
def a_large_dict(update, *_):
    module = Tabled()
    return lambda: update(module()), lambda n: module.gains.update({5: n})


@changing
def a_large_array(update, *_):
    module = Tabled()
    return lambda: update(module()), lambda n: module.array.fill(n)


GUARDED = [
    an_optimizers_attribute,
    a_hooks_closure,
    an_inner_compiled_function,
    a_user_dict,
    a_functions_attribute,
    a_key_beside_one_that_the_step_writes,
    a_large_dict,
    a_large_array,
]
NOT_REPLAYED = [
    clipping_an_argument,
    an_argument_that_is_also_named,
    an_argument_that_becomes_a_leaf,
    writing_to_containers,
    writing_to_an_array,
    reading_the_schedule,
]


@pytest.mark.parametrize("story", GUARDED + NOT_REPLAYED)
def test_a_compiled_step_does_what_the_eager_one_does(story):
    made = []

    def wrap(step):
        made.append(mc.compile(step, train=True))
        return made[0]

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "compile: the step changes Python state")
        assert story(wrap) == story(lambda step: step)
    assert (made[0].eager_calls == 0) == (story in GUARDED)
    assert made[0].captures <= 2


def test_odd_values_that_a_function_names_do_not_stop_it():
    class Options(dict):
        __getattr__ = dict.__getitem__

    class Scaled(nn.Module):
        options = Options(gain=2)

        def forward(self, x):
            return x * self.options.gain

    huge, keyed = 10**5000, nn.Identity()
    setattr(keyed, type("Name", (str,), {})("gain"), 3)
    assert mc.compile(lambda x: x * keyed.gain)(mc.ones(())).item() == 3
    assert mc.compile(Scaled())(mc.ones(())).item() == 2
    assert mc.compile(lambda x: x * (huge % 7))(mc.ones(())).item() == huge % 7


def test_an_interrupt_leaves_the_schedule_with_the_optimizer():
    w, optimizer, update = weight_and_update()
    schedule = mc.optim.WarmupCosineLR(optimizer, 0, 10**6)
    step = mc.compile(lambda: (update(1), schedule.step()), train=True)
    step()
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in range(100):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 1e-3 + delay * 1e-5)
                while True:
                    step()
    finally:
        signal.signal(signal.SIGALRM, before)
    assert schedule.last_epoch == optimizer.state[w]["step"].item()
