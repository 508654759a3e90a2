"""Makes cases from the op records, for each way in which Python or C can call an op."""

import functools
import json
import os

import numpy as np

import meshcast as mc
from ckit import ROOT, run
from meshcast import _c, _go

from . import c_abi
from .registry import Case, Family, Route


def _catalogue():
    # Under a launcher, the child must not take itself for a process of the job.
    launcher = ("PMI", "OMPI_", "MPI_", "HYDRA_", "SLURM_", "MESHCAST_")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(launcher)}
    command = "env", "CGO_ENABLED=0", "go", "run", "./tests/audit/catalogue"
    return json.loads(run(*command, cwd=ROOT, env=environment).stdout)


def _decode(value, tensors):
    """Returns an argument, taking its tensors from an iterator."""
    if isinstance(value, list):
        return [_decode(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    [(kind, content)] = value.items()
    return {
        "tensor": lambda: next(tensors),
        "float": lambda: float(content),
        "dtype": lambda: getattr(mc, content),
        "slice": lambda: slice(*content),
        "ellipsis": lambda: ...,
    }[kind]()


def _by_signature(function, record):
    def call(*args):
        bound = list(zip(record["Params"], args, strict=False))
        keywords = {p["Name"]: value for p, value in bound if p["KeywordOnly"]}
        return function(*(value for p, value in bound if not p["KeywordOnly"]), **keywords)

    return call


def _routes(record, entries):
    """Yields the route, the name that is covered, and a function of the op's arguments."""
    op = record["Name"]
    yield Route.GOPY, op, lambda *args: _go.apply(op, args)
    yield Route.C, op, functools.partial(c_abi.apply, op)
    # A function that is written by hand in place of the generated one needs a case of its own.
    public = {
        entries[name]: name
        for name in (f"{place}.{record['Called']}" for place in record["Python"] or ())
        if name in entries and "._generated." in entries[name].__module__
    }
    for function, name in public.items():
        yield Route.PYTHON, name, _by_signature(function, record)
    if not public:
        yield Route.PYTHON, op, _c.tuple_op(op)


def _call(function, args, *tensors):
    return function(*_decode(args, iter(tensors)))


def record_cases(entries):
    for record in _catalogue():
        op = record["Name"]
        family = Family.INDEXING if record["Indexes"] else Family.FUNCTIONS
        for sample in record["Samples"]:
            tensors = {
                t["Label"]: np.array(t["Values"], t["DType"]).reshape(t["Shape"])
                for t in sample["Tensors"]
            }
            for route, name, function in _routes(record, entries):
                call = functools.partial(_call, function, sample["Args"])
                yield Case(op, family, (name,), call, tensors, route, op=record["Called"])
