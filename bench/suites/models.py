"""BERT-base and GPT-2 with their real weights, on two cores.

PyTorch runs the transformers library's models, and ONNX Runtime their export for each shape.
ONNX Runtime cannot be held to AVX2, and sits that run out.
DTensor is two processes on gloo, whose jobs alternate with meshcast's.
A token's time is that of generating 33 after a prompt of 8, less that of generating 1, over 32.
A pass over the weights is the faster of PyTorch's sum and its matrix-vector product, over as many
bytes as a token reads.
"""

import os
import sys
from collections.abc import Iterator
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
BERT_TARGETS = {"PyTorch": 0.95, "ONNX Runtime": 1.1}


class LastState(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bert = transformers.BertModel.from_pretrained(BERT, add_pooling_layer=False)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.bert(ids).last_hidden_state


def dense_bert(ours: mc.Compiled, peer: LastState, shape: tuple[int, int]) -> Iterator[Row]:
    ids = token_ids(shape)
    given = torch.from_numpy(ids)
    peers = {"PyTorch": lambda: peer(given)}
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
    for name, seconds in zip(peers, others, strict=True):
        work = "BERT-base, {} x {}, compiled".format(*shape)
        yield Row(work, own, seconds, name, BERT_TARGETS[name], of_peak=share)


def parallel_bert() -> Iterator[Row]:
    ours, theirs = ([sys.executable, "-m", f"bench.pretrained.{x}"] for x in ("ours", "peer"))
    rounds = [(job(ours), job([*launcher(2), *ours]), gloo_job(theirs)) for _ in range(JOB_ROUNDS)]
    for side, (where, targets) in enumerate(
        [("2 ranks", (0.9, 0.7)), ("2 processes", (None, None))]
    ):
        for i, (shape, target) in enumerate(zip(REPETITIONS, targets, strict=True)):
            got, want = ([each[which][i] for each in rounds] for which in (side, -1))
            assert_agree(*([np.array(run["states"]) for run in runs] for runs in (got, want)))
            seconds, peer = (min(run["seconds"] for run in runs) for runs in (got, want))
            work = "BERT-base, {} x {}, tensor-parallel, {}".format(*shape, where)
            yield Row(work, seconds, peer, "DTensor", target)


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
        ours, peer = mc.compile(mc.models.Bert.from_pretrained(BERT)), LastState().eval()
        for shape in REPETITIONS:
            yield from dense_bert(ours, peer, shape)
        if not processor.is_capped():
            yield from parallel_bert()
            yield from decoding()
