"""Llama beside llama.cpp, on two cores.

The models are SmolLM2-135M and a random one of 1.1B parameters with TinyLlama's sizes. llama.cpp is
built for the processor, or for AVX2, and runs its BF16, Q8_0 and Q4_0. A prompt has 128 tokens. A
new token's time is that of generating 33 after a prompt of 8, less that of generating 1, over 32. A
pass over the weights is as for GPT-2. The loss is on 2,048 tokens of Python's manual. Loads are
from the page cache.
"""

import os
import pydoc_data.topics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import tokenizers
import torch

import meshcast as mc

from .. import peaks, processor
from ..harness import best_times, eager, threads
from ..launch import job, launcher
from ..peers import untuned
from ..row import Row

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = {"vocab_size": 32000, "hidden_size": 2048, "intermediate_size": 5632, "rope_theta": 1e4}
LARGE |= {"num_hidden_layers": 22, "num_attention_heads": 32, "num_key_value_heads": 4}
LARGE |= {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}
PEER_KINDS = {"bfloat16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}
# The sides round their 4-bit weights differently, so they are far from each other.
LEAST_CORRELATION = {"bfloat16": 0.995, "int8": 0.99, "int4": 0.7}
JOB_ROUNDS = 2


def command(side: str, *arguments: object) -> list[str]:
    return [sys.executable, "-m", f"bench.llama.{side}", *map(str, arguments)]


def least(runs: list[Any], figure: str) -> float:
    return min(run[figure] for run in runs)


def one_pass(nbytes: int, thread_count: int = 2) -> float:
    weights, vector = torch.ones(nbytes // 4 // 2048, 2048), torch.ones(2048)
    with threads(thread_count):
        return min(best_times(eager(weights.sum), eager(lambda: weights @ vector)))


class Pair:
    """One model, in each side's files."""

    def __init__(self, name: str, ours: Path, peers: Path, text: Any, rounds: int) -> None:
        self.name, self.ours, self.peers, self.rounds = name, ours, peers, rounds
        np.save(peers / "text.npy", text)
        job(command("peer", "convert", peers, "", ours))

    def quality(self, kind: str) -> tuple[float, float]:
        ours, peer = (
            job(command(side, "quality", folder, kind, self.peers / "text.npy"))
            for side, folder in (("ours", self.ours), ("peer", self.peers))
        )
        assert np.corrcoef(ours["logits"], peer["logits"])[0, 1] > LEAST_CORRELATION[kind]
        return ours["loss"], peer["loss"]

    def speeds(self, kind: str, unread_share: float) -> Iterator[Row]:
        ours, peers, passes = [], [], []
        for _ in range(JOB_ROUNDS):
            ours.append(job(command("ours", "speed", self.ours, kind, self.rounds)))
            peers.append(job(command("peer", "speed", self.peers, kind, self.rounds)))
            read = int(ours[0]["weights"] * (1 - unread_share))
            passes.append(one_pass(read))
        work, peer = f"{self.name}, {kind}", f"llama.cpp {PEER_KINDS[kind]}"
        for figure, text, target in [
            ("prompt", "a prompt token", 1.0),
            ("new length", "the same, in a prompt of a new length", 1.0),
            ("new", "a new token", 1.0),
        ]:
            own, other = least(ours, figure), least(peers, figure)
            share = peaks.reading(read, own) if figure == "new" else ""
            yield Row(f"{work}: {text}", own, other, peer, target, of_peak=share)
        yield Row(f"{work}: a new token", least(ours, "new"), min(passes), "one pass", 1.2)

    def loading(self) -> Iterator[Row]:
        for kind in "float32", *PEER_KINDS:
            ours, peers = [], []
            for _ in range(JOB_ROUNDS):
                ours.append(job(untuned(command("ours", "load", self.ours, kind, ""))))
                if kind in ("float32", "bfloat16"):
                    peers.append(job(command("transformers_load", self.ours, kind)))
            work = f"{self.name}, {kind}"
            if peers:
                yield Row(
                    f"{work}: loading",
                    least(ours, "load"),
                    least(peers, "load"),
                    "transformers",
                    1.0,
                )
            yield Row(
                f"{work}: its peak", ours[0]["peak"], ours[0]["kept"], "what is kept", 1.25, "B"
            )

    def processes(self, kind: str) -> Iterator[Row]:
        alone = command("ours", "one thread", self.ours, kind, self.rounds)
        one, two = zip(*((job(alone), job([*launcher(2), *alone])) for _ in range(2)), strict=True)
        work, nbytes = f"{self.name}, {kind}", one[0]["weights"]
        yield Row(
            f"{work}: a new token on 2 processes",
            least(two, "new"),
            least(one, "new"),
            "1 process",
            round(1 / 1.7, 3),
        )
        yield Row(
            f"{work}: one pass on 2 threads",
            one_pass(nbytes),
            one_pass(nbytes, 1),
            "1 thread",
            None,
        )


def smol(folder: Path) -> Iterator[Row]:
    for file in "model.safetensors", "config.json", "tokenizer.json":
        path = Path(huggingface_hub.hf_hub_download(SMOL, file))
    topics = pydoc_data.topics.topics
    text = " ".join(" ".join(topics[name] for name in ("objects", "naming", "exceptions")).split())
    ids = np.reshape(tokenizers.Tokenizer.from_file(str(path)).encode(text).ids[:2048], (4, 512))
    pair = Pair("SmolLM2", path.parent, folder, ids, 5)
    exact = job(command("ours", "quality", pair.ours, "float32", folder / "text.npy"))["loss"]
    for kind, peer_kind in PEER_KINDS.items():
        ours, peer = (abs(loss - exact) for loss in pair.quality(kind))
        work = f"SmolLM2, {kind}: change of a loss of {exact:.3f}"
        yield Row(work, ours, 0.35 if kind == "int4" else 0.02, "the limit", 1.0, "")
        if kind == "int4":
            yield Row(work, ours, peer, f"llama.cpp {peer_kind}", 1.0, "")
        yield from pair.speeds(kind, 0)
    if not processor.is_capped():
        yield from pair.loading()


def large(folder: Path) -> Iterator[Row]:
    mc.manual_seed(0)
    mc.models.Llama(LARGE).to(mc.bfloat16).save_pretrained(folder)
    mc.empty_cache()
    pair = Pair("1.1B", folder, folder, np.arange(1000, 1016)[None], 1)
    for kind in PEER_KINDS:
        pair.quality(kind)
        # A token reads only one row of the table.
        yield from pair.speeds(kind, 32000 * 2048 / 1.1e9)
        yield from pair.processes(kind)
    yield from pair.loading()


def rows() -> Iterator[Row]:
    os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")
    for measure in [smol] if processor.is_capped() else [smol, large]:
        with tempfile.TemporaryDirectory() as folder:
            yield from measure(Path(folder))
