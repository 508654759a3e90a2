"""XLA against our own kernels, and what happens when its cache is broken."""

import inspect

import numpy as np
import pytest
import train_gpt as gpt

import meshcast as mc
from meshcast import nn
from meshcast.nn import functional as F
from mpikit import run_script
from pykit import XLA, assert_close, leaf, on_line, swept, values
from trainkit import CONFIG, LAYOUTS, build, counts, dense_losses, snapshot, train

X = values(5, 4)


def test_the_plugin_is_found_without_any_setting():
    assert {"cpu", "meta", XLA} <= set(mc.devices())


@pytest.mark.parametrize(
    ("layout", "compiled"), [(None, False), (None, True), swept("2x2 sequence stage3", True)]
)
def test_training_has_the_losses_and_collectives_of_the_cpu(layout, compiled):
    seen = []
    for device in "cpu", XLA:
        step = mc.compile(gpt.take_step, train=True, strict=True) if compiled else gpt.take_step
        with mc.default_device(device):
            model, optimizer, batches = build(**LAYOUTS.get(layout, {}))
            with mc.trace() as trace:
                losses = train(model, optimizer, batches, step)
        np.testing.assert_allclose(losses, dense_losses(), rtol=1e-4)
        seen.append(counts(trace))
    assert seen[0] == seen[1]
    assert {p.device for p in model.parameters()} == {XLA}
    # Only the loss comes back: no op of the step runs on the host.
    assert {t.nbytes for t in trace.transfers if t.target == "cpu"} <= {4}


@pytest.mark.parametrize(
    "make",
    [
        lambda ps: mc.optim.SGD(ps, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
        lambda ps: mc.optim.AdamW(ps, lr=0.1),
    ],
)
@pytest.mark.parametrize("dtype", [mc.float64, mc.bfloat16])
def test_optimizers_agree(make, dtype):
    results = []
    for device in "cpu", XLA:
        weight = nn.Parameter(mc.asarray(X, dtype=dtype, device=device))
        optimizer = make([weight])
        for _ in range(3):
            optimizer.zero_grad()
            (weight * weight).sum().backward()
            optimizer.step()
        results.append(weight.astype(mc.float64).numpy())
    np.testing.assert_allclose(*results, rtol=1e-12)


def test_a_cpu_tensor_is_copied_for_the_call_and_keeps_its_gradient():
    host, there = leaf(X), on_line(mc.asarray(2 * X, device=XLA))
    with mc.trace() as trace:
        product = host * there
    assert product.device == XLA
    assert [(t.op, t.nbytes, t.source, t.target) for t in trace.transfers] == [
        ("multiply", X.nbytes, "cpu", XLA)
    ]
    product.sum().backward()
    assert host.grad.device == "cpu"
    assert_close(host.grad, 2 * X)
    with mc.conversion_policy("error"), pytest.raises(mc.ConversionError):
        mc.asarray(X) * mc.asarray(X, device=XLA)


def test_work_that_xla_lacks_runs_on_the_host_and_the_trace_shows_it():
    x = mc.asarray(X, device=XLA)
    with mc.trace() as trace:
        sums = mc.custom_op("sums_on_the_host")(lambda x: np.cumsum(x.numpy(), 0))(x)
    assert sums.device == XLA
    assert_close(sums, np.cumsum(X, 0))
    assert {t.target for t in trace.transfers} == {"cpu", XLA}


def test_a_bad_index_is_raised_by_the_next_read_with_the_op_and_the_line():
    table, ids = mc.asarray(X, device=XLA), mc.asarray([1, 7], device=XLA)
    line, rows = inspect.currentframe().f_lineno, F.embedding(ids, table)
    for _ in range(2):
        with pytest.raises(IndexError, match=rf"embedding.*test_xla.py:{line}"):
            (rows + 1).numpy()
    assert_close(table + 1, X + 1)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_spoiled_step_changes_nothing(compiled):
    step = mc.compile(gpt.take_step, train=True) if compiled else gpt.take_step
    with mc.default_device(XLA):
        model, optimizer, batches = build()
        losses = train(model, optimizer, batches[:2], step)
        before, (ids, targets) = snapshot(model, optimizer, grads=False), batches[2]
        with pytest.raises(IndexError, match="cross_entropy"):
            step(model, optimizer, ids, abs(targets) + CONFIG.vocabulary)
        np.testing.assert_equal(snapshot(model, optimizer, grads=False), before)
        losses += train(model, optimizer, batches[2:], step)
    np.testing.assert_allclose(losses, dense_losses(), rtol=1e-4)


def test_a_checkpoint_moves_between_devices(tmp_path):
    model, optimizer, batches = build()
    train(model, optimizer, batches[:3])
    mc.dist.save_state_dict({"model": model, "optimizer": optimizer}, tmp_path)
    with mc.default_device(XLA):
        model, optimizer, _ = build()
        mc.dist.load_state_dict({"model": model, "optimizer": optimizer}, tmp_path)
        np.testing.assert_allclose(
            train(model, optimizer, batches[3:]), dense_losses()[3:], rtol=1e-4
        )
    assert model.tokens.weight.device == XLA


COUNTING = """
    for scale in 2, 3:
        x = mc.exp(mc.ones((300,))) * scale
        assert x.device == os.environ["MESHCAST_DEVICE"]
        assert abs(x.sum().item() - 300 * np.e * scale) < 0.01
    say(list(mc._go.count_programs()))
"""


def compiled_and_read(folder):
    settings = {"MESHCAST_DEVICE": XLA, "MESHCAST_CACHE_DIR": str(folder)}
    return run_script(folder, COUNTING, 0, **settings).succeeded()


def test_a_damaged_or_stale_cache_file_is_ignored_and_rewritten(tmp_path):
    assert compiled_and_read(tmp_path) == ["[1, 0]"]
    assert compiled_and_read(tmp_path) == ["[0, 1]"]
    (file,) = (tmp_path / "xla").iterdir()
    good = file.read_bytes()
    flipped = good[:-9] + bytes([good[-9] ^ 1]) + good[-8:]
    for damaged in b"", good[:200], flipped, good.replace(b"executable 1", b"executable 0", 1):
        file.write_bytes(damaged)
        assert compiled_and_read(tmp_path) == ["[1, 0]"]
    assert compiled_and_read(tmp_path) == ["[0, 1]"]


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path):
    (tmp_path / "xla").write_text("not a folder")
    assert compiled_and_read(tmp_path) == ["[1, 0]"]
    assert (tmp_path / "xla").read_text() == "not a folder"


def test_a_maximum_keeps_nan():
    x = mc.asarray([1.0, np.nan, 3.0], device=XLA)
    assert np.isnan([x.max().item(), x.min().item(), mc.maximum(x, 2).tolist()[1]]).all()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_gradient_that_was_spoiled_earlier_is_refused_by_the_update(compiled):
    with mc.default_device(XLA):
        table = nn.Embedding(3, 4)
        optimizer = mc.optim.SGD(table.parameters(), lr=0.1)
        update = mc.compile(lambda: optimizer.step(), train=True) if compiled else optimizer.step
        table(mc.asarray([1])).sum().backward()
        update()
        before = table.weight.tolist()
        table(mc.asarray([7])).sum().backward()
        for _ in range(3):
            with pytest.raises(IndexError, match="embedding"):
                update()
    assert table.weight.tolist() == before
