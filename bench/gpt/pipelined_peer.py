"""The reference GPT under torch.distributed.pipelining, which needs it cut by hand."""

from typing import Any

import torch
from torch import distributed, nn
from torch.distributed import pipelining

from . import common
from .common import FIRST_BLOCKS, LENGTH, MICROBATCHES

SCHEDULES = {"1f1b": pipelining.Schedule1F1B, "gpipe": pipelining.ScheduleGPipe}


class Front(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.tokens, self.positions = model.tokens, model.positions
        self.blocks = model.blocks[:FIRST_BLOCKS]

    def forward(self, ids: torch.Tensor) -> Any:
        return self.blocks(self.tokens(ids) + self.positions(torch.arange(LENGTH)))


def loss_of(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def stepper(model: Any, name: str, rank: int, is_compiled: bool) -> common.Step:
    back = nn.Sequential(model.blocks[FIRST_BLOCKS:], model.norm, model.head)
    own = back if rank else Front(model)
    if is_compiled:
        own.compile()
    loss = torch.compile(loss_of) if is_compiled else loss_of
    stage = pipelining.PipelineStage(own, rank, 2, torch.device("cpu"))
    schedule = SCHEDULES[name](stage, MICROBATCHES, loss)
    optimizer = torch.optim.AdamW(own.parameters(), common.RATE, fused=True)

    def step(ids: Any, targets: Any) -> float:
        losses: list[torch.Tensor] = []
        if rank:
            schedule.step(target=torch.from_numpy(targets), losses=losses, return_outputs=False)
        else:
            schedule.step(torch.from_numpy(ids))
        optimizer.step()
        optimizer.zero_grad()
        mean = torch.stack(losses).mean().detach() if rank else torch.zeros(())
        distributed.broadcast(mean, 1)
        return mean.item()

    return step
