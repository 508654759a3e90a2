"""Small random BERT and GPT-2 models give what NumPy does, on any mesh, compiled and not."""

import copy
import pickle

import numpy as np
import pytest

import meshcast as mc
import modelkit as kit
from meshcast import dist, nn
from meshcast.models import GPT2, Bert
from modelkit import POSITIONS, VOCABULARY, assert_close, token_ids
from mpikit import run_script
from pykit import refused

FUSED = "fused_multi_transformer"
BERT_WEIGHTS, GPT2_WEIGHTS = kit.bert_weights(), kit.gpt2_weights()
MESHES = [None, *(dist.ProcessMesh(list(range(n)), ["tp"]) for n in (2, 3, 5))]
MESHES.append(dist.ProcessMesh([[0, 1], [2, 3]], ["dp", "tp"]))


@pytest.fixture
def bert(tmp_path):
    return Bert.from_pretrained(kit.write_folder(tmp_path / "bert", kit.BERT, BERT_WEIGHTS))


@pytest.fixture
def gpt2(tmp_path):
    return GPT2.from_pretrained(kit.write_folder(tmp_path / "gpt2", kit.GPT2, GPT2_WEIGHTS))


def spread(model, mesh):
    return model if mesh is None else dist.parallelize(model, mesh, model.tensor_parallel_plan())


def batch_on(mesh, array):
    if mesh is None or "dp" not in mesh.dim_names:
        return array
    return dist.shard_tensor(array, mesh, {"dp": dist.Shard(0)})


@pytest.mark.parametrize("mesh", MESHES)
def test_bert(bert, mesh):
    compiled = mc.compile(spread(bert, mesh))
    for seed in range(2):
        ids, types = token_ids(seed), token_ids(seed + 5) % 2
        mask = (np.arange(7) < [[7], [3 + seed]]).astype(np.int64)
        for model in bert, compiled:
            assert_close(model(batch_on(mesh, ids)), kit.bert(BERT_WEIGHTS, ids))
            with mc.trace() as t:
                got = model(batch_on(mesh, ids), attention_mask=mask, token_type_ids=types)
            assert_close(got, kit.bert(BERT_WEIGHTS, ids, mask, types))
    assert compiled.op_counts()[FUSED] == 1
    inside = [c.kind for c in t.collectives if c.op == FUSED]
    assert inside == ["all_reduce"] * (2 * kit.LAYERS if mesh else 0)


@pytest.mark.parametrize("mesh", MESHES)
def test_gpt2(gpt2, mesh):
    compiled = mc.compile(spread(gpt2, mesh))
    for seed in range(2):
        ids = token_ids(seed)
        for model in gpt2, compiled:
            assert_close(model(batch_on(mesh, ids)), kit.gpt2(GPT2_WEIGHTS, ids))
        want = kit.greedy(GPT2_WEIGHTS, ids, POSITIONS - 7)
        assert len(np.unique(want[0, 7:])) > 5
        for use_compile in False, True:
            got = gpt2.generate(batch_on(mesh, ids), POSITIONS - 7, compile=use_compile)
            np.testing.assert_array_equal(got, want)
    assert compiled.op_counts()[FUSED] == 1
    assert gpt2.head.weight is gpt2.tokens.weight


def test_a_job_agrees(bert, gpt2, tmp_path):
    source = """
        import modelkit as kit
        mesh, ids = ProcessMesh(list(range(count)), ["tp"]), kit.token_ids(0)
        bert, gpt2 = mc.models.Bert.from_pretrained("bert"), mc.models.GPT2.from_pretrained("gpt2")
        for model in bert, gpt2:
            dist.parallelize(model, mesh, model.tensor_parallel_plan())
        for model in [bert, *[mc.compile(bert)] * 2]:
            kit.assert_close(model(ids).numpy(), kit.bert(kit.bert_weights(), ids))
        for use_compile in False, True:
            say(gpt2.generate(ids, 6, compile=use_compile).tolist())
        say(gpt2.generate(ids, 6, temperature=2, top_p=0.9, generator=mc.Generator(1)).tolist())
    """
    drawn = gpt2.generate(token_ids(0), 6, temperature=2, top_p=0.9, generator=mc.Generator(1))
    want = [kit.greedy(GPT2_WEIGHTS, token_ids(0), 6)] * 2 + [drawn]
    lines = run_script(tmp_path, source).succeeded()
    assert lines == sorted(str(tokens.tolist()) for tokens in want * 2)


def test_decoding_captures_once_and_follows_the_weights(gpt2):
    calls, ids = [], token_ids(0)
    gpt2.norm.register_forward_hook(lambda *_: calls.append(1))
    gpt2.generate(ids, 9)
    changed = GPT2_WEIGHTS | {"h.0.mlp.c_fc.weight": -GPT2_WEIGHTS["h.0.mlp.c_fc.weight"]}
    gpt2.load_state_dict(GPT2(kit.GPT2, changed).state_dict())
    np.testing.assert_array_equal(gpt2.generate(ids.tolist(), 9), kit.greedy(changed, ids, 9))
    assert len(calls) == 2


def test_a_copy_generates_with_its_own_weights(gpt2):
    ids = token_ids(0)
    want = gpt2.generate(ids, 4)
    copies = copy.deepcopy(gpt2), pickle.loads(pickle.dumps(gpt2))
    nn.init.zeros_(gpt2.positions.weight)
    for other in copies:
        np.testing.assert_array_equal(other.generate(ids, 4), want)


def test_caches_continue_a_sequence(gpt2):
    ids, caches = token_ids(0), [nn.KVCache() for _ in gpt2.layers]
    parts = [gpt2(part, caches) for part in np.split(ids, [4, 5], axis=1)]
    assert_close(mc.concat(parts, axis=1), kit.gpt2(GPT2_WEIGHTS, ids))


@pytest.mark.parametrize(
    ("top_k", "top_p"), [(None, None), (3, None), (None, 0.6), (8, 0.7), (1, None), (99, 1.0)]
)
def test_sampling_draws_from_the_right_distribution(gpt2, top_k, top_p):
    ids, draws = token_ids(0, 1, 2), 4000
    shares = kit.softmax(kit.gpt2(GPT2_WEIGHTS, ids)[0, -1] / 0.7)
    order = np.argsort(-shares)[:top_k]
    order = order[: 1 + np.searchsorted(shares[order].cumsum(), (top_p or 1) * shares[order].sum())]
    want = np.zeros(VOCABULARY)
    want[order] = shares[order] / shares[order].sum()
    options = {"temperature": 0.7, "top_k": top_k, "top_p": top_p, "generator": mc.Generator(0)}
    drawn = gpt2.generate(ids.repeat(draws, 0), 1, **options).numpy()[:, -1]
    got = np.bincount(drawn, minlength=VOCABULARY) / draws
    assert (np.abs(got - want) <= 4.5 * np.sqrt(want / draws)).all()


def test_generation_stops_when_every_row_has_ended(gpt2):
    ids = token_ids(0)
    full = kit.greedy(GPT2_WEIGHTS, ids, 12)
    end = int(full[0, 9])
    ended = np.maximum.accumulate(full[:, 7:] == end, axis=1)
    want = np.hstack([ids, np.where(ended, end, full[:, 7:])])
    got = gpt2.generate(ids, 12, eos_token_id=end)
    np.testing.assert_array_equal(got, want[:, : 8 + (~ended.all(0)).sum()])
    alone = gpt2.generate(ids[:1], 12, eos_token_id=end)
    np.testing.assert_array_equal(alone, want[:1, : 8 + ended[0].argmax()])
    np.testing.assert_array_equal(gpt2.generate(ids, 0), ids)


@pytest.mark.parametrize(("kind", "config"), [(Bert, kit.BERT), (GPT2, kit.GPT2)])
def test_a_new_model_trains_with_dropout(kind, config):
    mc.manual_seed(0)
    model, ids = kind(config), token_ids(0)
    assert not np.array_equal(model(ids), model(ids))
    mc.sin(model(ids)).sum().backward()
    assert all(p.grad.shape == p.shape for p in model.parameters())
    np.testing.assert_array_equal(model.eval()(ids), model(ids))


def test_a_sequence_past_the_positions_is_refused(bert, gpt2):
    long, words = token_ids(0, 1, POSITIONS + 1), ("25 tokens", "only 24 positions")
    for name, model in ("Bert", bert), ("GPT2", gpt2), ("GPT2", mc.compile(gpt2)):
        with refused(IndexError, name, *words):
            model(long)
    with refused(IndexError, "generate", *words):
        gpt2.generate(long[:, :20], 5)
    step, caches = mc.compile(gpt2), [nn.KVCache() for _ in gpt2.layers]
    for _ in range(POSITIONS):
        step(long[:, :1], caches)
    with refused(IndexError, "cache_positions", *words):
        step(long[:, :1], caches)


def test_bad_arguments_are_refused(bert, gpt2):
    ids = token_ids(0)
    with refused(ValueError, "Bert", "input_ids", "(batch, tokens)", "(7,)"):
        bert(ids[0])
    with refused(TypeError, "GPT2", "input_ids", "float64"):
        gpt2(ids / 2)
    with refused(ValueError, "Bert", "attention_mask", "(2, 7)", "(1, 7)"):
        bert(ids, ids[:1])
    with refused(IndexError, "embedding", "37"):
        gpt2.generate([[VOCABULARY]], 1)
    with refused(ValueError, "GPT2", "caches", "2 layers"):
        gpt2(ids, [nn.KVCache()] * 2)
    with refused(TypeError, "GPT2", "caches"):
        gpt2(ids, ids)
    with refused(ValueError, "generate", "max_new_tokens", "-1"):
        gpt2.generate(ids, -1)
    for name, value in ("temperature", -1), ("top_k", 0), ("top_p", 1.5):
        with refused(ValueError, "generate", name, str(value)):
            gpt2.generate(ids, 1, **{"temperature": 1, name: value})
    with refused(ValueError, "generate", "need a temperature"):
        gpt2.generate(ids, 1, top_k=3)
