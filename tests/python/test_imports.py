"""The package's imports have an order, and importing it loads only the first layers."""

import ast
import graphlib
import pickle
from pathlib import Path

import pytest

import meshcast as mc
from isolated import run_python

PACKAGE = Path(mc.__file__).parent

# A module imports only from its own layer and those before it. It counts as the longest entry
# that it lies in, so those that are not named are in the layer of "".
LAYERS = [
    "_c _errors _api _wire _dtypes _site _foreign _go_core",
    "_nested _mesh _random _scope _device _replay",
    "_generic _operators _generated.methods _placed _dlpack _converting _index _pickle",
    "_reading _writing",
    "_tensor",
    "_types _go _generated _asarray",
    "",
    "nn",
    "optim",
    "_guards _parts _compile",
    "dist",
    "models",
    "__init__",
    "torch",
    "_cli __main__",
]
LAYER_OF = {name: i for i, names in enumerate(LAYERS) for name in names.split(" ")}


def layer_of(module):
    while module not in LAYER_OF:
        module = module.rpartition(".")[0]
    return LAYER_OF[module]


def imports_in(package):
    """Counts those for type checkers and those inside functions too."""
    files = {
        ".".join(path.relative_to(package).with_suffix("").parts).removesuffix(".__init__"): path
        for pattern in ("*.py", "*.pyi")
        for path in package.rglob(pattern)
    }

    def named_by(node, folders):
        if isinstance(node, ast.Import):
            return [alias.name.split(".") for alias in node.names]
        if not isinstance(node, ast.ImportFrom):
            return []
        base = folders[: len(folders) + 1 - node.level] if node.level else []
        base += node.module.split(".") if node.module else []
        return [[*base, alias.name] for alias in node.names]

    def module_of(parts):
        found = [name for name in (".".join(parts[1:]), ".".join(parts[1:-1])) if name in files]
        return found[0] if found else "__init__"

    return {
        module: {
            module_of(parts)
            for node in ast.walk(ast.parse(path.read_text()))
            for parts in named_by(node, list(path.relative_to(package.parent).parts[:-1]))
            if parts[0] == package.name
        }
        for module, path in files.items()
    }


def test_modules_import_only_earlier_layers_and_in_no_circle():
    imports = imports_in(PACKAGE)
    assert set(LAYER_OF) - set(imports) == {""}
    edges = [(module, other) for module, others in imports.items() for other in others]
    assert len(edges) > 500
    assert [(a, b) for a, b in edges if layer_of(b) > layer_of(a)] == []
    graphlib.TopologicalSorter(imports).prepare()


@pytest.mark.parametrize(
    ("source", "imported"),
    [
        ("if TYPE_CHECKING:\n    from ..top import Name", "top"),
        ("def late():\n    from .. import top", "top"),
        ("import own.top", "top"),
        ("from . import Name", "inner"),
        ("import own as mc", "__init__"),
    ],
)
def test_every_kind_of_import_is_seen(tmp_path, source, imported):
    (tmp_path / "own" / "inner").mkdir(parents=True)
    for name in "__init__.py", "top.py", "inner/__init__.py":
        (tmp_path / "own" / name).touch()
    (tmp_path / "own" / "inner" / "leaf.pyi").write_text(source)
    assert imports_in(tmp_path / "own")["inner.leaf"] == {imported}


def test_the_import_loads_only_what_tensors_need_and_every_name_is_there():
    done = run_python("""
        import sys
        import meshcast as mc
        print((mc.asarray([1, 2]) * mc.ones(2)).sum().item())
        later = ["_go", "_compile", "autograd", "dist", "models", "nn", "optim"]
        print([name for name in later if f"meshcast.{name}" in sys.modules])
        print(set(mc.__all__) - set(dir(mc)))
        from meshcast import *
        print(set(mc.__all__) - set(globals()))
    """)
    assert (done.stdout, done.stderr) == ("3.0\n[]\nset()\nset()\n", "")


def test_a_forked_child_finds_the_names_that_its_parent_has_not_used():
    done = run_python("""
        import os, warnings
        import meshcast as mc
        warnings.simplefilter("ignore")
        if not os.fork():
            print(mc.nn.Linear.__name__, mc.dist.Shard(1), mc.linalg.__name__, flush=True)
            os._exit(0)
        os.wait()
    """)
    assert (done.stdout, done.stderr) == ("Linear Shard(1) meshcast.linalg\n", "")


def test_an_earlier_pickle_of_a_result_still_opens():
    found = pickle.loads(b"cmeshcast._generated.main\nTopkResult\n(I1\nI2\ntR.")
    assert (type(found), found.indices) == (type(mc.ones(2).topk(1)), 2)


def test_a_name_may_first_be_used_as_python_exits():
    program = """
import meshcast as mc

class Last:
    def __del__(self, mc=mc):
        print(mc.memory_stats()["live_bytes"], mc.nn.Linear.__name__)

last = Last()
"""
    done = run_python(program)
    assert (done.stdout, done.stderr) == ("0 Linear\n", "")
