"""Indexing and the manipulation functions, against NumPy on every layout."""

import numpy as np
import pytest

import meshcast as mc
from meshcast import dist
from pykit import GRID, LINE, S0, S1, P, R, assert_close, kinds, on_line, refused, values

MESHES = [None, LINE, dist.ProcessMesh([0, 1, 2]), GRID, dist.ProcessMesh([[0, 1, 2], [3, 4, 5]])]


def pick(rng, options):
    return options[rng.integers(len(options))]


def place(rng, mesh, array, requires_grad=False):
    """Returns the array in a random layout, which may be dense."""
    if mesh is None or rng.random() < 0.15:
        return mc.asarray(array, requires_grad=requires_grad)
    options = [R, P, *map(dist.Shard, range(array.ndim)), *map(dist.Shard, range(array.ndim))]
    return dist.shard_tensor(array, mesh, [pick(rng, options) for _ in mesh.shape], requires_grad)


def random_array(rng, shape=None):
    """Returns whole numbers, whose sums are exact."""
    if shape is None:
        shape = rng.choice([0, 1, 2, 3, 5, 7], rng.integers(4), p=[0.04, 0.16, 0.2, 0.2, 0.2, 0.2])
    return np.asarray(rng.integers(-99, 99, tuple(shape)), "float64")


def random_key(rng, shape):
    advanced, block = rng.random() < 0.5, pick(rng, [(), (1,), (4,), (2, 3)])
    key, axis = [], 0
    while axis < len(shape) and rng.random() < 0.9:
        n, kind, width = shape[axis], rng.integers(9 if advanced else 5), 1
        if kind == 0 and n:
            key.append(int(rng.integers(-n, n)))
        elif kind == 1:
            key.append(None)
            width = 0
        elif kind == 2 and not any(entry is ... for entry in key):
            key.append(...)
            rest = shape[axis + rng.integers(len(shape) - axis + 1) :]
            return (
                *key,
                *(rng.integers(0, n, block) if n and advanced else slice(1, None) for n in rest),
            )
        elif kind in (5, 6) and n:
            key.append(
                rng.integers(-n, n, block[rng.integers(2) :]).astype(pick(rng, ["i1", "i8"]))
            )
        elif kind == 7:
            width = rng.integers(len(shape) - axis + 1)
            key.append(np.asarray(rng.random(shape[axis : axis + width]) < 0.6))
        elif kind == 8:
            key.append(bool(rng.random() < 0.9))
            width = 0
        else:
            bounds = [pick(rng, [None, int(rng.integers(-n - 2, n + 3))]) for _ in range(2)]
            key.append(slice(*bounds, pick(rng, [None, 1, 2, 3, -1, -2])))
        axis += width
    return tuple(key)


def spelled(rng, mesh, key):
    """Gives each array of a key as a tensor, a list or itself."""

    def entry(item):
        if not isinstance(item, np.ndarray):
            return item
        return pick(rng, [place(rng, mesh, item), item, item.tolist() if item.size else item])

    return tuple(map(entry, key))


def numbered(shape, start=0):
    return np.arange(start, start + np.prod(shape, dtype=int)).reshape(shape)


def gradient(sources, seed, shape, start=0):
    """Adds each element of the seed to the element that its number names."""
    size = np.prod(shape, dtype=int)
    sums = np.bincount(np.ravel(sources), np.ravel(seed), start + size)
    return sums[start : start + size].reshape(shape)


def assert_equal(got, want, note):
    assert got.shape == np.shape(want), note
    np.testing.assert_array_equal(got.numpy(), want, err_msg=str(note))


@pytest.mark.parametrize("seed", range(4))
def test_reads_and_their_gradients_are_numpys(seed):
    rng = np.random.default_rng(seed)
    for _ in range(400):
        mesh, array = pick(rng, MESHES), random_array(rng)
        x, key = place(rng, mesh, array, True), random_key(rng, array.shape)
        note = array.shape, x.placements, key
        try:
            want = array[key]
        except IndexError:
            with refused(IndexError, "getitem"):
                x[key]
            continue
        got, weights = x[spelled(rng, mesh, key)], random_array(rng, want.shape)
        assert_equal(got, want, note)
        got.backward(weights)
        assert_equal(x.grad, gradient(numbered(array.shape)[key], weights, array.shape), note)


@pytest.mark.parametrize("seed", range(4))
def test_writes_and_their_gradients_are_numpys(seed):
    rng = np.random.default_rng(seed)
    for _ in range(400):
        mesh, array = pick(rng, MESHES), random_array(rng)
        key, sources = random_key(rng, array.shape), numbered(array.shape)
        try:
            shape = array[key].shape
        except IndexError:
            continue
        shape = [pick(rng, [n, n, n, 1]) for n in shape[pick(rng, [0, 0, 1, 9]) :]]
        new = random_array(rng, shape)
        x, value = place(rng, mesh, array, True), place(rng, mesh, new, True)
        note = array.shape, x.placements, key, shape, value.placements
        target, weights = x.clone(), random_array(rng, array.shape)
        target[spelled(rng, mesh, key)] = value
        sources[key] = np.broadcast_to(numbered(shape, array.size), array[key].shape).copy()
        assert_equal(target, np.append(array, new)[sources], note)
        assert target.placements == (x.placements and [R if p == P else p for p in x.placements])
        target.backward(weights)
        assert_equal(x.grad, gradient(sources, weights, array.shape), note)
        assert_equal(value.grad, gradient(sources, weights, shape, array.size), note)


REARRANGEMENTS = {
    "concat": lambda xp, x, a: xp.concat([x, xp.flip(x, axis=a), x], axis=a),
    "stack": lambda xp, x, a: xp.stack([x, x], axis=a),
    "unstack": lambda xp, x, a: xp.unstack(x, axis=a)[-1],
    "split": lambda xp, x, a: xp.split(x, [1, 4, 2], axis=a)[1],
    "roll": lambda xp, x, a: xp.roll(x, (3, -8), axis=(a, 0)),
    "roll_flat": lambda xp, x, a: xp.roll(x, 4),
    "reshape": lambda xp, x, a: xp.reshape(x, x.shape[a:] + x.shape[:a]),
    "flatten": lambda xp, x, a: x.flatten(),
    "squeeze": lambda xp, x, a: xp.expand_dims(xp.squeeze(x), axis=-1),
    "moveaxis": lambda xp, x, a: xp.moveaxis(x, a, -1).swapaxes(0, a).transpose(),
    "broadcast": lambda xp, x, a: xp.broadcast_arrays(x[..., None], xp.ones(3))[0],
    "repeat": lambda xp, x, a: xp.repeat(x, 3, axis=a),
    "repeat_each": lambda xp, x, a: xp.repeat(x, np.arange(x.shape[a]) % 3, axis=a),
    "tile": lambda xp, x, a: xp.tile(x, (2, 3)),
    "take": lambda xp, x, a: xp.take(x, np.array([[-1, 0], [0, 0]]), axis=a),
    "take_along": lambda xp, x, a: xp.take_along_axis(
        x, numbered(x.shape) % 3 % x.shape[a], axis=a
    ),
    **{
        mode: lambda xp, x, a, mode=mode: xp.pad(x, (2, 4), mode)
        for mode in ("constant", "edge", "reflect", "symmetric", "wrap")
    },
}


@pytest.mark.parametrize("name", REARRANGEMENTS)
def test_manipulation_is_numpys(name):
    rng, function = np.random.default_rng(0), REARRANGEMENTS[name]
    for _ in range(60):
        array = random_array(rng, rng.choice([1, 2, 3, 5, 7], rng.integers(1, 4)))
        x, axis = place(rng, pick(rng, MESHES), array, True), int(rng.integers(array.ndim))
        got, note = function(mc, x, axis), (array.shape, x.placements, axis)
        assert_equal(got, function(np, array, axis), note)
        weights = random_array(rng, got.shape)
        got.backward(weights)
        sources = function(np, numbered(array.shape, 1), axis)
        assert_equal(x.grad, gradient(sources, weights, array.shape, 1), note)


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, x: x[3:],
        lambda xp, x: x[::-3],
        lambda xp, x: xp.flip(x, axis=0),
        lambda xp, x: xp.roll(x, 2, axis=0),
        lambda xp, x: xp.concat([x, xp.ones((5, 4))]),
        lambda xp, x: xp.pad(x, ((4, 0), (1, 1))),
        lambda xp, x: xp.pad(x, ((4, 0), (1, 1)), constant_values=7),
        lambda xp, x: xp.reshape(x, (-1,)),
        lambda xp, x: xp.tile(x, (2, 1)),
    ],
)
def test_a_sharded_axis_stays_sharded_through_one_exchange(function):
    array = values(41, 4)
    x = on_line(array, requires_grad=True)
    with mc.trace() as forward:
        got = function(mc, x)
    seed = mc.ones_like(got)
    with mc.trace() as backward:
        got.backward(seed)
    assert_close(got, function(np, array))
    assert (got.placements, kinds(forward)) == ([S0], ["all_to_all"])
    assert set(kinds(backward)) == {"all_to_all"}


def test_only_what_is_needed_moves():
    x, row = on_line(values(1000, 4)), 16

    def moved(action):
        with mc.trace() as t:
            action()
        return [(c.kind, c.nbytes) for c in t.collectives]

    assert moved(lambda: x[700]) == [("all_to_all", row)]
    assert moved(lambda: x[2:]) == [("all_to_all", row)]
    assert moved(lambda: mc.roll(x, 1, axis=0)) == [("all_to_all", row)]
    assert moved(lambda: x[[1, 999], 1:].numpy()) == [("all_reduce", 24)]
    assert moved(lambda: (x[:, 1], x[:, [2, 0]], mc.split(x, 2, axis=1))) == []
    assert moved(lambda: mc.take_along_axis(x, np.zeros((1000, 2), int))) == []
    for key in 700, slice(400, 600), [3, 999], x > 0:
        assert moved(lambda key=key: x.__setitem__(key, 1.5)) == []
    value = on_line(values(998, 4))
    assert moved(lambda: x.__setitem__(slice(2, None), value)) == [("all_to_all", row)]
    assert_close(x[2:], value.numpy())


def test_reported_faults():
    assert mc.concat([on_line(mc.arange(12.0)), mc.ones(12)]).tolist() == [*range(12)] + [1] * 12
    parts = [dist.shard_tensor(mc.ones(n), GRID, [S0, R]) for n in (4, 12)]
    assert mc.concat(parts).tolist() == [1] * 16
    assert mc.reshape(on_line(numbered((5, 2))), (-1,)).tolist() == [*range(10)]
    x = on_line(mc.arange(12))
    dense = mc.zeros(12).copy_(x)
    assert (dense.tolist(), dense.is_dist()) == ([*range(12)], False)
    x[2:5] = -1
    assert (x.tolist(), x.placements) == ([0, 1, -1, -1, -1, *range(5, 12)], [S0])


def test_lookups_keep_signs_of_zero_and_special_values():
    array = np.array([-0.0, np.nan, 0.0, -np.inf], "float32")
    assert on_line(array)[[3, 0, 1, 2]].numpy().tobytes() == array[[3, 0, 1, 2]].tobytes()


@pytest.mark.parametrize("placement", [None, R, P, S0, S1])
def test_a_bad_index_changes_nothing(placement):
    x = mc.asarray(values(600, 4)) if placement is None else on_line(values(600, 4), placement)
    late = on_line(np.array([0, 1, 2, 600]))
    huge = np.array([2**64 - 1], "uint64")
    wrong = [600, -601, (0, 4), [0, 600], late, huge, 2**70, (0, 0, 0), (..., ...), 1.0, "a", [0.5]]
    for key in [*wrong, mc.ones(2), np.ones(3, bool), ([0, 1], [0, 1, 2])]:
        with refused(IndexError, "getitem"):
            x[key]
        with refused(IndexError, "setitem", unchanged=[x]):
            x[key] = 1
    with refused(ValueError, "setitem", "(3,)", "(4,)", unchanged=[x]):
        x[0] = [1, 2, 3]
    with refused(ValueError, "getitem", "zero"):
        x[::0]
    with refused(TypeError, "getitem", "slice"):
        x[:1.5]


def test_pythons_ways_to_index():
    x = on_line(numbered((3, 2)))
    assert [row.tolist() for row in x] == [row.tolist() for row in reversed(x)][::-1] == x.tolist()
    assert (5 in x, 6 in x, "a" in x) == (True, False, False)
    assert x[np.int8(1) : mc.asarray(2)].tolist() == x[1 : 10**30 : 10**30].tolist() == [[2, 3]]
    assert (x[[]].shape, x[range(2), 0].tolist()) == ((0, 2), [0, 2])
    with refused(TypeError, "iter"):
        iter(x[0, 0])
    precise = mc.zeros(2, dtype=mc.float64)
    precise[0], precise[1:] = 0.1, [0.2]
    assert precise.tolist() == [0.1, 0.2]


def test_reshape_copies_as_told():
    x = mc.asarray(values(3, 4))
    assert np.shares_memory(mc.reshape(x, (12,), copy=False).numpy(), x.numpy())
    assert not np.shares_memory(x.reshape(12, copy=True).zero_().numpy(), x.numpy())
    for awkward in x.T, on_line(x):
        with refused(ValueError, "reshape", "copy is False"):
            mc.reshape(awkward, (12,), copy=False)


@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("shape", [(0,), (0, 2), (3, 0), (0, 0)])
def test_an_empty_mask_axis_fits_any_axis(mesh, shape):
    rng, array, mask = np.random.default_rng(0), np.arange(6.0).reshape(3, 2), np.ones(shape, bool)
    x = place(rng, mesh, array)
    assert x[mask].shape == array[mask].shape
    x[mask] = 7
    np.testing.assert_array_equal(x.numpy(), array)
