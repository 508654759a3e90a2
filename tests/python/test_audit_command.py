"""python -m meshcast audit, run as a user runs it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import meshcast as mc

SETUP = """\
import sys, threading, meshcast as mc
x = mc.dist.shard_tensor(mc.ones(4), mc.dist.ProcessMesh([0, 1]), [mc.dist.Shard(0)])
"""


@pytest.fixture
def audit(tmp_path):
    def run(body, *command):
        (tmp_path / "job").mkdir(exist_ok=True)
        (tmp_path / "job" / "a.py").write_text(SETUP + body)
        (tmp_path / "job" / "sibling.py").write_text("")
        return subprocess.run(
            [sys.executable, "-m", "meshcast", "audit", *(command or ["job/a.py"])],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": str(Path(mc.__file__).parent.parent)},
            capture_output=True,
            text=True,
            timeout=60,
        )

    return run


def test_the_script_runs_as_it_would_alone(audit):
    body = "import sibling; print(__name__, sys.argv); x + mc.ones(4)"
    done = audit(body, "job/a.py", "--json", "a b")
    first, totals, _, row = done.stdout.splitlines()
    assert (done.returncode, first) == (0, "__main__ ['job/a.py', '--json', 'a b']")
    assert totals.startswith("conversions: 1, collectives: 0")
    assert row.split()[:4] == ["a.py:3", "add", "convert", "x2"]


def test_json_has_stdout_to_itself_and_covers_threads_that_outlive_the_script(audit):
    body = (
        "from concurrent.futures import ThreadPoolExecutor\n"
        "def late(): threading.main_thread().join(); (x * mc.ones(4)).sum()\n"
        "threading.Thread(target=late).start(); print('hello')\n"
        "pool = ThreadPoolExecutor(); pool.submit(mc.no_grad()(mc.add), mc.ones(4), x)\n"
    )
    done = audit(body, "--json", "job/a.py")
    report = json.loads(done.stdout)
    assert (done.returncode, done.stderr) == (0, "hello\n")
    assert sorted(c["op"] for c in report["conversions"]) == ["add", "multiply"]
    assert report["conversions"][0]["mesh"]["process_ids"] == [0, 1]
    assert [(c["kind"], c["site"][-6:]) for c in report["collectives"]] == [
        ("all_reduce", "a.py:4")
    ]


@pytest.mark.parametrize(
    ("body", "status", "complaint"),
    [
        ("(x + x).sum()", 0, ""),
        ("x + mc.ones(4)", 1, "a.py:3: add: x2 was converted\n"),
        ("mc.custom_op('f')(lambda x: x)(x)", 1, "f: all_gather for lack of a sharding rule\n"),
        ("x + mc.ones(4); sys.exit(7)", 7, ""),
        ("sys.exit('no data')", 1, "no data\n"),
    ],
)
def test_strict_fails_on_findings_and_keeps_the_scripts_status(audit, body, status, complaint):
    done = audit(body, "--strict", "job/a.py")
    assert done.returncode == status
    assert done.stderr.endswith(complaint) if complaint else not done.stderr


def test_a_failing_script_shows_its_own_traceback_and_is_still_reported(audit, tmp_path):
    body = "import os; os.chdir('job'); x + mc.ones(4); 1 / 0"
    done = audit(body, "--output", "report", "--timeline", "times.json", "job/a.py")
    assert (done.returncode, done.stderr.count("File ")) == (1, 1)
    assert done.stderr.endswith("ZeroDivisionError: division by zero\n")
    assert "convert x2" in (tmp_path / "report").read_text()
    assert json.loads((tmp_path / "times.json").read_text())["traceEvents"]


@pytest.mark.parametrize(
    "command",
    [["missing.py"], ["--output", "no/file", "job/a.py"], ["--output", "job/a.py", "job/a.py"]],
)
def test_bad_paths_are_refused_before_the_script_runs(audit, tmp_path, command):
    done = audit("print('ran')", *command)
    assert (done.returncode, done.stdout) == (2, "")
    assert command[-2 if len(command) > 1 else 0] in done.stderr
    assert (tmp_path / "job" / "a.py").read_text().startswith(SETUP)
