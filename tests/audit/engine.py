"""Runs one case in every mix of dense and distributed tensors."""

import contextlib
from typing import NamedTuple

import numpy as np

import meshcast as mc
from meshcast import dist


def _first_that_fits(*choices):
    """Under mpiexec, the job may have too few ranks for the first choice."""
    for ids in choices[:-1]:
        with contextlib.suppress(mc.MeshError):
            return dist.ProcessMesh(ids)
    return dist.ProcessMesh(choices[-1])


LINE = _first_that_fits([0, 1, 2], [0, 1])
GRID = _first_that_fits([[0, 1], [2, 3]], [[2, 1]], [[1]])
FOREIGN = _first_that_fits([3, 2, 1], [1, 0])

_TOLERANCES = {"float32": 2e-5, "float16": 1e-2}


class Finding(AssertionError):
    """An entry point broke a rule of conversion."""


def require(condition, problem):
    if not condition:
        raise Finding(problem)


def audit(case):
    """Raises a Finding, which names the entry point and the layout, unless the case is sound."""
    names = list(case.tensors)
    with _blaming(case, {}):
        dense = _run(case, {})
    for mesh in (LINE, GRID):
        for layout in _mixes(names, mesh):
            with _blaming(case, layout):
                _compare(case, _run(case, layout), dense)
    if len(names) < 2:
        return
    # A 0-d tensor adopts the others' mesh.
    anchored = [name for name in names if case.tensors[name].ndim]
    for name in names:
        others = {other: LINE for other in names if other != name}
        if case.meets:
            with _blaming(case, others):
                _expect_refusal(case, others, mc.ConversionError, "error")
        with _blaming(case, apart := others | {name: FOREIGN}):
            if case.crosses_meshes:
                _compare(case, _run(case, apart), dense)
            elif case.meets and name in anchored and len(anchored) > 1:
                _expect_refusal(case, apart, mc.MeshError, "auto")


def _mixes(names, mesh):
    """Yields layouts, which give the mesh of each distributed tensor."""
    alone = [(name,) for name in names]
    all_but = [tuple(other for other in names if other != name) for name in names]
    for distributed in dict.fromkeys(filter(None, alone + all_but)):
        yield dict.fromkeys(distributed, mesh)


@contextlib.contextmanager
def _blaming(case, layout):
    try:
        yield
    except Exception as error:
        where = ", ".join(f"{name} on {layout.get(name, 'no mesh')}" for name in case.tensors)
        entry = f"{case.covers[0]} through {case.route.value} (case {case.name})"
        raise Finding(f"{entry}, with {where}: {error}") from error


def _place(array, mesh):
    if mesh is None:
        return mc.asarray(array, requires_grad=array.dtype.kind == "f")
    cuts = [dist.Shard(0), dist.Shard(-1)] if array.ndim else [dist.Replicate()] * 2
    return dist.shard_tensor(array, mesh, cuts[: len(mesh.shape)], array.dtype.kind == "f")


def _layout(tensor):
    return tensor.process_mesh, tensor.placements


class _Arguments:
    """Fresh tensors for one run."""

    def __init__(self, case, layout):
        self.case = case
        self.leaves = {name: _place(data, layout.get(name)) for name, data in case.tensors.items()}
        self.given = dict(self.leaves)
        if case.writes:
            self.given[case.writes] = self.leaves[case.writes].clone()
        self.layouts = {name: _layout(tensor) for name, tensor in self.given.items()}
        mc.manual_seed(0)

    def call(self):
        return self.case.call(*self.given.values())

    def require_unchanged(self, written=None):
        for name, tensor in self.given.items():
            require(_layout(tensor) == self.layouts[name], f"the caller's {name} changed layout")
            same = np.array_equal(tensor.numpy(), self.case.tensors[name])
            require(same or name == written, f"the caller's {name} changed value")


class _Outcome(NamedTuple):
    results: list
    gradients: dict


def _flatten(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [item for part in value for item in _flatten(part)]
    return [] if value is None else [value]


def _run(case, layout):
    arguments = _Arguments(case, layout)
    with mc.trace() as trace:
        results = _flatten([arguments.call(), arguments.given.get(case.writes)])
    _check_conversions(case, layout, trace.conversions)
    outcome = _Outcome([np.asarray(result) for result in results], _gradients(results, arguments))
    arguments.require_unchanged(case.writes)
    return outcome


def _check_conversions(case, layout, conversions):
    dense = [name for name in case.tensors if name not in layout] if layout else []
    found = [(c.op, c.argument) for c in conversions]
    if case.op:
        wanted = [(case.op, name) for name in dense]
        require(found == wanted, f"the trace has the conversions {found}, not {wanted}")
    elif case.meets and dense:
        require(found, f"the trace has no conversion of {' or '.join(dense)}")
    require(all(c.mesh in layout.values() for c in conversions), f"{found} went to another mesh")


def _gradients(results, arguments):
    outputs = [r for r in results if isinstance(r, mc.Tensor) and r.requires_grad]
    leaves = {name: leaf for name, leaf in arguments.leaves.items() if leaf.requires_grad}
    if not outputs or not leaves:
        return {}
    seeds = [np.cos(np.arange(out.size)).reshape(out.shape) for out in outputs]
    found = mc.grad(outputs, list(leaves.values()), seeds, allow_unused=True)
    gradients = {}
    for (name, leaf), gradient in zip(leaves.items(), found, strict=True):
        if gradient is not None:
            placed = _layout(gradient) == _layout(leaf) or not leaf.ndim
            require(placed, f"the gradient of {name} is not placed as {name} is")
            gradients[name] = gradient.numpy()
    return gradients


def _compare(case, got, want):
    require(len(got.results) == len(want.results), "the number of results is not the dense run's")
    require(got.gradients.keys() == want.gradients.keys(), "other tensors get gradients")
    arrays = [*case.tensors.values(), *want.results]
    tolerance = max(_TOLERANCES.get(array.dtype.name, 1e-9) for array in arrays)
    pairs = [(f"result {i}", result, want.results[i]) for i, result in enumerate(got.results)]
    pairs += [(f"the gradient of {k}", v, want.gradients[k]) for k, v in got.gradients.items()]
    for what, ours, dense in pairs:
        same = (ours.shape, ours.dtype) == (dense.shape, dense.dtype) and (
            np.array_equal(ours, dense)
            or (ours.dtype.kind == "f" and np.allclose(ours, dense, tolerance, tolerance, True))
        )
        if not same:
            raise Finding(f"{what} is {ours!r}, but the dense run gives {dense!r}")


def _expect_refusal(case, layout, error, policy):
    arguments = _Arguments(case, layout)
    with contextlib.suppress(error), mc.conversion_policy(policy):
        arguments.call()
        raise Finding(f"there is no {error.__name__} under the policy {policy!r}")
    arguments.require_unchanged()
