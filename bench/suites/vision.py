"""ResNet-50 with microsoft/resnet-50's weights, on images of 224 x 224 and two cores.

PyTorch runs the transformers library's model, in each of its two memory formats and under
`torch.compile`, and the fastest counts. ONNX Runtime runs its export for each shape. A training
step uses SGD with momentum. The scratch is what a convolution of 64 channels over 56 x 56, with its
gradients, holds beyond its results.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from examples.resnet import resnet
from huggingface_hub import hf_hub_download

import meshcast as mc

from .. import peaks
from ..exporting import exported
from ..harness import Row, assert_agree, best_times, eager, peak_bytes, random_pair, synced, threads

NAME, TRAINING_BATCH = "microsoft/resnet-50", 16
# Twice the multiply-adds of the convolutions and the classifier, for one image.
IMAGE_FLOPS = 8.18e9


class Peer(torch.nn.Module):
    def __init__(self, memory_format: torch.memory_format) -> None:
        super().__init__()
        model = transformers.ResNetForImageClassification.from_pretrained(NAME)
        self.model, self.memory_format = model.to(memory_format=memory_format), memory_format

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.model(images.contiguous(memory_format=self.memory_format)).logits


def peers(is_frozen: bool) -> dict[str, Peer]:
    compiled = Peer(torch.channels_last)
    # Freezing lets it fold the norms into the weights, and pack those.
    compiled.compile(dynamic=False, options={"freezing": is_frozen})
    return {
        "PyTorch": Peer(torch.contiguous_format),
        "PyTorch, channels last": Peer(torch.channels_last),
        "PyTorch, compiled": compiled,
    }


def ours() -> mc.nn.Module:
    model = resnet()
    model.load_state_dict(mc.load(hf_hub_download(NAME, "model.safetensors")))
    return model


def trainer(side: Any, model: Any, images: Any) -> Callable[[], Any]:
    optimizer = side.optim.SGD(model.train().parameters(), lr=1e-4, momentum=0.9)
    labels = side.arange(TRAINING_BATCH)

    def step() -> Any:
        optimizer.zero_grad()
        loss = side.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def training() -> Row:
    images, peer_images = random_pair(TRAINING_BATCH, 3, 224, 224)
    step = trainer(mc, ours(), images)
    others = {
        name: trainer(torch, peer, peer_images) for name, peer in peers(is_frozen=False).items()
    }
    losses = [step(), step()]
    for other in others.values():
        assert_agree(losses, [other(), other()], 1e-3)
    own, *times = best_times(synced(step), *map(eager, others.values()), rounds=3)
    work = f"a training step, batch {TRAINING_BATCH}"
    share = peaks.computing(3 * TRAINING_BATCH * IMAGE_FLOPS, own)
    return Row(work, own, *min(zip(times, others, strict=True)), 1, of_peak=share)


@torch.no_grad()
@mc.no_grad()
def inference(batch: int) -> Iterator[Row]:
    images, peer_images = random_pair(batch, 3, 224, 224)
    compiled = mc.compile(ours().eval())
    others = {name: peer.eval() for name, peer in peers(is_frozen=True).items()}
    session = exported(others["PyTorch"], {"images": peer_images})
    feed = {"images": peer_images.numpy()}
    assert_agree([compiled(images), compiled(images)], session.run(None, feed) * 2)
    for other in others.values():
        assert_agree(compiled(images), other(peer_images))
    own, onnx, *times = best_times(
        synced(lambda: compiled(images)),
        eager(lambda: session.run(None, feed)),
        *(eager(lambda other=other: other(peer_images)) for other in others.values()),
        rounds=8,
    )
    work, share = f"compiled inference, batch {batch}", peaks.computing(batch * IMAGE_FLOPS, own)
    yield Row(work, own, onnx, "ONNX Runtime", 1.1, of_peak=share)
    yield Row(work, own, *min(zip(times, others, strict=True)), None)


def scratch(batch: int) -> int:
    x, seed = mc.randn((batch, 64, 56, 56)), mc.randn((batch, 64, 56, 56))
    weight = mc.randn((64, 64, 3, 3))
    leaves = [x.requires_grad_(), weight.requires_grad_()]

    def work() -> Any:
        y = mc.nn.functional.conv2d(x, weight, padding=1)
        return y, mc.grad([y], leaves, [seed])

    return peak_bytes(work) - 4 * (x.size + seed.size + weight.size)


def rows() -> Iterator[Row]:
    with threads(2):
        yield training()
        for batch in 1, 8:
            yield from inference(batch)
        yield Row("a convolution's scratch, batch 64", scratch(64), scratch(4), "batch 4", 1, "B")
