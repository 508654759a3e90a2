"""Quantised weights are close, frozen, small, and the same on every mesh and device."""

import copy
import pickle

import numpy as np
import pytest

import meshcast as mc
from meshcast import dist, nn
from pykit import GRID, GRID_LAYOUTS, LINE, XLA, refused, values

KINDS = pytest.mark.parametrize("kind", ["int8", "int4"])


class Tied(nn.Module):
    def __init__(self, width=75):
        mc.manual_seed(0)
        self.table, self.up = nn.Embedding(37, width), nn.Linear(width, 130)
        self.down, self.head = nn.Linear(130, width), nn.Linear(width, 37, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.down(mc.tanh(self.up(self.table(ids)))))

    def shard(self, mesh):
        by_output, by_input = dist.ColWiseParallel(), dist.RowWiseParallel()
        plan = {"table": by_input, "up": by_output, "down": by_input, "head": by_output}
        return dist.parallelize(self, mesh, plan, mesh.ndim - 1)


IDS = np.random.default_rng(0).integers(0, 37, (3, 5))


def assert_same_state(model, other):
    assert list(model.state_dict()) == list(other.state_dict())
    for name, value in model.state_dict().items():
        np.testing.assert_array_equal(value, other.state_dict()[name], strict=True)


def assert_near(got, want, kind):
    """int4 rounds a product's inputs to 8 bits, and int8 to 16."""
    bound = {"int8": 1e-4, "int4": 0.02}[kind] * np.abs(want).max()
    np.testing.assert_allclose(got, want, rtol=0, atol=bound)


@pytest.mark.parametrize(("kind", "steps", "size"), [("int8", 127, 34), ("int4", 8, 18)])
def test_each_block_is_a_scale_times_small_integers(kind, steps, size):
    before, layer = mc.memory_stats()["live_bytes"], nn.Linear(640, 200, bias=False)
    blocks = np.array(layer.weight.numpy().reshape(-1, 32))
    assert nn.quantize(layer, kind) is layer
    mc.sync()
    assert mc.memory_stats()["live_bytes"] - before == len(blocks) * size
    got = layer.weight.numpy().reshape(-1, 32)
    assert (np.abs(got - blocks).max(1) <= 1.3 * np.abs(blocks).max(1) / steps).all()
    assert max(len(np.unique(block)) for block in got) <= 2 * steps
    assert (list(layer.parameters()), layer.weight.requires_grad) == ([], False)


@KINDS
@pytest.mark.parametrize("device", ["cpu", XLA])
def test_every_layout_gives_the_same_weights_and_the_product_and_its_gradient(kind, device):
    mc.manual_seed(0)
    start = nn.Linear(75, 9)
    weight = nn.quantize(copy.deepcopy(start), kind).weight.numpy()
    x, by = values(5, 75), values(5, 9, seed=1)
    layouts = [each for each in GRID_LAYOUTS if dist.Partial() not in each]
    for i, layout in enumerate(layouts[:: 4 if device == XLA else 1]):
        layer = copy.deepcopy(start).to(device=device)
        layer.weight = nn.Parameter(dist.shard_tensor(layer.weight, GRID, layout))
        np.testing.assert_array_equal(nn.quantize(layer, kind).weight, weight)
        assert (layer.weight.placements, layer.weight.device) == (layout, device)
        given = mc.asarray(x, device=device).requires_grad_()
        y = layer(dist.reshard(given, GRID, GRID_LAYOUTS[5 * i % len(GRID_LAYOUTS)]))
        assert_near(y, x @ weight.T + start.bias.numpy(), kind)
        (y * by).sum().backward()
        np.testing.assert_allclose(given.grad, by @ weight, atol=1e-5)
        np.testing.assert_allclose(layer.bias.grad, by.sum(0), atol=1e-5)


@KINDS
@pytest.mark.parametrize("mesh", [LINE, GRID, dist.ProcessMesh(list(range(7)))])
def test_a_plan_may_come_before_or_after(kind, mesh):
    dense, plain = nn.quantize(Tied(), kind), Tied()
    plain.load_state_dict(dense.state_dict())
    for model in nn.quantize(Tied().shard(mesh), kind), nn.quantize(Tied(), kind).shard(mesh):
        assert_same_state(model, dense)
        assert model.head.weight_blocks is model.table.weight_blocks
        assert model.down.weight.placements[-1] == dist.Shard(1)
        np.testing.assert_array_equal(model.table(IDS), plain.table(IDS))
        assert_near(model(IDS), plain(IDS).numpy(), kind)


def test_aligned_shards_need_one_all_reduce():
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64))
    plan = {"0": dist.ColWiseParallel(), "2": dist.RowWiseParallel()}
    nn.quantize(dist.parallelize(model, dist.ProcessMesh([0, 1], ["tp"]), plan), "int4")
    with mc.trace() as t:
        model(mc.ones((3, 64))).numpy()
    assert [c.kind for c in t.collectives] == ["all_reduce"]


@KINDS
def test_state_goes_through_copies_dicts_checkpoints_and_meta(kind, tmp_path):
    model = nn.quantize(Tied(), kind)
    assert list(model.state_dict()) == list(Tied().state_dict())
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert twin.head.weight_blocks is twin.table.weight_blocks
        np.testing.assert_array_equal(twin(IDS), model(IDS))
    dist.save_state_dict({"model": model}, tmp_path)
    for load in (
        lambda other: other.load_state_dict(model.state_dict()),
        lambda other: other.load_state_dict(Tied().state_dict()),
        lambda other: dist.load_state_dict({"model": other}, tmp_path),
    ):
        other = Tied().shard(LINE)
        for p in other.parameters():
            nn.init.ones_(p)
        compiled = mc.compile(nn.quantize(other, kind))
        compiled(IDS)
        load(other)
        assert_same_state(other, model)
        assert_near(compiled(IDS), model(IDS).numpy(), kind)
    with mc.default_device("meta"):
        unbuilt = nn.quantize(Tied(), kind)
    assert_same_state(unbuilt.materialize(), model)


def test_a_write_that_would_be_lost_is_refused(tmp_path):
    layer = nn.quantize(nn.Linear(40, 3), "int8")
    before = copy.deepcopy(layer)
    dist.save_state_dict({"bias": mc.ones(3), "weight": mc.ones((3, 40))}, tmp_path)
    for write in (
        lambda: layer.weight.zero_(),
        lambda: layer.weight.detach()[0].add_(1),
        lambda: layer.weight.__setitem__(0, 1),
        lambda: layer.weight.__iadd__(1),
        lambda: nn.init.normal_(layer.weight),
        lambda: layer.state_dict()["weight"].copy_(0),
        lambda: dist.load_state_dict(layer.state_dict(), tmp_path),
    ):
        with pytest.raises(ValueError, match="quantised"):
            write()
    with refused(TypeError, "Linear", "quantised", "nn.Parameter"):
        layer.weight = mc.ones((3, 40))
    assert_same_state(layer, before)
    layer.weight = nn.Parameter(mc.ones((3, 40)))
    assert (list(layer.buffers()), len(list(layer.parameters()))) == ([], 2)
    np.testing.assert_allclose(layer(mc.ones(40)), 40 + layer.bias.numpy())


def test_the_dtype_follows_a_cast():
    model = nn.quantize(Tied(), "int8")
    want = model(IDS).numpy()
    got = model.to(mc.bfloat16)(IDS)
    assert {got.dtype, *(t.dtype for t in model.state_dict().values())} == {mc.bfloat16}
    np.testing.assert_allclose(got.astype(mc.float32), want, atol=0.02 * np.abs(want).max())


def test_a_head_that_reads_the_table_compiles_to_its_blocks():
    table = nn.quantize(nn.Embedding(300, 64), "int8")
    compiled, x = mc.compile(lambda x: x @ table.weight.T), values(2, 64)
    want = compiled(x).numpy()
    before = mc.memory_stats()["live_bytes"]
    assert_near(compiled(x), want, "int8")
    assert compiled.op_counts() == {"quantized_linear": 1}
    assert mc.memory_stats()["live_bytes"] == before


def test_the_rest_of_a_model_trains_compiled():
    eager, model = (nn.quantize(Tied(), "int8") for _ in range(2))

    def stepper(model):
        optimizer = mc.optim.SGD(model.parameters(), lr=0.1)

        def step(ids):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(ids), ids)
            loss.backward()
            optimizer.step()
            return loss

        return step

    steps = stepper(eager), mc.compile(stepper(model), train=True, strict=True)
    want, got = ([step(mc.asarray(IDS)).item() for _ in range(4)] for step in steps)
    assert got == pytest.approx(want)
    assert want[-1] < want[0]


def test_bad_input_is_refused():
    model = Tied()
    with refused(ValueError, "quantize", "kind", "'int3'"):
        nn.quantize(model, "int3")
    with refused(TypeError, "quantize", "module"):
        nn.quantize(model.up.weight, "int8")
    model.extra = model.table.weight
    with pytest.warns(UserWarning, match="extra is tied"):
        nn.quantize(model, "int4")
    assert model.head.weight is model.extra
    with refused(ValueError, "quantized_linear", "75", "(76,)"):
        model.up(mc.ones(76))
    for bad in -1, 37:
        with refused(IndexError, "quantized_embedding", "[0, 37)", str(bad)):
            nn.quantize(Tied(), "int4").table(mc.asarray([bad]))
    assert nn.quantize(nn.Linear(0, 2), "int8")(mc.ones((3, 0))).shape == (3, 2)
