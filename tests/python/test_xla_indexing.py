"""Lookups, sorts, searches and scans on XLA against our kernels, on uneven and empty shards."""

import numpy as np
import pytest

import meshcast as mc
from meshcast import dist
from pykit import S0, S1, XLA, values

TIED = np.round(values(5, 7) * 2)
SPECIAL = TIED.copy()
SPECIAL[0, :4], SPECIAL[3, 2], SPECIAL[4, 5:] = [0.0, -0.0, np.inf, -np.inf], np.nan, np.nan
ROWS = np.array([[4, -1], [0, -5], [2, 2]])
# Five rows leave the last of these ranks with none.
FOUR = dist.ProcessMesh([0, 1, 2, 3])

LOOKUPS = {
    "rows": lambda x: x[ROWS],
    "pairs": lambda x: x[ROWS, [6, -7]],
    "steps": lambda x: x[::-2, ROWS],
    "no rows": lambda x: x[ROWS[:0]],
    "along": lambda x: mc.take_along_axis(x, ROWS[:, :1], axis=0),
    "sort": lambda x: mc.sort(x, axis=0),
    "descending": lambda x: mc.argsort(x, descending=True),
    "top": lambda x: mc.topk(x, 3).indices,
    "bottom": lambda x: mc.topk(x, 2, 0, largest=False).values,
    "argmax": lambda x: mc.argmax(x),
    "argmin": lambda x: mc.argmin(x, axis=0),
    "left": lambda x: mc.searchsorted(mc.sort(x[4]), x),
    "right": lambda x: mc.searchsorted(mc.sort(x[0]), x, side="right"),
    "isin": lambda x: mc.isin(x, x[3:, 1:3]),
    "not in": lambda x: mc.isin(x, x[0, :0], invert=True),
    "sums": lambda x: mc.cumulative_sum(x, axis=1),
    "products": lambda x: mc.cumulative_prod(x, axis=0, include_initial=True),
}


def results(device, data, placement, with_gradients):
    x = mc.asarray(data, device=device)
    x = x if placement is None else dist.shard_tensor(x, FOUR, [placement])
    x.requires_grad = with_gradients
    with mc.trace() as trace:
        found = {name: function(x) for name, function in LOOKUPS.items()}
        for name, y in list(found.items()):
            if y.requires_grad:
                (found[f"gradient of {name}"],) = mc.grad((y * y).sum(), [x])
    assert [copy.op for copy in trace.transfers if copy.target == "cpu"] == []
    moves = [(c.kind, c.nbytes) for c in trace.collectives]
    return {name: (y.dtype, y.placements, y.tolist()) for name, y in found.items()}, moves


@pytest.mark.parametrize(
    ("data", "placement", "with_gradients"),
    [
        (SPECIAL, None, False),
        (SPECIAL, S0, False),
        (TIED.astype(np.float64), S1, True),
        (TIED.astype(np.int8), None, False),
        (TIED > 0, None, False),
    ],
)
def test_results_and_collectives_are_the_cpus(data, placement, with_gradients):
    on_xla, on_cpu = (results(name, data, placement, with_gradients) for name in (XLA, "cpu"))
    for name, (dtype, placements, want) in on_cpu[0].items():
        assert on_xla[0][name][:2] == (dtype, placements), name
        np.testing.assert_array_equal(on_xla[0][name][2], want, err_msg=name)
    assert on_xla[1] == on_cpu[1]


@pytest.mark.parametrize("index", [np.array([0, 5]), np.array([-6]), np.array([2**64 - 1], "u8")])
def test_a_bad_index_gets_the_cpus_error_and_a_write_loses_nothing(index):
    x, complaint = mc.asarray(TIED, device=XLA), f"index {index[-1]} is out of range"
    with pytest.raises(IndexError, match=complaint):
        x[index].numpy()
    x[index] = 1
    with pytest.raises(IndexError, match=f"setitem: {complaint}.*test_xla_indexing.py"):
        x.numpy()
    assert x.tolist() == TIED.tolist()


@pytest.mark.parametrize("placement", [None, S0, S1])
def test_the_last_write_to_a_place_wins(placement):
    rows, written = np.arange(600) % 7 - 3, values(600, 7)
    x, want = mc.asarray(TIED, device=XLA), TIED.copy()
    x = x if placement is None else dist.shard_tensor(x, FOUR, [placement])
    for target in x, want:
        target[rows] = written
        target[rows[:6], ::-3] = written[:6, :3]
    assert x.tolist() == want.tolist()


@pytest.mark.parametrize(("low", "high"), [(-3, 4), (0, 2**40 + 7), (-(2**63), 2**63 - 1)])
def test_random_integers_are_the_cpus(low, high):
    drawn = [
        mc.randint(low, high, (5, 7), device=device, generator=mc.Generator(3)).tolist()
        for device in ("cpu", XLA)
    ]
    assert drawn[0] == drawn[1]


@pytest.mark.parametrize("dtype", [mc.float32, mc.bfloat16])
def test_the_sign_of_a_zero_that_is_picked_is_the_cpus(dtype):
    def signs(device):
        x = mc.asarray(
            [[0.0, -0.0, -0.0], [-0.0, 0.0, -0.0], [-0.0, -0.0, -0.0]], dtype=dtype, device=device
        )
        picked = [x.max(1), x.min(1), (-x).max(0), (-x).min(0), x.sum(1), mc.sort(x), x[[2, 0]]]
        picked += [
            mc.unique_values(x),
            mc.topk(x, 2).values,
            mc.clip(x, 0, 1),
            mc.cumulative_sum(x, axis=1),
        ]
        return [mc.signbit(y.to_device("cpu")).tolist() for y in picked]

    assert signs(XLA) == signs("cpu")


def test_the_rule_checker_compares_replicas_on_the_device():
    mc.testing.check_op(lambda x: mc.max(x.to_device(XLA)), TIED[0, :2] + [0, 0.5])
