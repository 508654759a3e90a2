"""What a case is, and the list of those that are written by hand."""

import dataclasses
import enum
import inspect
from collections.abc import Callable

import numpy as np


class Family(enum.Enum):
    FUNCTIONS = "functions"
    OPERATORS = "operators"
    INDEXING = "reading and writing by index"
    ASSIGNMENT = "copy_, .grad and state dicts"
    BACKWARD = "backward and grad"
    INSIDE_BACKWARD = "inside backward"
    CALLBACKS = "hooks and Functions"
    CUSTOM_OPS = "custom ops"
    OPTIMIZERS = "optimizers and clipping"
    READING = "placing and reading"


class Route(enum.Enum):
    PYTHON = "Python"
    GOPY = "gopy"
    C = "C ABI"


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    family: Family
    covers: tuple[str, ...]
    call: Callable
    tensors: dict[str, np.ndarray]
    route: Route = Route.PYTHON
    writes: str | None = None
    meets: bool = True
    crosses_meshes: bool = False
    follows: str = ""
    # If set, the trace must name this op and exactly the dense tensors.
    op: str | None = None


CASES: list[Case] = []
WITHOUT_TENSORS: set[str] = set()


def case(family, *covers, **options):
    """Registers a function whose defaults stand for its tensors."""

    def register(call):
        parameters = inspect.signature(call).parameters.values()
        tensors = {p.name: p.default(seed) for seed, p in enumerate(parameters)}
        name = covers[0] if call.__name__ == "<lambda>" else call.__name__
        route = Route.C if covers[0].startswith("mc_") else Route.PYTHON
        CASES.append(Case(name, family, covers, call, tensors, route, **options))
        return call

    return register


def takes_no_tensors(*names):
    WITHOUT_TENSORS.update(names)


def reals(*shape, low=-2, high=2, dtype="float64"):
    return lambda seed: np.asarray(np.random.default_rng(seed).uniform(low, high, shape), dtype)


def indices(n, *shape, low=0):
    return lambda seed: np.asarray(np.random.default_rng(seed).integers(low, n, shape))


def flags(*shape):
    return lambda seed: np.asarray(np.random.default_rng(seed).random(shape) < 0.5)
