"""One build runs on every supported Python. `make test-install` tries the real interpreters."""

import re
import sys
import sysconfig

from ckit import ROOT, compile_c, run
from isolated import run_python

SOURCES = ROOT / "pyapi"
STABLE_ABI = SOURCES / "internal" / "cpython" / "stable_abi.h"
SINGLETONS = {"NONE": "None", "NOTIMPLEMENTED": "NotImplemented", "TRUE": "True", "FALSE": "False"}


def test_calls_keep_the_reference_counts_of_shared_objects():
    done = run_python("import reference_counts; reference_counts.main(500)")
    assert done.stdout == "reference counts hold\n", done.stderr


def test_all_c_in_the_build_gets_pythons_header_through_ours():
    # cgo writes the one beside the library, which nothing compiles.
    files = [path for path in SOURCES.rglob("*") if path.suffix in (".c", ".h", ".go")]
    files = [path for path in files if path.name != "_c.abi3.h"]
    assert any("_build" in path.parts for path in files)
    direct = [path for path in files if re.search(r'include\s*[<"]Python\.h', path.read_text())]
    assert direct == [STABLE_ABI]


def test_headers_that_take_no_reference_build_code_that_does(tmp_path):
    newer = [f"#undef Py_RETURN_{macro}" for macro in SINGLETONS]
    newer += [f"#define Py_RETURN_{macro} return Py_{name}" for macro, name in SINGLETONS.items()]
    (tmp_path / "Python.h").write_text("\n".join(["#include_next <Python.h>", *newer, ""]))
    functions = [f"PyObject *get_{macro}(void) {{ Py_RETURN_{macro}; }}" for macro in SINGLETONS]
    (tmp_path / "get.c").write_text("\n".join([f'#include "{STABLE_ABI}"', *functions, ""]))
    headers = "-isystem", tmp_path, "-isystem", sysconfig.get_path("include")
    library = compile_c(tmp_path / "get.c", tmp_path / "get.so", "-shared", "-fPIC", *headers)
    program = f"""
import ctypes, sys
for macro, name in {SINGLETONS}.items():
    get, shared = ctypes.PyDLL({str(library)!r})["get_" + macro], eval(name)
    get.restype = ctypes.py_object
    before = sys.getrefcount(shared)
    assert all(get() is shared for _ in range(10_000))
    assert abs(sys.getrefcount(shared) - before) < 100, name
"""
    run(sys.executable, "-c", program)
