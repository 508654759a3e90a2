"""A device's memory: what is counted, what is reused, and what a lack of it costs."""

import contextlib
import gc
import threading

import numpy as np
import pytest

import meshcast as mc
from meshcast import nn
from meshcast.nn import functional as F
from pykit import XLA, assert_close, values

# A float32 matrix with this side is just within what is tried, and no machine has room for it.
HUGE = 500_000


def counts(*names):
    gc.collect()
    stats = mc.memory_stats()
    return np.array([stats[f"{name}_bytes"] for name in names])


def too_large(x):
    column = mc.broadcast_to(x.reshape((-1,))[:1], (HUGE,)) + mc.arange(HUGE, device=XLA)
    return column[:, None] * column


def test_a_tensor_counts_from_when_it_is_computed_until_it_is_dropped():
    mc.ones((1,), device=XLA)
    before = counts("live", "device_live")
    x = mc.exp(mc.ones((256, 256), device=XLA))
    view = x.T
    assert list(counts("live", "device_live") - before) == [4 * x.size] * 2
    del x, view
    assert list(counts("live", "device_live")) == list(before)
    assert all(counts("peak", "device_peak") >= before + 4 * 256 * 256)
    mc.reset_peak_memory()
    mc.empty_cache()
    assert list(counts("peak", "device_peak")) == list(before)


def test_the_peak_has_a_programs_temporaries():
    x = mc.asarray(values(512, 8), device=XLA)
    (before,) = counts("device_live")
    mc.reset_peak_memory()
    ((x @ x.T) @ x).sum().item()
    assert counts("device_peak")[0] - before >= 4 * 512 * 512


@pytest.mark.parametrize("compiled", [False, True])
def test_an_update_takes_the_memory_of_the_old_weights_and_state(compiled):
    weight = nn.Parameter(mc.asarray(values(256, 256), device=XLA))
    optimizer, size = mc.optim.AdamW([weight]), 4 * 256 * 256
    step = mc.compile(lambda: optimizer.step(), train=True) if compiled else optimizer.step
    (weight * weight).sum().backward()
    step(), step()
    (before,) = counts("device_live")
    mc.reset_peak_memory()
    step()
    # XLA may copy one of the three, to order its writes.
    assert counts("device_peak")[0] - before < 2 * size
    kept, old = weight.detach(), weight.numpy()
    step()
    np.testing.assert_array_equal(kept.numpy(), old)
    assert not np.array_equal(weight.numpy(), old)


@pytest.mark.parametrize("keep", [False, True])
def test_a_result_with_no_room_takes_no_other_with_it(keep):
    with mc.default_device(XLA):
        doubled = mc.asarray(values(40, 3)) * 2
        rows = F.embedding(mc.asarray([1, 40]), doubled)
        large = too_large(doubled)
    with pytest.raises(MemoryError, match="no room"):
        mc.sync()
    if keep:
        with pytest.raises(MemoryError, match="no room"):
            large[:2, :2].tolist()
    else:
        del large
    assert_close(doubled + 1, 2 * values(40, 3) + 1)
    with pytest.raises(IndexError, match="embedding"):
        rows.numpy()
    mc.sync()


def test_a_step_with_no_room_changes_nothing_and_a_smaller_one_works():
    results = []
    for device in "cpu", XLA:
        mc.manual_seed(0)
        with mc.default_device(device):
            model = nn.Linear(3, 2)
            optimizer = mc.optim.AdamW(model.parameters(), lr=0.1)
            if device == XLA:
                large = too_large(model.weight)
                large.sum().backward()
                with pytest.raises(MemoryError, match="no room"):
                    optimizer.step()
                del large
                optimizer.zero_grad()
            model(mc.asarray(values(4, 3))).sum().backward()
            optimizer.step()
        results.append(model.weight.numpy())
    np.testing.assert_allclose(*results, rtol=1e-5)


def test_a_fill_with_no_room_is_raised_by_the_next_sync():
    large = mc.ones((HUGE, HUGE), device=XLA)
    with pytest.raises(MemoryError, match="no room"):
        mc.sync()
    del large
    assert mc.ones((3,), device=XLA).sum().item() == 3


def test_a_fault_in_work_that_was_launched_unasked_waits_for_a_read():
    x = mc.asarray(values(40, 3), device=XLA)
    rows, clean = F.embedding(mc.asarray([40], device=XLA), x), x + 1
    for _ in range(20_000):
        x + 1
    later = rows * 2
    with pytest.raises(IndexError, match="embedding"):
        clean.numpy()
    assert_close(clean, values(40, 3) + 1)
    with pytest.raises(IndexError, match=r"spoiled.*embedding"):
        later.numpy()


def test_a_long_pass_with_no_room_spares_the_weights_that_it_would_have_made():
    weight = mc.asarray(values(40, 3), device=XLA) * 2
    large = too_large(weight)
    for _ in range(20_000):
        weight + 1
    with pytest.raises(MemoryError, match="no room"):
        mc.sync()
    del large
    assert_close(weight, 2 * values(40, 3))


def test_another_threads_launch_cannot_hide_a_bad_index():
    table, done = mc.ones((5, 3), device=XLA), threading.Event()

    def launch():
        while not done.is_set():
            with contextlib.suppress(IndexError):
                mc.sync()

    other = threading.Thread(target=launch)
    other.start()
    try:
        for _ in range(400):
            with pytest.raises(IndexError, match="embedding"):
                F.embedding(mc.asarray([5], device=XLA), table).numpy()
    finally:
        done.set()
        other.join()
    with contextlib.suppress(IndexError):
        mc.sync()
