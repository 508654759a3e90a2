"""Runs one case on a device, with each of its tensors in turn left on the host."""

import meshcast as mc

from .engine import Setup, blaming, compare, expect_refusal, require, run


def audit(case, device, mesh=None):
    """Raises a Finding unless the case is sound. With a mesh, the device's tensors are on it."""
    names = list(case.tensors)
    with blaming(case, Setup({})):
        expected = run(case, Setup({}))
    for name in names:
        others = [other for other in names if other != name]
        # The default is where the results must not go.
        default = "cpu" if others else device
        setup = Setup(dict.fromkeys(others if mesh else (), mesh), device, (name,), default)
        with blaming(case, setup):
            outcome = run(case, setup)
            compare(case, outcome, expected)
            if others and case.meets:
                _check_copies(case, name, outcome, device)
                if not case.crosses_meshes:
                    expect_refusal(case, setup._replace(layout={}), mc.ConversionError, "error")
            elif case.op:
                require(set(outcome.devices) <= {"cpu"}, f"the results are on {outcome.devices}")


def audit_without_host(case, device):
    """Requires that tensors which are all on the device give results there, with no conversion."""
    with blaming(case, Setup({})):
        expected = run(case, Setup({}))
    # An op makes its constants where its operands are. Other cases make tensors of their own.
    with blaming(case, setup := Setup({}, device, default="cpu" if case.op else device)):
        with mc.conversion_policy("error" if case.op else "auto"):
            outcome = run(case, setup)
        compare(case, outcome, expected)
        require(set(outcome.devices) <= {device}, f"the results are on {outcome.devices}")


def _check_copies(case, name, outcome, device):
    owners = case.follows.split() or "-" * len(outcome.devices)
    devices = ["cpu" if owner == name else device for owner in owners]
    require(outcome.devices == devices, f"the results are on {outcome.devices}, not {devices}")
    found = [(copy.op, copy.nbytes, copy.target) for copy in outcome.transfers]
    if case.op:
        wanted = case.op, case.tensors[name].nbytes, device
        require(found[:1] == [wanted], f"the trace has the copies {found}, and not first {wanted}")
    else:
        require(found, f"the trace has no copy of {name}")
