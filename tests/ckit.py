"""Compiles the C that tests use."""

import functools
import os
import re
import shlex
import subprocess
import tempfile
from pathlib import Path

import meshcast as mc

ROOT = Path(__file__).resolve().parent.parent
HEADER = Path(mc.get_include(), "meshcast.h")
ROW_SCALE = ROOT / "examples" / "c" / "row_scale.c"


def prototypes(*, generated=False):
    """Returns the parameters of each function in the header that gives a status."""
    text = HEADER.read_text()
    text = text[text.index("/* ========") :] if generated else text
    declared = re.findall(r"^mc_status (mc_\w+)\((.*?)\);", text, re.M | re.S)
    return {name: re.split(r",\s+", each) if each != "void" else [] for name, each in declared}


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def compile_c(source, output, *flags):
    strict = "-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"
    compiler = shlex.split(os.environ.get("CC", "cc"))
    run(*compiler, *strict, "-I", HEADER.parent, source, "-o", output, *flags)
    return output


def compile_library(source, output):
    """Builds an op library, which may leave no symbol undefined."""
    return compile_c(source, output, "-shared", "-fPIC", "-fvisibility=hidden", "-Wl,-z,defs")


@functools.cache
def example_ops():
    with tempfile.TemporaryDirectory() as folder:
        return mc.load_op_library(compile_library(ROW_SCALE, Path(folder, "row_scale.so")))
