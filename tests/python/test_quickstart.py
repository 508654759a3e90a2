"""The quickstart, as a user runs it."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def test_the_losses_agree_and_fall(tmp_path):
    output = subprocess.check_output(
        [sys.executable, ROOT / "examples" / "quickstart.py"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(ROOT / "python")},
        text=True,
        timeout=120,
    )
    table, _, summary = output.partition("\nAll 200 losses agree")
    losses = [float(row.split()[2]) for row in table.splitlines()[1:]]
    assert losses[-1] < 0.7 * losses[0]
    assert "all_reduce" in summary
