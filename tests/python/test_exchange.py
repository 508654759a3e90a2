"""NumPy, DLPack, pickle and repr."""

import copy
import ctypes
import gc
import pickle
import threading
import types
import weakref

import numpy as np
import pytest

import meshcast as mc
from meshcast import dist, nn
from pykit import GRID, GRID_LAYOUTS, LINE, S0, XLA, P, R, kinds, leaf, on_line, refused, values

BASE = values(6, 4, dtype="float64")
AWKWARD = {
    "transposed": BASE.T,
    "reversed": BASE[::-1, ::-2],
    "fortran": np.asfortranarray(BASE),
    "big-endian": BASE.astype(">f8"),
    "read-only": np.broadcast_to(BASE[0], (3, 4)),
    "unaligned": np.frombuffer(b"\0" + BASE.tobytes(), "float64", offset=1),
    "field": np.array([(1, 2.5), (3, 4.5)], [("a", "u1"), ("b", "f4")])["b"],
    "odd bools": np.array([0, 2, 255], "uint8").view(bool),
    "0-d": np.array(2.5),
    "empty": np.zeros((0, 3), "int16"),
    "scalar": np.float16(1.5),
}


class Legacy:
    """A producer and consumer from before DLPack 1, as JAX is."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()

    def __dlpack_device__(self):
        return 1, 0


class Capsule:
    def __init__(self, capsule):
        self.capsule = capsule

    def __dlpack__(self, **options):
        return self.capsule


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_arrays_give_the_right_values(name):
    array = AWKWARD[name]
    x = mc.asarray(array)
    assert (x.dtype.name, x.shape) == (array.dtype.name, array.shape)
    target = mc.zeros_like(x)
    target[...] = array
    for got in x, target, mc.zeros_like(x) + array, on_line(array, R), np.from_dlpack(x):
        assert got.tolist() == array.tolist()
    if name not in ("big-endian", "field", "scalar"):
        assert mc.from_dlpack(array).tolist() == array.tolist()


@pytest.mark.parametrize("dtype", mc.__array_namespace_info__().dtypes().values(), ids=str)
def test_dlpack_shares_memory_both_ways(dtype):
    x = mc.arange(12).reshape(3, 4).astype(dtype).T[1:]
    array = np.from_dlpack(x, copy=False)
    assert (array.tolist(), array.dtype.name, array.flags.writeable) == (
        x.tolist(),
        dtype.name,
        False,
    )
    assert np.shares_memory(mc.from_dlpack(array, copy=False).numpy(), x.numpy())
    assert not np.shares_memory(mc.from_dlpack(array, copy=True).numpy(), array)


def test_dlpack_copies_where_it_must():
    x = mc.asarray(values(4, 3))
    private = np.from_dlpack(x, copy=True)
    private[:] = 0
    assert x.numpy().all()
    assert not np.shares_memory(np.from_dlpack(Legacy(x)), x.numpy())
    for awkward in x[::-1], on_line(x), on_line(x, P):
        assert np.from_dlpack(awkward).tolist() == awkward.tolist()
        assert min(np.from_dlpack(awkward).strides) > 0
        with refused(BufferError, "__dlpack__", "copy"):
            np.from_dlpack(awkward, copy=False)
    half = x.astype(mc.bfloat16)
    for back in mc.from_dlpack(Legacy(half)), mc.asarray(Legacy(half)):
        assert (back.dtype, back.tolist()) == (mc.bfloat16, half.tolist())


@pytest.mark.parametrize("device", ["cpu", XLA])
def test_an_export_says_whether_it_is_a_copy(device):
    read_only, copied = 1, 2
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )

    def flags(x, **options):
        capsule = x.__dlpack__(max_version=(1, 0), **options)
        return ctypes.c_uint64.from_address(pointer(capsule, b"dltensor_versioned") + 24).value

    x = mc.asarray(values(4, 3), device=device)
    assert flags(x) == read_only
    for layout in GRID_LAYOUTS:
        placed = dist.shard_tensor(x, GRID, layout)
        assert flags(placed) == (read_only if layout == [R, R] else read_only | copied), layout
        assert flags(placed, copy=True) == copied
        assert np.from_dlpack(placed).tolist() == x.tolist()


def test_dlpack_refuses_what_it_cannot_take():
    once = Capsule(np.ones(2).__dlpack__())
    assert mc.from_dlpack(once).tolist() == [1, 1]
    for producer in once, Capsule(None), np.ones(2, "complex64"):
        with refused(BufferError, "from_dlpack"):
            mc.from_dlpack(producer)
    with refused(TypeError, "from_dlpack"):
        mc.from_dlpack([1])
    with refused(BufferError, "__dlpack__", "dl_device"):
        mc.ones(2).__dlpack__(dl_device=(2, 0))


def test_memory_lives_as_long_as_either_side_needs_it():
    array = values(64, 64)
    alive, x = weakref.ref(array), mc.from_dlpack(array)
    del array
    assert alive() is not None
    del x
    assert alive() is None

    gc.collect()
    before = mc.memory_stats()["live_bytes"]
    x = mc.asarray(values(64, 64))
    held = [np.from_dlpack(x), x.__dlpack__(), x.__dlpack__(max_version=(1, 0))]
    x[0] = 0
    del x
    assert held[0].tolist() == values(64, 64).tolist()
    dropper = threading.Thread(target=held.clear)
    dropper.start()
    dropper.join()
    mc.sync()
    assert mc.memory_stats()["live_bytes"] == before


@pytest.mark.parametrize("borrow", [mc.from_dlpack, lambda a: mc.asarray(a, copy=False)])
@pytest.mark.parametrize("n", [4, 1 << 17])
def test_a_later_write_by_the_owner_reaches_only_views(borrow, n):
    array = np.ones(n, "float32")
    x, w, written = borrow(array), leaf(array), borrow(array)
    written[0] = 1
    made = [x.astype(x.dtype), x.clone(), mc.zeros(n).copy_(x), +x, x * 1, on_line(x), written]
    made += [dist.reshard(x, LINE, [p]) for p in (R, S0, P)]
    made += [dist.unshard_dtensor(x), copy.deepcopy(x), mc.tile(x, 1), mc.roll(x, 0), mc.pad(x, 0)]
    made += [mc.concat([x, on_line(x)]), dist.dtensor_from_local({0: x, 1: x}, LINE, [S0])]
    loss, view = (x * w).sum() + mc.recompute(mc.multiply, x, w).sum(), x[1:]
    array[:] = 7
    loss.backward()
    assert [t.max().item() for t in made] == [1] * len(made)
    assert (w.grad.max().item(), view.min().item()) == (2, 7)


def test_lists_of_tensors_keep_gradients_and_layouts():
    x = on_line(values(4, dtype="float64"), requires_grad=True)
    assert mc.asarray([x, x]).placements == [dist.Shard(1)]
    mixed = mc.asarray([[0.1, x[0]], (x[3] * 2, 1)])
    mixed.sum().backward()
    assert (mixed[0, 0].item(), x.grad.tolist()) == (0.1, [1, 0, 0, 2])
    with refused(ValueError, "asarray", "shape"):
        mc.asarray([x, x[1:]])


@pytest.mark.parametrize(
    ("items", "dtype"),
    [
        ([0.1, np.float64(1)], mc.float64),
        ([0.1, np.float16(1)], mc.float16),
        ([0.1, np.int64(1)], mc.float32),
        ([[0.1], np.ones(1)], mc.float64),
        ([1, 0.5], mc.float32),
        ([np.int8(1), np.int8(2)], mc.int8),
    ],
)
def test_a_lists_dtype_does_not_depend_on_its_order(items, dtype):
    assert mc.asarray(items).dtype == mc.asarray(items[::-1]).dtype == dtype


def test_numpys_functions_take_tensors():
    array = values(5, 2)
    x = on_line(array)
    for function in np.sum, np.mean, np.std, np.max, np.argmax, np.cumsum, np.squeeze, np.transpose:
        np.testing.assert_array_equal(function(x), function(array))
    np.testing.assert_array_equal(np.concatenate([x, array]), np.tile(array, (2, 1)))
    with mc.trace() as t:
        assert (np.shape(x), np.ndim(x), np.size(x)) == ((5, 2), 2, 10)
    assert kinds(t) == []


class Tagged(mc.Tensor):
    pass


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t))]
)
def test_copies_keep_layout_class_and_requires_grad(clone):
    data = mc.asarray(values(5, 3), mc.bfloat16)
    tagged = data.clone()
    tagged.__class__, tagged.note = Tagged, ["kept"]
    placed = [dist.shard_tensor(data, GRID, layout, True) for layout in GRID_LAYOUTS]
    for x in data[1:], tagged, nn.Parameter(placed[-1]), *placed:
        twin = clone(x)
        for name in "__class__", "__dict__", "dtype", "placements", "process_mesh", "requires_grad":
            assert getattr(twin, name) == getattr(x, name)
        assert twin.tolist() == x.tolist()
        with mc.no_grad():
            assert twin.zero_().is_leaf
        assert x.numpy().all()


def test_repr_reads_like_numpys_and_never_communicates():
    x, pending = on_line(mc.arange(4).reshape(2, 2)), on_line(mc.arange(2), P)
    with mc.trace() as t:
        shown, hidden = repr(x), repr(pending)
    assert kinds(t) == []
    assert shown.startswith("Tensor([[0, 1],\n        [2, 3]], dtype=int64, placements=[Shard(0)]")
    assert hidden.startswith("Tensor(shape=(2,), dtype=int64, placements=[Partial()]")
    pending.numpy()
    assert repr(pending).startswith("Tensor([0, 1], dtype=int64, placements=[Partial()]")
    assert repr(mc.zeros((0, 3))) == "Tensor([], shape=(0, 3), dtype=float32)"
    assert "..., 1997, 1998, 1999], shape=(2000,)" in repr(mc.arange(2000))


def _gradient_with_seed(seed):
    x = leaf(np.ones(seed.shape, "float32"))
    return mc.grad(x + 1, x, seed)[0]


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: x.sum(axis=0, keepdims=True),
        lambda x: x.sum(axis=()),
        lambda x: x.max(axis=0),
        lambda x: x.prod(axis=0),
        lambda x: mc.diff(x, n=0),
        lambda x: mc.einsum("ij->ji", x),
        lambda x: mc.meshgrid(x[0], mc.ones(1))[0],
        _gradient_with_seed,
    ],
)
def test_an_op_with_nothing_to_compute_does_not_share_borrowed_memory(compute):
    array = np.array([[1, 2, 3]], "float32")
    result = compute(mc.from_dlpack(array))
    array[:] = 9
    assert result.reshape(-1).tolist() == [1, 2, 3]


def test_an_augmented_assignment_to_an_array_warns_that_it_writes_nothing():
    x, array = mc.ones(2), np.zeros(2, "float32")
    name, holder = array, types.SimpleNamespace(array=array)
    with pytest.warns(RuntimeWarning, match="leaves the array as it is") as caught:
        name += x
        holder.array **= x
    assert [warning.filename for warning in caught] == [__file__] * 2
    assert (type(name), name.tolist(), array.tolist()) == (mc.Tensor, [1, 1], [0, 0])
    # None of these is a mistake.
    number = np.float32(1)
    number += x
    x += array + x
    array[:] += x
    array[[0]] -= x[:1]
    assert array.tolist() == [0, 2]
