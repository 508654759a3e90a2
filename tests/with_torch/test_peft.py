"""peft's LoRA, on a tiny model. make test-models runs the example on the real one."""

import copy

import peft
import pytest
import tokenizers
import torch
import transformers as tf

import meshcast.torch as mct
from meshcast.dist import Shard
from with_torch import tiny
from with_torch.lora import assert_as_the_plain_script
from with_torch.tiny import ROW, assert_close, text, train_step, without_fallbacks

pytestmark = pytest.mark.filterwarnings("ignore")


def test_the_example_has_pefts_own_losses_and_peft_opens_the_result(tmp_path):
    torch.manual_seed(0)
    tiny.llama().save_pretrained(folder := tmp_path / "model")
    letters = {chr(32 + i): i for i in range(95)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    assert_as_the_plain_script(folder, tmp_path, "--steps", 5, "--length", 16, processes=3)


def adapted(model, **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
@pytest.mark.parametrize("is_sharded_first", [False, True])
def test_an_adapter_trains_saves_and_merges(is_sharded_first, options, tmp_path):
    torch.manual_seed(0)
    base = tiny.llama()
    plain, ours = adapted(copy.deepcopy(base), **options), copy.deepcopy(base)
    if is_sharded_first:
        ours = adapted(mct.parallelize(ours, ROW), **options)
    else:
        ours = mct.parallelize(adapted(ours, **options), ROW)
        layer = ours.model.model.layers[0].mlp.up_proj
        assert layer.lora_B.default.weight.placements == layer.weight.placements == [Shard(0)]
    assert_close(without_fallbacks(train_step, ours, text()), train_step(plain, text()))
    ours.save_pretrained(tmp_path)
    wanted = plain(**text()).logits
    assert_close(peft.PeftModel.from_pretrained(base, tmp_path)(**text()).logits, wanted)
    assert_close(ours.merge_and_unload()(**text()).logits, wanted)


def test_an_adapters_step_compiles():
    from with_torch.test_compile import trainer

    torch.manual_seed(0)
    base = tiny.llama()
    plain, ours = adapted(copy.deepcopy(base)), adapted(mct.parallelize(base, ROW))
    fast, wanted = mct.compile(trainer(ours)[0], train=True, strict=True), trainer(plain)[0]
    for i in range(3):
        assert_close(fast(text(i)), wanted(text(i)))
    assert fast.captures == 1
