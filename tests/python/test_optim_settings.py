"""No setting of an optimizer is ignored in silence. The recorded values are PyTorch 2.13's."""

import copy
import math

import numpy as np
import pytest

import meshcast as mc
from meshcast import dist, nn
from meshcast.optim import SGD, Adam, AdamW
from pykit import LINE, S0, XLA, refused

on_devices = pytest.mark.parametrize("device", ["cpu", XLA])
# A weight of 1 after gradients of 1 and 2, with a rate of 0.1 and a decay of 0.5.
DECOUPLED, COUPLED = 0.7109817989781663, 0.8015529213562756
# What PyTorch's SGD saves in a group.
TORCH_SGD = {"lr": 0.1, "momentum": 0.9, "dampening": 0.5, "weight_decay": 0, "nesterov": False}
TORCH_SGD |= {"maximize": False, "foreach": None, "differentiable": False, "fused": None}


def one(device="cpu", dtype=mc.float64):
    return nn.Parameter(mc.ones(1, dtype=dtype, device=device))


def step(optimizer, *gradients):
    params = optimizer.param_groups[0]["params"]
    for gradient in gradients:
        for p in params:
            p.grad = mc.full_like(p, gradient)
        optimizer.step()
    return [p.item() for p in params]


@on_devices
@pytest.mark.parametrize("dtype", [mc.float32, mc.float64, mc.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("algorithm", "options"), [(SGD, {}), (SGD, {"momentum": 0.9}), (Adam, {}), (AdamW, {})]
)
def test_an_infinite_weight_stays_so_without_decay(algorithm, options, dtype, device):
    w = nn.Parameter(mc.asarray([-math.inf, 1] * 20, dtype, device=device))
    w.grad = mc.asarray([0, 1] * 20, dtype, device=device)
    algorithm([w], lr=0.5, weight_decay=0, **options).step()
    assert w.tolist() == pytest.approx([-math.inf, 0.5] * 20)


@on_devices
@pytest.mark.parametrize("algorithm", [Adam, AdamW])
@pytest.mark.parametrize(("decoupled", "want"), [(True, DECOUPLED), (False, COUPLED)])
def test_a_group_chooses_its_kind_of_decay(algorithm, decoupled, want, device):
    group = {"params": [one(device)], "decoupled_weight_decay": decoupled}
    optimizer = algorithm([group], lr=0.1, weight_decay=0.5)
    step(optimizer, 1)
    assert step(copy.deepcopy(optimizer), 2) == step(optimizer, 2) == pytest.approx([want])


def test_a_compiled_step_follows_a_change_of_decay():
    w = one()
    optimizer = Adam([w], lr=0.1, weight_decay=0.5, decoupled_weight_decay=True)
    compiled = mc.compile(lambda: optimizer.step(), train=True, strict=True)
    fresh = copy.deepcopy(optimizer.state_dict())
    for decoupled, want in (True, DECOUPLED), (False, COUPLED):
        optimizer.load_state_dict(fresh)
        optimizer.param_groups[0]["decoupled_weight_decay"] = decoupled
        nn.init.ones_(w)
        for gradient in 1, 2:
            w.grad = mc.full_like(w, gradient)
            compiled()
        assert w.item() == pytest.approx(want)


@pytest.mark.parametrize(("saver", "loader"), [(AdamW, Adam), (Adam, AdamW)])
@pytest.mark.parametrize("through_files", [False, True])
def test_the_state_of_the_other_adam_loads_with_a_warning(saver, loader, through_files, tmp_path):
    source, optimizer = saver([one()], lr=0.1, weight_decay=0.5), loader([one()])
    dist.save_state_dict(source, tmp_path / "run")
    with pytest.warns(RuntimeWarning, match=f"state is {saver.__name__}'s.*decay as in AdamW"):
        if through_files:
            dist.load_state_dict(optimizer, tmp_path / "run")
        else:
            optimizer.load_state_dict(source.state_dict())
    assert step(optimizer, 1, 2) == pytest.approx([DECOUPLED])


@pytest.mark.parametrize(("algorithm", "want"), [(AdamW, DECOUPLED), (Adam, COUPLED)])
def test_a_state_that_names_no_kind_of_decay_keeps_the_optimizers(algorithm, want):
    optimizer = algorithm([one()], lr=0.1, weight_decay=0.5)
    saved = optimizer.state_dict()
    del saved["param_groups"][0]["decoupled_weight_decay"]
    optimizer.load_state_dict(saved)
    assert step(optimizer, 1, 2) == pytest.approx([want])


@pytest.mark.parametrize("way", ["made", "set", "loaded"])
@pytest.mark.parametrize(
    ("algorithm", "key", "value"),
    [
        (Adam, "momentum", 0.9),
        (Adam, "weight_decy", 0.0),
        (Adam, "differentiable", True),
        (SGD, "betas", (0.9, 0.99)),
        (SGD, "decoupled_weight_decay", True),
        (SGD, "learning_rate", np.float32(1)),
    ],
)
def test_a_key_with_no_effect_gets_one_warning(algorithm, key, value, way):
    with pytest.warns(RuntimeWarning, match=f"ignores .'{key}'.") as caught:
        optimizer = algorithm([{"params": [one()]} | ({key: value} if way == "made" else {})])
        saved = optimizer.state_dict()
        if way == "set":
            optimizer.param_groups[0][key] = value
        elif way == "loaded":
            saved["param_groups"][0][key] = value
            optimizer.load_state_dict(saved)
        got = step(optimizer, 1, 2)
    assert [warning.filename for warning in caught] == [__file__]
    assert got == step(algorithm([one()]), 1, 2)


def test_labels_and_harmless_keys_get_none():
    group = {"params": [one()], "name": "head", "_scale": 2, "fused": True, "betas": (0.0, 0.0)}
    assert step(SGD([group | {"initial_lr": 3, "amsgrad": False}], lr=1), 1) == pytest.approx([0])


@on_devices
@pytest.mark.parametrize("way", ["eager", "compiled", "resumed"])
def test_momentum_that_is_turned_on_later_starts_undampened(way, device):
    w = one(device)
    optimizer = SGD([w], lr=0.1, dampening=0.5)
    compiled, got = mc.compile(lambda: optimizer.step(), train=True, strict=True), []
    for gradient, momentum in enumerate([0, 0, 0.9, 0.9, 0, 0.9], 1):
        optimizer.param_groups[0]["momentum"] = momentum
        if way == "resumed" and gradient <= 4:
            saved, optimizer = optimizer.state_dict(), SGD([w], momentum=0.5)
            optimizer.state_dict()
            optimizer.load_state_dict(saved)
        w.grad = mc.full_like(w, gradient)
        compiled() if way == "compiled" else optimizer.step()
        got.append(w.item())
    assert got == pytest.approx([0.9, 0.7, 0.4, -0.07, -0.57, -1.293])


def test_a_failed_load_does_not_begin_momentum():
    optimizer = SGD([one()], lr=0.1, dampening=0.5)
    step(optimizer, 1, 2)
    state = {0: {"momentum_buffer": np.ones(2)}}
    with refused(ValueError, "load_state_dict", "shape"):
        optimizer.load_state_dict({"state": state, "param_groups": [TORCH_SGD | {"params": [0]}]})
    optimizer.param_groups[0]["momentum"] = 0.9
    assert step(optimizer, 3) == pytest.approx([0.4])


class Foreign:
    """Is another library's tensor."""

    def __init__(self, value):
        array = np.array(value, "float32")
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("momentum", [0.9, 0])
@pytest.mark.parametrize("stage", [None, dist.ShardingStage3])
def test_pytorchs_sgd_state_loads(stage, momentum):
    optimizer = SGD([one(), one(), one()], lr=0, momentum=0.5)
    step(dist.shard_optimizer(optimizer, stage and stage("x", LINE)), 7)
    state = {1: {"momentum_buffer": Foreign([2])}, 2: {"momentum_buffer": None}}
    group = TORCH_SGD | {"momentum": momentum, "params": [1, 0, 2]}
    optimizer.load_state_dict({"state": state, "param_groups": [group]})
    optimizer.param_groups[0]["momentum"] = 0.9
    assert step(optimizer, 1) == pytest.approx([1 - 0.1 * (0.9 * 2 + 0.5), 0.9, 0.9])


@pytest.mark.parametrize("count", [3, Foreign(3)], ids=["plain", "tensor"])
def test_pytorchs_adam_state_loads_without_master_weights_or_unused_parameters(count):
    params = [one(dtype=mc.bfloat16), one()]
    optimizer = Adam(params)
    step(optimizer, 1)
    state = {0: {"step": count, "exp_avg": Foreign([2]), "exp_avg_sq": Foreign([4])}}
    optimizer.load_state_dict(saved := optimizer.state_dict() | {"state": state})
    assert [{key: t.item() for key, t in optimizer.state[p].items()} for p in params] == [
        {"step": 3, "exp_avg": 2, "exp_avg_sq": 4, "master_weight": 1},
        {"step": 0, "exp_avg": 0, "exp_avg_sq": 0},
    ]
    del state[0]["step"]
    with refused(ValueError, "load_state_dict", "state.0.step"):
        optimizer.load_state_dict(saved)


def partly_frozen():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[0].requires_grad_(False)
    return model


def test_stage_3_warns_of_frozen_parameters_that_stay_whole():
    model, stage = partly_frozen(), dist.ShardingStage3("x", LINE)
    with pytest.warns(RuntimeWarning, match="2 frozen ones stay whole, such as 0.weight"):
        dist.shard_optimizer(SGD(model[1].parameters()), stage)
    dist.shard_optimizer(SGD(partly_frozen()[1].parameters()), dist.ShardingStage2("x", LINE))
    other = partly_frozen()
    dist.shard_optimizer(SGD(other.parameters()), stage)
    assert (model[0].weight.is_dist(), other[0].weight.placements) == (False, [S0])
