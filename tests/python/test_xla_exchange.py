"""Sharing a device's memory with other libraries, through DLPack."""

import ctypes
import gc
import weakref

import numpy as np
import pytest

import meshcast as mc
from meshcast import dist, nn
from pykit import GRID, GRID_LAYOUTS, XLA, refused, values

_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def address(capsule):
    """Returns the data pointer of a DLManagedTensorVersioned."""
    return ctypes.c_void_p.from_address(_pointer(capsule, b"dltensor_versioned") + 32).value


def shared(x, **options):
    return x.__dlpack__(max_version=(1, 0), **options)


class Foreign:
    """Another library's array, on the memory of a capsule."""

    def __init__(self, x, **options):
        self.capsule, self.place = shared(x, **options), x.__dlpack_device__()
        self.address = address(self.capsule)

    def __dlpack__(self, **options):
        return self.capsule

    def __dlpack_device__(self):
        return self.place


def write(array, data):
    """Overwrites memory of the device, as its owner would."""
    data = np.ascontiguousarray(data)
    if XLA != "cuda":
        ctypes.memmove(array.address, data.ctypes.data, data.nbytes)
        return
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    source, size = ctypes.c_void_p(data.ctypes.data), ctypes.c_size_t(data.nbytes)
    assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), array.place[1]) == 0
    assert driver.cuCtxSetCurrent(context) == 0
    assert driver.cuMemcpyHtoD_v2(ctypes.c_void_p(array.address), source, size) == 0


def borrowed(data):
    """Returns a tensor on memory that it does not own, and what overwrites that."""
    owner = Foreign(mc.asarray(data, device=XLA), copy=True)
    x = mc.from_dlpack(owner, device=XLA, copy=False)
    return x, lambda new: write(owner, new)


@pytest.mark.parametrize("dtype", [mc.bool, mc.int8, mc.uint64, mc.bfloat16, mc.float64], ids=str)
def test_memory_is_shared_both_ways(dtype):
    x = mc.asarray(abs(values(30, 40)) * 9, dtype, device=XLA).T[1:]
    with mc.trace() as t:
        first = Foreign(x, copy=False)
        back = mc.from_dlpack(first, device=XLA, copy=False)
        assert Foreign(x).address == first.address == Foreign(back).address
    assert t.transfers == []
    assert (back.device, back.dtype, back.tolist()) == (XLA, dtype, x.tolist())
    assert x.__dlpack_device__()[0] == (2 if XLA == "cuda" else 1)


def test_a_copy_shares_nothing():
    x = mc.asarray(values(30, 40), device=XLA)
    private = Foreign(x, copy=True)
    write(private, np.zeros((30, 40), "float32"))
    assert x.tolist() == values(30, 40).tolist()
    view, overwrite = borrowed(values(30, 40))
    copied = mc.from_dlpack(Foreign(view), device=XLA, copy=True)
    overwrite(values(30, 40, seed=1))
    assert (copied.device, copied.tolist()) == (XLA, values(30, 40).tolist())


def test_every_kind_of_tensor_can_be_exported():
    x = mc.asarray(values(4, 3), device=XLA)
    kinds = [x[::-1], x[:0], x.sum(), x[1, 1], mc.asarray([1, 2], device=XLA), mc.ones_like(x)]
    for tensor in kinds + [dist.reshard(x, GRID, layout) for layout in GRID_LAYOUTS[::3]]:
        assert np.from_dlpack(tensor, device="cpu").tolist() == tensor.tolist()
        assert mc.from_dlpack(Foreign(tensor), device=XLA).tolist() == tensor.tolist()
    with refused(BufferError, "__dlpack__", "copy"):
        shared(x[::-1], copy=False)
    with refused(BufferError, "__dlpack__", "dl_device"):
        shared(x, dl_device=(2, 99))
    with refused(ValueError, "__dlpack__", "stream"):
        shared(x, stream=0)


def test_a_fault_is_raised_and_not_exported():
    rows = nn.functional.embedding(mc.asarray([9]), mc.asarray(values(4, 3), device=XLA))
    with pytest.raises(IndexError):
        shared(rows)


def step(p):
    p.grad = mc.ones_like(p)
    mc.optim.SGD([p], lr=1).step()
    mc.sync()


def test_lent_memory_is_neither_donated_nor_freed():
    gc.collect()
    before = mc.memory_stats()["device_live_bytes"]
    p = nn.Parameter(mc.asarray(values(64, 64), device=XLA))
    held = Foreign(p)
    step(p)
    np.testing.assert_array_equal(p.numpy(), values(64, 64) - 1)
    del p
    assert mc.memory_stats()["device_live_bytes"] == before + 64 * 64 * 4
    assert mc.from_dlpack(held, device=XLA).tolist() == values(64, 64).tolist()
    del held
    mc.sync()
    assert mc.memory_stats()["device_live_bytes"] == before


def test_borrowed_memory_is_never_written():
    x, _ = borrowed(values(64, 64))
    view = x[:]
    step(x.requires_grad_())
    np.testing.assert_array_equal(x.numpy(), values(64, 64) - 1)
    np.testing.assert_array_equal(view.numpy(), values(64, 64))


def saved_for_backward(x):
    w = mc.ones_like(x).requires_grad_()
    loss = (x * w).sum()
    return lambda: mc.grad(loss, w)[0]


READS = {
    "op": lambda x: x * 1,
    "clone": lambda x: x.clone(),
    "copy_": lambda x: mc.zeros_like(x).copy_(x),
    "cast": lambda x: x.astype(x.dtype),
    "sum of one": lambda x: x[None].sum(axis=0),
    "shard": lambda x: dist.shard_tensor(x, GRID, [dist.Shard(0), dist.Replicate()]),
    "parameter": nn.Parameter,
    "compiled": mc.compile(lambda x: x + 0),
    "backward": saved_for_backward,
}


@pytest.mark.parametrize("name", READS)
def test_a_later_write_by_the_owner_reaches_only_views(name):
    first, second = values(20, 30), values(20, 30, seed=1)
    x, overwrite = borrowed(first)
    view, results = x.T[1:], [READS[name](x)]
    overwrite(second)
    results.append(READS[name](x))
    assert view.tolist() == second.T[1:].tolist()
    overwrite(first * 0)
    for result, want in zip(results, (first, second), strict=True):
        assert (result() if callable(result) else result).tolist() == want.tolist()


def test_host_arrays_of_any_alignment_and_strides():
    whole = values(700)
    arrays = [whole[start:][:600].reshape(20, 30) for start in (0, 1, 7)]
    arrays += [
        arrays[1].T,
        arrays[2][::-2, 1::3],
        np.broadcast_to(whole[3:9], (2, 6)),
        whole[5, ...],
    ]
    tensors = [mc.from_dlpack(array, device=XLA) for array in arrays]
    before = [array.tolist() for array in arrays]
    whole += 1
    # A GPU cannot share the host's memory.
    want = before if XLA == "cuda" else [array.tolist() for array in arrays]
    assert {x.device for x in tensors} == {XLA}
    assert [x.tolist() for x in tensors] == [(x * 1).tolist() for x in tensors] == want
    odd = np.zeros(9, "uint8")[1:].view("float32")
    assert mc.from_dlpack(odd, device=XLA).tolist() == [0, 0]
    with refused(BufferError, "from_dlpack", "copy"):
        mc.from_dlpack(odd, device=XLA, copy=False)


def test_the_owner_lives_as_long_as_the_tensor():
    array = values(64, 64)
    with mc.default_device(XLA):
        alive, x = weakref.ref(array), mc.from_dlpack(array)
    assert x.device == ("cpu" if XLA == "cuda" else XLA)
    del array
    total = x.sum()
    assert alive() is not None
    del x
    mc.sync()
    assert alive() is None
    assert total.item() == pytest.approx(values(64, 64).sum(), rel=1e-5)
