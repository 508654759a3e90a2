"""One of 2 ranks of BERT-base on DTensor: python -m bench.pretrained.peer MODE RANK STORE."""

import os
import sys

import torch
import transformers
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel

from . import BERT, measure

COLUMN_WISE = (
    *(f"attention.self.{name}" for name in ("query", "key", "value")),
    "intermediate.dense",
)
ROW_WISE = "attention.output.dense", "output.dense"


def main(mode: str, rank: str, store: str) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=2)
    model = transformers.BertModel.from_pretrained(BERT, add_pooling_layer=False)
    plan = {f"encoder.layer.*.{name}": parallel.ColwiseParallel() for name in COLUMN_WISE}
    plan |= {f"encoder.layer.*.{name}": parallel.RowwiseParallel() for name in ROW_WISE}
    parallel.parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
    if mode == "compiled":
        # The layers share one program for each shape.
        for layer in model.encoder.layer:
            layer.compile(dynamic=False)
    with torch.no_grad():
        measure(lambda ids: model(torch.from_numpy(ids))[0].numpy(), rank == "0")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
