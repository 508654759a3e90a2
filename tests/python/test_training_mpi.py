"""The example's GPT under a real mpiexec."""

import json
import sys

import numpy as np
import pytest

import meshcast as mc
from mpikit import ROOT, launch, run_script
from trainkit import LAYOUTS, build, counts, dense_losses, train

SCRIPT = f"""
    import json
    sys.path.insert(0, {str(ROOT / "examples")!r})
    from trainkit import LAYOUTS, build, counts, train
    for name in json.loads(os.environ["NAMES"]):
        run = build(**LAYOUTS[name])
        with mc.trace() as trace:
            losses = train(*run)
        say(json.dumps([name, losses, sorted(counts(trace).items())]))
"""


def in_process(name):
    run = build(**LAYOUTS[name])
    with mc.trace() as trace:
        train(*run)
    return json.loads(json.dumps(sorted(counts(trace).items())))


@pytest.mark.parametrize(
    ("processes", "ranks", "names"),
    [
        (2, 1, [name for name, layout in LAYOUTS.items() if np.prod(layout["shape"]) == 2]),
        (4, 1, ["2x2", "2x2 sequence stage2", "stage1 on 3"]),
        (2, 2, ["2x2 stage1", "2x2 sequence stage3"]),
    ],
)
def test_every_process_gets_the_dense_losses(tmp_path, processes, ranks, names):
    lines = run_script(tmp_path, SCRIPT, processes, ranks, NAMES=json.dumps(names)).succeeded()
    assert len(lines) == processes * len(names)
    distinct = [json.loads(line) for line in set(lines)]
    assert sorted(name for name, _, _ in distinct) == sorted(names)
    for name, losses, collectives in distinct:
        np.testing.assert_allclose(losses, dense_losses(), rtol=1e-4, err_msg=name)
        assert collectives == in_process(name)


def test_the_example_runs_on_its_default_text():
    flags = ["--mesh", "1x2", "--steps", "2", "--batch", "2", "--sample", "3"]
    lines = launch([sys.executable, ROOT / "examples" / "train_gpt.py", *flags]).succeeded()
    assert sum("2/2  loss" in line for line in lines) == 1
