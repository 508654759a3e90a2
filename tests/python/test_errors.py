"""Wrong arguments raise the documented exception, name what is wrong, and change nothing."""

import importlib
import inspect
import operator
import pkgutil

import numpy as np
import pytest

import meshcast as mc
from meshcast import _generated, dist
from meshcast.nn import functional as F
from pykit import GRID, LINE, OTHER, S0, S1, R, leaf, on_line, refused, values

MODULES = [
    importlib.import_module(f"{_generated.__name__}.{found.name}")
    for found in pkgutil.iter_modules(_generated.__path__)
]
FUNCTIONS = [getattr(module, name) for module in MODULES for name in getattr(module, "__all__", ())]
EVERY_FUNCTION = pytest.mark.parametrize("function", FUNCTIONS, ids=lambda f: f.__name__)
X = values(4, 4)


def typed_arguments(function, *meshes):
    """Returns a value of the right type for each required parameter, on the meshes in turn."""
    supply = iter(meshes)

    def tensor():
        return dist.shard_tensor(X, next(supply, meshes[-1]), [S0])

    makers = {
        "_t.TensorLike": tensor,
        "_t.Operand": tensor,
        "_t.TensorList": lambda: [tensor(), tensor()],
        "_t.Ints": lambda: (1, 0),
        "_t.DType": lambda: mc.float32,
        "_t.ProcessMesh": lambda: LINE,
        "_t.Placements": lambda: [R],
        "str": lambda: "",
        "bool": lambda: False,
    }
    return {
        name: makers.get(parameter.annotation.partition(" |")[0], lambda: 1)()
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.default is parameter.empty
    }


def tensors_in(arguments):
    flat = [v for value in arguments.values() for v in (value if type(value) is list else [value])]
    return [value for value in flat if isinstance(value, mc.Tensor)]


@EVERY_FUNCTION
def test_every_parameter_refuses_a_wrong_type(function):
    arguments = typed_arguments(function, LINE)
    late = {"device", "requires_grad"}
    for name in inspect.signature(function).parameters.keys() - late:
        for wrong in object(), 1j, [object()], {"a": object()}:
            builtin = (TypeError, ValueError) if isinstance(wrong, dict) else TypeError
            with refused(builtin, function.__name__, name, unchanged=tensors_in(arguments)):
                function(**{**arguments, name: wrong})


@pytest.mark.parametrize(
    "function",
    [f for f in FUNCTIONS if len(tensors_in(typed_arguments(f, LINE))) > 1],
    ids=lambda f: f.__name__,
)
def test_every_function_refuses_two_meshes(function):
    arguments = typed_arguments(function, LINE, OTHER)
    first, unchanged = next(iter(arguments)), tensors_in(arguments)
    with refused(mc.MeshError, function.__name__, first, "reshard", unchanged=unchanged):
        function(**arguments)


@pytest.mark.parametrize(
    "function",
    [f for f in FUNCTIONS if "axis" in inspect.signature(f).parameters],
    ids=lambda f: f.__name__,
)
def test_every_axis_is_checked(function):
    arguments = typed_arguments(function, LINE)
    for axis in 7, -7, 2**63 - 1, -(2**63):
        with refused(IndexError, function.__name__, "axis", unchanged=tensors_in(arguments)):
            function(**{**arguments, "axis": axis})


CASES = [
    (ValueError, "add", "x2", lambda x: x + mc.ones(3)),
    (TypeError, "add", "x2", lambda x: x + None),
    (TypeError, "multiply", "x2", lambda x: x * np.ones(4, complex)),
    (ValueError, "matmul", "x2", lambda x: x @ mc.ones((3, 4))),
    (ValueError, "add", "x1", lambda x: operator.iadd(x, mc.ones((2, 4, 4)))),
    (ValueError, "copy_", "src", lambda x: x.copy_(mc.ones(3))),
    (TypeError, "fill_", "value", lambda x: x.fill_("text")),
    (OverflowError, "add", "x2", lambda x: x.astype(mc.int8) + 300),
    (ValueError, "reshape", "shape", lambda x: x.reshape((3, -1))),
    (ValueError, "permute_dims", "axes", lambda x: mc.permute_dims(x, (0, 0))),
    (ValueError, "broadcast_to", "shape", lambda x: mc.broadcast_to(x, (4, 3))),
    (ValueError, "concat", "arrays", lambda x: mc.concat([x, mc.ones((1, 3))])),
    (ValueError, "concat", "arrays", lambda x: mc.concat([])),
    (ValueError, "zeros", "shape", lambda x: mc.zeros((-1, 2))),
    ((ValueError, MemoryError), "zeros", "shape", lambda x: mc.zeros((2**40, 2**40))),
    (ValueError, "zeros", "device", lambda x: mc.zeros(1, device="gpu")),
    (TypeError, "zeros", "requires_grad", lambda x: mc.zeros(1, requires_grad="yes")),
    (TypeError, "zeros", "int64", lambda x: mc.zeros(1, dtype=mc.int64, requires_grad=True)),
    (TypeError, "embedding", "input", lambda x: F.embedding(x, x)),
    (IndexError, "embedding", "id", lambda x: F.embedding(mc.asarray([4]), x)),
    (IndexError, "cross_entropy", "target", lambda x: F.cross_entropy(x, np.arange(1, 5))),
    (ValueError, "linear", "weight", lambda x: F.linear(x, mc.ones((4, 3)))),
    (ValueError, "gelu", "approximate", lambda x: F.gelu(x, "fast")),
    (ValueError, "item", "shape", lambda x: x.item()),
    (ValueError, "asarray", "obj", lambda x: mc.asarray([[1], [2, 3]])),
    (TypeError, "asarray", "obj", lambda x: mc.asarray("text")),
    (TypeError, "asarray", "dtype", lambda x: mc.asarray(x, dtype=3)),
    (OverflowError, "asarray", "obj", lambda x: mc.asarray([300], mc.int8)),
    (OverflowError, "asarray", "obj", lambda x: mc.asarray([2**63])),
    (TypeError, "asarray", "masked", lambda x: mc.asarray(np.ma.array([1, 2], mask=[0, 1]))),
    (ValueError, "deep", "b[0]", lambda x: mc.custom_op("deep")(lambda a, b: a)(x, [[[[[x]]]]])),
    (ValueError, "asarray", "copy", lambda x: mc.asarray([1], copy=False)),
    (ValueError, "ProcessMesh", "", lambda x: dist.ProcessMesh([0, 0])),
    (TypeError, "ProcessMesh", "ids", lambda x: dist.ProcessMesh([0.5])),
    (ValueError, "ProcessMesh", "names", lambda x: dist.ProcessMesh([0], ["a", "b"])),
    (ValueError, "get_dim_size", "pp", lambda x: GRID.get_dim_size("pp")),
    (IndexError, "get_mesh_with_dim", "index", lambda x: GRID.get_mesh_with_dim("dp", 2)),
    (TypeError, "Shard", "dim", lambda x: dist.Shard("a")),
    (ValueError, "reshard", "placements", lambda x: dist.reshard(x, GRID, [S0])),
    (ValueError, "reshard", "Shard(2)", lambda x: dist.reshard(x, LINE, [dist.Shard(2)])),
    (ValueError, "shard_tensor", "pp", lambda x: dist.shard_tensor(x, GRID, {"pp": S1})),
    (TypeError, "shard_tensor", "mesh", lambda x: dist.shard_tensor(x, [0, 1], [S0])),
    (ValueError, "grad", "shape", lambda x: setattr(x, "grad", mc.ones(3))),
    (ValueError, "backward", "gradient", lambda x: x.backward(mc.ones(3))),
    (TypeError, "grad", "inputs", lambda x: mc.grad(x, "text")),
    (TypeError, "register_hook", "hook", lambda x: x.register_hook(3)),
    (ValueError, "conversion_policy", "policy", lambda x: mc.conversion_policy("never")),
    (ValueError, "set_num_threads", "n", lambda x: mc.set_num_threads(0)),
    (TypeError, "check_op", "op", lambda x: mc.testing.check_op(x)),
]


@pytest.mark.parametrize(("builtin", "op", "word", "call"), CASES)
def test_wrong_arguments(builtin, op, word, call):
    for x in leaf(X), on_line(leaf(X)):
        with refused(builtin, op, word, unchanged=[x]), mc.no_grad():
            call(x)
