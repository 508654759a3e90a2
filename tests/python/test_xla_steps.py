"""What a training loop on XLA compiles, and that it sees the weights that it overwrites."""

import numpy as np
import pytest

import meshcast as mc
from meshcast import nn
from pykit import XLA, values


def test_a_large_product_reads_weights_that_were_updated_in_place():
    results = []
    for device in "cpu", XLA:
        x = mc.asarray(values(1024, 1024), device=device)
        weight = nn.Parameter(mc.asarray(values(1024, 256), device=device))
        optimizer, products = mc.optim.SGD([weight], lr=0.5), []
        for _ in range(6):
            with mc.no_grad():
                products.append((x @ weight).numpy())
            weight.grad = mc.asarray(np.ones(weight.shape, np.float32), device=device)
            optimizer.step()
        results.append(np.stack(products))
    np.testing.assert_allclose(*results, rtol=0, atol=1e-5 * np.abs(results[0]).max())


def programs():
    return sum(mc._go.count_programs())


@pytest.mark.parametrize("dtype", [mc.float32, mc.bfloat16])
@pytest.mark.parametrize("compiled", [False, True])
def test_later_steps_run_the_programs_of_the_first(dtype, compiled):
    width = 23 + compiled
    model = nn.Sequential(nn.Linear(width, width), nn.Linear(width, width))
    model.to(dtype).to(device=XLA)
    optimizer = mc.optim.AdamW(model.parameters())
    x = mc.asarray(values(5, width), dtype=dtype).to_device(XLA)

    def take_step(x):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step = mc.compile(take_step, train=True, strict=True) if compiled else take_step
    counts = [programs()]
    for _ in range(3):
        step(x)
        mc.sync()
        counts.append(programs())
    assert counts[0] < counts[1] == counts[3]


def test_recompute_does_not_mind_what_was_computed_between_its_passes():
    def sliced(x):
        y = x.clone()
        y[:, 5] = x[:, 3] * x[:, 3]
        return y * y

    grads = []
    for device in "cpu", XLA:
        w = mc.asarray(values(4, 32), requires_grad=True, device=device)
        loss = mc.recompute(sliced, w * 2).sum()
        loss.item()
        loss.backward()
        grads.append(w.grad.numpy())
    np.testing.assert_allclose(*grads, rtol=1e-5)
