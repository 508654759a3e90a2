"""What cannot be held or finished is refused at once, and the runtime carries on."""

import collections

import numpy as np
import pytest

import meshcast as mc
from isolated import allow_only, isolated
from meshcast import dist
from pykit import S0, R, leaf, on_line, refused, values


@pytest.mark.parametrize("elements", [1000, 2**18, 2**24])
@isolated
def test_filling_the_address_space_raises_and_loses_nothing(elements):
    allow_only(450 << 20)
    kept = []
    for _ in range(3):
        with pytest.raises(MemoryError):
            while True:
                kept.append(mc.asarray(np.ones(elements, np.float32)) + 1)
    assert len(kept) * elements * 4 >= 64 << 20
    kept[1:] = []
    assert (kept[0] + mc.ones(elements)).sum().item() == 3 * elements


@isolated
def test_a_graph_that_never_ends_raises():
    allow_only(350 << 20)
    y = leaf(values(1))
    with pytest.raises(MemoryError):
        while True:
            y = y + 1
    del y
    assert (mc.ones(2) + 1).tolist() == [2, 2]


@isolated
def test_materialising_a_huge_view_raises():
    allow_only(1 << 30)
    huge = mc.broadcast_to(mc.ones((2, 1, 1)), (2, 2**24, 2**24))
    for work in [
        lambda: (huge + mc.ones(2**24)).numpy(),
        lambda: huge.reshape(-1).numpy(),
        lambda: mc.concat([huge, huge]).numpy(),
        lambda: (huge @ huge).numpy(),
        lambda: (on_line(huge) * mc.ones(2**24)).numpy(),
        lambda: huge.tolist(),
        lambda: mc.zeros((2**20, 2**20, 0)).tolist(),
        lambda: mc.asarray([huge, huge]),
        lambda: mc.asarray(np.broadcast_to(True, (2**24, 2**24))),
        lambda: mc.asarray([[[0] * 1024] * 1024] * 1024),
    ]:
        with pytest.raises(MemoryError) as caught:
            work()
        assert isinstance(caught.value, mc.Error)
    assert len(repr(huge)) < 10_000


def absurd_lists():
    loop, wide, empty, endless = [], [0], [], collections.deque()
    loop += [loop] * 1000
    endless += [endless] * 1000
    for _ in range(8):
        wide, empty = [wide] * 1000, [empty] * 1000
    return [loop, wide, empty, endless, range(10**10), range(10**30)]


@isolated
def test_absurd_lists_are_refused_in_any_position():
    allow_only(1 << 30)
    for bad in absurd_lists():
        for obj in (bad, [bad, 0], [0, bad], [[0], bad], [[], bad], [np.ones((1, 1)), [bad]]):
            with refused((ValueError, TypeError), "asarray", "obj"):
                mc.asarray(obj)
            with pytest.raises(mc.Error):
                mc.asarray([mc.ones(1), obj])
            with refused((ValueError, TypeError), "ProcessMesh", "ids"):
                dist.ProcessMesh(obj)
            with pytest.raises(mc.Error):
                mc.concat([mc.ones(1), obj])
            first = mc.custom_op("first")(lambda x, attribute: x)
            assert first(mc.ones(1), obj).item() == 1
    loop = [mc.ones(1)]
    loop += [loop] * 1000
    with refused(ValueError, "first"):
        first(mc.ones(1), loop)


def test_a_masked_array_is_refused_in_any_position():
    with refused(TypeError, "asarray", "masked"):
        mc.asarray([np.ones(2), np.ma.masked_array([1, 2], [True, False])])


def test_absurd_shapes_and_meshes_are_refused():
    for shape in [(2**40, 2**40), (2**62, 4), (1,) * 33, (0, 2**40, 2**40)]:
        with refused(ValueError, "zeros", "shape"):
            mc.zeros(shape)
    for ids in [range(2**16 + 1), np.broadcast_to(0, (2**20, 2**20)), np.zeros((1,) * 9, int)]:
        with refused(ValueError, "ProcessMesh", "ids"):
            dist.ProcessMesh(ids)


@pytest.mark.parametrize("shape", [(2**16,), (2**8, 2**8), (4,) * 8])
@isolated
def test_the_largest_meshes_work(shape):
    allow_only(2 << 30)
    mesh = dist.ProcessMesh(np.arange(np.prod(shape)).reshape(shape))
    data = values(4, 4)
    x = dist.shard_tensor(data, mesh, [S0] + [R] * (len(shape) - 1))
    np.testing.assert_allclose((x @ x).numpy(), data @ data, atol=1e-5)


def test_a_batch_that_expands_without_end_is_refused_at_once():
    batch = [mc.ones(2)]
    for _ in range(40):
        batch = [batch, batch]
    with refused(ValueError, "shard_dataloader", "at most"):
        next(iter(dist.shard_dataloader([batch], dist.ProcessMesh([0, 1]), 0)))
    model = mc.nn.Linear(2, 2)
    with refused(ValueError, "auto_plan", "at most"):
        dist.auto_plan(model, model, batch)
    with refused(ValueError, "Pipeline.step", "at most"):
        dist.pipeline(model, None, []).step(model, batch)
