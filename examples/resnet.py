"""A ResNet with bottleneck blocks. Its parameters have the names that transformers gives them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import meshcast as mc
from meshcast import nn
from meshcast.nn import functional as F


class Normalized(nn.Module):
    """A convolution, a batch norm and perhaps a ReLU."""

    def __init__(self, inputs: int, outputs: int, size: int, stride: int, relu: bool) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        self.normalization, self.relu = nn.BatchNorm2d(outputs), relu
        nn.init.kaiming_normal_(self.convolution.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, x: mc.Tensor) -> Any:
        x = self.normalization(self.convolution(x))
        return F.relu(x) if self.relu else x


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        keeps_shape, narrow = inputs == outputs and stride == 1, outputs // 4
        self.shortcut = (
            nn.Identity() if keeps_shape else Normalized(inputs, outputs, 1, stride, relu=False)
        )
        self.layer = nn.Sequential(
            Normalized(inputs, narrow, 1, 1, relu=True),
            Normalized(narrow, narrow, 3, stride, relu=True),
            Normalized(narrow, outputs, 1, 1, relu=False),
        )

    def forward(self, x: mc.Tensor) -> Any:
        return F.relu(self.layer(x) + self.shortcut(x))


def chain(**modules: nn.Module) -> nn.Module:
    return nn.Sequential(modules)


def stage(inputs: int, outputs: int, stride: int, depth: int) -> nn.Module:
    first = Bottleneck(inputs, outputs, stride)
    rest = (Bottleneck(outputs, outputs, 1) for _ in range(depth - 1))
    return chain(layers=nn.Sequential(first, *rest))


def resnet(classes: int = 1000, depths: Sequence[int] = (3, 4, 6, 3), stem: int = 64) -> nn.Module:
    """Returns a model that maps images to logits. The defaults make ResNet-50."""
    widths = [stem, *(4 * stem << i for i in range(len(depths)))]
    stages = (
        stage(inputs, outputs, 2 if i else 1, depths[i])
        for i, (inputs, outputs) in enumerate(pairwise(widths))
    )
    return chain(
        resnet=chain(
            embedder=chain(embedder=Normalized(3, stem, 7, 2, True), pooler=nn.MaxPool2d(3, 2, 1)),
            encoder=chain(stages=nn.Sequential(*stages)),
            pooler=nn.AdaptiveAvgPool2d(1),
        ),
        classifier=nn.Sequential(nn.Flatten(), nn.Linear(widths[-1], classes)),
    )
