"""Runs one page in the current folder: python -m docs PAGE [--without-torch]."""

import contextlib
import io
import os
import re
import shutil
import socket
import subprocess
import sys
import types
from pathlib import Path

from docs import ROOT, blocks
from docs.commands import script_for

MODULE = "github.com/meshcast/meshcast"
TESTED_SOURCES = (
    "examples/**/*.c",
    "examples/**/*.go",
    "examples/**/CMakeLists.txt",
    "**/example*_test.go",
)
END_BACKGROUND_JOBS = "trap 'for job in $(jobs -p); do kill $job; done' EXIT\n"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def run(*command):
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "CGO_ENABLED": "0",
        "GOFLAGS": f"{os.environ.get('GOFLAGS', '')} -mod=mod",
        "CLONE": str(ROOT),
        "FREE_PORT": str(free_port()),
        "HF_HUB_OFFLINE": "1",
        "no_proxy": f"127.0.0.1,{os.environ.get('no_proxy', '')}",
    }
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=False)
    assert done.returncode == 0, f"status {done.returncode} after:\n{done.stdout}"
    # The manual leaves the folder out of a file's name.
    return done.stdout.replace(f"{Path.cwd()}/", "")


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
        self.path, self.printed = path, ""
        # By line: what the prints of this block have yet to print.
        self.promised = {}
        self.unused_files = set()
        # Pickle finds a page's classes here.
        self.module = sys.modules["example"] = types.ModuleType("example")
        self.module.print = self.print

    def print(self, *values, **options):
        text = io.StringIO()
        print(*values, **{**options, "file": text})
        print(*values, **options)
        if comment := self.promised.pop(sys._getframe(1).f_lineno, None):
            assert text.getvalue().strip() == comment, f"printed {text.getvalue()!r}, not {comment}"

    def run_python(self, block):
        for number, line in enumerate(block.code.splitlines(), block.line):
            if found := re.fullmatch(r"\s*print\(.*\)  # (.*)", line):
                self.promised[number] = found[1]
        code = compile("\n" * (block.line - 1) + block.code, self.path, "exec")
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(code, vars(self.module))
        self.printed = printed.getvalue()
        assert not self.promised, f"these lines never printed: {self.promised}"

    def run_shell(self, block):
        script = script_for(block.code)
        if re.search(r"\bgo (build|run)\b", script):
            self.unused_files.discard("main.go")
            if "go mod init" not in script:
                start_go_module()
        self.unused_files -= set(script.split())
        self.printed = run("bash", "-euo", "pipefail", "-c", END_BACKGROUND_JOBS + script)

    def run(self, block):
        if named := re.match(r"(?:#|//|/\*) (\w+\.(?:py|go|c))\b", block.code):
            Path(named[1]).write_text(block.code)
            self.unused_files.add(named[1])
        elif block.kind == "python":
            self.run_python(block)
        elif block.kind == "sh":
            self.run_shell(block)
        elif block.kind == "go" and "\npackage main\n" in f"\n{block.code}":
            start_go_module()
            Path("main.go").write_text(block.code)
            self.printed = run("go", "run", "main.go")
        elif block.kind in ("go", "c", "cmake"):
            check_excerpt(block.code)
        elif block.kind == "text output":
            assert self.printed.strip() == block.code.strip(), f"it printed:\n{self.printed}"
        elif block.kind == "text part":
            assert block.code.strip() in self.printed, f"it printed:\n{self.printed}"
        else:
            assert block.kind == "text diagram", f"no such kind of block: {block.kind!r}"


Path("examples").symlink_to(ROOT / "examples")
page = Page(Path(sys.argv[1]))
for each in blocks(page.path.read_text()):
    try:
        if not (each.imports_torch and "--without-torch" in sys.argv):
            page.run(each)
    except BaseException as error:
        error.add_note(f"in the block at {page.path.name}:{each.line}")
        raise
assert not page.unused_files, f"no command uses {page.unused_files}"
