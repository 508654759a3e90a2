"""SmolLM2 in the suite stage_3: ``python -m bench.stage_3_job SIDE [RANK STORE]``."""

import json
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import transformers

from .gpt.peer import shard_fully
from .memory import resident_bytes
from .torch_job import BATCH, LENGTH, SMOL, timed

ROUNDS = 3


def adamw(model: Any) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)


def take_step(model: Any, optimizer: torch.optim.AdamW, ids: torch.Tensor) -> Any:
    optimizer.zero_grad()
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    optimizer.step()
    return loss.detach()


def ours(model: Any, ids: torch.Tensor) -> Callable[[], float]:
    import meshcast as mc
    import meshcast.torch as mct

    mc.set_num_threads(1)
    mesh = mc.dist.ProcessMesh([0, 1], ["dp"])
    optimizer = mct.shard_optimizer(adamw(model), mc.dist.ShardingStage3("dp", mesh))
    placed = mct.shard_tensor(ids, mesh, [mc.dist.Shard(0)])
    return lambda: float(take_step(model, optimizer, placed))


def peer(model: Any, ids: torch.Tensor, side: str, rank: str, store: str) -> Callable[[], float]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=2)
    shard_fully(model, model.model.layers, side == "compiled_peer")
    if side == "compiled_peer":
        model.loss_function = torch.compile(model.loss_function)
    optimizer = adamw(model)

    def step() -> float:
        loss = take_step(model, optimizer, ids.chunk(2)[int(rank)]) / 2
        torch.distributed.all_reduce(loss)
        return float(loss)

    return step


def main(side: str, *place: str) -> None:
    torch.set_num_threads(1)
    baseline = resident_bytes()
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).train()
    ids = torch.randint(1000, 9000, (BATCH, LENGTH), generator=torch.Generator().manual_seed(0))
    step = ours(model, ids) if side == "ours" else peer(model, ids, side, *place)
    seconds, losses = timed(step, ROUNDS)
    found = {"seconds": seconds, "losses": losses, "peak": resident_bytes("VmHWM") - baseline}
    os.write(1, f"{json.dumps(found)}\n".encode())
    if place:
        # Tearing gloo down sometimes hangs.
        torch.distributed.barrier()
        os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
