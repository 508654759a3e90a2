"""python -m bench.llama.peer TASK FOLDER KIND ARGUMENT runs llama.cpp, through its C API."""

import json
import sys
from pathlib import Path
from typing import Any

import gguf
import llama_cpp as cpp
import numpy as np

from . import quality, report, speeds

TYPES = {"int8": cpp.LLAMA_FTYPE_MOSTLY_Q8_0, "int4": cpp.LLAMA_FTYPE_MOSTLY_Q4_0}
QUIET = cpp.llama_log_callback(lambda *_: None)


def write_gguf(folder: Path, path: Path) -> None:
    import safetensors.torch
    import torch

    config = json.loads((folder / "config.json").read_text())
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    out = gguf.GGUFWriter(path, "llama")
    out.add_tokenizer_model("no_vocab")
    out.add_vocab_size(config["vocab_size"])
    out.add_block_count(layers)
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(heads)
    out.add_head_count_kv(config["num_key_value_heads"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_rope_freq_base(config["rope_theta"])
    names, half = (
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers),
        config["hidden_size"] // heads // 2,
    )
    for key, tensor in safetensors.torch.load_file(folder / "model.safetensors").items():
        name = names.get_name(key, try_suffixes=(".weight",))
        if "q_proj" in key or "k_proj" in key:
            # llama.cpp rotates neighbours, where the checkpoint rotates halves.
            tensor = (
                tensor.reshape(-1, 2, half, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
            )
        if tensor.ndim == 1:
            out.add_tensor(name, tensor.float().numpy())
        else:
            out.add_tensor(
                name, tensor.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16
            )
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def convert(folder: Path, source: Path) -> None:
    write_gguf(source, whole := folder / "bfloat16.gguf")
    for kind, file_type in TYPES.items():
        options = cpp.llama_model_quantize_default_params()
        options.ftype = file_type
        assert not cpp.llama_model_quantize(bytes(whole), bytes(folder / f"{kind}.gguf"), options)


class Model:
    def __init__(self, path: Path) -> None:
        model = cpp.llama_model_load_from_file(bytes(path), cpp.llama_model_default_params())
        options = cpp.llama_context_default_params()
        options.n_ctx, options.n_threads, options.n_threads_batch = 512, 2, 2
        self.context, self.batch = (
            cpp.llama_init_from_model(model, options),
            cpp.llama_batch_init(512, 0, 1),
        )
        self.vocabulary = cpp.llama_vocab_n_tokens(cpp.llama_model_get_vocab(model))

    def logits(self, ids: Any, first: int = 0, every: bool = True) -> Any:
        if not first:
            cpp.llama_memory_clear(cpp.llama_get_memory(self.context), False)
        batch = self.batch
        batch.n_tokens = len(ids)
        for i, token in enumerate(ids):
            batch.token[i], batch.pos[i], batch.n_seq_id[i], batch.seq_id[i][0] = (
                token,
                first + i,
                1,
                0,
            )
            batch.logits[i] = every or i == len(ids) - 1
        assert not cpp.llama_decode(self.context, batch)
        return np.ctypeslib.as_array(
            cpp.llama_get_logits(self.context), (len(ids) if every else 1, self.vocabulary)
        )

    def generate(self, ids: Any, count: int) -> None:
        token = self.logits(ids[0], every=False).argmax()
        for i in range(count - 1):
            token = self.logits([token], ids.shape[1] + i).argmax()


def main(task: str, folder: str, kind: str, argument: str) -> None:
    cpp.llama_log_set(QUIET, None)
    cpp.llama_backend_init()
    if task == "convert":
        convert(Path(folder), Path(argument))
        return report({})
    model = Model(Path(folder, f"{kind}.gguf"))
    return report(
        quality(model.logits, Path(argument))
        if task == "quality"
        else speeds(model.generate, int(argument))
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
