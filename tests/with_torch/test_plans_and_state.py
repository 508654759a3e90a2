"""Plans, optimizers and checkpoints for PyTorch's modules."""

import copy
import gc
import weakref

import pytest
import torch
import transformers as tf
from safetensors.torch import save_file
from torch import nn

import meshcast as mc
import meshcast.torch as mct
from meshcast import dist
from meshcast.dist import Replicate, Shard
from with_torch import tiny
from with_torch.tiny import COLUMNS, GRID, ROW, ROWS, assert_close, on, pair, text, train_step

STAGES = [dist.ShardingStage1, dist.ShardingStage2, dist.ShardingStage3]


def mlp(mesh=None, dropout=0.0):
    torch.manual_seed(0)
    layers = nn.Linear(5, 7), nn.Tanh(), nn.Dropout(dropout), nn.Linear(7, 5), nn.LayerNorm(5)
    model = nn.Sequential(*layers)
    return model if mesh is None else mct.parallelize(model, mesh, {"0": COLUMNS, "3": ROWS})


def take_steps(model, optimizer, mesh=None, count=3, **clipping):
    for i in range(count):
        optimizer.zero_grad()
        for half in 0, 1:
            x = on(mesh, torch.arange(35.0).view(7, 5).add(i + half).sin())
            (model(x) * x).sum().backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 5.0, **clipping)
        optimizer.step()
    return norm, model.state_dict()


def test_the_models_own_plan_needs_no_head_count_to_divide():
    _, ours, _ = pair("qwen3", ROW)
    layer = ours.model.layers[1]
    found = [layer.self_attn.k_proj, layer.mlp.down_proj, layer.input_layernorm, ours.lm_head]
    assert [each.weight.placements for each in found] == [[Shard(0)], [Shard(1)], None, [Shard(0)]]
    assert ours.lm_head.weight is ours.model.embed_tokens.weight
    assert all(isinstance(p, nn.Parameter) for p in ours.parameters())


def test_an_optimizer_and_hooks_from_before_the_plan_stay_good():
    models = mlp(), mlp()
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in models]
    for model in models:
        model[0].weight.register_hook(lambda grad: grad * 3)
    mct.parallelize(models[0], ROW, {"0": COLUMNS})
    assert_close(*map(take_steps, models, optimizers))


def test_parameters_that_a_graph_holds_are_replaced_with_a_warning():
    model = mlp()
    wanted = model(torch.ones(5))
    with pytest.warns(RuntimeWarning, match="make the optimizer after"):
        mct.parallelize(model, ROW, {"0": COLUMNS, "3": ROWS})
    assert_close(model(torch.ones(5)), wanted)


@pytest.mark.parametrize(
    ("plan", "error"),
    [({"0": COLUMNS, "9": ROWS}, ValueError), ({"1": ROWS}, TypeError), ({"0": "rows"}, TypeError)],
)
def test_a_bad_plan_changes_nothing(plan, error):
    model = mlp()
    with pytest.raises(error):
        mct.parallelize(model, ROW, plan)
    assert {type(p) for p in model.parameters()} == {nn.Parameter}


def test_a_sequence_parallel_plan():
    plain, _, batch = pair("llama", None)
    plan = tiny.plan("*.[qkv]_proj *.gate_proj *.up_proj", "*.o_proj *.down_proj")
    ours = mct.parallelize(copy.deepcopy(plain), GRID, plan | {"*norm": dist.SequenceParallel()})
    with mc.trace() as trace:
        assert_close(train_step(ours, batch), train_step(plain, batch))
    assert "reduce_scatter" in {each.kind for each in trace.collectives}


def test_casts_and_copies_of_a_model_keep_its_layout():
    model = copy.deepcopy(mlp(ROW)).double()
    assert (model[0].weight.placements, model[0].weight.dtype) == ([Shard(0)], torch.float64)
    model.load_state_dict({key: value * 2 for key, value in mlp().state_dict().items()})
    assert model[3].weight.placements == [Shard(1)]
    assert_close(model[3].weight, mlp()[3].weight.double() * 2)


def matrices(parameters):
    return [p for p in parameters if p.ndim == 2]


OPTIMIZERS = {
    **{
        f"{kind.__name__} {way}": lambda p, kind=kind, options=options, way=way: kind(
            p, lr=0.01, weight_decay=0.1, **options, **({way: True} if way else {})
        )
        for kind, options in [
            (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
            (torch.optim.Adam, {"amsgrad": True}),
            (torch.optim.AdamW, {"maximize": True}),
            (torch.optim.Adagrad, {"eps": 1e-3}),
        ]
        for way in ["", "foreach", "fused"]
    },
    **{
        f"{name} {foreach}": lambda p, name=name, foreach=foreach: getattr(torch.optim, name)(
            p, lr=0.01, foreach=foreach
        )
        for name in [
            "RMSprop",
            "Adamax",
            "NAdam",
            "RAdam",
            "Adadelta",
            "ASGD",
            "Rprop",
            "Adafactor",
        ]
        for foreach in [False, True]
    },
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_pytorchs_optimizers_work_on_the_shards(name):
    plain, ours, make = mlp(), mlp(ROW), OPTIMIZERS[name]
    optimizer, clipping = make(ours.parameters()), {"foreach": "foreach" in name}
    found = tiny.without_fallbacks(take_steps, ours, optimizer, **clipping)
    assert_close(found, take_steps(plain, make(plain.parameters()), **clipping))
    with mc.trace() as trace:
        optimizer.step()
    assert "Adafactor" in name or trace.collectives == []
    assert ours[0].weight.placements == [Shard(0)]


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("name", ["SGD ", "AdamW fused", "RMSprop True"])
def test_sharded_optimizers(name, stage):
    plain, ours, make = mlp(), mlp(GRID), OPTIMIZERS[name]
    optimizer = mct.shard_optimizer(make(ours.parameters()), stage("dp", GRID, bucket_mb=1e-4))
    assert_close(take_steps(ours, optimizer, GRID), take_steps(plain, make(plain.parameters())))
    weight = ours[0].weight
    moments = [each for key, each in optimizer.state[weight].items() if key != "step"]
    assert [each.placements for each in moments] == [[Shard(1), Shard(0)]] * len(moments) != []
    assert weight.placements[0] == (Shard(1) if stage is STAGES[2] else Replicate())


def test_a_step_of_stage_1_makes_one_reduce_scatter_and_one_all_gather():
    mesh, model = dist.ProcessMesh([0, 1, 2], dim_names=["dp"]), mlp()
    optimizer = torch.optim.AdamW(mct.parallelize(model, mesh).parameters())
    mct.shard_optimizer(optimizer, dist.ShardingStage1("dp", mesh))
    with mc.trace() as trace:
        model(mct.shard_tensor(torch.randn(7, 5), mesh, [Shard(0)])).square().sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    assert [each.kind for each in trace.collectives if each.nbytes > 8] == [
        "reduce_scatter",
        "all_gather",
    ]


def test_a_sharded_optimizers_state_goes_to_pytorchs_and_back():
    plain, ours = mlp(), mlp(GRID)
    theirs = torch.optim.Adam(plain.parameters(), lr=0.01)
    optimizer = mct.shard_optimizer(torch.optim.Adam(ours.parameters()), STAGES[0]("dp", GRID))
    take_steps(plain, theirs)
    ours.load_state_dict(plain.state_dict())
    optimizer.load_state_dict(theirs.state_dict())
    assert_close(take_steps(ours, optimizer), take_steps(plain, theirs))
    theirs.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert_close(take_steps(ours, optimizer), take_steps(plain, theirs))
    gone = weakref.ref(optimizer)
    del optimizer
    gc.collect()
    assert gone() is None


def training_state(mesh, stage, name):
    model = mlp(mesh, dropout=0.3) if mesh else mct.parallelize(mlp(dropout=0.3), None)
    optimizer = OPTIMIZERS[name](model.parameters())
    if stage:
        mct.shard_optimizer(optimizer, stage("dp", mesh))
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    extras = {"step": 0, "plain": torch.zeros(2), "generator": torch.Generator()}
    return {"model": model, "optimizer": optimizer, "schedule": schedule, **extras}


def go_on(state):
    found = take_steps(state["model"], state["optimizer"], count=2)
    state["schedule"].step()
    state["plain"] += torch.rand(2, generator=state["generator"])
    state["step"] += 1
    return found, state["plain"], torch.tensor(state["step"])


@pytest.mark.parametrize("name", ["AdamW ", "SGD ", "RMSprop False"])
def test_a_checkpoint_resumes_on_any_mesh(name, tmp_path):
    state = training_state(GRID, STAGES[2], name)
    go_on(state)
    mct.save_state_dict(state, tmp_path)
    wanted = go_on(state)
    for mesh, stage in [(GRID, STAGES[2]), (GRID, STAGES[0]), (ROW, None), (None, None)]:
        resumed = training_state(mesh, stage, name)
        mct.load_state_dict(resumed, tmp_path)
        assert_close(go_on(resumed), wanted, 0 if stage is STAGES[2] else 1e-5)


def test_a_checkpoint_opens_in_a_plain_model_and_a_bad_one_changes_nothing(tmp_path):
    ours, plain = mlp(ROW), mlp()
    take_steps(ours, torch.optim.SGD(ours.parameters(), lr=0.1))
    mct.save_state_dict({"model": ours}, tmp_path)
    with pytest.raises(mc.CheckpointError, match="other"):
        mct.load_state_dict({"model": plain, "other": torch.zeros(1)}, tmp_path)
    assert_close(plain.state_dict(), mlp().state_dict(), 0)
    mct.load_state_dict({"model": plain}, tmp_path)
    assert_close(ours.state_dict(), plain.state_dict(), 0)
    assert type(plain[0].weight) is nn.Parameter
    with pytest.raises(FileNotFoundError):
        mct.load_state_dict({"model": plain}, tmp_path / "none")


@pytest.mark.parametrize("source", ["folder", "checkpoint", "state dict"])
@pytest.mark.parametrize("name", ["qwen3", "mixtral", "bert"])
def test_a_meta_model_loads_straight_into_shards(name, source, tmp_path):
    plain, _, batch = pair(name, None)
    with torch.device("meta"):
        ours = tiny.MODELS[name][0]()
    mct.parallelize(ours, ROW, tiny.MODELS[name][2])
    optimizer = torch.optim.SGD(ours.parameters(), lr=0.1)
    layouts = [p.placements for p in ours.parameters()]
    if source == "state dict":
        ours.load_state_dict(plain.state_dict())
        for mine, theirs in zip(ours.buffers(), plain.buffers(), strict=True):
            mine.copy_(theirs)
    else:
        plain.save_pretrained(tmp_path) if source == "folder" else mct.save_state_dict(
            plain, tmp_path
        )
        mct.load_state_dict(ours, tmp_path)
    assert [p.placements for p in ours.parameters()] == layouts != [None] * len(layouts)
    for model, each in (ours, optimizer), (plain, torch.optim.SGD(plain.parameters(), lr=0.1)):
        model(**batch).loss.backward()
        each.step()
    assert_close(ours.state_dict(), plain.state_dict())


def test_a_file_that_does_not_fit_is_refused(tmp_path):
    model, state, path = mlp(ROW), mlp().state_dict(), tmp_path / "weights.safetensors"
    doubled = {key: value * 2 for key, value in state.items()}
    for change, words in (
        ({"4.bias": torch.ones(6)}, "4.bias has shape"),
        ({"4.bias": None}, "no 4.bias"),
    ):
        save_file({k: v for k, v in (doubled | change).items() if v is not None}, path)
        with pytest.raises(mc.CheckpointError, match=words):
            mct.load_state_dict(model, path)
        assert_close(model.state_dict(), state, 0)
    save_file(doubled, path)
    mct.load_state_dict(model, path)
    assert_close(model.state_dict(), doubled, 0)


@pytest.mark.parametrize("save", [lambda m, to: m.save_pretrained(to), mct.save_pretrained])
@pytest.mark.parametrize("name", ["qwen3", "mixtral", "gpt2", "resnet"])
def test_transformers_opens_what_is_saved(name, save, tmp_path):
    plain, ours, batch = pair(name, GRID)
    train_step(ours, batch)
    save(ours, tmp_path)
    assert_close(ours.state_dict(), type(plain).from_pretrained(tmp_path).state_dict(), 0)


@pytest.mark.filterwarnings("ignore")
def test_the_trainer_trains_evaluates_and_resumes(tmp_path):
    rows = [{key: value[i % 3] for key, value in text(i).items()} for i in range(16)]

    def run(model, folder, **options):
        arguments = tf.TrainingArguments(
            tmp_path / folder,
            max_steps=4,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            learning_rate=1e-2,
            adam_epsilon=1e-3,
            logging_steps=1,
            save_steps=2,
            use_cpu=True,
            disable_tqdm=True,
        )
        trainer = tf.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:4])
        trainer.train(**options)
        losses = [each["loss"] for each in trainer.state.log_history if "loss" in each]
        logits = torch.tensor(trainer.predict(rows[:3]).predictions)
        return torch.tensor([*losses, trainer.evaluate()["eval_loss"]]), logits, model.state_dict()

    plain, ours, _ = pair("llama", ROW)
    wanted = run(plain, "plain")
    assert_close(tiny.without_fallbacks(run, ours, "ours"), wanted)
    _, again, _ = pair("llama", GRID)
    assert_close(run(again, "again", resume_from_checkpoint=tmp_path / "ours/checkpoint-2"), wanted)
