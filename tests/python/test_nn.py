"""Modules, and the plans that place them."""

import numpy as np
import pytest

import meshcast as mc
from meshcast import dist, nn
from meshcast.nn import functional as F
from pykit import GRID, LINE, OTHER, S0, R, assert_close, on_line, refused, values

COL, ROW = dist.ColWiseParallel(), dist.RowWiseParallel()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(7, 4)
        self.body = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4), nn.GELU(), nn.RMSNorm(4))
        self.head = nn.Linear(4, 7, bias=False)
        self.head.weight = self.table.weight
        self.register_buffer("scale", mc.ones(4))
        self.register_buffer("cache", mc.zeros(4), persistent=False)

    def forward(self, ids):
        return self.head(self.body(self.table(ids)) * self.scale + self.cache)


IDS = np.array([[0, 6, 3], [2, 2, 5]])


def test_names_follow_pytorch():
    model = Tied()
    body = ["body.0.weight", "body.0.bias", "body.1.weight", "body.1.bias", "body.3.weight"]
    assert [name for name, _ in model.named_parameters()] == ["table.weight", *body]
    assert list(model.state_dict()) == ["scale", "table.weight", *body, "head.weight"]
    assert [name for name, _ in model.named_buffers()] == ["scale", "cache"]
    assert model.state_dict()["head.weight"] is model.table.weight
    assert model.get_submodule("body.1") is model.body[1] is model.body[1:][0]
    assert "    (1): Linear(in_features=4, out_features=4, bias=True)\n" in repr(model)


def test_first_weights_follow_pytorch():
    mc.manual_seed(0)
    linear, table = nn.Linear(100, 200), nn.Embedding(200, 100, padding_idx=-1)
    assert linear.weight.shape == (200, 100)
    for p in linear.parameters():
        assert 0.09 < -p.min().item() <= 0.1 >= p.max().item() > 0.09
    assert table.weight.numpy().std() == pytest.approx(1, abs=0.02)
    assert not table.weight.numpy()[199].any()


def test_init_draws_the_same_values_on_any_layout():
    drawn = []
    for data in values(5, 3), on_line(values(5, 3)):
        mc.manual_seed(1)
        drawn.append(nn.init.normal_(nn.Parameter(data), 2, 0.1))
    assert (drawn[0].tolist(), drawn[1].placements) == (drawn[1].tolist(), [S0])
    assert drawn[0].mean().item() == pytest.approx(2, abs=0.1)


def test_modes_and_hooks():
    model, x = nn.Sequential(nn.Dropout(0.5), nn.Identity()), mc.ones(64)
    assert set(model(x).tolist()) == {0, 2}
    before = model.eval().register_forward_pre_hook(lambda module, args: args[0] + 1)
    model.register_forward_hook(lambda module, args, result: result * 10)
    assert set(model(x).tolist()) == {20}
    before.remove()
    assert set(model(x).tolist()) == {10}


def test_loading_keeps_the_layout_and_the_dtype():
    layer = nn.Module()
    w = layer.w = nn.Parameter(on_line(np.zeros(12, "float32")))
    with mc.trace() as trace:
        layer.load_state_dict({"w": np.arange(1, 13)})
    assert (w.tolist(), w.placements, w.dtype) == (list(range(1, 13)), [S0], mc.float32)
    assert ([c.argument for c in trace.conversions], trace.collectives) == (["w"], [])
    layer.load_state_dict({"w": dist.shard_tensor(np.ones(12), OTHER, [S0])})
    assert (w.sum().item(), w.process_mesh, w.requires_grad) == (12, LINE, True)


def test_a_failed_load_changes_nothing():
    layer = nn.Linear(2, 3)
    good, params = {"weight": np.ones((3, 2))}, list(layer.parameters())
    with refused(ValueError, "load_state_dict", "bias", "extra", unchanged=params):
        layer.load_state_dict({**good, "extra": np.ones(1)})
    with refused(ValueError, "load_state_dict", "bias", "(3,)", "(1,)", unchanged=params):
        layer.load_state_dict({**good, "bias": np.ones(1)})
    assert layer.load_state_dict({**good, "extra": np.ones(1)}, False) == (["bias"], ["extra"])


def test_a_parameter_is_never_replaced_in_silence():
    layer = nn.Linear(2, 3)
    with refused(TypeError, "Linear", "weight", "nn.Parameter"):
        layer.weight = mc.ones((3, 2))
    with pytest.raises(AttributeError, match="copy_"):
        layer.weight.data = mc.ones((3, 2))


def test_an_optimizer_follows_a_cast():
    layer = nn.Linear(2, 3)
    optimizer = mc.optim.Adam(layer.parameters(), lr=0.5)
    before = layer.to(mc.bfloat16).bias.numpy()
    layer(mc.ones(2, dtype=mc.bfloat16)).sum().backward()
    optimizer.step()
    np.testing.assert_allclose(layer.bias.numpy(), before - 0.5, atol=0.01)


def gradients(model):
    F.cross_entropy(model(IDS), IDS).backward()
    return [p.grad.numpy() for p in model.parameters()]


@pytest.mark.parametrize(
    ("builtin", "plan", "words"),
    [
        (ValueError, {"head": COL, "haed": COL}, ["haed", "matches no module", "body.1"]),
        (ValueError, {"table": COL, "head": COL}, ["table.weight", "head.weight", "tied"]),
        (ValueError, {"head": COL, "h*": ROW}, ["both match"]),
        (ValueError, {"[": COL}, ["glob"]),
        (TypeError, {"body.*": COL}, ["body.0", "LayerNorm"]),
        (TypeError, {"head": dist.ColWiseParallel}, ["plan['head']"]),
    ],
)
def test_a_bad_plan_changes_nothing(builtin, plan, words):
    model = Tied()
    with refused(builtin, "parallelize", *words, unchanged=list(model.parameters())):
        dist.parallelize(model, GRID, plan)


def test_a_target_out_of_range_is_refused():
    model = dist.parallelize(Tied(), GRID, {"head": COL})
    with refused(IndexError, "cross_entropy", "target", "7"):
        F.cross_entropy(model(IDS), IDS + 1)


@pytest.mark.parametrize("wrap", [nn.Parameter, lambda tensor: tensor])
def test_shard_layer_places_parameters_in_place(wrap):
    model = Tied()
    want, before = model(IDS).numpy(), list(model.parameters())

    def shard_fn(name, module, mesh):
        if name == "head":
            module.weight = wrap(dist.shard_tensor(module.weight, mesh, [S0]))

    dist.shard_layer(model, LINE, shard_fn)
    assert all(p is q for p, q in zip(model.parameters(), before, strict=True))
    assert [p.placements for p in before] == [[S0]] + [[R]] * 5
    assert model.scale.placements == [R]
    assert_close(model(IDS), want)


def test_shard_dataloader_keeps_the_shape_of_a_batch():
    loader = dist.shard_dataloader([{"x": (values(5, 2), mc.asarray(3)), "id": "a"}], GRID, "dp")
    for _ in range(2):
        (batch,) = loader
        assert [t.placements for t in batch["x"]] == [[S0, R], [R, R]]
        assert (batch["id"], len(loader)) == ("a", 1)
    with refused(ValueError, "shard_dataloader", "rows"):
        dist.shard_dataloader([], GRID, "rows")


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
def test_a_norm_refuses_an_endless_shape_at_once(norm):
    with refused(ValueError, norm.__name__, "normalized_shape", "32 dims"):
        norm(range(10**12))
