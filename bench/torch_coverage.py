"""How much of PyTorch's OpInfo database runs on uneven shards, here and on DTensor.

Both get the same float32 samples and the same placements on 3 ranks, and are compared with plain
PyTorch. DTensor's ranks are simulated by LocalTensorMode, with implicit replication on.
"""

import argparse
import collections
import sys
import warnings
from pathlib import Path

import torch
from torch.distributed import tensor as dtensor
from torch.distributed._local_tensor import LocalTensor, LocalTensorMode
from torch.distributed.tensor.experimental import implicit_replication
from torch.testing._internal.distributed.fake_pg import FakeStore

from meshcast import dist

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from with_torch import op_cases

MESH = op_cases.MESHES[0]
ROWS = {
    "meshcast, native": ("meshcast", "native"),
    "meshcast, by fallback": ("meshcast", "fallback"),
    "meshcast, error": ("meshcast", "error"),
    "meshcast, wrong": ("meshcast", "wrong"),
    "DTensor, correct": ("DTensor", "native"),
    "DTensor, error": ("DTensor", "error"),
    "DTensor, wrong": ("DTensor", "wrong"),
}


def by_dtensor(case, want, mesh):
    def shard(t, _, placements):
        (ours,) = placements
        theirs = dtensor.Replicate() if ours == dist.Replicate() else dtensor.Shard(ours.dim)
        return dtensor.distribute_tensor(t, mesh, [theirs])

    def gather(t):
        t = t.detach() if torch.is_tensor(t) else t
        t = t.full_tensor() if isinstance(t, dtensor.DTensor) else t
        return t._local_tensors[0] if isinstance(t, LocalTensor) else t

    try:
        with LocalTensorMode(3), implicit_replication():
            got = op_cases.run(case, op_cases.at_random(str(case), MESH, shard), gather)
        found = op_cases.differences(case, got, want, values=not want.has_drawn)
        found = found and op_cases.differences(case, got, want, op_cases.in_float64(case))
    except Exception as error:
        return "error", f"{type(error).__name__}: {error}"[:200]
    return ("wrong", found) if found else ("native", "")


def verdicts(most, with_grads, mesh):
    """Yields, for each entry, the verdicts of each side on the samples that PyTorch takes."""
    for info in op_cases.INFOS:
        if torch.float32 not in info.supported_dtypes("cpu"):
            continue
        found = collections.defaultdict(list)
        for case in op_cases.cases_of(info, torch.float32, most, with_grads=with_grads):
            if (want := op_cases.by_torch(case)) is not None:
                place = op_cases.at_random(str(case), MESH)
                found["meshcast"].append(op_cases.verdict(case, want, place)[0])
                found["DTensor"].append(by_dtensor(case, want, mesh)[0])
        if found:
            yield found


def share(part, whole):
    return f"{part} ({part / whole:.1%})"


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.torch_coverage", description=__doc__)
    parser.add_argument("--samples", type=int, default=5, help="the most samples of an entry")
    parser.add_argument("--grads", action="store_true", help="compare gradients too")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=3)
    entries = list(verdicts(args.samples, args.grads, dtensor.init_device_mesh("cpu", (3,))))
    count = sum(len(entry["meshcast"]) for entry in entries)
    print(f"PyTorch {torch.__version__}\n")
    print(
        f"| Outcome | Of {count} samples | Every sample, of {len(entries)} entries |\n|---|---|---|"
    )
    for title, (side, kind) in ROWS.items():
        samples = sum(entry[side].count(kind) for entry in entries)
        whole = sum(set(entry[side]) == {kind} for entry in entries)
        print(f"| {title} | {share(samples, count)} | {share(whole, len(entries))} |")


if __name__ == "__main__":
    main()
