"""Scripts that change something between compiled calls, run plainly and then compiled."""

import copy
import io
import threading

import accelerate
import pytest
import torch
from torch import nn

import meshcast as mc
import meshcast.torch as mct
from with_torch.tiny import ROW, assert_close, pair

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

SCRIPTS = []


def script(function):
    SCRIPTS.append(function)
    return function


def net():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))


def batch(i):
    return torch.randn(4, 6, generator=torch.Generator().manual_seed(i))


def training(model, optimizer, before=lambda: None, after=lambda: None):
    def step(x):
        optimizer.zero_grad()
        model(x).float().square().mean().backward()
        before()
        optimizer.step()
        return after()

    return step


def run(step, model, between=lambda: None, calls=3):
    for i in range(2 * calls):
        if i == calls:
            between()
        step(batch(i))
    return dict(model.state_dict())


def start(place):
    model = place(net())
    return model, torch.optim.AdamW(model.parameters(), lr=0.05, eps=1e-3)


@script
def a_gradients_hook_reads_a_setting(place, compile):
    (model, optimizer), setting = start(place), {"scale": 1.0}
    model[0].weight.register_hook(lambda grad: grad * setting["scale"])
    return run(compile(training(model, optimizer)), model, lambda: setting.update(scale=-1.0))


@script
def an_optimizers_hook_reads_a_setting(place, compile):
    (model, optimizer), setting = start(place), {"scale": 1.0}
    optimizer.register_step_post_hook(lambda *_: model[0].bias.data.mul_(setting["scale"]))
    return run(compile(training(model, optimizer)), model, lambda: setting.update(scale=0.5))


@script
def a_hook_is_added_after_accumulation(place, compile):
    model, optimizer = start(place)

    def flip(parameter):
        parameter.grad.neg_()

    add = model[0].weight.register_post_accumulate_grad_hook
    return run(compile(training(model, optimizer)), model, lambda: add(flip))


@script
def a_hook_is_added_for_all_modules(place, compile):
    (model, optimizer), added = start(place), []

    def add():
        added.append(nn.modules.module.register_module_forward_hook(lambda m, x, y: y + 1))

    try:
        return run(compile(training(model, optimizer)), model, add)
    finally:
        added[0].remove()


@script
def a_schedule_is_stepped_through_a_bound_method(place, compile):
    model, optimizer = start(place)
    advance = torch.optim.lr_scheduler.StepLR(optimizer, 3).step
    return run(compile(training(model, optimizer, after=advance)), model)


@script
def an_attribute_of_a_parameter_is_replaced(place, compile):
    model, optimizer = start(place)
    bias = model[0].bias
    bias.mask = torch.ones(8)
    step = compile(training(model, optimizer, before=lambda: bias.grad.mul_(bias.mask)))
    return run(step, model, lambda: setattr(bias, "mask", -torch.ones(8)))


@script
def a_moments_data_is_replaced(place, compile):
    model, optimizer = start(place)

    def reset():
        optimizer.state[model[0].bias]["exp_avg"].data = torch.zeros(8)

    return run(compile(training(model, optimizer)), model, reset)


@script
def the_step_reads_a_moment(place, compile):
    model, optimizer = start(place)
    moment = lambda: optimizer.state[model[0].bias]["exp_avg"].clone()  # noqa: E731
    step = compile(training(model, optimizer, after=moment))
    return [step(batch(i)) for i in range(4)]


@script
def gradients_are_views_of_one_buffer(place, compile):
    (model, optimizer), flat = start(place), torch.zeros(11)
    model[0].bias.grad, model[2].bias.grad = flat.split([8, 3])

    def step(x):
        model(x).square().mean().backward()
        flat.mul_(0.5)
        optimizer.step()

    return run(compile(step), model), flat


@script
def an_embedding_has_sparse_gradients(place, compile):
    model = place(nn.Embedding(5, 3, sparse=True))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return run(compile(training(lambda x: model((x > 0).long()), optimizer)), model)


@script
def a_recurrent_layer_moves_after_its_optimizer_is_made(place, compile):
    model = nn.LSTM(6, 5)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    place(model)
    return run(compile(training(lambda x: model(x)[0], optimizer)), model, calls=1)


@script
def a_recurrent_layer_is_left_plain(place, compile):
    model = nn.GRU(6, 5)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    return run(compile(training(lambda x: model(x)[0], optimizer)), model, calls=1)


@script
def accelerate_counts_the_accumulated_batches(place, compile):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, optimizer = accelerator.prepare(*start(place))

    def step(x):
        with accelerator.accumulate(model):
            accelerator.backward(model(x).square().mean())
            optimizer.step()
            optimizer.zero_grad()

    return run(compile(step), model)


@script
def a_plain_tensor_is_written_after_it_was_copied(place, compile):
    weight = torch.ones(6)
    copies = compile(lambda: (weight.clone(), weight[:2].clone(), torch.cat([weight]), weight))
    results = [[each.clone() for each in copies()] for _ in range(3)]
    weight.add_(1)
    return results


@script
def tensors_are_made_from_a_plain_one_without_an_op(place, compile):
    makers = [
        lambda t: torch.tensor([t, t * 2]),
        lambda t: torch.Tensor([t]),
        lambda t: nn.Parameter(t, False),
        copy.deepcopy,
    ]
    calls = [compile(lambda t, make=make: make(t) * 2) for make in makers]
    return [call(torch.tensor(float(i))) for call in calls for i in range(3)]


@script
def losses_are_collected_in_a_list(place, compile):
    model = place(net()).requires_grad_(False)
    losses = [model(batch(i)).sum() for i in range(3)]
    return torch.tensor(losses), torch.as_tensor([losses]), losses[0].new_tensor(losses)


@pytest.mark.parametrize("play", SCRIPTS, ids=lambda play: play.__name__)
def test_a_compiled_script_gives_pytorchs_result(play):
    torch.manual_seed(0)
    wanted = play(lambda model: model, lambda step: step)
    torch.manual_seed(0)
    got = play(lambda model: mct.parallelize(model, None), lambda f: mct.compile(f, train=True))
    assert_close(got, wanted)


def test_pytorchs_own_load_resumes_bfloat16_exactly():
    def begin():
        model, optimizer = start(lambda model: mct.parallelize(model.bfloat16(), None))
        mct.shard_optimizer(optimizer)
        return model, optimizer, training(lambda x: model(x.bfloat16()), optimizer)

    (first, optimizer, step), (second, other, resumed), file = begin(), begin(), io.BytesIO()
    torch.save((run(step, first), optimizer.state_dict()), file)
    for each, saved in zip((second, other), torch.load(io.BytesIO(file.getvalue())), strict=True):
        each.load_state_dict(saved)
    for a, b in zip(run(step, first).values(), run(resumed, second).values(), strict=True):
        assert torch.equal(a, b)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda parameters: torch.optim.SGD(parameters, 0.1), "is no SGD"),
        (lambda parameters: torch.optim.AdamW(parameters[::-1]), r"has the shape \(3,\)"),
    ],
)
def test_another_optimizers_checkpoint_is_refused(make, message, tmp_path):
    model, optimizer = start(lambda model: mct.parallelize(model, None))
    run(training(model, optimizer), model, calls=1)
    mct.save_state_dict({"optimizer": optimizer}, tmp_path / "run")
    other = make(list(model.parameters()))
    before = other.state_dict()
    with pytest.raises(mc.CheckpointError, match=message):
        mct.load_state_dict({"optimizer": other}, tmp_path / "run")
    assert other.state_dict() == before


@torch.no_grad()
def test_tokens_that_one_call_masks_are_there_for_the_next():
    plain, ours, _ = pair("llama", ROW)
    ids, found = torch.arange(3, 11)[None], []
    for model in plain.eval(), mct.compile(ours.eval()):
        cache = model(ids[:, :6], use_cache=True).past_key_values
        model(ids[:, 6:7], attention_mask=(torch.arange(7) > 2)[None], past_key_values=cache)
        found.append(model(ids[:, 7:], attention_mask=ids > 0, past_key_values=cache).logits)
    assert_close(found[1], found[0])


def test_threads_generate_with_one_compiled_model():
    plain, ours, _ = pair("llama", None)
    decoder, found = mct.compile(ours.eval()), {}
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}

    def generate(i):
        found[i] = decoder.generate(torch.tensor([[5, 6 + i]]), **options).tolist()

    threads = [threading.Thread(target=generate, args=(i,)) for i in range(3)]
    for action in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            action(thread)
    wanted = [plain.eval().generate(torch.tensor([[5, 6 + i]]), **options) for i in range(3)]
    assert [found[i] for i in range(3)] == [each.tolist() for each in wanted]
    assert "_compiled_call_impl" not in vars(ours)
