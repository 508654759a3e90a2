"""Models from transformers, unchanged, against plain PyTorch."""

import pytest
import torch

import meshcast as mc
import meshcast.torch as mct
from mpikit import run_script
from with_torch import tiny
from with_torch.tiny import MESHES, MODELS, assert_close, on, pair, train_step, without_fallbacks

pytestmark = pytest.mark.filterwarnings("ignore")
GENERATIVE = ["llama", "qwen3", "mixtral", "gpt2", "t5", "whisper"]


@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("name", MODELS)
def test_loss_gradients_and_a_step(name, mesh, training):
    plain, ours, batch = pair(name, mesh := MESHES[mesh])
    found = without_fallbacks(train_step, ours.train(training), on(mesh, batch))
    assert_close(found, train_step(plain.train(training), batch))
    assert any(p.placements for p in ours.parameters()) == (mesh is not None)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "resnet"])
def test_with_dropout_a_seed_gives_one_answer_on_every_mesh(name):
    found = []
    for mesh, seed in [(None, 1), (tiny.ROW, 1), (tiny.GRID, 1), (None, 2)]:
        _, ours, batch = pair(name, mesh, dropout=0.3)
        torch.manual_seed(seed)
        found.append(without_fallbacks(train_step, ours.train(), on(mesh, batch)))
    assert_close(found[1], found[0])
    assert_close(found[2], found[0])
    assert found[3][0].item() != found[0][0].item()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_checkpointing_repeats_the_dropout(name, reentrant):
    found = []
    for checkpoints in False, True:
        _, ours, batch = pair(name, tiny.ROW, dropout=0.3)
        if checkpoints:
            ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
        torch.manual_seed(1)
        found.append(without_fallbacks(train_step, ours.train(), batch))
    assert_close(found[1], found[0], 1e-5)


def generated(model, batch, **options):
    torch.manual_seed(3)
    inputs = {key: value for key, value in batch.items() if key != "labels"}
    return model.eval().generate(**inputs, max_new_tokens=6, **options).tolist()


@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("name", GENERATIVE)
def test_generate_gives_pytorchs_tokens(name, mesh):
    plain, ours, batch = pair(name, mesh := MESHES[mesh])
    for options in {}, {"num_beams": 3}, {"do_sample": True, "top_k": 20, "top_p": 0.9}:
        found = without_fallbacks(generated, ours, on(mesh, batch), **options)
        assert found == generated(plain, batch, **options), options


def test_a_layer_makes_four_all_reduces_and_the_logits_are_never_gathered():
    def collectives(layers):
        torch.manual_seed(0)
        model = tiny.llama(num_hidden_layers=layers, tie_word_embeddings=True)
        mct.parallelize(model, mc.dist.ProcessMesh([0, 1], dim_names=["tp"]))
        with mc.trace() as trace:
            model(**tiny.text()).loss.backward()
        return trace.collectives

    few, more = collectives(2), collectives(3)
    assert {each.kind for each in more} == {"all_reduce"}
    assert len(more) - len(few) == 4
    assert max(each.nbytes for each in more) == 3 * 7 * 32 * 4


def test_llama_on_xla():
    plain, ours, batch = pair("llama", tiny.ROW, device="xla_cpu")
    assert generated(ours, batch) == generated(plain, batch)
    found = without_fallbacks(train_step, ours.train(), batch)
    assert_close(found, train_step(plain.train(), batch))
    assert {mct.unwrap(p).device for p in ours.parameters()} == {"xla_cpu"}


def test_llama_under_mpiexec(tmp_path):
    source = """
        from with_torch.tiny import *
        from with_torch.test_transformers import generated
        plain, ours, batch = pair("llama", ROW)
        assert generated(ours, batch, num_beams=2) == generated(plain, batch, num_beams=2)
        found = without_fallbacks(train_step, ours.train(), batch)
        assert_close(found, train_step(plain.train(), batch))
        [piece] = mct.unwrap(ours.lm_head.weight).local_shards().values()
        mct.save_pretrained(ours, "saved")
        assert_close(type(plain).from_pretrained("saved").state_dict(), plain.state_dict())
        say(me, len(piece))
    """
    assert run_script(tmp_path, source, 3).succeeded() == ["0 34", "1 34", "2 33"]
