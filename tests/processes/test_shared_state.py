"""State that is kept between calls is checked for processes that differ, as any argument is."""

import pytest

from mpikit import run_script

STORIES = """
import copy, pickle
from meshcast import nn
from transformer_kit import WIDTH, Style, Transformer
mesh = ProcessMesh([0, 1], ["tp"])
mc.manual_seed(0)

def heads(value, tokens=1):
    return dist.shard_tensor(np.full((1, 2, tokens, 2), value, "f"), mesh, [Shard(1)])
def cached(key, value, tokens=1):
    cache = nn.KVCache()
    cache.attend(heads(1, tokens), heads(key, tokens), heads(value, tokens))
    return cache
def go_on(cache, tokens=1):
    return cache.attend(*[heads(1, tokens)] * 3)

def keys(own):
    return go_on(cached(own, 1))
def values(own):
    return go_on(cached(1, own))
def dense_values(own):
    cache = nn.KVCache()
    cache.attend(*[mc.full((1, 2, 1, 2), float(own))] * 3)
    return go_on(cache)
def grown(own):
    return go_on(cached(1, own), 300)
def copied(own):
    return go_on(copy.deepcopy(cached(1, own)))
def pickled(own):
    return go_on(pickle.loads(pickle.dumps(cached(1, own))))
def truncated(own):
    cache = cached(1, 2, 3)
    cache.truncate(1 + own)
    return go_on(cache)
def fused(own, plain=False):
    model = Transformer(Style(plain=plain)).shard(mesh)
    if not plain:
        model.layers[0].q.bias = model.layers[0].k.bias = model.layers[0].v.bias = None
    step, caches = mc.compile(model), [nn.KVCache()]
    step(mc.ones((1, 1, WIDTH)), None, caches)
    assert "fused_multi_transformer" in step.op_counts()
    step(mc.ones((1, 1, WIDTH)) * own, None, caches)
    return step(mc.ones((1, 1, WIDTH)), None, caches)
def fused_with_biases(own):
    return fused(own, True)
def a_constant_of_a_program(own):
    gain, x = mc.ones(2), heads(1)
    step = mc.compile(lambda x: x * (gain * 2))
    step(x)
    gain.fill_(own)
    return step(x)
def a_gradient(own):
    w = nn.Parameter(heads(1))
    (w * 1).backward(heads(own))
    (w * 1).backward(heads(1))
    return w.grad
def a_generators_position(own):
    generator = mc.Generator(0)
    for _ in range(own):
        mc.randn(2, generator=generator)
    return F.dropout(heads(1), 0.5, generator=copy.copy(generator))
def a_moment_before_any_step(own):
    w = nn.Parameter(mc.ones(2))
    optimizer = mc.optim.Adam([w])
    optimizer.state[w]["exp_avg"].fill_(own)
    (w * heads(1)).sum().backward()
    dist.shard_optimizer(optimizer, dist.ShardingStage1("tp", mesh)).step()
    return w * heads(1)
def a_schedule(own):
    w = nn.Parameter(heads(1))
    optimizer = mc.optim.SGD([w], lr=0.5)
    schedule = mc.optim.WarmupCosineLR(optimizer, 4, 8)
    w.sum().backward()
    for _ in range(own):
        schedule.step()
    optimizer.step()
    return w
def a_checkpoint(own):
    state = {"a": heads(0), "b": heads(1)}
    dist.save_state_dict(state, "saved")
    dist.load_state_dict(state, "saved")
    return state["ab"[own]]

for name in NAMES:
    for own in 1, me:
        try:
            globals()[name](own).numpy()
            say(name, "passes")
        except mc.DistributedError:
            say(name, "raises")

cache = cached(1, 1)
cache.attend(heads(1), heads(me), heads(me))
cache.truncate(1)
say("forgotten", go_on(cache).sum().item())
"""
NAMES = [
    *("keys", "values", "dense_values", "grown", "copied", "pickled", "truncated", "fused"),
    *("fused_with_biases", "a_constant_of_a_program", "a_gradient", "a_generators_position"),
    *("a_moment_before_any_step", "a_schedule", "a_checkpoint"),
]


@pytest.fixture(scope="module")
def lines(tmp_path_factory):
    return run_script(tmp_path_factory.mktemp("state"), f"{NAMES = }{STORIES}").succeeded()


@pytest.mark.parametrize("name", NAMES)
def test_equal_state_passes_and_different_state_raises(lines, name):
    assert [lines.count(f"{name} {outcome}") for outcome in ("passes", "raises")] == [2, 2]


def test_tokens_that_were_truncated_do_not_count(lines):
    assert lines.count("forgotten 4.0") == 2
