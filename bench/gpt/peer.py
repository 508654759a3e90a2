"""Trains the reference GPT with PyTorch: python -m bench.gpt.peer MODE STEPS [RANK STORE]."""

import contextlib
import os
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, parallel

from ..memory import resident_bytes
from . import common, pipelined_peer
from .common import HEADS, LENGTH, WIDTH


def attend(*inputs: torch.Tensor) -> torch.Tensor:
    # Under tensor parallelism these are local pieces, with fewer heads.
    q, k, v = (x.unflatten(-1, (-1, WIDTH // HEADS)).transpose(1, 2) for x in inputs)
    mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    return mixed.transpose(1, 2).flatten(2)


def parallelize(model: nn.Module) -> None:
    plan = {f"blocks.*.{name}": parallel.ColwiseParallel() for name in common.COLUMN_WISE}
    plan |= {f"blocks.*.{name}": parallel.RowwiseParallel() for name in common.ROW_WISE}
    plan["tokens"] = parallel.RowwiseParallel(input_layouts=Replicate())
    plan["head"] = parallel.ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)
    parallel.parallelize_module(model, init_device_mesh("cpu", (2,)), plan)


def shard_fully(model: nn.Module, blocks: Iterable[nn.Module], is_compiled: bool) -> None:
    """Is FSDP2 as its documentation has it: each block, perhaps compiled, and then the whole."""
    if is_compiled:
        for block in blocks:
            block.compile()
    mesh = init_device_mesh("cpu", (2,))
    for module in *blocks, model:
        fully_shard(module, mesh=mesh)


def stepper(mode: str, rank: int = 0, store: str = "", autocast: bool = False) -> common.Step:
    is_compiled, mode = mode.startswith("compiled_"), mode.removeprefix("compiled_")
    alone, splits_batch = mode == "dense", mode in ("data", "stage_3")
    torch.set_num_threads(2 if alone else 1)
    model = common.model(nn, attend)
    with torch.no_grad():
        for index, (name, p) in enumerate(model.named_parameters()):
            p.copy_(torch.from_numpy(common.first_value(index, name, tuple(p.shape))))
    if not alone:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    if mode in pipelined_peer.SCHEDULES:
        return pipelined_peer.stepper(model, mode, rank, is_compiled)
    if mode == "tensor":
        parallelize(model)
    elif mode == "data":
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    elif mode == "stage_3":
        shard_fully(model, model.blocks, is_compiled)
    # The fused update cannot mix DTensors and plain tensors in one group.
    groups = [[p for p in model.parameters() if isinstance(p, DTensor) == on] for on in (0, 1)]
    optimizer = torch.optim.AdamW([{"params": g} for g in groups if g], common.RATE, fused=True)

    if is_compiled and mode == "tensor":
        # loss_parallel cannot be compiled.
        model = torch.compile(model)
    cross_entropy = nn.functional.cross_entropy
    if is_compiled and mode == "stage_3":
        cross_entropy = torch.compile(cross_entropy)

    def loss_of(ids: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", enabled=autocast):
            logits = model(ids, torch.arange(LENGTH)).flatten(0, 1)
            return cross_entropy(logits, targets.flatten())

    compiles_whole = is_compiled and mode in ("dense", "data")
    forward = torch.compile(loss_of, fullgraph=alone) if compiles_whole else loss_of

    def step(*batch: Any) -> float:
        ids, targets = (torch.from_numpy(x) for x in batch)
        if splits_batch:
            ids, targets = ids.chunk(2)[rank], targets.chunk(2)[rank]
        with parallel.loss_parallel() if mode == "tensor" else contextlib.nullcontext():
            loss = forward(ids, targets)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if splits_batch:
            distributed.all_reduce(loss := loss.detach() / 2)
        return loss.item()

    return step


def main(mode: str, steps: str, rank_text: str = "0", store: str = "") -> None:
    # The first optimizer imports much of the compiler, which is no part of a step's memory.
    torch.optim.AdamW([torch.zeros(1)])
    baseline, rank = resident_bytes(), int(rank_text)
    common.measure(stepper(mode, rank, store), int(steps), baseline, rank == 0)
    if distributed.is_initialized():
        # Tearing gloo down sometimes hangs.
        distributed.barrier()
        sys.stdout.flush()
        os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
