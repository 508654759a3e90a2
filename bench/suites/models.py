"""BERT-base and GPT-2 with their real weights, on two cores.

PyTorch runs the transformers library's models, and ONNX Runtime their export for each shape.
ONNX Runtime cannot be held to AVX2, and sits that run out.
DTensor is two processes on gloo, whose jobs alternate with meshcast's. For BERT, it and PyTorch
run with and without `torch.compile`, and the faster counts. The dense model is compiled whole,
with its weights frozen, and DTensor's layer by layer.
A token's time is that of generating 33 after a prompt of 8, less that of generating 1, over 32.
A pass over the weights is the faster of PyTorch's sum and its matrix-vector product, over as many
bytes as a token reads.
"""

import os
import sys
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
import transformers

import meshcast as mc

from .. import peaks, processor
from ..exporting import exported
from ..harness import assert_agree, best_times, eager, synced, threads
from ..launch import gloo_job, job, launcher
from ..pretrained import BERT, GPT2, REPETITIONS, token_ids
from ..row import Row

PROMPT, NEW_TOKENS = 8, 32
JOB_ROUNDS = 2
DTENSOR = {"DTensor": "eager", "DTensor, compiled": "compiled"}


class LastState(torch.nn.Module):
    def __init__(self, is_compiled: bool = False) -> None:
        super().__init__()
        self.bert = transformers.BertModel.from_pretrained(BERT, add_pooling_layer=False)
        if is_compiled:
            self.compile(dynamic=False, options={"freezing": True})

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.bert(ids).last_hidden_state


def dense_bert(
    ours: mc.Compiled, peer: LastState, compiled_peer: LastState, shape: tuple[int, int]
) -> Iterator[Row]:
    ids = token_ids(shape)
    given = torch.from_numpy(ids)
    peers = {"PyTorch": lambda: peer(given), "PyTorch, compiled": lambda: compiled_peer(given)}
    if not processor.is_capped():
        session = exported(peer, {"ids": given})
        peers["ONNX Runtime"] = lambda: session.run(None, {"ids": ids})[0]
    ours(ids)
    for other in peers.values():
        assert_agree(ours(ids), other())
    timers = synced(lambda: ours(ids)), *map(eager, peers.values())
    own, *others = best_times(*timers, rounds=REPETITIONS[shape])
    config = peer.bert.config
    each_token = 24 * config.hidden_size**2 + 4 * config.hidden_size * shape[1]
    share = peaks.computing(ids.size * config.num_hidden_layers * each_token, own)
    work = "BERT-base, {} x {}, compiled".format(*shape)
    timed = list(zip(others, peers, strict=True))
    yield Row(work, own, *min(timed[:2]), 0.95, of_peak=share)
    for onnx in timed[2:]:
        yield Row(work, own, *onnx, 1.1, of_peak=share)


def parallel_bert() -> Iterator[Row]:
    ours, theirs = ([sys.executable, "-m", f"bench.pretrained.{x}"] for x in ("ours", "peer"))
    sides = {"2 ranks": partial(job, ours), "2 processes": partial(job, [*launcher(2), *ours])}
    sides |= {name: partial(gloo_job, [*theirs, mode]) for name, mode in DTENSOR.items()}
    rounds = [{name: run() for name, run in sides.items()} for _ in range(JOB_ROUNDS)]
    for where, targets in {"2 ranks": (0.9, 0.7), "2 processes": (None, None)}.items():
        for i, (shape, target) in enumerate(zip(REPETITIONS, targets, strict=True)):
            for each, name in product(rounds, DTENSOR):
                assert_agree(np.array(each[where][i]["states"]), each[name][i]["states"])
            least = {name: min(each[name][i]["seconds"] for each in rounds) for name in sides}
            work = "BERT-base, {} x {}, tensor-parallel, {}".format(*shape, where)
            yield Row(work, least[where], *min((least[name], name) for name in DTENSOR), target)


def decoding() -> Iterator[Row]:
    model, ids = mc.models.GPT2.from_pretrained(GPT2), token_ids((1, PROMPT))
    peer, given = transformers.GPT2LMHeadModel.from_pretrained(GPT2), torch.from_numpy(ids)

    def theirs(count: int) -> Any:
        mask = torch.ones_like(given)
        return peer.generate(given, attention_mask=mask, max_new_tokens=count, do_sample=False)

    np.testing.assert_array_equal(model.generate(ids, NEW_TOKENS + 1), theirs(NEW_TOKENS + 1))
    read = [p.flatten() for name, p in peer.named_parameters() if "wpe" not in name]
    weights = torch.cat(read).view(-1, peer.config.n_embd)
    vector = torch.ones(peer.config.n_embd)
    # Passes are timed in a run as long as the tokens', so that both meet the same noise.
    long, short, peer_long, peer_short, *passes = best_times(
        *(synced(lambda n=n: model.generate(ids, n)) for n in (NEW_TOKENS + 1, 1)),
        *(eager(lambda n=n: theirs(n)) for n in (NEW_TOKENS + 1, 1)),
        eager(lambda: [weights.sum() for _ in range(NEW_TOKENS)]),
        eager(lambda: [weights @ vector for _ in range(NEW_TOKENS)]),
        rounds=5,
    )
    work, token = "GPT-2, a generated token", (long - short) / NEW_TOKENS
    share = peaks.reading(weights.nbytes, token)
    peer_token = (peer_long - peer_short) / NEW_TOKENS
    yield Row(work, token, peer_token, "transformers", 0.9, of_peak=share)
    yield Row(work, token, min(passes) / NEW_TOKENS, "one pass over the weights", 1.15)


def rows() -> Iterator[Row]:
    os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_DISABLE_PROGRESS_BARS="1")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with threads(2), torch.no_grad():
        ours = mc.compile(mc.models.Bert.from_pretrained(BERT))
        peers = LastState().eval(), LastState(is_compiled=True).eval()
        for shape in REPETITIONS:
            yield from dense_bert(ours, *peers, shape)
        if not processor.is_capped():
            yield from parallel_bert()
            yield from decoding()
