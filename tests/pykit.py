"""What the Python tests share."""

import contextlib
import itertools
import os

import numpy as np
import pytest

import meshcast as mc
from meshcast import dist

# The device that is tested against the CPU. On a GPU it is "cuda".
XLA = os.environ.get("MESHCAST_TEST_DEVICE", "xla_cpu")
LINE = dist.ProcessMesh([0, 1], dim_names=["x"])
OTHER = dist.ProcessMesh([2, 3], dim_names=["y"])
GRID = dist.ProcessMesh([[0, 1], [2, 3]], dim_names=["dp", "tp"])
R, P, S0, S1 = dist.Replicate(), dist.Partial(), dist.Shard(0), dist.Shard(1)
GRID_LAYOUTS = [list(pair) for pair in itertools.product([R, P, S0, S1], repeat=2)]


def values(*shape, seed=0, dtype="float32"):
    """Returns a seeded array of mixed sign."""
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def on_line(data, placement=S0, requires_grad=None):
    return dist.shard_tensor(data, LINE, [placement], requires_grad)


def leaf(data):
    return mc.asarray(data, requires_grad=True)


def assert_close(got, want):
    """Compares shapes and values, to float32's precision."""
    assert got.shape == np.shape(want)
    np.testing.assert_allclose(got.numpy(), np.asarray(want), rtol=2e-5, atol=2e-6)


def programs():
    """Counts XLA's programs that were new to this process, whether or not the disk had them."""
    return sum(mc._go.count_programs())


def kinds(trace):
    return [collective.kind for collective in trace.collectives]


def _state(tensor):
    pieces = {rank: piece.numpy().tobytes() for rank, piece in tensor.local_shards().items()}
    grad = None if tensor.grad is None else tensor.grad.tolist()
    layout = tensor.process_mesh, tensor.placements
    return tensor.shape, tensor.dtype, tensor.requires_grad, layout, pieces, tensor.tolist(), grad


@contextlib.contextmanager
def refused(builtin, op, *words, unchanged=()):
    """Expects an mc.Error of that kind which names the op and the words, and changes no tensor."""
    before = [_state(tensor) for tensor in unchanged]
    with pytest.raises(builtin) as caught:
        yield
    message = str(caught.value)
    assert isinstance(caught.value, mc.Error), message
    assert message.startswith(f"{op}: "), message
    assert all(word in message for word in words), message
    assert [_state(tensor) for tensor in unchanged] == before
    # Its traceback leads back here, and that cycle would keep the tensors held.
    del caught


def swept(*arguments):
    """A costly case of a test, which make test leaves to make test-sweeps."""
    return pytest.param(*arguments, marks=pytest.mark.sweep)
