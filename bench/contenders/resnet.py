"""The ResNets of He et al. (2015), and ResNeXt-50 (Xie et al., 2017), in plain PyTorch."""

import itertools

import torch
from torch import nn


def normalized_convolution(
    inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1
) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


def classifier(inputs: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, classes)]


class Block(nn.Module):
    def __init__(self, body: nn.Module, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = body
        self.shortcut = (
            nn.Identity() if inputs == outputs else normalized_convolution(inputs, outputs, 1, stride)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.body(x).add_(self.shortcut(x)).relu_()


def _basic_block(inputs: int, outputs: int) -> Block:
    stride = outputs // inputs
    body = nn.Sequential(
        normalized_convolution(inputs, outputs, 3, stride),
        nn.ReLU(inplace=True),
        normalized_convolution(outputs, outputs, 3),
    )
    return Block(body, inputs, outputs, stride)


def _stem() -> list[nn.Module]:
    pool = nn.MaxPool2d(3, stride=2, padding=1)
    return [normalized_convolution(3, 64, 7, stride=2), nn.ReLU(inplace=True), pool]


def resnet18(classes: int = 1000) -> nn.Sequential:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    return nn.Sequential(*_stem(), *map(_basic_block, widths, widths[1:]), *classifier(512, classes))


def resnet20(classes: int = 10, channels: int = 3) -> nn.Sequential:
    widths = [16, 16, 16, 16, 32, 32, 32, 64, 64, 64]
    return nn.Sequential(
        normalized_convolution(channels, 16, 3),
        nn.ReLU(inplace=True),
        *map(_basic_block, widths, widths[1:]),
        *classifier(64, classes),
    )


def resnet50(classes: int = 1000, groups: int = 1, narrowing: int = 4) -> nn.Sequential:
    """Build ResNet-50 with the stride in the 3×3 convolutions, as is usual today."""
    blocks = []
    for inputs, outputs in itertools.pairwise([64] + [256] * 3 + [512] * 4 + [1024] * 6 + [2048] * 3):
        width, stride = outputs // narrowing, 2 if outputs == 2 * inputs else 1
        body = nn.Sequential(
            normalized_convolution(inputs, width, 1),
            nn.ReLU(inplace=True),
            normalized_convolution(width, width, 3, stride, groups),
            nn.ReLU(inplace=True),
            normalized_convolution(width, outputs, 1),
        )
        blocks.append(Block(body, inputs, outputs, stride))
    return nn.Sequential(*_stem(), *blocks, *classifier(2048, classes))


def resnext50(classes: int = 1000) -> nn.Sequential:
    return resnet50(classes, groups=32, narrowing=2)
