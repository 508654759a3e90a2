"""Ops whose results' lengths depend on values: on XLA they read only that length."""

import numpy as np
import pytest

import meshcast as mc
from meshcast import dist
from mpikit import run_script
from pykit import GRID, S0, S1, XLA, values

X = np.round(values(40, 30) * 3)
X[0, :4] = [np.nan, -0.0, 0.0, np.nan]
COUNTS = np.arange(40) % 4

CALLS = {
    "mask": lambda x, counts: [x[x > 1], x[counts > 1], x[x > 100]],
    "nonzero": lambda x, counts: mc.nonzero(x),
    "unique": lambda x, counts: mc.unique_all(x),
    "repeat": lambda x, counts: [mc.repeat(x, counts, axis=0), mc.repeat(x, counts * 0, axis=0)],
}


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_only_the_length_leaves_the_device(name, sharded):
    def call(device):
        x, counts = mc.asarray(X, device=device), mc.asarray(COUNTS, device=device)
        if sharded:
            x, counts = (
                dist.shard_tensor(x, GRID, [S0, S1]),
                dist.shard_tensor(counts, GRID, [S0, S0]),
            )
        with mc.trace() as trace:
            return CALLS[name](x, counts), trace

    (want, _), (got, trace) = call("cpu"), call(XLA)
    assert {(copy.target, copy.nbytes) for copy in trace.transfers} == {("cpu", 8)}
    for found, wanted in zip(got, want, strict=True):
        assert (found.device, found.placements) == (XLA, wanted.placements)
        np.testing.assert_array_equal(found.numpy(), wanted.numpy(), strict=True)


def test_a_new_length_compiles_only_what_comes_after_it(tmp_path):
    source = """
        for distinct in 3, 4, 5:
            x = mc.asarray(np.arange(100.0) % distinct)
            assert mc.unique_values(x).tolist() == list(range(distinct))
            say(list(mc._go.count_programs()))
    """
    settings = {"MESHCAST_DEVICE": XLA, "MESHCAST_CACHE_DIR": str(tmp_path / "cache")}
    lines = run_script(tmp_path, source, 0, **settings).succeeded()
    assert lines == ["[2, 0]", "[3, 0]", "[4, 0]"]
