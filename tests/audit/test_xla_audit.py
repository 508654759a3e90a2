"""Runs the audit on a device, and shows that it can fail there."""

import os
import random

import numpy as np
import pytest

import meshcast as mc
from audit import engine, hosts, reals
from audit.registry import Case, Family
from audit.test_audit import BY_NAME
from pykit import XLA

# Every layout is another program to compile, so a run takes one in this many. With 1, it takes all.
PARTS = int(os.environ.get("DEVICE_AUDIT_PARTS", "24"))


def some(name, items):
    """Chooses by name alone, so that an op's routes agree and share their programs."""
    source = random.Random(name)
    return [item for item in items if source.randrange(PARTS) == 0]


def seed_of(case):
    return f"{case.name} {[array.shape for array in case.tensors.values()]}"


@pytest.mark.sweep
@pytest.mark.parametrize("name", BY_NAME)
def test_each_argument_on_the_host(name):
    for case in BY_NAME[name]:
        hosts.audit(case, XLA)
        if len(case.tensors) > 1 or some(seed_of(case), [case]):
            hosts.audit_without_host(case, XLA)


@pytest.mark.sweep
@pytest.mark.parametrize("name", BY_NAME)
def test_dense_and_distributed_on_the_device(name):
    for case in BY_NAME[name]:
        engine.audit(case, XLA, lambda layouts, case=case: some(seed_of(case), layouts))
        for mesh in some(seed_of(case), [engine.LINE]):
            hosts.audit(case, XLA, mesh)


def other_than(x, w):
    return w.device if x.device == "cpu" else x.device


def computes_on_the_host(x, w):
    return x.to_device("cpu") * w.to_device("cpu")


def moves_for_itself(x, w):
    return x.to_device(other_than(x, w)) * w.to_device(other_than(x, w))


def ignores_the_policy(x, w):
    with mc.conversion_policy("auto"):
        return x * w


def rounds_on_the_way(x, w):
    return x * (w if w.device == x.device else w.astype(mc.float16))


def loses_a_gradient(x, w):
    return x * (w if w.device == x.device else (w + w.detach()) / 2)


def moves_its_argument(x, w):
    product, holder = x * w, mc.nn.Module()
    holder.register_buffer("w", w)
    holder.to(device=x.device)
    return product


def overwrites_its_argument(x, w):
    product = x * w
    if x.device != w.device:
        with mc.no_grad():
            w.zero_()
    return product


def planted(bypass, **options):
    tensors = {"x": reals(7)(0), "w": np.arange(7.0) / 3}
    return Case("planted", Family.FUNCTIONS, ("mc.planted",), bypass, tensors, **options)


@pytest.mark.parametrize(
    ("bypass", "finding"),
    [
        (computes_on_the_host, r"the results are on \['cpu'\]"),
        (moves_for_itself, "no ConversionError"),
        (ignores_the_policy, "no ConversionError"),
        (lambda x, w: mc.zeros(7, device=other_than(x, w)), "the trace has no copy of x"),
        (rounds_on_the_way, "result 0 is"),
        (loses_a_gradient, "the gradient of w is"),
        (moves_its_argument, "the caller's w changed device"),
        (overwrites_its_argument, "the caller's w changed value"),
    ],
)
def test_a_planted_bypass_is_named(bypass, finding):
    with pytest.raises(engine.Finding, match=rf"^mc.planted through Python .*{finding}"):
        hosts.audit(planted(bypass), XLA)


def test_a_planted_constant_on_the_host_is_named():
    case = planted(lambda x, w: x * w + mc.ones(7, device="cpu"), op="multiply")
    with pytest.raises(engine.Finding, match="conversion policy"):
        hosts.audit_without_host(case, XLA)
