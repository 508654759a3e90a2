"""Memory stays flat over long runs, and depth costs no stack."""

import gc
import sys
import threading
from pathlib import Path

import meshcast as mc
from isolated import isolated
from pykit import leaf, on_line, values


class Same(mc.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.input = x
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad


same = mc.custom_op("same", "...->...")(lambda x: x)
same.register_backward(lambda grad, x: grad)


def held():
    gc.collect()
    stats = mc.memory_stats()
    return stats["handles"], stats["live_bytes"]


def resident_bytes():
    mc.empty_cache()
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def assert_flat(step, count):
    for _ in range(count // 10):
        step()
    baseline, resident, blocks = held(), resident_bytes(), sys.getallocatedblocks()
    most = 0
    for i in range(count):
        step()
        if i % 1000 == 0:
            most = max(most, mc.memory_stats()["handles"])
    assert most < baseline[0] + 3000
    assert held() == baseline
    assert sys.getallocatedblocks() < blocks + 2000
    assert resident_bytes() < resident + (8 << 20)


@isolated
def test_a_million_ops():
    x, line = mc.asarray(values(32, 32)), on_line(values(2, 2))
    assert_flat(lambda: (x + x, x * 2, -x, line + line, line - 1), 200_000)


@isolated
def test_ten_thousand_training_steps():
    x, w = on_line(values(32, 32)), leaf(values(32, 32))

    def step():
        hidden = x @ w
        hidden.register_hook(lambda grad: grad + 0 * hidden)
        same(Same.apply(hidden)).sum().backward()
        with mc.no_grad():
            w.copy_(w - 1e-6 * w.grad)
        w.grad = None

    assert_flat(step, 10_000)


def hooked(x):
    y = +x
    y.register_hook(lambda grad: grad if y.ndim else None)
    return y


@isolated
def test_a_graph_100_000_deep_runs_backward_and_is_freed():
    def run():
        w = leaf(values(1))
        same(w)
        baseline, y = held(), w
        # Collecting as the chain grows would take most of the time.
        gc.disable()
        for link in [mc.positive, hooked, same, Same.apply]:
            for _ in range(25_000):
                y = link(y)
        y.backward(retain_graph=True)
        del y
        assert (w.grad.item(), held()) == (1, baseline)

    threading.stack_size(256 << 10)
    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
