"""Runs one page in the current folder."""

import ast
import contextlib
import io
import os
import re
import shutil
import subprocess
import sys
import types
from pathlib import Path

from docs import ROOT, blocks

MODULE = "github.com/meshcast/meshcast"
TESTED_SOURCES = "examples/**/*.c", "examples/**/*.go", "**/example*_test.go"


def run(*command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "CGO_ENABLED": "0", "GOFLAGS": "-mod=mod"}
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=False)
    assert done.returncode == 0, f"status {done.returncode} after:\n{done.stdout}"
    return done.stdout


def start_go_module():
    Path("go.mod").write_text(f'module example\ngo 1.26.0\nreplace {MODULE} => "{ROOT}"\n')
    shutil.copy(ROOT / "go.sum", ".")


def check_excerpt(code):
    def squeezed(text):
        return "".join(text.split())

    files = (path for pattern in TESTED_SOURCES for path in ROOT.glob(pattern))
    is_excerpt = any(squeezed(code) in squeezed(path.read_text()) for path in files)
    assert is_excerpt, "the block is no program, and no excerpt of an example"


class Page:
    def __init__(self, path):
        self.path, self.lines, self.printed = path, path.read_text().splitlines(), ""
        # Pickle finds a page's classes here.
        self.module = sys.modules["example"] = types.ModuleType("example")
        self.module.print = self.print

    def print(self, *values, **options):
        text = io.StringIO()
        print(*values, **{**options, "file": text})
        print(*values, **options)
        comment = self.lines[sys._getframe(1).f_lineno - 1].partition("  # ")[2]
        try:
            ast.literal_eval(comment)
        except (SyntaxError, ValueError):
            return
        assert text.getvalue().strip() == comment, f"printed {text.getvalue()!r}, not {comment}"

    def run(self, block):
        named = re.match(r"(?:#|//|/\*) (\w+\.(?:py|go|c))\b", block.code)
        is_go_program = block.kind == "go" and "\npackage main\n" in f"\n{block.code}"
        if is_go_program:
            start_go_module()
        if named:
            Path(named[1]).write_text(block.code)
        elif is_go_program:
            Path("main.go").write_text(block.code)
            self.printed = run("go", "run", "main.go")
        elif block.kind == "python":
            code = compile("\n" * (block.line - 1) + block.code, self.path, "exec")
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(code, vars(self.module))
            self.printed = printed.getvalue()
        elif block.kind in ("go", "c"):
            check_excerpt(block.code)
        elif block.kind == "sh run":
            self.printed = run("bash", "-euo", "pipefail", "-c", block.code)
        elif block.kind == "text output":
            assert self.printed.strip() == block.code.strip(), f"it printed:\n{self.printed}"
        else:
            assert block.kind in ("sh", "text", "json"), f"no such kind of block: {block.kind!r}"


Path("examples").symlink_to(ROOT / "examples")
page = Page(Path(sys.argv[1]))
for each in blocks(page.path.read_text()):
    try:
        page.run(each)
    except BaseException as error:
        error.add_note(f"in the block at {page.path.name}:{each.line}")
        raise
