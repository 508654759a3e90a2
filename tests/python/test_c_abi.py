"""The C ABI: C programs against the plain library, and op libraries in Python."""

import ctypes
import gc
import inspect
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest

import meshcast as mc
from ckit import HEADER, ROOT, ROW_SCALE, compile_c, compile_library, example_ops, prototypes, run
from meshcast import _api, _c, _errors, _go
from pykit import S0, assert_close, kinds, leaf, on_line, refused, values


def link(source, folder):
    flags = "-L", folder, "-lmeshcast", f"-Wl,-rpath,{folder}", "-pthread"
    return compile_c(source, folder / source.stem, *flags)


def test_a_c_program_uses_the_whole_abi(plain):
    ops = compile_library(ROW_SCALE, plain / "ops.so")
    done = run(link(ROOT / "tests" / "c" / "program.c", plain), ops, plain / "times.json")
    assert done.stderr.startswith("meshcast: model.c:12: add: x2 is dense")
    assert json.loads((plain / "times.json").read_text())["traceEvents"]
    assert "python" not in run("ldd", plain / "libmeshcast.so").stdout


def test_a_c_program_loads_trains_and_resumes_a_model(plain, tmp_path):
    shapes = {"weight": (3, 4), "bias": (3,), "x": (5, 4), "y": (5, 3)}
    data = {name: values(*shape, seed=len(name)).astype("f") for name, shape in shapes.items()}
    mc.save(data, tmp_path / "model.safetensors")
    printed = run(link(ROOT / "tests" / "c" / "training.c", plain), cwd=tmp_path).stdout

    weight, bias = (mc.nn.Parameter(data[name]) for name in ("weight", "bias"))
    optimizer, losses = mc.optim.AdamW([weight, bias], lr=0.1), []
    for _ in range(6):
        optimizer.zero_grad()
        loss = ((data["x"] @ weight.T + bias - data["y"]) ** 2).mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    np.testing.assert_allclose(list(map(float, printed.split())), losses, rtol=1e-5)
    trained = mc.load(tmp_path / "trained.safetensors")["weight"]
    np.testing.assert_allclose(trained.numpy(), weight.numpy(), rtol=1e-5)
    state = {"step": 0}
    mc.dist.load_state_dict(state, tmp_path / "saved")
    assert state == {"step": 3}


def test_the_header_uses_no_keyword_of_cpp():
    compiler = os.environ.get("CC", "cc").split()
    reserved = "class|delete|export|new|operator|private|template|this|typename|virtual"
    code = run(*compiler, "-E", "-P", "-I", HEADER.parent, "-x", "c", HEADER).stdout
    assert not re.findall(rf"\b(?:{reserved})\b", code)


def test_the_example_program(plain):
    printed = run(link(ROOT / "examples" / "c" / "mix.c", plain)).stdout
    assert printed.startswith("gradient: 9 12\nconversions: 1,")


def test_loading_the_library_keeps_the_limit_on_open_files(plain):
    host = compile_c(ROOT / "tests" / "c" / "host.c", plain / "host", "-ldl")
    assert run(host, plain / "libmeshcast.so").stdout == "200\n"


def test_a_handle_from_another_runtime_is_refused(plain):
    # Each runtime's first handles share their slots.
    program = plain / "foreign.c"
    program.write_text(
        '#include <stdio.h>\n#include <stdlib.h>\n#include "meshcast.h"\n'
        "int main(int argc, char **argv) { mc_handle trace; mc_trace_new(&trace);\n"
        'printf("%lld", (long long)(argc > 1 ? mc_release(atoll(argv[1])) : trace)); }\n'
    )
    binary = link(program, plain)
    assert int(run(binary, run(binary).stdout).stdout) == enums()["MC_ERROR_HANDLE"]


def test_every_function_is_exported_and_in_the_table(plain):
    text = HEADER.read_text()
    declared = re.findall(r"^(?:mc_status |int32_t |const char \*)mc_(\w+)\(", text, re.MULTILINE)
    assert sorted(re.findall(r"\bX\((\w+)\)", text)) == sorted(declared)
    extension = ctypes.CDLL(mc._c.__file__)
    assert all(hasattr(extension, f"mc_{name}") for name in declared)
    exported = run("nm", "--dynamic", "--defined-only", plain / "libmeshcast.so").stdout
    assert sorted(re.findall(r" mc_(\w+)", exported)) == sorted(declared)


# The ways into Go that gopy does not bind, and what C has for each. None is the interpreter's own.
_BESIDE_GOPY = {
    **dict.fromkeys(["op", "tuple_op"], "mc_apply"),
    "in_place_op": "mc_apply_in_place",
    **dict.fromkeys(["from_buffer", "open_capsule", "view_capsule"], "mc_tensor_new"),
    **dict.fromkeys(["make_capsule", "lend_capsule"], "mc_tensor_read"),
    "callback": "mc_callback_new",
    "free": "mc_free",
    **dict.fromkeys(["address", "adopt", "call", "configure", "forked", "items", "pack"]),
    **dict.fromkeys(["scope", "set_scope", "take_raised"]),
}


def offered_only_to_python():
    declared = {name.replace("_", "") for name in prototypes()}
    bound = [name for name in dir(_c.gopy) if name.startswith("flat_")]
    assert len(bound) > 100
    wanted = {name: name.replace("flat", "mc").lower() for name in bound}
    wanted |= {name: f"mc_{name}" for name in vars(_go) if _is_defined_in(_go, name)}
    wanted |= {name: _BESIDE_GOPY.get(name, name) for name in dir(_c) if _is_defined_in(_c, name)}
    return [name for name, c in wanted.items() if c and c.replace("_", "") not in declared]


def _is_defined_in(module, name):
    value = getattr(module, name)
    return inspect.isroutine(value) and value.__module__ == module.__name__ and name[0] != "_"


def test_c_is_offered_every_function_that_python_is():
    assert offered_only_to_python() == []


@pytest.mark.parametrize("module", [_c.gopy, _go, _c])
def test_a_function_for_python_alone_is_noticed(module, monkeypatch):
    def planted():
        pass

    planted.__module__ = module.__name__
    monkeypatch.setattr(module, "flat_Planted", planted, raising=False)
    assert offered_only_to_python() == ["flat_Planted"]


def test_python_calls_go_only_through_the_typed_functions():
    sources = Path(mc.__file__).parent.rglob("*.py")
    callers = {path.name for path in sources if re.search(r"gopy\b", path.read_text())}
    assert callers == {"_go.py", "_go_core.py"}


def test_text_with_a_nul_crosses_whole(tmp_path):
    mc.dist.save_state_dict({"a\0b": "\0é\0", "": ""}, tmp_path)
    state = {"a\0b": "", "": "x"}
    mc.dist.load_state_dict(state, tmp_path)
    assert state == {"a\0b": "\0é\0", "": ""}


def test_pythons_results_are_freed():
    x = on_line(values(5, 3))
    gc.collect()
    before = _go.live_handles()
    for _ in range(3):
        assert x.placements == [S0] and list(x.local_shards()) == x.process_mesh.process_ids
        assert mc.finfo(mc.float16).max == 65504 and _go.kernel_set()
    assert _go.live_handles() == before


def enums():
    found = {}
    for body in re.findall(r"enum \{(.*?)\}", re.sub(r"/\*.*?\*/", "", HEADER.read_text()), re.S):
        value = -1
        for name, given in re.findall(r"(MC_\w+)(?: = (\d+))?", body):
            found[name] = value = int(given or value + 1)
    return found


def test_the_headers_enums_match_pythons():
    header = enums()
    for name, dtype in vars(mc).items():
        if isinstance(dtype, mc.DType):
            assert header[f"MC_{name.upper()}"] == dtype._word
    for name, value in vars(_api).items():
        if name.startswith("KIND_"):
            assert header[f"MC_{name}"] == value
    for name in ("RETAIN_GRAPH", "CREATE_GRAPH", "ALLOW_UNUSED"):
        assert header[f"MC_{name}"] == getattr(_api, name)
    for name, exception in {
        "TYPE": TypeError,
        "VALUE": ValueError,
        "INDEX": IndexError,
        "MEMORY": MemoryError,
        "OS": OSError,
        "MESH": mc.MeshError,
        "CONVERSION": mc.ConversionError,
        "DISTRIBUTED": mc.DistributedError,
        "CHECKPOINT": mc.CheckpointError,
        "AUTOGRAD": RuntimeError,
        "INTERRUPTED": KeyboardInterrupt,
        "HANDLE": RuntimeError,
        "OVERFLOW": OverflowError,
        "NOTHING_SAVED": FileNotFoundError,
    }.items():
        assert isinstance(_errors.make_error(header[f"MC_ERROR_{name}"], ""), exception)


def test_a_loaded_op_has_its_rule_and_gradient():
    row_scale, data, scale = example_ops().row_scale, values(5, 3), values(3, seed=1)
    x, w = on_line(data, requires_grad=True), leaf(scale)
    with mc.trace() as t:
        y = row_scale(x, w=w, gain=2)
    assert (y.placements, kinds(t), [c.argument for c in t.conversions]) == ([S0], [], ["w"])
    assert_close(y, data * scale * 2)
    y.sum().backward()
    assert_close(w.grad, data.sum(0) * 2)
    assert_close(row_scale(x.mT.mT, scale), data * scale)
    assert_close(row_scale(x.mT, data[:, 0]), data.T * data[:, 0])
    mc.testing.check_op(row_scale, x, w, gain=0.5)


def test_a_loaded_op_leaks_no_handles():
    x, w = on_line(values(5, 3)), leaf(values(3))
    counts = []
    for _ in range(3):
        example_ops().row_scale(x, w).sum().backward()
        counts.append(mc.memory_stats()["handles"])
    assert counts[2] <= counts[1]


def test_a_loaded_op_refuses_bad_arguments():
    row_scale, x = example_ops().row_scale, on_line(values(5, 3))
    with refused(TypeError, "row_scale", "w", "float32", "float64", unchanged=[x]):
        row_scale(x, np.ones(3))
    with refused(ValueError, "row_scale", "h"):
        row_scale(x, values(4))
    with refused(TypeError, "row_scale", "w must be a tensor"):
        row_scale(x, "w")
    with refused(TypeError, "row_scale", "gain"):
        row_scale(x, values(3), gain="2")
    with refused(TypeError, "row_scale", "shift"):
        row_scale(x, values(3), shift=1)


def edited_library(folder, old, new):
    source = folder / "edited.c"
    assert old in ROW_SCALE.read_text()
    source.write_text(ROW_SCALE.read_text().replace(old, new))
    return compile_library(source, folder / "edited.so")


@pytest.mark.parametrize(
    ("old", "new", "error", "words"),
    [
        ("{MC_ABI_VERSION,", "{99,", ValueError, "ABI version 99"),
        ("mc_op_library_open", "other_name", ValueError, "mc_op_library_open"),
        ("return &library", 'return api->fail(1, "no GPU") ? 0 : &library', RuntimeError, "no GPU"),
        ('"x, w"', '"x, lambda"', ValueError, "lambda"),
    ],
)
def test_a_bad_library_is_refused(tmp_path, old, new, error, words):
    library = edited_library(tmp_path, old, new)
    with refused(error, "load_op_library", words):
        mc.load_op_library(library)


def test_a_missing_library_is_not_searched_for():
    with refused(OSError, "load_op_library", "libm.so.6"):
        mc.load_op_library("libm.so.6")


def test_a_kernels_failure_reaches_python(tmp_path):
    failure = 'return mc->fail(MC_ERROR_INDEX, "100% <wrong>");'
    ops = mc.load_op_library(edited_library(tmp_path, "return MC_OK;", failure))
    with refused(IndexError, "row_scale", "the kernel failed: 100% <wrong>"):
        ops.row_scale(on_line(values(5, 3)), values(3))
