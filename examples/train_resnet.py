"""Trains a small ResNet to tell the direction of noisy stripes, on one device or on a mesh.

    python examples/train_resnet.py
    python examples/train_resnet.py --cut batch
    python examples/train_resnet.py --cut height width --compile
    mpiexec -n 2 python examples/train_resnet.py --cut height

Only the images are placed. Cut in space, each rank gets just the edges of its neighbours' pieces.
Batch statistics are always those of the whole batch, so the losses are the same on any mesh.
"""

import argparse
from typing import Any

import numpy as np
from resnet import resnet

import meshcast as mc
from meshcast import dist, nn
from meshcast.nn import functional as F

CLASSES, SIDE, BATCH = 4, 48, 16
AXES = {"batch": 0, "height": 2, "width": 3}


def batch_at(step: int) -> tuple[Any, Any]:
    """Returns images of stripes with random widths and colours, and which way each one's run."""
    random = np.random.default_rng(step)
    labels = random.integers(0, CLASSES, BATCH)
    angle = (labels * np.pi / CLASSES).reshape(-1, 1, 1, 1)
    down, across = np.mgrid[:SIDE, :SIDE]
    along = down * np.sin(angle) + across * np.cos(angle)
    waves = np.sin(
        along * random.uniform(0.4, 1.2, angle.shape) + random.uniform(0, 7, angle.shape)
    )
    images = waves * random.uniform(0.5, 1, (BATCH, 3, 1, 1))
    return images + random.normal(0, 0.5, images.shape), labels


def take_step(model: nn.Module, optimizer: mc.optim.SGD, images: Any, labels: Any) -> mc.Tensor:
    optimizer.zero_grad()
    loss = F.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    return loss


def say(text: str) -> None:
    if dist.process_index() == 0:
        print(text, flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--cut", nargs="+", choices=AXES, default=[], help="the axes to shard, one a mesh dim")
    add("--ranks", type=int, default=2, help="how many ranks share each of those axes")
    add("--steps", type=int, default=60)
    add("--dtype", choices=["float32", "float64"], default="float32")
    add("--compile", action="store_true", help="run each step as one program")
    args = parser.parse_args()
    if min(args.ranks, args.steps) < 1:
        parser.error("--ranks and --steps must be at least 1")
    return args


def main() -> None:
    args = parse_arguments()
    mc.manual_seed(0)
    model = resnet(CLASSES, depths=(1, 1), stem=16).to(getattr(mc, args.dtype))
    optimizer = mc.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    schedule = mc.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)

    def placed(images: Any) -> mc.Tensor:
        dense, shape = mc.asarray(images.astype(args.dtype)), [args.ranks] * len(args.cut)
        if not shape:
            return dense
        mesh = dist.ProcessMesh(np.arange(np.prod(shape)).reshape(shape))
        return dist.shard_tensor(dense, mesh, [dist.Shard(AXES[name]) for name in args.cut])

    step = mc.compile(take_step, train=True, strict=True) if args.compile else take_step
    for done in range(1, args.steps + 1):
        images, labels = batch_at(done)
        loss = float(step(model, optimizer, placed(images), labels))
        schedule.step()
        if done % max(args.steps // 10, 1) == 0:
            say(f"step {done}: loss {loss:.6f}")

    images, labels = batch_at(0)
    with mc.no_grad():
        guesses = mc.argmax(model.eval()(placed(images)), axis=1).numpy()
    say(f"{(guesses == labels).sum()} of {BATCH} new images are right")


if __name__ == "__main__":
    main()
