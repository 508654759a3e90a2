"""Times meshcast against PyTorch and JAX on one GPU. It needs no network and no Go.

Each side has the card to itself, in a process of its own, and starts from the same random weights.
Times are the median of five rounds. Training is in bf16 with float32 weights behind it and AdamW.
The peers always use their flash attention. Memory is the peak by each side's own count.
With MESHCAST_TEST_DEVICE=xla_cpu it is a rehearsal: the same code on the CPU, with tiny sizes.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from importlib import metadata
from typing import Any

import numpy as np

from ..launch import ROOT
from ..row import HEADER, Row
from .common import BERT_BATCH, DEVICE, REHEARSAL, TRAINING_BATCH

ATTENTION = {"plain attention": "0", "flash attention": "1"}
# bf16 keeps 8 bits. The bounds are for each loss, and for the norm of the states' error.
LOSS_TOLERANCE, STATE_TOLERANCE = 1e-2, 3e-2


class Session:
    """Runs the sides within one limit of time. One that fails costs only its own rows."""

    def __init__(self, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds
        self.failures: list[str] = []

    def run(self, side: str, work: str, flash: str = "0") -> Any:
        command = [sys.executable, "-m", f"bench.gpu.{side}", work]
        environment = os.environ | {"MESHCAST_FLASH_ATTENTION": flash}
        left = self.deadline - time.monotonic()
        try:
            output = subprocess.check_output(command, cwd=ROOT, env=environment, timeout=left)
        except subprocess.SubprocessError as error:
            self.failures.append(f"{error} (MESHCAST_FLASH_ATTENTION={flash})")
            return None
        return json.loads(output.splitlines()[-1])

    def agree(
        self, work: str, ours: Any, peer: Any, tolerance: float, axis: int | None = None
    ) -> bool:
        """Reports whether both sides ran, with results whose relative error is small enough."""
        if ours is None or peer is None:
            return False
        got, want = (np.array(side["result"], float, ndmin=2) for side in (ours, peer))
        error, size = (np.linalg.norm(x, axis=axis) for x in (got - want, want))
        if not (agrees := bool(np.all(error <= tolerance * size))):
            self.failures.append(f"{work}: the results differ\n{got}\n{want}")
        return agrees


def training(session: Session) -> Iterator[Row]:
    peers = [
        ("`torch.compile`", session.run("torch_peer", "training"), 1.0),
        ("`jax.jit`", session.run("jax_peer", "training"), 1.05),
    ]
    for attention, flash in ATTENTION.items():
        ours = session.run("ours", "training", flash)
        work = "a GPT-2 step, {} x {}, bf16, {}".format(*TRAINING_BATCH, attention)
        for name, peer, target in peers:
            if session.agree(f"{work}, against {name}", ours, peer, LOSS_TOLERANCE, axis=0):
                yield Row(work, ours["seconds"], peer["seconds"], name, target)
                yield Row(f"{work}: peak memory", ours["peak"], peer["peak"], name, 1.0, "B")


def bert(session: Session) -> Iterator[Row]:
    peer = session.run("torch_peer", "bert")
    for attention, flash in ATTENTION.items():
        ours = session.run("ours", "bert", flash)
        work = "BERT, {} x {}, bf16, {}".format(*BERT_BATCH, attention)
        if session.agree(work, ours, peer, STATE_TOLERANCE):
            yield Row(work, ours["seconds"], peer["seconds"], f"PyTorch, {peer['mode']}", 1.0)


def token(session: Session) -> Iterator[Row]:
    # In bf16, rounding would break near ties, and the sides would write different texts.
    work = "a GPT-2 token, float32"
    ours, peer = session.run("ours", "token"), session.run("torch_peer", "token")
    if session.agree(work, ours, peer, 0):
        yield Row(work, ours["seconds"], peer["seconds"], f"PyTorch, {peer['mode']}", 1.0)


def heading() -> str:
    """Says what is measured, or exits with the reason why nothing can be."""
    devices = subprocess.check_output([sys.executable, "-m", "meshcast", "devices"], text=True)
    if [DEVICE, "works"] not in (re.findall(r"\w+", line)[:2] for line in devices.splitlines()):
        sys.exit(f"{devices}\nthe benchmark needs the device {DEVICE}, which does not work here")
    try:
        peers = f"PyTorch {metadata.version('torch')} and JAX {metadata.version('jax')}"
    except metadata.PackageNotFoundError as error:
        sys.exit(f"the benchmark needs PyTorch and JAX, and {sys.executable} lacks {error.name}")
    if REHEARSAL:
        return f"A rehearsal on {DEVICE} with tiny models, against {peers}. No GPU is measured."
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    card, driver = subprocess.check_output(query, text=True).splitlines()[0].rsplit(", ", 1)
    return f"GPT-2 124M and BERT-base on one {card}, with driver {driver}, against {peers}."


def main() -> int:
    works = {work.__name__: work for work in (training, bert, token)}
    parser = argparse.ArgumentParser(prog="python3 -m bench.gpu", description=__doc__)
    parser.add_argument("works", nargs="*", metavar="work", help=", ".join(works))
    parser.add_argument("--seconds", type=float, default=570, help="the limit for the whole run")
    args = parser.parse_args()
    if unknown := set(args.works) - set(works):
        parser.error(f"no work is named {', '.join(sorted(unknown))}")
    session, path = Session(args.seconds), [str(ROOT / "python"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, path))
    print(f"{heading()}\n\n{HEADER}", flush=True)
    for name in args.works or works:
        for row in works[name](session):
            print(replace(row, target=None) if REHEARSAL else row, flush=True)
    for failure in session.failures:
        print(f"\nfailed: {failure}", file=sys.stderr)
    return int(bool(session.failures))


if __name__ == "__main__":
    sys.exit(main())
