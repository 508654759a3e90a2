"""Shrinks any architecture of transformers, and compares it on 3 ranks with plain PyTorch.

Run it to sweep all that have a head for one of the tasks: python -m with_torch.architectures
"""

import collections
import copy
import sys
import warnings

import torch
import transformers as tf
from transformers.models.auto import modeling_auto as auto

import meshcast as mc
import meshcast.torch as mct
from with_torch.tiny import ROW, grads

TASKS = {
    "seq2seq": (tf.AutoModelForSeq2SeqLM, auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
    "masked": (tf.AutoModelForMaskedLM, auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "causal": (tf.AutoModelForCausalLM, auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "image": (
        tf.AutoModelForImageClassification,
        auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    ),
    "audio": (
        tf.AutoModelForAudioClassification,
        auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES,
    ),
}
SIZES = {
    101: "vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size decoder_vocab_size",
    32: "hidden_size d_model n_embd dim embed_dim embedding_size emb_dim word_embed_proj_dim "
    "pooler_hidden_size attention_hidden_size lru_width output_hidden_size",
    64: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim n_inner d_inner dff "
    "ffn_hidden_size hidden_dim image_size intermediate_size_mlp",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "kv_lora_rank q_lora_rank patch_size mamba_d_state state_size mamba_chunk_size chunk_size",
    8: "head_dim d_kv d_head qk_rope_head_dim qk_nope_head_dim v_head_dim rotary_dim "
    "linear_key_head_dim linear_value_head_dim mamba_n_heads mamba_d_head",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads num_key_value_heads "
    "decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "linear_num_key_heads linear_num_value_heads",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers moe_k "
    "num_decoder_layers num_encoder_layers num_experts_per_tok",
    1: "n_group topk_group first_k_dense_replace",
}
MOST_PARAMETERS = 32_000_000


class NoTinyModel(Exception):
    """Plain PyTorch cannot build or run the shrunk model, so there is nothing to compare with."""


def shrunk(config):
    """Returns options for the config's class."""
    options, own = {}, config.to_dict()
    for size, names in SIZES.items():
        options |= {name: size for name in names.split() if type(own.get(name)) is int}
    for name, value in own.items():
        if name.endswith(("token_id", "_index")) and type(value) is int and value > 100:
            options[name] = 0 if "pad" in name else 100
        elif name == "layer_types" and value and "num_hidden_layers" in options:
            options[name] = [value[0], next((v for v in value if v != value[0]), value[0])]
        elif isinstance(inner := getattr(config, name, None), tf.PreTrainedConfig):
            options[name] = {"model_type": inner.model_type, **shrunk(inner)}
    return options


def batch_for(task):
    ids = torch.randint(3, 99, (2, 8))
    if task == "image":
        return {"pixel_values": torch.randn(2, 3, 64, 64), "labels": torch.tensor([0, 1])}
    if task == "audio":
        return {"input_values": torch.randn(2, 3200), "labels": torch.tensor([0, 1])}
    mask = torch.ones_like(ids)
    mask[1, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def outcome(model, batch):
    torch.manual_seed(0)
    output = model(**{name: tensor.clone() for name, tensor in batch.items()})
    output.loss.backward()
    return {"loss": output.loss, "logits": output.logits, **grads(model)}


def plain_run(name):
    task = next(task for task, (_, names) in TASKS.items() if name in names)
    make = TASKS[task][0].from_config
    try:
        kind = tf.CONFIG_MAPPING[name]
        config = kind(**shrunk(kind()))
        with torch.device("meta"):
            assert make(copy.deepcopy(config)).num_parameters() < MOST_PARAMETERS
        torch.manual_seed(0)
        model, batch = make(config, dtype=torch.float32).eval(), batch_for(task)
        for weight in model.parameters():
            if not weight.any():
                # A router that starts at zero ties all its experts, and topk may choose any.
                torch.nn.init.normal_(weight, std=0.02)
        twin = copy.deepcopy(model)
        wanted = outcome(twin, batch)
        assert wanted["loss"].isfinite()
    except Exception as error:
        raise NoTinyModel(repr(error)) from error
    return model, batch, wanted


def distance(found, wanted):
    """Is the largest error, as a share of its tensor's largest element if that is over 1."""
    worst = 0
    for key, want in wanted.items():
        assert (found[key] is None) == (want is None), key
        if want is not None and want.numel():
            got, want = mct.unshard(found[key]).double(), want.double()
            assert got.shape == want.shape, key
            is_same = (got == want) | (got.isnan() & want.isnan())
            error = (got - want).masked_fill(is_same, 0).abs().nan_to_num(torch.inf).max()
            worst = max(worst, (error / want.nan_to_num(0, 0, 0).abs().max().clamp(min=1)).item())
    return worst


def compare(name):
    """Returns the verdict, and the ops that fell back."""
    model, batch, wanted = plain_run(name)
    wide = copy.deepcopy(model).double()
    with mc.trace() as trace:
        found = outcome(mct.parallelize(model, ROW), batch)
    fallbacks = sorted({each.op for each in trace.fallbacks})
    if (error := distance(found, wanted)) <= 1e-4:
        return "falls back" if fallbacks else "native", fallbacks
    # Where rounding tips a ReLU over, PyTorch misses its own float64 answer too.
    batch = {key: x.double() if x.is_floating_point() else x for key, x in batch.items()}
    exact, ours = outcome(copy.deepcopy(wide), batch), outcome(mct.parallelize(wide, ROW), batch)
    is_rounding = distance(wanted, exact) > 1e-4 and distance(ours, exact) <= 1e-9
    return "agrees in float64" if is_rounding else "WRONG", [f"{error:.2g}"]


def main():
    warnings.simplefilter("ignore")
    tf.logging.set_verbosity(50)
    counts = collections.Counter()
    for name in sys.argv[1:] or sorted({name for _, names in TASKS.values() for name in names}):
        try:
            verdict, details = compare(name)
        except NoTinyModel:
            verdict, details = "no tiny model", []
        except Exception as error:
            verdict, details = "FAILS", [f"{error!r:.300}"]
        counts[verdict] += 1
        print(name, verdict, *details, sep="\t", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main()
