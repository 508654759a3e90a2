"""Attention on a sharded sequence: its values, what it sends, and what a rank holds."""

import collections
import gc
from dataclasses import replace

import numpy as np
import pytest

import meshcast as mc
import plankit
from meshcast import dist
from meshcast.models import Llama
from meshcast.nn import functional as F
from mpikit import run_script
from pykit import XLA, programs, swept
from sequencekit import POSITIONS, Case, mesh_of, moves, random_case
from trainkit import build, dense_losses, gpt, train

MESHES = [(2,), (3,), (4,), (6,), (12,), (2, 2), (2, 3), (3, 2), (1, 2), (4, 2), (2, 2, 2)]
RING = Case((4,), queries=32, keys=32)
SWAP = replace(RING, heads=8, key_heads=4)
LANES = replace(RING, key_heads=2)
WAYS = {"ring": RING, "swap": SWAP, "lanes": LANES}
each_way = pytest.mark.parametrize("case", WAYS.values(), ids=WAYS)


def kinds_of(trace):
    return collections.Counter(each.kind for each in trace.collectives)


@pytest.mark.parametrize("first", range(0, 180, 60))
def test_any_case_gives_the_dense_result_and_gradients(first):
    for seed in range(first, first + 60):
        random_case(seed, MESHES).check()


@pytest.mark.parametrize("causal", [False, True])
def test_a_ring_with_many_blocks_in_a_shard_equals_numpy(causal):
    case = Case((2,), heads=2, queries=1601, keys=1601, width=20, causal=causal)
    q, k, v, _ = case.arrays()
    weights = np.exp(q @ k.mT / 20**0.5) * (np.tri(1601) if causal else 1)
    got = case.attend(*case.operands()[:4])
    assert got.placements == [POSITIONS]
    np.testing.assert_allclose(got.numpy(), weights / weights.sum(-1, keepdims=True) @ v, atol=1e-5)
    replace(case, dropout=0.2, mask="padding").check()


# A shard of one head is 8 positions of 4 floats.
HEAD = 8 * 4 * 4


def test_a_swap_is_four_all_to_alls_each_way_with_keys_at_their_own_count():
    trace = SWAP.check()
    wide, narrow = ("all_to_all", "x", 8 * HEAD), ("all_to_all", "x", 4 * HEAD)
    assert moves(trace)[:4] == [wide, narrow, narrow, wide]
    assert sorted(moves(trace)[4:]) == [narrow, narrow, wide, wide]
    # Each rank has whole heads, and so the same causal work.
    planned = [op.planned[0].placements for op in trace.ops if op.op.startswith("attend_heads")]
    assert planned == [[dist.Shard(1)]] * 2


def test_a_ring_passes_only_the_one_key_head():
    passed = ("send_recv", "x", 2 * HEAD)
    assert moves(replace(RING, causal=False).check()) == [passed] * (3 + 3 + 4)
    # To balance causal work, each rank first gives up to all of its positions for others.
    pairs, queries = ("all_to_all", "x", 2 * HEAD), ("all_to_all", "x", 4 * HEAD)
    forward, backward = [pairs, queries, *[passed] * 3, queries], [queries, *[passed] * 7]
    assert moves(RING.check()) == [*forward, *backward, queries, pairs]


def test_16_bit_keys_travel_in_16_bits_and_their_sums_in_32():
    sizes = [size for *_, size in moves(replace(RING, causal=False, dtype="bfloat16").check())]
    assert sizes == [HEAD] * 3 + [2 * HEAD, HEAD] * 3 + [2 * HEAD]


def test_too_few_key_heads_for_a_swap_shorten_the_ring():
    sent = moves(LANES.check())
    assert [each for each in sent if each[0] != "all_to_all"] == [("send_recv", "x", 4 * HEAD)] * 4
    assert len(sent) == 4 + 6


@pytest.mark.parametrize(
    ("case", "forward"),
    [
        (Case(heads=2, key_heads=2, causal=False), {"all_to_all": 4}),
        # The queries of large groups are more than the keys that go round.
        (Case(heads=16, key_heads=2, causal=False), {"send_recv": 1}),
        (Case(heads=16, key_heads=2), {"all_to_all": 4}),
        (Case(batch=2), {"all_to_all": 4}),
        (Case(heads=3, key_heads=3), {"all_to_all": 3, "send_recv": 1}),
        (Case(heads=2, key_heads=2, causal=False, mask="sharded"), {"send_recv": 1}),
        (Case((2, 2), "sh", heads=8, key_heads=4), {"all_to_all": 4}),
        (Case((2, 2), "hs", heads=8, key_heads=4), {"all_to_all": 4}),
        (Case((2, 2), "sh", causal=False, mask="bias"), {"send_recv": 1}),
        (Case((2, 2), "bs", batch=3, mask="square"), {"all_to_all": 3, "send_recv": 1}),
        (Case((2, 2), "ss", key_heads=4), {"all_to_all": 8}),
        (Case((2, 2), "ss", causal=False), {"send_recv": 3}),
        (Case((40,), queries=80, keys=80), {"all_gather": 2}),
    ],
)
def test_the_way_that_sends_least_is_chosen(case, forward):
    operands = case.operands()
    with mc.trace() as trace:
        result = case.attend(*operands[:4])
    assert (kinds_of(trace), result.placements) == (forward, operands[0].placements)
    assert "all_gather" not in kinds_of(case.check()) or "all_gather" in forward


def peak_on_a_rank(case):
    """Counts the operands too."""
    ranks = range(case.mesh[0])
    gc.collect()
    before = [mc.memory_stats(rank=rank)["live_bytes"] for rank in ranks]
    operands = case.operands()
    mc.reset_peak_memory()
    case.both_ways(*operands)
    return max(mc.memory_stats(rank=rank)["peak_bytes"] - before[rank] for rank in ranks)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("heads", "key_heads"), [(8, 1), (1, 1), (16, 16)])
def test_peak_memory_falls_in_proportion_to_the_ranks(heads, key_heads, causal):
    sizes = {"queries": 512, "keys": 512, "width": 32, "value_width": 32}
    case = Case(heads=heads, key_heads=key_heads, causal=causal, **sizes)
    totals = [ranks * peak_on_a_rank(replace(case, mesh=(ranks,))) for ranks in (2, 4, 8, 16)]
    assert totals == pytest.approx([totals[0]] * 4, rel=0.02)


@each_way
def test_second_derivatives(case):
    case = replace(case, queries=13, keys=13, dropout=0.2, dtype="float64")
    for mask in "padding", "sharded":
        found = []
        for sharded in False, True:
            *leaves, given, grad = replace(case, mask=mask).operands(sharded)
            first = mc.grad(case.attend(*leaves, given), leaves, grad, create_graph=True)
            found.append(mc.grad(sum((each * each).sum() for each in first), leaves))
        for got, want in zip(*found, strict=True):
            np.testing.assert_allclose(got.numpy(), want.numpy(), atol=1e-10)


def test_a_graph_that_is_kept_gives_the_same_gradients_again():
    *leaves, mask, grad = RING.operands()
    result = RING.attend(*leaves, mask)
    once, twice = (mc.grad(result, leaves, grad, retain_graph=True) for _ in "12")
    assert [each.tolist() for each in once] == [each.tolist() for each in twice]


@pytest.mark.parametrize("device", ["cpu", XLA])
def test_what_is_not_finite_spreads_as_in_the_dense_run(device):
    case = Case(heads=1)
    for operand in range(4):
        for position, special in (1, np.nan), (6, np.inf), (15, np.nan):
            arrays = case.arrays()
            arrays[operand][0, 0, position, 1] = special
            case.check(device, arrays)


def test_a_row_that_a_large_bias_hides_stays_uniform():
    case, bias = replace(RING, causal=False), np.zeros((32, 32), np.float32)
    bias[3], bias[4], bias[5, :20] = np.finfo(np.float32).min, -np.inf, -np.inf
    dense, sharded = (
        case.both_ways(*operands[:3], bias, operands[4])
        for operands in (case.operands(False), case.operands())
    )
    for got, want in zip(sharded, dense, strict=True):
        np.testing.assert_allclose(got.numpy(), want.numpy(), atol=1e-5, equal_nan=False)


def test_operands_of_other_shapes_and_dtypes_broadcast():
    rng = np.random.default_rng(0)
    for shapes in [(9, 4)] * 3, [(2, 3, 9, 4), (7, 4), (3, 7, 2)], [(9, 4), (2, 7, 4), (1, 7, 2)]:
        dtypes, found = (mc.float32, mc.float64, mc.float16), []
        dense = [mc.asarray(rng.standard_normal(s), t) for s, t in zip(shapes, dtypes, strict=True)]
        cut = [dist.shard_tensor(x, mesh_of(4), [dist.Shard(x.ndim - 2)]) for x in dense]
        for leaves in dense, cut:
            leaves = [x.requires_grad_() for x in leaves]
            result = F.scaled_dot_product_attention(*leaves, mc.asarray(0.5), is_causal=True)
            found.append([result, *mc.grad(result.sin().sum(), leaves)])
        for got, want in zip(*found, strict=True):
            np.testing.assert_allclose(got.numpy(), want.numpy(), rtol=1e-3, atol=1e-6)


@each_way
def test_meta_and_an_estimate_have_the_real_runs_collectives_and_memory(case):
    case = replace(case, queries=512, keys=512, width=32, value_width=32, mask="padding")
    real, operands = case.check(), case.operands(device="meta")
    with mc.trace() as trace:
        case.both_ways(*operands)
    found = dist.estimate(case.both_ways, *operands, cluster=plankit.H100)
    assert moves(trace) == moves(found) == moves(real)
    assert found.peak_bytes == pytest.approx(peak_on_a_rank(case), rel=0.05)


@pytest.mark.parametrize("key_heads", [1, 8])
def test_an_estimate_shares_the_causal_work_out_evenly(key_heads):
    def estimated(ranks):
        shapes = [(1, heads, 2**17, 128) for heads in (32, key_heads, key_heads, 32)]
        blanks = [mc.zeros(shape, dtype=mc.bfloat16, device="meta") for shape in shapes]
        *leaves, grad = map(Case((ranks,)).place, blanks)
        leaves = [x.requires_grad_() for x in leaves]
        return dist.estimate(RING.both_ways, *leaves, None, grad, cluster=plankit.H100)

    alone, shared = estimated(1), estimated(8)
    assert shared.flops == pytest.approx(2 * 32 * 2**33 * 128 * 7, rel=0.001)
    assert alone.seconds / 8 < shared.seconds < alone.seconds / 8 * 1.1


@pytest.mark.parametrize(
    "case",
    [
        Case((3,), queries=7, keys=7, dropout=0.3, mask="sharded"),
        Case((2, 2), "hs", causal=False, mask="bias", dtype="float16"),
        Case((4,), key_heads=2, queries=3, keys=3, mask="padding", dropout=0.3, dtype="bfloat16"),
        SWAP,
    ],
)
def test_xla_gives_the_cpus_values_and_collectives(case):
    assert moves(case.check(XLA)) == moves(case.check())


def test_xla_does_not_compile_each_round_of_a_ring():
    before = programs()
    Case((8,), queries=48, keys=48, dropout=0.1, causal=False).check(XLA)
    assert programs() - before <= 16


JOB = """
    from dataclasses import replace
    from sequencekit import Case, moves, random_case
    ring = Case((4,), queries=15, keys=15, dropout=0.2 * ({seeds} > 0))
    for case in ring, replace(ring, key_heads=2), replace(ring, key_heads=4):
        say(len(moves(case.check({device!r}))))
    for seed in range({seeds}):
        random_case(seed, [(4,), (3,), (2, 2)]).check()
"""


@pytest.mark.parametrize(
    ("processes", "ranks", "device", "units", "seeds"),
    [
        (4, 1, "cpu", 1, 12),
        (2, 2, "cpu", 1, 40),
        swept(0, 1, "xla_cpu", 4, 0),
        (2, 2, "xla_cpu", 1, 0),
    ],
)
def test_jobs_and_several_devices(tmp_path, processes, ranks, device, units, seeds):
    source = JOB.format(device=device, seeds=seeds)
    run = run_script(tmp_path, source, processes, ranks, MESHCAST_DEVICE_COUNT=str(units))
    assert run.succeeded() == sorted(["16", "10", "8"] * max(processes, 1))


def by_tokens(x, mesh, dim="x"):
    return dist.shard_tensor(x, mesh, {dim: dist.Shard(1)})


@pytest.mark.parametrize(("shape", "compiled"), [((2, 1), False), ((3, 2), False), ((3, 1), True)])
def test_the_gpt_example_has_the_dense_losses(shape, compiled):
    model, optimizer, batches = build(shape, gpt.TENSOR_PLAN, stage=1)
    batches = [[by_tokens(x.numpy(), x.process_mesh, "dp") for x in each] for each in batches[:6]]
    step = mc.compile(gpt.take_step, train=True, strict=True) if compiled else gpt.take_step
    with mc.trace() as trace:
        losses = train(model, optimizer, batches, step)
    np.testing.assert_allclose(losses, dense_losses()[:6], rtol=1e-4)
    # What is gathered is the gradient of the table of positions, and the updated weights.
    gathers = {each.op for each in trace.collectives if each.kind == "all_gather"}
    assert gathers == {"embedding_backward", "AdamW.step"}


def llama(key_heads, **more):
    mc.manual_seed(0)
    return Llama(plankit.llama_config(32, 40, 2, 4, key_heads, 37) | more)


IDS = np.random.default_rng(0).integers(0, 37, (3, 23))
REAL = (np.arange(23) >= [[0], [4], [22]]).astype(np.int64)


@pytest.mark.parametrize("how", ["eager", "recomputed", "compiled"])
@pytest.mark.parametrize("key_heads", [1, 2, 4])
def test_llama_trains_on_sharded_tokens_and_gathers_nothing(key_heads, how):
    model, mesh = llama(key_heads, attention_dropout=0.1), mesh_of(4)

    def step(ids):
        model.zero_grad()
        logits = mc.recompute(model, ids) if how == "recomputed" else model(ids)
        loss = F.cross_entropy(logits[:, :-1], ids[:, 1:])
        loss.backward()
        return loss

    def outcome(run, ids):
        mc.manual_seed(1)
        return [run(ids).numpy(), *(p.grad.numpy() for p in model.parameters())]

    want, ids = outcome(step, mc.asarray(IDS)), by_tokens(IDS, mesh)
    run = mc.compile(step, train=True, strict=True) if how == "compiled" else step
    for _ in "capture", "replay":
        with mc.trace() as trace:
            got = outcome(run, ids)
        for ours, dense in zip(got, want, strict=True):
            np.testing.assert_allclose(ours, dense, atol=1e-6)
        assert "all_gather" not in kinds_of(trace)


@pytest.mark.parametrize("more", [{}, {"model_type": "mistral", "sliding_window": 5}], ids=str)
def test_llama_infers_with_padding_beside_tensor_parallelism(more):
    model, mesh = llama(2, **more).eval(), mesh_of(2, 2)
    with mc.no_grad():
        want, compiled = model(IDS, REAL).numpy(), mc.compile(model)
        dist.parallelize(model, mesh, model.tensor_parallel_plan(), "y")
        for run in model, compiled, compiled:
            with mc.trace() as trace:
                logits = run(by_tokens(IDS, mesh), by_tokens(REAL, mesh))
            assert logits.placements == [dist.Shard(1), dist.Shard(2)]
            np.testing.assert_allclose(logits.numpy(), want, atol=1e-5)
            # Only the mask's flags are gathered, and a window's square is not.
            gathered = [size for kind, _, size in moves(trace) if kind == "all_gather"]
            assert sum(gathered) <= 2 * REAL.size
    assert "the sequence is sharded" in compiled.explain()


def test_a_plan_for_one_long_row_shards_the_sequence():
    with mc.default_device("meta"):
        model = Llama(plankit.llama_config(256, 512, 2, 4, 1, 1000))
        batch = [mc.zeros((1, 65536), dtype=mc.int64) for _ in "xy"]
    plan = dist.auto_plan(model, plankit.loss_of(model), *batch, cluster=plankit.H100)
    step, batch = plankit.by_plan(model, batch, plan)
    with mc.trace() as trace:
        step(*batch)
    assert moves(trace) == moves(plan.estimate)
    assert kinds_of(trace)["send_recv"] == 2 * (7 + 7 + 8)
