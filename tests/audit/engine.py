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


class Setup(NamedTuple):
    """Where a run's tensors are."""

    layout: dict
    """The mesh of each distributed tensor."""
    device: str = "cpu"
    hosted: tuple[str, ...] = ()
    """The tensors that are on the CPU, whatever the device is."""
    default: str = "cpu"

    def device_of(self, name):
        return "cpu" if name in self.hosted else self.device


def audit(case, device="cpu", chosen=iter):
    """Raises a Finding, which names the entry point and the layout, unless the case is sound.

    The tensors are on the device. ``chosen`` picks from the list of layouts those to run.
    """
    names = list(case.tensors)
    with blaming(case, Setup({})):
        dense = run(case, Setup({}))
    layouts = [layout for mesh in (LINE, GRID) for layout in _mixes(names, mesh)]
    if case.crosses_meshes and len(names) > 1:
        layouts += [dict.fromkeys(names, LINE) | {name: FOREIGN} for name in names]
    for layout in chosen(layouts):
        with blaming(case, setup := Setup(layout, device, default=device)):
            compare(case, run(case, setup), dense)
    if len(names) < 2 or not case.meets:
        return
    # A 0-d tensor adopts the others' mesh.
    anchored = [name for name in names if case.tensors[name].ndim]
    for name in names:
        others = {other: LINE for other in names if other != name}
        with blaming(case, setup := Setup(others, device, default=device)):
            expect_refusal(case, setup, mc.ConversionError, "error")
        if not case.crosses_meshes and name in anchored and len(anchored) > 1:
            with blaming(case, apart := setup._replace(layout=others | {name: FOREIGN})):
                expect_refusal(case, apart, mc.MeshError, "auto")


def _mixes(names, mesh):
    """Yields layouts, which give the mesh of each distributed tensor."""
    alone = [(name,) for name in names]
    all_but = [tuple(other for other in names if other != name) for name in names]
    for distributed in dict.fromkeys(filter(None, alone + all_but)):
        yield dict.fromkeys(distributed, mesh)


@contextlib.contextmanager
def blaming(case, setup):
    """Runs a block with the setup's default device, and names the case in any failure."""
    try:
        with mc.default_device(setup.default):
            yield
    except Exception as error:
        where = ", ".join(
            f"{name} on {setup.layout.get(name, 'no mesh')} and {setup.device_of(name)}"
            for name in case.tensors
        )
        entry = f"{case.covers[0]} through {case.route.value} (case {case.name})"
        raise Finding(f"{entry}, with {where}: {error}") from error


@mc.default_device("cpu")
def _place(array, mesh, device):
    """Cuts the array on the CPU, which compiles nothing."""
    cuts = [dist.Shard(0), dist.Shard(-1)] if array.ndim else [dist.Replicate()] * 2
    placed = dist.shard_tensor(array, mesh, cuts[: len(mesh.shape)]) if mesh else mc.asarray(array)
    return placed.to_device(device).requires_grad_(array.dtype.kind == "f")


def _layout(tensor):
    return tensor.process_mesh, tensor.placements


class _Arguments:
    """Fresh tensors for one run."""

    def __init__(self, case, setup):
        self.case, self.setup = case, setup
        self.leaves = {
            name: _place(data, setup.layout.get(name), setup.device_of(name))
            for name, data in case.tensors.items()
        }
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
            stayed = tensor.device == self.setup.device_of(name)
            require(stayed, f"the caller's {name} changed device")
            same = np.array_equal(tensor.numpy(), self.case.tensors[name])
            require(same or name == written, f"the caller's {name} changed value")


class _Outcome(NamedTuple):
    results: list
    gradients: dict
    devices: list
    """The device of each result that is a tensor, but for the one that was written to."""
    transfers: list


def _flatten(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [item for part in value for item in _flatten(part)]
    return [] if value is None else [value]


def run(case, setup):
    arguments = _Arguments(case, setup)
    written = arguments.given.get(case.writes)
    # Both directions are in the trace, whose end runs what waits: a device compiles them as one.
    with mc.trace() as trace:
        results = _flatten([arguments.call(), written])
        conversions, transfers = trace.conversions, trace.transfers
        gradients = _gradients(results, arguments)
    _check_conversions(case, setup.layout, conversions)
    devices = [r.device for r in results if isinstance(r, mc.Tensor) and r is not written]
    arrays = {name: gradient.numpy() for name, gradient in gradients.items()}
    outcome = _Outcome([np.asarray(result) for result in results], arrays, devices, transfers)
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
    waves = [np.cos(np.arange(out.size)).reshape(out.shape) for out in outputs]
    seeds = [mc.asarray(wave, device=out.device) for wave, out in zip(waves, outputs, strict=True)]
    found = mc.grad(outputs, list(leaves.values()), seeds, allow_unused=True)
    gradients = {}
    for (name, leaf), gradient in zip(leaves.items(), found, strict=True):
        if gradient is not None:
            placed = _layout(gradient) == _layout(leaf) or not leaf.ndim
            require(placed, f"the gradient of {name} is not placed as {name} is")
            require(gradient.device == leaf.device, f"the gradient of {name} is on another device")
            gradients[name] = gradient
    return gradients


def compare(case, got, want):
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


def expect_refusal(case, setup, error, policy):
    arguments = _Arguments(case, setup)
    with contextlib.suppress(error), mc.conversion_policy(policy):
        arguments.call()
        raise Finding(f"there is no {error.__name__} under the policy {policy!r}")
    arguments.require_unchanged()
