"""Generation gives what a loop over whole sequences does, and loading what building does."""

import copy
import os
import pty
import subprocess
import sys

import numpy as np
import pytest

import meshcast as mc
import modelkit as kit
from meshcast import dist, nn
from meshcast.models import GPT2, Bert, Llama
from mpikit import run_script
from pykit import refused

CONFIG = {"vocab_size": 37, "hidden_size": 48, "intermediate_size": 70, "num_hidden_layers": 2}
CONFIG |= {"num_attention_heads": 6, "num_key_value_heads": 2, "initializer_range": 0.3}
SLIDING = CONFIG | {"model_type": "mistral", "sliding_window": 4}
GRID = dist.ProcessMesh([[0, 1], [2, 3]], ["dp", "tp"])


@pytest.fixture(params=[CONFIG, SLIDING], ids=["llama", "sliding"])
def model(request):
    mc.manual_seed(0)
    return Llama(request.param).eval()


def plainly(model, row, count, penalty=1.0):
    row = list(row)
    for _ in range(count):
        logits, seen = np.array(model([row])[0, -1]), np.unique(row)
        logits[seen] = np.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
        row.append(int(logits.argmax()))
    return row


@pytest.mark.parametrize("mesh", [None, GRID])
def test_a_padded_row_gets_what_it_would_alone(model, mesh):
    ids, starts = kit.token_ids(0, 3), [0, 3, 6]
    mask = np.arange(7) >= np.array(starts)[:, None]
    want = [
        plainly(model, row[start:], 9, 1.5)[-9:] for row, start in zip(ids, starts, strict=True)
    ]
    if mesh:
        dist.parallelize(model, mesh, model.tensor_parallel_plan())
        ids, mask = (dist.shard_tensor(x, mesh, {"dp": dist.Shard(0)}) for x in (ids, mask))
    for use_compile in False, True, True:
        options = {"attention_mask": mask, "repetition_penalty": 1.5, "compile": use_compile}
        assert model.generate(ids, 9, **options)[:, 7:].tolist() == want
        steps = [tokens.tolist() for tokens in model.stream(ids, 9, **options)]
        assert np.transpose(steps).tolist() == want


def test_a_compiled_model_makes_two_all_reduces_a_layer_and_one_for_the_table(model):
    dist.parallelize(model, dist.ProcessMesh([0, 1], ["tp"]), model.tensor_parallel_plan())
    compiled, ids = mc.compile(model), kit.token_ids(0)
    compiled(ids)
    with mc.no_grad(), mc.trace() as trace:
        got = compiled(ids)
    assert [each.kind for each in trace.collectives] == ["all_reduce"] * 5
    np.testing.assert_allclose(got.numpy(), model(ids).numpy(), atol=1e-4)


def test_a_long_prompt_goes_in_parts(model):
    ids = kit.token_ids(0, 1, 1100)
    assert model.generate(ids, 2).tolist() == [plainly(model, ids[0], 2)]


def test_a_stream_is_lazy_and_leaves_gradients_on(model):
    steps = model.stream([[1, 2]], 10**12, eos_token_id=np.array([50, 51]))
    assert [next(steps).item() for _ in range(3)] == plainly(model, [1, 2], 3)[2:]
    assert model([[1]]).requires_grad


def test_caches_are_reused_as_far_as_the_tokens_agree(model):
    fed, caches = [], model.new_caches()
    model.model.embed_tokens.register_forward_pre_hook(lambda _, args: fed.append(args[0].shape[1]))

    def first_fed(prompt, caches):
        want = plainly(model, prompt, 3)
        fed.clear()
        assert model.generate([prompt], 3, caches=caches, compile=False).tolist() == [want]
        return fed[0], want

    _, reply = first_fed([5, 6, 7, 8, 9], caches)
    assert first_fed([*reply, 1, 2], twin := copy.deepcopy(caches))[0] == 3
    assert first_fed(reply[:7], caches)[0] == 1
    # A window has let go of the first tokens by now.
    assert first_fed([5, 6, 0, 0, 0], twin)[0] == (5 if model.layers[0].self_attn.window else 3)
    steps = model.stream([[3, 4]], 9, caches=caches)
    begun = [3, 4, next(steps).item(), next(steps).item()]
    steps.close()
    assert first_fed([*begun, 1], caches)[0] == 2
    model([[1, 2, 3]], caches=(filled := model.new_caches()))
    assert first_fed([5, 6, 7, 8], filled)[0] == 4
    both = model.generate([[1, 2, 3], [1, 2, 4]], 2, caches=filled).tolist()
    assert both == [plainly(model, [1, 2, last], 2) for last in (3, 4)]


def train_once(model, step=lambda f: f):
    optimizer = mc.optim.SGD(model.parameters(), 0.5)

    @step
    def learn():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model([[1, 2]]), mc.asarray([[2, 3]])).backward()
        optimizer.step()

    return learn


def test_caches_are_not_trusted_once_anything_else_has_changed_them_or_the_weights(model):
    caches, learn = model.new_caches(), train_once(model)
    compiled = train_once(model, lambda f: mc.compile(f, train=True, strict=True))
    for change in [
        lambda: model([[30]], caches=caches),
        lambda: ([cache.truncate(0) for cache in caches], model([[9, 8, 7, 6]], caches=caches)),
        learn,
        *[compiled] * 3,
        lambda: model.load_state_dict(Llama(model.config).state_dict()),
        lambda: Llama(model.config).generate([[5, 6, 7]], 1, caches=caches),
        lambda: model.to(mc.float64),
    ]:
        prompt = [*model.generate([[5, 6]], 1, caches=caches).tolist()[0], 3]
        change()
        assert model.generate([prompt], 5, caches=caches).tolist() == [plainly(model, prompt, 5)]


def test_a_stream_stops_if_its_caches_are_used_meanwhile(model):
    steps = model.stream([[5, 6, 7]], 9, caches=(caches := model.new_caches()))
    next(steps)
    model.generate([[1, 2]], 2, caches=caches)
    with refused(ValueError, "stream", "another call"):
        next(steps)


def test_padding_anywhere_leaves_the_real_tokens_as_they_would_be_alone():
    model, ids, mask = Llama(CONFIG).eval(), [[5, 6, 7, 8, 9]], [[1, 0, 0, 1, 1]]
    want = np.array(model([[5, 8, 9]]))
    for caches in None, model.new_caches():
        np.testing.assert_allclose(
            np.array(model(ids, mask, caches))[:, [0, 3, 4]], want, atol=1e-4
        )


def test_nothing_is_drawn_from_nan(model):
    nn.init.constant_(model.model.norm.weight, float("nan"))
    with refused(ValueError, "generate", "NaN"):
        model.generate([[5, 6]], 3, temperature=1.0)
    with refused(ValueError, "generate", "pad_token_id"):
        model.generate([[5, 6]], 3, pad_token_id=-100)


def test_the_saved_config_is_the_one_that_the_model_was_built_from(tmp_path):
    model = Llama(CONFIG | {"rope_scaling": (scaling := {"rope_type": "linear", "factor": 2.0})})
    scaling["factor"] = model.config["rms_norm_eps"] = 8.0
    model.save_pretrained(tmp_path)
    assert Llama.from_pretrained(tmp_path)([[1, 2, 3]]).tolist() == model([[1, 2, 3]]).tolist()


def test_a_model_that_was_pickled_with_only_its_config_can_be_saved(tmp_path):
    model = GPT2(kit.GPT2).eval()
    del vars(model)["_config_text"]
    model.save_pretrained(tmp_path)
    assert GPT2.from_pretrained(tmp_path)([[1, 2, 3]]).tolist() == model([[1, 2, 3]]).tolist()


def test_a_deleted_layer_leaves_the_rest_numbered(model):
    last = model.layers[1]
    del model.layers[0]
    assert list(model.layers.named_children()) == [("0", last)]
    assert model.generate([[5, 6]], 3).tolist() == [plainly(model, [5, 6], 3)]


def test_bad_arguments_are_refused(model):
    ids = kit.token_ids(0)
    with refused(ValueError, "generate", "row 1", "on the left"):
        model.generate(ids, 1, attention_mask=np.arange(7) < [[7], [6]])
    with refused(ValueError, "generate", "attention_mask", "(2, 7)"):
        model.stream(ids, 1, attention_mask=[[1]])
    with refused(ValueError, "generate", "repetition_penalty", "0"):
        model.generate(ids, 1, repetition_penalty=0)
    with refused(TypeError, "generate", "eos_token_id"):
        model.generate(ids, 1, eos_token_id="</s>")
    with refused(ValueError, "Llama", "attention_mask", "(2, 7)"):
        model(ids, ids[:1])
    with refused(mc.CheckpointError, "Llama", "rope_type", "dynamic"):
        Llama(CONFIG | {"rope_scaling": {"rope_type": "dynamic", "factor": 2}})


@pytest.mark.parametrize("mesh", [None, GRID, dist.ProcessMesh(list(range(5)))])
@pytest.mark.parametrize(
    ("dtype", "kind"), [(mc.float16, None), (None, "int4"), (mc.bfloat16, "int8")]
)
@pytest.mark.parametrize(
    ("family", "config"), [(Llama, CONFIG), (GPT2, kit.GPT2 | {"n_embd": 75}), (Bert, kit.BERT)]
)
def test_loading_is_casting_placing_and_quantising(family, config, dtype, kind, mesh, tmp_path):
    want = family(config)
    want.save_pretrained(tmp_path)
    got = family.from_pretrained(tmp_path, dtype=dtype, mesh=mesh, quantize=kind)
    want.to(dtype or mc.float32)
    if mesh:
        dist.parallelize(want, mesh, want.tensor_parallel_plan(), mesh.ndim - 1)
    states = got.state_dict(), (nn.quantize(want, kind) if kind else want).state_dict()
    assert list(states[0]) == list(states[1])
    for a, b in zip(*(state.values() for state in states), strict=True):
        assert (a.dtype, a.placements, a.requires_grad) == (b.dtype, b.placements, b.requires_grad)
        assert (a == b).all()


def test_a_process_reads_only_its_shards(tmp_path):
    Llama(CONFIG | {"hidden_size": 384, "intermediate_size": 1024}).save_pretrained(tmp_path / "m")
    source = """
        def read():
            return int(open("/proc/self/io").read().split()[1])
        from meshcast.models import Llama
        before = read()
        Llama.from_pretrained("m", mesh=ProcessMesh([0, 1]))
        say((read() - before) / os.path.getsize("m/model.safetensors"))
    """
    shares = [float(line) for line in run_script(tmp_path, source, 2).succeeded()]
    assert shares == pytest.approx([0.5, 0.5], abs=0.02)


def test_a_terminal_gets_a_progress_bar(tmp_path):
    Llama(CONFIG).save_pretrained(tmp_path / "tiny")
    command = [
        sys.executable,
        "-c",
        "import meshcast; meshcast.models.Llama.from_pretrained('tiny')",
    ]
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}}
    assert subprocess.run(command, capture_output=True, check=True, **options).stderr == b""
    screen, terminal = pty.openpty()
    subprocess.run(command, stderr=terminal, check=True, **options)
    os.close(terminal)
    shown = b""
    while b"100%" not in shown:
        shown += os.read(screen, 4096)
    os.close(screen)
    assert shown.startswith(b"\rLoading tiny [")


def test_bad_options_for_loading_and_saving_are_refused(model, tmp_path):
    model.save_pretrained(tmp_path)
    with refused(TypeError, "from_pretrained", "dtype", "floating-point"):
        Llama.from_pretrained(tmp_path, dtype=mc.int8)
    with refused(ValueError, "from_pretrained", "quantize", "q4"):
        Llama.from_pretrained(tmp_path, quantize="q4")
    with refused(ValueError, "from_pretrained", '"tp"'):
        Llama.from_pretrained(tmp_path, mesh=dist.ProcessMesh([[0, 1]], ["a", "b"]))
    model.layers[0].adapter = nn.Linear(2, 2)
    with refused(mc.CheckpointError, "save_pretrained", "adapter.weight"):
        model.save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("{", '{"tie_word_embeddings": true,', 1))
    with refused(mc.CheckpointError, "from_pretrained", "lm_head.weight differs"):
        Llama.from_pretrained(tmp_path)
