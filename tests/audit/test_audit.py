"""Runs the audit, and shows that it can fail."""

import collections
import importlib
import pkgutil

import numpy as np
import pytest

import meshcast as mc
from audit import cases, engine, reals, records, surface
from audit.registry import CASES, WITHOUT_TENSORS, Case, Family, Route

for module in pkgutil.iter_modules(cases.__path__):
    importlib.import_module(f"audit.cases.{module.name}")

ALL = [*records.record_cases(surface.python_entries()), *CASES]
COVERED = WITHOUT_TENSORS | {name for case in ALL for name in case.covers}
BY_NAME = collections.defaultdict(list)
for each in ALL:
    BY_NAME[each.name].append(each)


@pytest.mark.parametrize("name", BY_NAME)
def test_entry_point(name):
    for case in BY_NAME[name]:
        engine.audit(case)


def test_every_entry_point_has_a_case():
    missing = surface.unaudited(COVERED)
    assert not missing, f"no case covers {', '.join(missing)}; see tests/audit/__init__.py"


def test_every_case_names_an_entry_point():
    named = WITHOUT_TENSORS | {name for case in CASES for name in case.covers}
    unknown = named - surface.python_entries().keys() - surface.c_entries().keys()
    assert not unknown


def test_every_family_has_entry_points():
    found = collections.defaultdict(set)
    for case in ALL:
        found[case.family, case.route].update(case.covers)
    print(f"\n{'entry points':30}", *(f"{route.value:>7}" for route in Route))
    for family in Family:
        print(f"{family.value:30}", *(f"{len(found[family, route]) or '-':>7}" for route in Route))
    assert [family for family in Family if not found[family, Route.PYTHON]] == []


def test_a_new_entry_point_is_noticed(monkeypatch):
    def planted(x: "mc.Tensor"):
        return x

    planted.__module__ = "meshcast._planted"
    monkeypatch.setattr(mc.dist, "planted", planted, raising=False)
    monkeypatch.setattr(mc.Tensor, "planted_", lambda self: self, raising=False)
    assert {"Tensor.planted_", "dist.planted"} <= set(surface.unaudited(COVERED))


def through_numpy(x, w):
    return mc.asarray(x.numpy() * w.numpy())


def places_for_itself(x, w):
    mesh = x.process_mesh or w.process_mesh
    return mc.multiply(*(mc.dist.reshard(t, mesh, {}) if mesh else t for t in (x, w)))


def ignores_the_policy(x, w):
    with mc.conversion_policy("auto"):
        return x * w


def ignores_a_foreign_mesh(x, w):
    return x * (mc.dist.reshard(w, x.process_mesh, {}) if x.is_dist() and w.is_dist() else w)


def counts_replicas(x, w):
    return x * w * (len(x.process_mesh.process_ids) if x.is_dist() else 1)


def loses_a_gradient(x, w):
    return x * ((w + w.detach()) / 2 if x.is_dist() else w)


def overwrites_its_argument(x, w):
    product = x * w
    if x.is_dist():
        with mc.no_grad():
            w.zero_()
    return product


@pytest.mark.parametrize(
    ("bypass", "finding"),
    [
        (through_numpy, "the trace has no conversion of w"),
        (places_for_itself, "the trace has no conversion of w"),
        (ignores_the_policy, "no ConversionError"),
        (ignores_a_foreign_mesh, "no MeshError"),
        (counts_replicas, "result 0 is"),
        (loses_a_gradient, "the gradient of w is"),
        (overwrites_its_argument, "the caller's w changed value"),
    ],
)
def test_a_planted_bypass_is_named(bypass, finding):
    tensors = {"x": reals(5, 7)(0), "w": np.arange(7.0)}
    with pytest.raises(engine.Finding, match=rf"^mc.planted through Python .*{finding}"):
        engine.audit(Case("planted", Family.FUNCTIONS, ("mc.planted",), bypass, tensors))
