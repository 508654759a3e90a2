"""meshcast's side: python3 -m bench.gpu.ours WORK."""

from typing import Any

import meshcast as mc
from meshcast.nn import functional

from . import common
from .common import DEVICE, HEADS, LAYERS, WIDTH


def gpt2(dtype: mc.DType) -> mc.models.GPT2:
    config = {"n_layer": LAYERS, "n_embd": WIDTH, "n_head": HEADS}
    config |= {"vocab_size": common.GPT2_VOCABULARY, "n_positions": common.GPT2_POSITIONS}
    config |= dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), 0)
    with mc.default_device("cpu"):
        return mc.models.GPT2(config, common.gpt2_weights()).to(dtype).to(device=DEVICE)


def wait(_: object) -> None:
    mc.sync()


def training() -> dict[str, Any]:
    model = gpt2(mc.bfloat16)
    optimizer = mc.optim.AdamW(model.parameters(), common.RATE)

    def take_step(ids: mc.Tensor, targets: mc.Tensor) -> mc.Tensor:
        loss = functional.cross_entropy(model(ids), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    step = mc.compile(take_step, train=True, strict=True)
    mc.reset_peak_memory()
    report = common.training_report(step, mc.asarray, wait)
    peak = mc.memory_stats()["device_peak_bytes"]
    return report | {"peak": common.peak_bytes(lambda: peak)}


def bert() -> dict[str, Any]:
    config = {"num_hidden_layers": LAYERS, "num_attention_heads": HEADS, "hidden_size": WIDTH}
    config |= {"intermediate_size": 4 * WIDTH, "vocab_size": common.BERT_VOCABULARY}
    config |= {"max_position_embeddings": common.BERT_POSITIONS}
    with mc.default_device("cpu"):
        model = mc.models.Bert(config, common.bert_weights()).to(mc.bfloat16).to(device=DEVICE)
    compiled = mc.compile(model.eval())
    ids = mc.asarray(common.token_ids(common.BERT_BATCH, common.BERT_VOCABULARY))

    def call() -> mc.Tensor:
        # Without the sync, a round's calls would be one program, and XLA would merge them.
        states: mc.Tensor = compiled(ids)
        mc.sync()
        return states

    with mc.no_grad():
        seconds = common.seconds_each(call, wait)
        return {"result": call()[:, 0].astype(mc.float32).tolist(), "seconds": seconds}


def token() -> dict[str, Any]:
    model = gpt2(mc.float32).eval()
    return common.token_report(lambda prompt, count: model.generate(prompt, count).tolist()[0])


if __name__ == "__main__":
    with mc.default_device(DEVICE):
        common.serve(training, bert, token)
