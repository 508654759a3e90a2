"""The meta device: shapes and traces without values, and building a model where it is to live."""

import inspect

import numpy as np
import pytest
import train_gpt as gpt

import meshcast as mc
from meshcast import dist, nn
from pykit import GRID, LINE, S0, S1, R, leaf, refused, values
from trainkit import CONFIG, LAYOUTS, build, dense_losses, grid, train

X = values(5, 4)


def weights(model):
    return {name: tensor.tolist() for name, tensor in model.state_dict().items()}


def events(trace):
    collectives = [(c.kind, c.mesh_dim, c.nbytes, c.op, c.site) for c in trace.collectives]
    return collectives, [(c.op, c.argument, c.site) for c in trace.conversions]


def traced_steps(device, layout):
    with mc.default_device(device):
        model, optimizer, batches = build(**LAYOUTS[layout])
        with mc.trace() as trace:
            for batch in batches[:2]:
                loss = gpt.take_step(model, optimizer, *batch)
    layouts = [(p.placements, p.grad.placements) for p in model.parameters()]
    return events(trace), layouts, (loss.shape, loss.dtype, loss.placements)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_step_has_the_trace_and_layouts_of_a_real_one(layout):
    assert traced_steps("meta", layout) == traced_steps("cpu", layout)


def test_a_model_that_no_machine_holds_takes_a_step():
    config = gpt.Config(vocabulary=50_000, length=2048, width=8192, heads=64, layers=2)
    mesh, before = grid(64, 8), mc.memory_stats()["live_bytes"]
    with mc.default_device("meta"):
        model = gpt.GPT(config)
        dist.parallelize(model, mesh, gpt.TENSOR_PLAN)
        ids = dist.shard_tensor(mc.zeros((512, 2048), dtype=mc.int64), mesh, [S0, R])
        loss = gpt.take_step(model, gpt.make_optimizer(model, 0.1), ids, ids)
    assert (loss.device, model.blocks[0].up.weight.grad.shape) == ("meta", (4 * 8192, 8192))
    assert mc.memory_stats()["live_bytes"] - before < 1 << 20


@pytest.mark.parametrize(
    "read", [mc.Tensor.numpy, mc.Tensor.item, mc.Tensor.tolist, float, bool, np.asarray]
)
def test_reading_raises_and_names_the_line(read):
    x = mc.ones((), device="meta")
    line = inspect.currentframe().f_lineno + 2
    with pytest.raises(mc.DeviceError, match=f"meta.*test_meta.py:{line}"):
        read(x + 1)


def test_anything_with_meta_gives_meta_and_no_real_tensor_is_written():
    real, ghost = leaf(X), mc.ones((5, 4), device="meta")
    assert (real * ghost).device == "meta"
    assert "meta" in repr(ghost)
    with mc.no_grad(), refused(ValueError, "add_", "meta", unchanged=[real]):
        real.add_(ghost)
    with pytest.raises(mc.DeviceError, match="meta"):
        (real * ghost).sum().backward()
    assert real.grad is None


def test_arguments_are_checked_as_on_the_cpu():
    with refused(ValueError, "matmul"):
        mc.ones((2, 3), device="meta") @ mc.ones((2, 3), device="meta")
    with refused(ValueError, "zeros", "'gpu'"):
        mc.zeros((2,), device="gpu")


@pytest.mark.parametrize("layout", [None, *LAYOUTS])
def test_a_materialized_model_trains_like_one_built_on_the_cpu(layout):
    options = LAYOUTS.get(layout, {})
    with mc.default_device("meta"):
        model, optimizer, _ = build(**options)
    drawn = mc.rand((3,)).tolist()
    assert model.materialize() is model
    real, _, batches = build(**options)
    assert mc.rand((3,)).tolist() == drawn
    assert weights(model) == weights(real)
    assert [p.placements for p in model.parameters()] == [p.placements for p in real.parameters()]
    assert model.head.weight is model.tokens.weight
    np.testing.assert_allclose(train(model, optimizer, batches), dense_losses(), rtol=1e-4)


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 5)
        self.scaled = nn.Parameter(mc.randn((5, 4)) * 0.5 + mc.asarray(X))
        self.register_buffer("angles", mc.cos(mc.arange(6) / 3), persistent=False)
        self.register_buffer("mask", mc.tril(mc.ones((3, 3))))
        with mc.no_grad():
            self.linear.weight[0] = 0
            self.linear.bias.mul_(2)


def meta_tables():
    mc.manual_seed(1)
    with mc.default_device("meta"):
        model = Tables()
    dist.parallelize(model, LINE, {"linear": dist.ColWiseParallel()}, "x")
    return model


def test_computed_and_edited_tensors_are_built_too():
    model = meta_tables().materialize()
    mc.manual_seed(1)
    assert weights(model) == weights(Tables())
    assert model.angles.tolist() == Tables().angles.tolist()


@pytest.mark.parametrize("through", ["module", "folder"])
def test_loading_builds_a_meta_module_with_the_buffers_that_the_file_lacks(through, tmp_path):
    mc.manual_seed(7)
    saved, model = Tables(), meta_tables()
    if through == "module":
        model.load_state_dict(saved.state_dict())
    else:
        dist.save_state_dict({"model": saved}, tmp_path)
        dist.load_state_dict({"model": model}, tmp_path)
    assert weights(model) == weights(saved)
    assert model.angles.tolist() == saved.angles.tolist()
    assert (model.linear.weight.placements, model.linear.weight.requires_grad) == ([S0], True)


def test_a_load_that_fails_leaves_the_module_on_meta():
    model, state = meta_tables(), Tables().state_dict()
    with pytest.raises(ValueError, match="mask"):
        model.load_state_dict(state | {"mask": mc.ones((2, 2))})
    assert {t.device for t in [*model.parameters(), *model.buffers()]} == {"meta"}


def test_a_meta_module_cannot_be_saved(tmp_path):
    with pytest.raises(mc.DeviceError, match="meta"):
        dist.save_state_dict({"model": meta_tables()}, tmp_path / "run")
    with pytest.raises(mc.DeviceError, match="meta"):
        mc.save(meta_tables().state_dict(), tmp_path / "weights.safetensors")
    assert not (tmp_path / "weights.safetensors").exists()


def test_weights_that_were_trained_on_meta_cannot_be_built():
    with mc.default_device("meta"):
        model, optimizer, batches = build()
        gpt.take_step(model, optimizer, *batches[0])
    with pytest.raises(mc.DeviceError, match="materialize"):
        model.materialize()
    assert model.tokens.weight.shape == (CONFIG.vocabulary, CONFIG.width)


@pytest.mark.parametrize("device", ["cpu", "meta", "xla_cpu"])
def test_a_rank_is_charged_its_shards_and_all_that_is_whole(device):
    def held():
        return np.array([mc.memory_stats(rank)["live_bytes"] for rank in range(4)])

    before = held()
    with mc.default_device(device):
        kept = [dist.shard_tensor(mc.ones((5, 4096)), GRID, [S0, S1])]
        assert (held() - before).tolist() == [rows * 2048 * 4 for rows in (3, 3, 2, 2)]
        before = held()
        kept += [mc.ones((4096,)), dist.shard_tensor(mc.ones((4096,)), LINE, [R])]
    assert (held() - before).tolist() == [2 * 16384, 2 * 16384, 16384, 16384]
    del kept
    assert (held() < before).all()
    with refused(ValueError, "memory_stats", "-1"):
        mc.memory_stats(-1)


def test_another_device_gets_exactly_the_values_of_the_cpu():
    model = meta_tables().materialize("xla_cpu")
    assert {t.device for t in [*model.parameters(), *model.buffers()]} == {"xla_cpu"}
    assert weights(model) == weights(meta_tables().materialize())
