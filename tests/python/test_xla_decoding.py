"""Decoding on XLA gives the CPU's tokens, and does not compile anew as the sequence grows."""

import numpy as np
import pytest
import train_gpt as gpt

import meshcast as mc
import modelkit as kit
from meshcast import nn
from meshcast.models import GPT2
from pykit import XLA, assert_close, programs, values


def gpt2(device):
    mc.manual_seed(0)
    config = kit.GPT2 | {"n_layer": 1, "n_positions": 600, "initializer_range": 0.5}
    with mc.default_device("cpu"):
        return GPT2(config).eval().to(device)


def generate(model, count, **options):
    with mc.default_device(model.tokens.weight.device), mc.trace() as trace:
        tokens = model.generate(kit.token_ids(0), count, generator=mc.Generator(1), **options)
    # Only tokens come back to the host.
    assert all(t.nbytes <= 2 * 7 * 8 for t in trace.transfers if t.target == "cpu")
    return tokens.numpy()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compile": False, "eos_token_id": kit.VOCABULARY},
        {"temperature": 2.0, "top_k": 9, "top_p": 0.9},
    ],
    ids=str,
)
def test_generating_compiles_a_handful_of_programs(options):
    model, before = gpt2(XLA), programs()
    got = generate(model, 100, **options)
    assert programs() - before <= 6
    np.testing.assert_array_equal(got, generate(gpt2("cpu"), 100, **options))
    assert len(np.unique(got[:, 7:])) > 5
    if not options:
        generate(model, 3)
        before = programs()
        np.testing.assert_array_equal(generate(model, 41), got[:, :48])
        assert programs() == before
        # The cache doubles twice. Each time, one program grows it and one goes on with it.
        np.testing.assert_array_equal(generate(model, 590), generate(gpt2("cpu"), 590))
        assert programs() - before <= 4


@pytest.mark.parametrize("wrap", [mc.no_grad(), mc.compile], ids=["eager", "compiled"])
def test_a_loop_that_reads_nothing_is_cut_at_each_token(wrap):
    def step(x, caches):
        for cache in caches:
            x = mc.tanh(cache.attend(x, x * 2, x + 1) - x)
        return x

    results, before = [], programs()
    for device in "cpu", XLA:
        x, run = mc.asarray(values(2, 2, 1, 5), device=device), wrap(step)
        caches = [nn.KVCache(), nn.KVCache()]
        for _ in range(300):
            x = run(x, caches)
        results.append(x.numpy())
    assert_close(x, results[0])
    # A single program for all the tokens would be new at each length.
    seen = programs()
    for _ in range(7):
        x = run(x, caches)
    mc.sync()
    assert programs() - seen <= 1 and programs() - before <= 9


def test_the_example_samples_with_one_program():
    model = gpt.GPT(gpt.Config(vocabulary=7, length=8, width=8, heads=2, layers=1))
    want = gpt.sample(model, [1, 2], 12, 8)
    before = programs()
    with mc.default_device(XLA):
        assert gpt.sample(model.to(XLA), [1, 2], 12, 8) == want
    assert programs() - before == 1


def test_a_loop_may_read_and_write_one_token_after_another():
    x, results, before = values(2, 2, 40, 3), [], programs()
    for device in "cpu", XLA:
        tokens, cache = mc.asarray(x, device=device), nn.KVCache()
        mixed = mc.asarray(np.zeros_like(x), device=device)
        for t in range(40):
            token = tokens[:, :, t : t + 1]
            mixed[:, :, t] = cache.attend(token, token, tokens[:, ::-1, t, None])[:, :, 0]
        results.append(mixed.numpy())
    assert programs() - before <= 4
    assert_close(mixed, results[0])


def test_a_loop_may_take_batches_from_a_vector_of_floats():
    y, before = values(400), programs()
    targets, sums = mc.asarray(y, device=XLA), mc.asarray(np.zeros(40, "float32"), device=XLA)
    for i in range(40):
        sums[i] = targets[10 * i : 10 * i + 10].sum()
        mc.sync()
    assert programs() - before <= 2
    assert_close(sums, y.reshape(40, 10).sum(1))
