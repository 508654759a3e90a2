"""A compiled call gives what the eager one does, or runs eagerly and says why."""

import dataclasses
import functools
import gc
import pickle
import threading

import numpy as np
import pytest

import meshcast as mc
from meshcast import dist, nn

MESH = dist.ProcessMesh([0, 1])


def values(seed, shape=(5, 3)):
    return mc.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32))


def counted(function):
    calls = []

    def wrapper(*args, **kwargs):
        calls.append(1)
        return function(*args, **kwargs)

    return mc.compile(wrapper), calls


@dataclasses.dataclass
class Pair:
    first: object
    second: object


def test_python_runs_once_and_structure_survives():
    w = values(9, (3, 3)).requires_grad_()

    def function(x, extra, *, gain):
        y = mc.tanh(x @ w.T) * gain + extra["b"][0]
        y[0] = 0
        y += mc.asarray([1.0, 2.0, 3.0])
        mc.exp(y)
        return {"y": y, "rest": (Pair(x, "text"), None)}

    compiled, calls = counted(function)
    for seed in range(3):
        x, extra = values(seed), {"b": [values(seed + 5).numpy()]}
        got = compiled(x, extra, gain=2)
        np.testing.assert_array_equal(got["y"], function(x, extra, gain=2)["y"])
        np.testing.assert_array_equal(got["rest"][0].first, x)
        assert (got["rest"][0].second, got["y"].requires_grad) == ("text", False)
    assert len(calls) == 1
    assert compiled.op_counts() == {"matmul": 1, "tanh": 1, "multiply": 1, "add": 2, "setitem": 1}


def test_each_kind_of_call_is_captured_into_a_bounded_cache():
    compiled, calls = counted(lambda x, k=1: x * k)
    x = values(0)
    sharded = dist.shard_tensor(x, MESH, [dist.Shard(0)])
    kinds = [
        (x,),
        (x[:2],),
        (x.astype(mc.float64),),
        (sharded,),
        (x, 2),
        (x, 2.5),
        (x, -0.0),
        (x, 0.0),
    ]
    for args in kinds * 2:
        got, want = compiled(*args), args[0] * (*args, 1)[1]
        assert (got.numpy().tobytes(), got.placements) == (want.numpy().tobytes(), want.placements)
    assert len(calls) == len(kinds)
    for k in range(100, 116):
        compiled(x, k)
    compiled(x)
    assert len(calls) == len(kinds) + 17


def test_an_argument_is_never_taken_for_another_or_for_a_weight():
    w, other = values(0), values(1)
    compiled = mc.compile(lambda a, b: a - 2 * b + 3 * w)
    for a, b in (w, w), (other, other), (w, other), (other, w):
        np.testing.assert_array_equal(compiled(a, b), a - 2 * b + 3 * w)


def test_arguments_pass_through_the_casting_layer_in_a_replay():
    w = dist.shard_tensor(values(0), MESH, [dist.Shard(0)])
    compiled = mc.compile(lambda x: x + w)
    compiled(values(1))
    with mc.trace() as t:
        compiled(values(2))
    assert [(c.op, c.argument) for c in t.conversions] == [("add", "x1")]
    with mc.conversion_policy("error"), pytest.raises(mc.ConversionError):
        compiled(values(2))
    with pytest.raises(mc.MeshError):
        compiled(dist.shard_tensor(values(2), dist.ProcessMesh([2, 3]), [dist.Shard(0)]))


def test_modules_are_followed_through_a_closure():
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.5))
    model.register_buffer("shift", values(1))
    compiled, calls = counted(lambda x: model(x) + mc.exp(model.shift))

    def check():
        for _ in range(2):
            mc.manual_seed(3)
            got = compiled(values(0))
            mc.manual_seed(3)
            np.testing.assert_array_equal(got, model(values(0)) + mc.exp(model.shift))

    check()
    assert not np.array_equal(compiled(values(0)), compiled(values(0)))
    model.eval()
    check()
    model.shift += 1
    check()
    assert len(calls) == 2
    model.shift = values(2)
    check()
    model[0].weight = nn.Parameter(values(3, (3, 3)))
    check()


def test_borrowed_memory_is_read_in_each_call():
    lent = np.ones(3, np.float32)
    w = mc.asarray(lent, copy=False)
    compiled = mc.compile(lambda x: x * (w + 1))
    compiled(values(0))
    lent[:] = 4
    np.testing.assert_array_equal(compiled(values(0)), values(0) * 5)


class Twice(mc.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2


@mc.custom_op("halve", signature="...->...")
def halve(x):
    return x.numpy() / 2


def by_rows(x):
    return dist.shard_tensor(x, MESH, [dist.Shard(0)])


def through_scratch_memory(x):
    scratch = np.zeros(3, np.float32)
    shared = mc.from_dlpack(scratch)
    before = x + shared
    scratch[:] = 7
    return before * shared


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * 2 if x.sum() > 0 else x, "reads a value"),
        (lambda x: x + x.numpy()[0, 0], "reads a value"),
        (lambda x: x.local_shards()[0] + 1, "not by an op"),
        (dist.local_map(lambda x: x * 2, [dist.Shard(0)]), "not by an op"),
        (lambda x: dist.local_map(mc.exp, [dist.Shard(0)])(by_rows(x)), "not by an op"),
        (lambda x: dist.dtensor_from_local({0: x, 1: -x}, MESH, [dist.Shard(0)]), "not by an op"),
        (lambda x: mc.asarray(np.from_dlpack(x)) + 1, "reads a value"),
        (lambda x: pickle.loads(pickle.dumps(x)), "reads a value"),
        (through_scratch_memory, "not by an op"),
        (Twice.apply, "not by an op"),
        (halve, "halve is a custom op"),
        (lambda x: x[x > 0].sum() / x[x > 0].shape[0], "depends on the data"),
        (lambda x: x * x[x > 0].shape[0], "depends on the data"),
        (lambda x: x * mc.nonzero(x > 0)[0].shape[0], "depends on the data"),
        (lambda x: x * mc.unique_values(mc.round(x * 3)).shape[0], "depends on the data"),
        (lambda x: x * mc.repeat(x[0], (x[0] > 0).astype(mc.int64)).size, "depends on the data"),
        (lambda x: x + mc.randn(x.shape, generator=mc.Generator(3)), "seeds a random generator"),
        (lambda x: (mc.manual_seed(3), x + mc.randn(x.shape))[1], "seeds a random generator"),
    ],
)
def test_what_cannot_be_replayed_runs_eagerly(function, reason):
    compiled = mc.compile(function)
    for seed in range(6):
        np.testing.assert_array_equal(compiled(values(seed)), function(values(seed)))
    assert reason in compiled.explain()
    assert compiled.op_counts() == {}


def test_a_shape_that_depends_on_values_repeats_no_draw_and_no_write_to_a_cache():
    def run(wrap):
        cache, generator = nn.KVCache(), mc.Generator(1)

        @wrap
        def step(x, cache):
            q = (x + mc.randn(x.shape, generator=generator))[None, None]
            return cache.attend(q, q, q).sum() + x[x > 0].sum()

        return [step(values(seed), cache).item() for seed in range(6)], cache.length

    assert run(mc.compile) == run(lambda function: function)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.inner = nn.Parameter(values(1)), nn.Linear(3, 3)

    def encode(self, x):
        return self.inner(x) * self.gain + (1 if self.training else 2)


@pytest.mark.parametrize(
    "refer",
    [
        lambda model: lambda x: model.encode(x),
        lambda model: lambda x, model=model: model.encode(x),
        lambda model: eval("lambda x: model.encode(x)", {"model": model}),
        lambda model: functools.partial(model.encode),
        lambda model: functools.partial(Encoder.encode, model),
        lambda model: mc.no_grad()(model.encode),
    ],
)
def test_a_module_that_is_used_but_not_called_is_followed(refer):
    model = Encoder()
    compiled = mc.compile(refer(model))
    changes = {"gain": nn.Parameter(values(2)), "inner": nn.Linear(3, 3), "training": False}
    compiled(values(0))
    for name, value in changes.items():
        setattr(model, name, value)
        for _ in range(2):
            np.testing.assert_array_equal(compiled(values(0)), model.encode(values(0)))
    assert compiled.op_counts()["linear"] == 1


@pytest.mark.parametrize("finish", [lambda n, c: n * n, lambda n, c: n + c, lambda n, c: n * c])
def test_an_inner_value_of_a_pattern_can_be_its_gain_or_bias(finish):
    def function(x):
        centred = x - x.mean(-1, keepdims=True)
        variance = (centred * centred).mean(-1, keepdims=True)
        return finish(centred / mc.sqrt(variance + 1e-5), centred)

    compiled = mc.compile(function)
    for x in (values(seed, (7,)) for seed in range(3)):
        np.testing.assert_allclose(compiled(x), function(x), atol=1e-5)


def test_writes_to_arguments_weights_and_modules_happen_in_every_call():
    total, x, module = mc.zeros((5, 3)), mc.ones((5, 3)), nn.ReLU()
    module.register_buffer("count", mc.zeros(()))

    def count(*_):
        module.count = module.count + 1

    module.register_forward_hook(count)
    functions = lambda x: x.__imul__(2), lambda x: total.__iadd__(x), module
    for compiled in map(mc.compile, functions):
        for _ in range(3):
            compiled(x)
        assert compiled.explain().startswith("ran eagerly, because")
    assert (x[0, 0].item(), total[0, 0].item(), module.count.item()) == (8, 24, 3)


def test_files_are_read_and_written_in_every_call(tmp_path):
    path, folder, w = tmp_path / "x.safetensors", tmp_path / "state", values(9)
    save = mc.compile(lambda x: mc.save({"x": x}, path))
    load = mc.compile(lambda y: y + mc.load(path)["x"])
    save_state = mc.compile(lambda x: dist.save_state_dict({"w": x}, folder))
    load_state = mc.compile(lambda y: (dist.load_state_dict({"w": w}, folder), y + w)[1])
    for seed in range(3):
        save(values(seed))
        save_state(-values(seed))
        np.testing.assert_array_equal(load(values(7)), values(7) + values(seed))
        np.testing.assert_array_equal(load_state(values(7)), values(7) - values(seed))
    assert save.explain() == "ran eagerly, because save uses tensors' data, but not by an op"


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.load_state_dict({"weight": mc.ones((3, 3))}),
        lambda layer: nn.init.ones_(layer.weight),
        lambda layer: mc.optim.SGD(layer.parameters(), 0.5).step(),
        lambda layer: nn.utils.clip_grad_norm_(layer.parameters(), 0.1),
    ],
)
def test_a_change_to_a_weight_that_is_no_op_happens_in_every_call(change):
    def run(wrap):
        layer, seen = nn.Linear(3, 3, bias=False), []
        function = wrap(lambda x: (change(layer), layer(x))[1])
        for seed in range(3):
            layer.load_state_dict({"weight": values(seed, (3, 3))})
            layer.weight.grad = values(seed + 5, (3, 3))
            seen += [function(values(0)).tolist(), layer.weight.grad.tolist()]
        return seen

    assert run(mc.compile) == run(lambda function: function)


def test_views_recompute_and_foreign_arrays_are_captured():
    table = np.arange(3, dtype=np.float32)

    def function(x):
        y = mc.recompute(lambda a: mc.tanh(a) * mc.asarray(table), x)
        row = y[1]
        y[1] += 5
        y[:, 0] *= 2
        return y + row + mc.from_dlpack(x) + mc.from_dlpack(table, copy=True)

    compiled, calls = counted(function)
    for seed in range(3):
        np.testing.assert_array_equal(compiled(values(seed)), function(values(seed)))
    assert len(calls) == 1


def test_a_write_to_a_view_is_refused_as_it_is_eagerly():
    x = values(0)
    for function in lambda a: a.add_(1), lambda a: a[0].zero_():
        with pytest.raises(ValueError, match="the tensor is a view"):
            mc.compile(function)(x[1:])
    np.testing.assert_array_equal(x, values(0))


def test_a_hook_that_replaces_another_is_seen():
    module = nn.Identity()
    compiled = mc.compile(module)
    for gain in range(5):
        handle = module.register_forward_hook(lambda _, args, y, gain=gain: y * gain)
        np.testing.assert_array_equal(compiled(values(0)), values(0) * gain)
        handle.remove()
        del handle


@pytest.mark.parametrize(
    ("subscripts", "is_product"),
    [
        *((s, True) for s in ["ij,jk->ik", "ij,kj->ki", "bij,kj->ibk", "ibj,kjb->kbi"]),
        *((s, False) for s in ["ii,ij->j", "ij,jk->i", "ij,ij->ij", "ijk,jkl->il", "iij,jk->ik"]),
        *((s, False) for s in ["ij,jk", "ij,jkk->ik", "bij,bjk->ik", "ij,j->i", "ijj,jk->ik"]),
    ],
)
def test_an_einsum_becomes_a_matrix_product_only_if_it_is_one(subscripts, is_product):
    shapes = [(3,) * len(term) for term in subscripts.partition("->")[0].split(",")]
    compiled = mc.compile(lambda a, b: mc.einsum(subscripts, a, b))
    for seed, place in enumerate([mc.asarray, mc.asarray, by_rows, by_rows]):
        a, b = place(values(seed, shapes[0])), place(values(seed + 9, shapes[1]))
        got = compiled(a, b)
        np.testing.assert_allclose(got, np.einsum(subscripts, a.numpy(), b.numpy()), atol=1e-5)
        assert got.placements == mc.einsum(subscripts, a, b).placements
        assert ("matmul" in compiled.op_counts()) == is_product


def test_an_argument_that_requires_a_gradient_gets_one():
    compiled, x = mc.compile(lambda x: (x * x).sum()), values(0).requires_grad_()
    compiled(x).backward()
    np.testing.assert_array_equal(x.grad, 2 * x.numpy())
    assert "requires a gradient" in compiled.explain()


def test_other_objects_run_eagerly():
    compiled = mc.compile(lambda x, seen: x * len(seen))
    for seen in {1}, {1, 2}:
        np.testing.assert_array_equal(compiled(values(0), seen), values(0) * len(seen))
    assert "an argument is a set" in compiled.explain()
    compiled = mc.compile(lambda x: iter([x + 1]))
    for seed in range(2):
        np.testing.assert_array_equal(next(compiled(values(seed))), values(seed) + 1)


def test_errors_reach_the_caller_and_leave_it_usable():
    table = values(0)
    compiled = mc.compile(lambda ids: nn.functional.embedding(ids, table))
    for _ in range(2):
        with pytest.raises(IndexError, match="embedding"):
            compiled(mc.asarray([7]))
        np.testing.assert_array_equal(compiled(mc.asarray([1])), table[1:2])
    with pytest.raises(TypeError, match="compile: fn_or_module must be callable"):
        mc.compile(3)


@pytest.mark.parametrize(
    "risk",
    [
        lambda ids: nn.functional.embedding(ids, mc.ones((5, 3))),
        lambda ids: mc.take(mc.ones(5), ids) * 2,
        lambda ids: mc.ones(5)[ids],
        lambda ids: 2 ** (3 - ids),
    ],
)
@pytest.mark.parametrize("as_weight", [False, True])
def test_an_unused_op_still_raises_what_it_does_eagerly(risk, as_weight):
    ids = mc.asarray([1])

    def function(x, given):
        risk(ids if as_weight else given)
        return x + 1

    compiled = mc.compile(function)
    compiled(values(0), ids)
    # On weights alone, it runs only when they change.
    assert (compiled.op_counts() == {"add": 1}) == as_weight
    ids[0] = 7
    with pytest.raises(mc.Error) as eager:
        function(values(0), ids)
    for _ in range(2):
        with pytest.raises(type(eager.value)) as replayed:
            compiled(values(0), ids)
        assert str(replayed.value) == str(eager.value)
    ids[0] = 2
    np.testing.assert_array_equal(compiled(values(1), ids), values(1) + 1)
    assert compiled.captures == 1


def test_a_write_under_a_mask_is_captured():
    def function(x):
        y = x * 2
        y[x[:, 0] > 0] = x[0]
        return y

    compiled = mc.compile(function)
    for seed in range(4):
        np.testing.assert_array_equal(compiled(values(seed)), function(values(seed)))
    assert (compiled.captures, compiled.eager_calls) == (1, 0)


def test_a_long_chain_of_scalings_is_captured_at_once():
    compiled = mc.compile(lambda x: functools.reduce(mc.multiply, [-1] * 5000, x))
    for seed in range(2):
        np.testing.assert_array_equal(compiled(values(seed)), values(seed))


def test_compiled_functions_nest_and_serve_threads():
    inner = mc.compile(lambda x: x * 2)
    outer, got = mc.compile(lambda x: inner(x) + 1), {}

    def work(seed):
        got[seed] = [outer(values(seed, (seed % 3 + 1, 2))) for _ in range(20)][-1]

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for seed in range(6):
        np.testing.assert_array_equal(got[seed], values(seed, (seed % 3 + 1, 2)) * 2 + 1)
    assert outer.op_counts() == {"multiply": 1, "add": 1}


def test_nothing_outlives_the_compiled_function():
    def use():
        w = values(0, (64, 64))
        compiled, cache = (
            mc.compile(lambda x, cache: cache.attend(*[x @ mc.exp(w)] * 3)),
            nn.KVCache(),
        )
        for rows in [*range(1, 20), 19, 19]:
            compiled(values(1, (1, 2, rows, 64)), cache)

    use()
    gc.collect()
    before = mc.memory_stats()
    use()
    gc.collect()
    after = mc.memory_stats()
    assert (after["live_bytes"], after["handles"]) == (before["live_bytes"], before["handles"])
