"""The F functions against NumPy, with the collectives that they make."""

import itertools

import numpy as np
import pytest

import meshcast as mc
from meshcast import dist
from meshcast.nn import functional as F
from pykit import GRID, GRID_LAYOUTS, S0, S1, XLA, P, R, kinds, leaf, on_line, refused, values

S2 = dist.Shard(2)
THREE = dist.ProcessMesh([0, 1, 2])


def log_softmax(x, axis=-1):
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def rms_norm(x, weight=1.0, eps=1e-5):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def layer_norm(x, weight=1.0, bias=0.0):
    return rms_norm(x - x.mean(-1, keepdims=True), weight) + bias


def cross_entropy(x, target, weight=None, reduction="mean", label_smoothing=0.0):
    weight = np.ones(x.shape[-1]) if weight is None else weight
    chosen = target[..., None] == np.arange(x.shape[-1])
    shares = (chosen * (1 - label_smoothing) + label_smoothing / x.shape[-1]) * weight
    shares *= (target != -100)[..., None]
    losses = -(shares * np.where(shares == 0, 0, log_softmax(x))).sum(-1)
    if reduction == "none":
        return losses
    return losses.sum() / ((chosen * weight).sum() if reduction == "mean" else 1)


def attention(q, k, v, attn_mask=0.0, is_causal=False, scale=None, factors=1.0):
    if np.asarray(attn_mask).dtype == bool:
        attn_mask = np.where(attn_mask, 0, -np.inf)
    scores = q @ k.swapaxes(-1, -2) * (scale or q.shape[-1] ** -0.5) + attn_mask
    if is_causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    weights = np.exp(scores)
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300) * factors @ v


def check(function, reference, *arrays, place=leaf):
    """Compares the value, and both routes to the gradients along a direction, with float64."""
    inputs, wide = [place(a) for a in arrays], [a.astype("float64") for a in arrays]
    result, want = function(*inputs), reference(*wide)
    np.testing.assert_allclose(result.numpy(), want, rtol=2e-5, atol=1e-5)
    seed = values(*want.shape, seed=7)
    fused = mc.grad(result, inputs, seed, retain_graph=True)
    for i, stepwise in enumerate(mc.grad(result, inputs, seed, create_graph=True)):
        np.testing.assert_allclose(fused[i].numpy(), stepwise.numpy(), rtol=1e-4, atol=3e-5)
        direction = values(*arrays[i].shape, seed=8, dtype="float64")
        ahead, behind = (
            reference(*wide[:i], wide[i] + step * direction, *wide[i + 1 :])
            for step in (1e-6, -1e-6)
        )
        terms = fused[i].numpy() * direction
        slope = ((ahead - behind) * seed).sum() / 2e-6
        assert terms.sum() == pytest.approx(slope, abs=1e-5 * np.linalg.norm(terms) + 1e-6)


def both_ways(function, x):
    """Returns the result, and the collectives of forward and of backward."""
    with mc.trace() as forward:
        result = function(x)
    with mc.trace() as backward:
        mc.grad(result, x, np.ones(result.shape, "float32"))
    return result, forward.collectives, backward.collectives


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_softmax(axis):
    x = values(3, 70, 201) * 3
    check(lambda t: F.softmax(t, axis), lambda a: np.exp(log_softmax(a, axis)), x)
    check(lambda t: F.log_softmax(t, axis), lambda a: log_softmax(a, axis), x)


def test_softmax_of_extreme_values():
    x = mc.asarray([[1e30, 0, -np.inf], [-1e4, -1e4, -np.inf], [-np.inf] * 3, [0, np.nan, 1]])
    for t in x, on_line(x, S1):
        want = [[1, 0, 0], [0.5, 0.5, 0], [np.nan] * 3, [np.nan] * 3]
        np.testing.assert_array_equal(F.softmax(t).numpy(), want)


def test_norms_and_activations():
    x, weight, bias = values(200, 301) + 3, values(301, seed=1), values(301, seed=2)
    check(lambda t, w, b: F.layer_norm(t, (301,), w, b), layer_norm, x, weight, bias)
    check(lambda t, w: F.rms_norm(t, 301, w, 1e-5), rms_norm, x, weight)
    check(lambda t: F.layer_norm(t, x.shape), lambda a: layer_norm(a.ravel()).reshape(a.shape), x)
    check(F.silu, lambda a: a / (1 + np.exp(-a)), x - 3)
    check(F.relu, lambda a: np.maximum(a, 0), weight)
    check(mc.tanh, np.tanh, weight)


@pytest.mark.parametrize(
    "function",
    [
        F.softmax,
        F.log_softmax,
        lambda x: F.layer_norm(x, x.shape[-1]),
        lambda x: F.rms_norm(x, x.shape[-1]),
    ],
)
def test_only_row_results_move_along_a_sharded_axis(function):
    result, forward, backward = both_ways(function, on_line(values(6, 1001), S1, True))
    assert result.placements == [S1]
    assert 1 <= len(forward) <= 2
    assert 1 <= len(backward) <= 2
    assert {(c.kind, c.nbytes) for c in forward + backward} == {("all_reduce", 6 * 4)}


def test_layer_norm_keeps_a_sharded_batch():
    mesh = dist.ProcessMesh([[0, 1, 2], [3, 4, 5]])
    x = values(64, 32, 1024)
    row = dist.shard_tensor(values(1024), mesh, [R, R])
    with mc.trace() as trace:
        y = F.layer_norm(dist.shard_tensor(x, mesh, [R, S0]), 1024, row, row)
    assert (y.placements, kinds(trace)) == ([R, S0], [])
    np.testing.assert_allclose(y.numpy(), layer_norm(x, row.numpy(), row.numpy()), atol=1e-5)


@pytest.mark.parametrize("shape", [(3, 50, 300, 70), (1, 1, 300, 530), (2, 9, 5, 1)])
def test_linear(shape):
    *lead, inner, out = shape
    arrays = values(*lead, inner), values(out, inner, seed=1) / 16, values(out, seed=2)
    check(F.linear, lambda x, w, b: x @ w.T + b, *arrays)


def test_linear_plans_as_a_product_and_then_an_add():
    x, weight, bias = values(2, 12, 3), values(4, 3, seed=1), values(4, seed=2)
    for layouts in itertools.product([R, P, S1, S2], [R, S0, S1], [R, S0]):
        seen = []
        for function in F.linear, lambda x, w, b: x @ w.T + b:
            inputs = [on_line(*pair, True) for pair in zip((x, weight, bias), layouts, strict=True)]
            with mc.trace() as trace:
                y = function(*inputs)
            seen.append((y.placements, kinds(trace)))
            np.testing.assert_allclose(y.numpy(), x @ weight.T + bias, atol=1e-5)
        assert seen[0] == seen[1], layouts
    with mc.trace() as trace:
        assert F.linear(on_line(x, S1), weight, bias).placements == [S1]
    assert kinds(trace) == []


def test_embedding():
    table, other, ids = values(12, 2), values(12, 2, seed=1), np.array([[0, 11, 3], [3, 7, 11]])
    with mc.trace() as trace:
        total = F.embedding(ids, on_line(table)) + F.embedding(ids, on_line(other))
    assert (total.placements, kinds(trace)) == ([P], [])
    np.testing.assert_allclose(total.numpy(), (table + other)[ids])
    weight = on_line(table, S0, True)
    F.embedding(ids, weight, padding_idx=-1).sum().backward()
    assert weight.grad.numpy()[:, 0].tolist() == [1, 0, 0, 2, 0, 0, 0, 1, 0, 0, 0, 0]
    with refused(IndexError, "embedding", "12"):
        F.embedding(np.array([12]), weight)


@pytest.mark.parametrize("placement", [R, S0, S1], ids=str)
@pytest.mark.parametrize(("rows", "count"), [(1, 900), (3001, 40), (3001, 9000), (5, 0)])
def test_embeddings_gradient_adds_rows_in_the_order_of_the_ids(rows, count, placement):
    ids = np.random.default_rng(0).zipf(1.1, count) % rows
    table, seed = (values(n, 67, seed=n).astype("float32") for n in (rows, count))
    want, weight = np.zeros_like(table), on_line(table, placement, True)
    np.add.at(want, ids, seed)
    result = F.embedding(ids, weight)
    np.testing.assert_array_equal(result.numpy(), table[ids])
    np.testing.assert_array_equal(mc.grad(result, weight, mc.asarray(seed))[0].numpy(), want)


def test_embedding_with_sharded_ids_and_vocabulary():
    mesh = dist.ProcessMesh([[0, 1, 2, 3], [4, 5, 6, 7]])
    ids, table = np.arange(4 * 1024).reshape(4, 1024) * 7 % 512, values(512, 768)
    placed = dist.shard_tensor(ids, mesh, [R, S0]), dist.shard_tensor(table, mesh, [S0, R])
    with mc.trace() as trace:
        rows = F.embedding(*placed)
    assert (rows.placements, kinds(trace)) == ([P, S0], [])
    np.testing.assert_array_equal(rows.numpy(), table[ids])


@pytest.mark.parametrize("layout", GRID_LAYOUTS, ids=str)
def test_dropout_gives_the_dense_mask(layout):
    x = dist.shard_tensor(np.ones((37, 1103), "float32"), GRID, layout, True)
    with mc.trace() as trace:
        y = F.dropout(x, 0.25, generator=mc.Generator(3))
    assert (y.placements, kinds(trace)) == (layout, [])
    mc.manual_seed(3)
    dense = F.dropout(mc.ones(x.shape, dtype=mc.float64), 0.25).numpy().astype("float32")
    np.testing.assert_array_equal(y.numpy(), dense)
    np.testing.assert_array_equal(mc.grad(y.sum(), x)[0].numpy(), dense)


def test_dropout_rates():
    x = mc.ones(100_000)
    mc.manual_seed(0)
    first, second = F.dropout(x, 0.2).numpy(), F.dropout(x, 0.2).numpy()
    assert np.unique(first).tolist() == [0, 1.25]
    assert (first == 0).mean() == pytest.approx(0.2, abs=0.005)
    assert (first + second == 0).mean() == pytest.approx(0.04, abs=0.003)
    assert not F.dropout(x, 1.0).numpy().any()
    assert F.dropout(x, 0.9, training=False).numpy().all()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("weight", [None, np.abs(values(7, seed=1))], ids=["plain", "weighted"])
@pytest.mark.parametrize("layout", [[R, R], [S0, S1], [S0, S0], [S1, S1], [P, S1]], ids=str)
def test_cross_entropy(layout, weight, smoothing, reduction):
    target = np.array([-100, -100, 6, -100, 0, 3, 3, 4, 5])
    options = {"weight": weight, "reduction": reduction, "label_smoothing": smoothing}
    check(
        lambda x: F.cross_entropy(x, target, **options),
        lambda x: np.asarray(cross_entropy(x, target, **options)),
        values(9, 7),
        place=lambda a: dist.shard_tensor(a, GRID, layout, True),
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("target_layout", [R, S0])
def test_sharded_classes_move_only_row_results(target_layout, reduction):
    ids, traffic = np.array([[0, 1, -100], [1, 1, 0]]), []
    for classes in 2, 5003:
        x, weight = values(2, 3, classes), np.abs(values(classes))
        options = {"reduction": reduction, "label_smoothing": 0.1}
        others = (
            dist.shard_tensor(ids, THREE, [target_layout]),
            dist.shard_tensor(weight, THREE, [S0]),
        )
        loss, forward, backward = both_ways(
            lambda t, others=others, options=options: F.cross_entropy(t, *others, **options),
            dist.shard_tensor(x, THREE, [S2], True),
        )
        want = cross_entropy(x.astype("float64"), ids, weight, **options)
        np.testing.assert_allclose(loss.numpy(), want, rtol=1e-5)
        assert len(forward) <= 3
        assert not backward
        traffic.append([(c.kind, c.nbytes) for c in forward])
    assert traffic[0] == traffic[1]


@pytest.mark.parametrize("layout", [R, S0, S1, P], ids=str)
def test_cross_entropy_at_the_edges(layout):
    x = np.array([[-np.inf, -np.inf, 1e4, 1e4], [-np.inf] * 4, [0, 0, 0, -np.inf]], "float32")
    logits = on_line(x, layout, True)
    loss = F.cross_entropy(logits, np.array([2, -100, 0]), reduction="sum")
    assert loss.item() == pytest.approx(np.log(6))
    want = [[0, 0, -0.5, 0.5], [0] * 4, [-2 / 3, 1 / 3, 1 / 3, 0]]
    for create_graph in False, True:
        (grad,) = mc.grad(loss, logits, retain_graph=True, create_graph=create_graph)
        np.testing.assert_allclose(grad.numpy(), want, atol=1e-6)
    assert F.cross_entropy(logits, np.array([0, -100, 0])).item() == np.inf
    nothing = F.cross_entropy(logits, np.array([1, 1, 1]), ignore_index=1)
    assert np.isnan(nothing.item())
    assert not mc.grad(nothing, logits)[0].numpy().any()
    for bad in 4, -1:
        with refused(IndexError, "cross_entropy", "target", str(bad)):
            F.cross_entropy(logits, np.array([0, 0, bad]))


@pytest.mark.parametrize("layout", [None, [S0, S1], [R, S1]])
@pytest.mark.parametrize("holder", ["nothing", "name", "view", "array", "graph", "formula"])
def test_the_gradient_overwrites_logits_only_if_nothing_holds_them(layout, holder):
    start = np.random.default_rng(0).normal(size=(64, 1024))
    target = np.arange(64)
    x = mc.asarray(start) if layout is None else dist.shard_tensor(start, GRID, layout)
    x.requires_grad = True
    logits = mc.exp(x) if holder == "formula" else x * 2
    want, slope = (np.exp(start),) * 2 if holder == "formula" else (start * 2, 2)
    held = {"name": lambda t: t, "view": lambda t: t.T, "array": lambda t: t.detach().numpy()}
    kept = held.get(holder, id)(logits)
    loss = F.cross_entropy(logits, target, reduction="sum")
    seen = []
    logits.register_hook(lambda _: seen.append(mc.memory_stats()["peak_bytes"]))
    del logits
    mc.sync()
    mc.reset_peak_memory()
    before = mc.memory_stats()["live_bytes"]
    loss.backward(retain_graph=holder == "graph")
    if holder == "graph":
        x.grad = None
        loss.backward()
    gradient = (np.exp(log_softmax(want)) - np.eye(64, 1024)) * slope
    np.testing.assert_allclose(x.grad.numpy(), gradient, atol=1e-12)
    if holder in held:
        np.testing.assert_array_equal(np.asarray(kept.T if holder == "view" else kept), want)
    if holder == "nothing":
        assert seen[0] - before < start.nbytes / 4


@pytest.mark.parametrize("classes", [3, 17, 1027])
def test_the_gradient_overwrites_float32_rows_of_any_width(classes):
    start, target = values(20, classes), np.arange(20) % classes
    x = mc.asarray(start, requires_grad=True)
    loss = F.cross_entropy(x * 2, target, reduction="sum")
    loss.backward()
    gradient = 2 * (np.exp(log_softmax(start * 2)) - np.eye(classes)[target])
    np.testing.assert_allclose(x.grad.numpy(), gradient, atol=2e-6)


def test_cross_entropy_with_probabilities():
    x, target = values(5, 7), np.exp(log_softmax(values(5, 7, seed=1)))
    check(F.cross_entropy, lambda x, q: np.asarray(-(q * log_softmax(x)).sum() / 5), x, target)
    _, forward, backward = both_ways(lambda t: F.cross_entropy(t, target), on_line(x, S1, True))
    assert (len(forward), len(backward)) == (2, 0)


@pytest.mark.parametrize(("queries", "keys"), [(130, 130), (1, 200), (400, 77), (50, 300)])
@pytest.mark.parametrize("kind", ["plain", "causal", "bool", "strided", "additive", "dropout"])
def test_attention(queries, keys, kind):
    arrays = values(2, queries, 24), values(2, keys, 24, seed=1), values(2, keys, 40, seed=2)
    allowed = values(queries, keys, seed=3) > 0
    allowed[queries // 2] = False
    options = {
        "causal": {"is_causal": True},
        "bool": {"attn_mask": allowed, "scale": 0.3},
        "strided": {"attn_mask": allowed[:, 1:2] | (queries == 1), "is_causal": True},
        "additive": {"attn_mask": np.where(allowed, values(queries, keys), -np.inf)},
    }.get(kind, {})
    p = 0.25 * (kind == "dropout")
    factors = F.dropout(mc.ones((2, queries, keys)), p, generator=mc.Generator(1)).numpy()
    check(
        lambda *qkv: F.scaled_dot_product_attention(
            *qkv, dropout_p=p, generator=mc.Generator(1), **options
        ),
        lambda *qkv: attention(*qkv, factors=factors, **options),
        *arrays,
    )


def test_attention_with_grouped_heads_a_learned_mask_and_one_tensor():
    q, kv, bias = values(4, 9, 8), values(2, 9, 8, seed=1), values(9, 9, seed=2)
    check(
        lambda q, kv, b: F.scaled_dot_product_attention(q, kv, kv, b, enable_gqa=True),
        lambda q, kv, b: attention(q, kv.repeat(2, 0), kv.repeat(2, 0), b),
        *(q, kv, bias),
    )
    check(lambda x: F.scaled_dot_product_attention(x, x, x), lambda x: attention(x, x, x), q)


def test_attention_stays_sharded_on_batch_and_heads():
    def attend(x):
        heads = mc.permute_dims(x.reshape((3, 60, 4, 8)), (0, 2, 1, 3))
        options = {"is_causal": True, "dropout_p": 0.1, "generator": mc.Generator(1)}
        y = F.scaled_dot_product_attention(heads, heads, heads, **options)
        return mc.permute_dims(y, (0, 2, 1, 3)).reshape(x.shape)

    x = values(3, 60, 32)
    y, forward, backward = both_ways(attend, dist.shard_tensor(x, GRID, [S0, S2], True))
    assert (y.placements, forward, backward) == ([S0, S2], [], [])
    np.testing.assert_array_equal(y.numpy(), attend(mc.asarray(x)).numpy())


def test_long_attention_never_holds_its_scores():
    length = 4096
    x = leaf(values(length, 16))
    mc.reset_peak_memory()
    before = mc.memory_stats()["live_bytes"]
    threads = mc.get_num_threads()
    mc.set_num_threads(2)
    try:
        F.scaled_dot_product_attention(x, x, x, is_causal=True).sum().backward()
    finally:
        mc.set_num_threads(threads)
    assert mc.memory_stats()["peak_bytes"] - before < length * length * 4 / 10


@pytest.mark.parametrize(("dtype", "rounding"), [(mc.float16, 2**-11), (mc.bfloat16, 2**-8)])
@pytest.mark.parametrize("layout", [R, S1], ids=str)
def test_16_bit_results_are_rounded_once(layout, dtype, rounding):
    x = on_line(mc.asarray(values(4, 3000) * 4 + 200).astype(dtype), layout)
    wide, ids = x.numpy().astype("float64"), np.arange(4)
    for got, want in [
        (F.softmax(x), np.exp(log_softmax(wide))),
        (F.log_softmax(x), log_softmax(wide)),
        (F.layer_norm(x, 3000), layer_norm(wide)),
        (F.rms_norm(x, 3000), rms_norm(wide)),
        (F.cross_entropy(x, ids), cross_entropy(wide, ids)),
        (F.mse_loss(x, x * 0), (wide * wide).mean()),
        (
            F.scaled_dot_product_attention(x.T, x.T, x.T, scale=1e-3),
            attention(wide.T[:3], wide.T, wide.T, scale=1e-3),
        ),
    ]:
        assert got.dtype == dtype
        result = got.numpy()[: len(want)] if got.ndim else got.numpy()
        np.testing.assert_allclose(result, want, rtol=rounding * 1.02, atol=2e-5)


X = mc.ones((2, 3))


@pytest.mark.parametrize(
    ("error", "op", "word", "args", "options"),
    [
        (ValueError, "layer_norm", "normalized_shape", (X, 2), {}),
        (ValueError, "layer_norm", "bias", (X, 3, None, X), {}),
        (ValueError, "rms_norm", "eps", (X, 3, None, -1.0), {}),
        (ValueError, "dropout", "p must", (X, 1.5), {}),
        (TypeError, "softmax", "dtype", (X,), {"dtype": mc.int32}),
        (IndexError, "embedding", "padding_idx", (np.array([0]), X, 2), {}),
        (ValueError, "cross_entropy", "last axis", (X, np.array([0, 1, 2])), {}),
        (ValueError, "cross_entropy", "weight", (X, np.array([0, 1]), X), {}),
        (ValueError, "cross_entropy", "label_smoothing", (X, X), {"label_smoothing": 2}),
        (ValueError, "scaled_dot_product_attention", "key", (X, X.T, X), {}),
        (ValueError, "scaled_dot_product_attention", "value", (X, X, X.T), {}),
        (ValueError, "scaled_dot_product_attention", "attn_mask", (X, X, X, X), {}),
        (TypeError, "scaled_dot_product_attention", "attn_mask", (X, X, X, np.array([1])), {}),
    ],
)
def test_refusals(error, op, word, args, options):
    with refused(error, op, word):
        getattr(F, op)(*args, **options)


@pytest.mark.parametrize("device", ["cpu", XLA])
def test_a_huge_unsigned_target_is_not_ignore_index(device):
    logits, target = mc.zeros((2, 3), device=device), np.array([1, 2**64 - 100], "uint64")
    for placed in logits, on_line(logits), on_line(logits, S1):
        with pytest.raises(IndexError, match=f"got {2**64 - 100}"):
            F.cross_entropy(placed, target).item()
    with pytest.raises(IndexError, match=f"got {2**64 - 100}"):
        F.embedding(target, logits).numpy()
    assert F.cross_entropy(logits, target % 3, ignore_index=0).item() == pytest.approx(np.log(3))
