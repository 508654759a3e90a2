"""Builds meshcast/_c.abi3.so: the C ABI, gopy's module and the C Tensor type, with one Go runtime.

`gopy build` links libpython and rewrites go.mod, so this runs only `gopy gen` and
compiles the result itself. gopy's output differs from run to run, so it is not committed.
"""

from __future__ import annotations

import argparse
import hashlib
import importlib.metadata
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FLAT = ROOT / "pyapi" / "internal" / "flat" / "flat_gen.go"
GENERATED = ROOT / "pyapi" / "_build"
# gopy compiles whatever the package that it binds imports, so it sees a copy with no bodies.
OUTLINE = GENERATED / "flat"
GOPY = ROOT / "build" / "gopy"
EXTENSION = ROOT / "python" / "meshcast" / "_c.abi3.so"

UNOPTIMISED = "-N -l -dwarf=false"
# How hard the compiler works.
EFFORTS = {
    "draft": ["-pgo=off", f"-gcflags=all={UNOPTIMISED}"],
    "plain": ["-pgo=off"],
    # Inlining by this profile takes a tenth off a small op. make profile records it.
    "pgo": ["-pgo=pyapi/small_ops.pgo"],
}

STABLE_ABI = {"#include <Python.h>": '#include "../internal/cpython/stable_abi.h"'}

# Each takes gopy's Go file out of libpython, or into the limited API.
GO_EDITS = {
    **STABLE_ABI,
    r"#cgo CFLAGS:.*": "#cgo CFLAGS: -std=gnu11 -w -DPy_LIMITED_API=0x030B0000",
    r"#cgo LDFLAGS:.*": "#include <stdlib.h>\nvoid mcpy_fail_gopy(char *text);",
    r"return PyMethod_Check\(obj\);": "return 0;",
    r"v := C\.PyComplex_AsCComplex\(o\)": (
        "v := struct{ real, imag C.double }"
        "{C.PyComplex_RealAsDouble(o), C.PyComplex_ImagAsDouble(o)}"
    ),
    r'import "C"\n': 'import "C"\nimport _ "github.com/meshcast/meshcast/pyapi/internal/cpython"\n',
    # gopy leaves the standard library's imports to goimports, which takes long to build.
    r"import \(\n": 'import (\n"errors"\n"unsafe"\n',
    "pyapi/_build/flat": "pyapi/internal/flat",
    # C_EDITS takes over the GIL and the error.
    r".*C\.PyEval_(Save|Restore)Thread\(.*\n": "",
    r"C\.PyErr_SetString\(C\.PyExc_RuntimeError, estr\)\s+C\.free\(.*": "C.mcpy_fail_gopy(estr)",
}

C_EDITS = {
    **STABLE_ABI,
    r"(?s)#if PY_VERSION_HEX >= 0x03050000.*?#endif\n": "",
    # The guards against fork and for Ctrl-C, and no wait for the GIL in Go's frames.
    r"retval = flat_\w+\(.*\);": r"if (mcpy_begin_gopy() < 0) return NULL; \g<0> mcpy_end_gopy();",
    r"\A": "int mcpy_begin_gopy(void);\nvoid mcpy_end_gopy(void);\n",
}


def run(*command: str, cwd: Path = ROOT, env: dict[str, str] | None = None) -> None:
    """Runs a step, and shows its output only if it fails."""
    done = subprocess.run(command, cwd=cwd, env=env, text=True, capture_output=True, check=False)
    if done.returncode:
        sys.exit(f"{shlex.join(command)} failed:\n{done.stdout}{done.stderr}")


def edit(path: Path, edits: dict[str, str]) -> None:
    """Applies each substitution, all of which must match."""
    text = path.read_text(encoding="utf-8")
    for pattern, replacement in edits.items():
        text, count = re.subn(pattern, replacement, text)
        if not count:
            sys.exit(f"gopy's {path.name} has nothing like {pattern!r}")
    path.write_text(text, encoding="utf-8")


def api_signatures() -> list[str]:
    """Returns the first line of each function that gopy should bind."""
    return re.findall(r"^func ([A-Z]\w*\(.*?) \{", FLAT.read_text(encoding="utf-8"), re.MULTILINE)


def go_environment() -> dict[str, str]:
    """Returns the variables under which builds share Go's cache with the extension's."""
    flags = f'{os.environ.get("CGO_CFLAGS", "-O2")} "-I{sysconfig.get_path("include")}"'
    # The compiler takes a quarter less time if it collects garbage less often.
    return {"GOGC": "400", **os.environ, "CGO_ENABLED": "1", "CGO_CFLAGS": flags}


def go_build(package: str, output: Path, *options: str) -> None:
    """Builds a main package, with the flags of sdk.sh."""
    if not shutil.which("go"):
        sys.exit("building meshcast needs Go on the PATH")
    stripped = "-trimpath", "-buildvcs=false", "-gcflags=all=-dwarf=false", "-ldflags=-s"
    run("go", "build", *stripped, *options, "-o", str(output), package, env=go_environment())


def build_gopy(effort: str) -> None:
    """Builds gopy as position-independent code, so that the extension reuses its packages."""
    # It runs for a moment, so what only it needs is not optimised.
    own = "go/...", "text/template/...", "golang.org/x/tools/...", "github.com/go-python/gopy/bind"
    flags = (f"-gcflags={each}={UNOPTIMISED}" for each in (("all",) if effort == "draft" else own))
    go_build("github.com/go-python/gopy", GOPY, "-buildmode=pie", *flags)


def generate_bindings(effort: str) -> None:
    """Has gopy and pybindgen write the module for the handle-level API, unless it is current."""
    signatures = api_signatures()
    digest = hashlib.sha256(Path(__file__).read_bytes() + "".join(signatures).encode()).hexdigest()
    stamp = GENERATED / "stamp"
    if stamp.exists() and stamp.read_text() == digest:
        return
    shutil.rmtree(GENERATED, ignore_errors=True)
    OUTLINE.mkdir(parents=True)
    functions = (f"func {signature} {{ return }}\n" for signature in signatures)
    (OUTLINE / "flat.go").write_text("".join(["package flat\n", *functions]), encoding="utf-8")
    build_gopy(effort)
    options = [f"-vm={sys.executable}", f"-output={GENERATED}", "-name=gopy", "-no-make"]
    run(str(GOPY), "gen", *options, "./pyapi/_build/flat")
    edit(GENERATED / "gopy.go", GO_EDITS)
    run(sys.executable, "build.py", cwd=GENERATED)
    edit(GENERATED / "gopy.c", C_EDITS)
    (GENERATED / "gopy_go.h").write_text('#include "_cgo_export.h"\n')

    # gopy skips a function whose signature it cannot bind, with only a warning.
    bound = (GENERATED / "gopy.c").read_text(encoding="utf-8")
    for name in (signature.partition("(")[0] for signature in signatures):
        if f'"flat_{name}"' not in bound:
            sys.exit(f"gopy did not bind {name}")
    stamp.write_text(digest)


def build(effort: str = "pgo") -> Path:
    """Builds the extension beside the Python sources, and returns its path."""
    generate_bindings(effort)
    built = GENERATED / EXTENSION.name
    go_build("./pyapi/_build", built, "-buildmode=c-shared", "-tags=cpython", *EFFORTS[effort])
    # A process that has the old file mapped must not see it change, nor a new one find it missing.
    Path(shutil.copy(built, GENERATED / "new.so")).replace(EXTENSION)
    return EXTENSION


def write_notices() -> Path:
    """Writes the licences of all that the built extension links, and returns their file."""
    notices = GENERATED / "THIRD-PARTY-NOTICES.txt"
    # pybindgen is not linked, but some lines of the C that it writes are its own.
    pybindgen = importlib.metadata.distribution("pybindgen")
    title = f"PyBindGen {pybindgen.version}, which generated some of the C"
    files = {each.name: each.locate() for each in pybindgen.files or ()}
    if "COPYING" not in files:
        sys.exit("the installed pybindgen lacks its licence, COPYING")
    others = [f"-also={title}={files[name]}" for name in ("AUTHORS", "COPYING") if name in files]
    run("go", "tool", "notices", "-tags=cpython", *others, f"-o={notices}", "./pyapi/_build")
    return notices


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--effort", choices=EFFORTS, default="pgo", help="less builds sooner")
    parser.add_argument("--only-gopy", action="store_true", help="needs no Python package yet")
    arguments = parser.parse_args()
    if arguments.only_gopy:
        build_gopy(arguments.effort)
    else:
        build(arguments.effort)
