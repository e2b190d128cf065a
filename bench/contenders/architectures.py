"""Published networks in plain PyTorch, written from their papers' descriptions. resnet.py has the ResNets."""

import itertools

import torch
from torch import nn

from bench.contenders.resnet import classifier, normalized_convolution


class Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


class Joined(nn.ModuleList):
    """Joins the outputs of its branches along the channels."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([branch(x) for branch in self], 1)


class Gated(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * super().forward(x)


class ChannelsLast(nn.Sequential):
    """Layers that work on the last axis, applied to a picture's channels."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Scale(nn.Module):
    def __init__(self, width: int, first: float) -> None:
        super().__init__()
        self.factor = nn.Parameter(torch.full((width,), first))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.factor


def _rectified(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Sequential:
    return normalized_convolution(inputs, outputs, size, stride).append(nn.ReLU(inplace=True))


def unet(classes: int, widths: tuple[int, ...] = (32, 64, 128), inputs: int = 3) -> nn.Sequential:
    """U-Net (Ronneberger et al., 2015), with padding and batch norm. It gives each pixel a class."""
    width, *deeper = widths
    level = nn.Sequential(_rectified(inputs, width), _rectified(width, width))
    if deeper:
        inner = unet(0, tuple(deeper), width)
        detour = nn.Sequential(nn.MaxPool2d(2), inner, nn.ConvTranspose2d(deeper[0], width, 2, stride=2))
        level.extend(
            [Joined([nn.Identity(), detour]), _rectified(2 * width, width), _rectified(width, width)]
        )
    return level.append(nn.Conv2d(width, classes, 1)) if classes else level


# Each stage's expansion, width, blocks, first stride and window.
_MOBILENET_V2 = [
    (1, 16, 1, 1, 3),
    (6, 24, 2, 2, 3),
    (6, 32, 3, 2, 3),
    (6, 64, 4, 2, 3),
    (6, 96, 3, 1, 3),
    (6, 160, 3, 2, 3),
    (6, 320, 1, 1, 3),
]
_EFFICIENTNET_B0 = [
    (1, 16, 1, 1, 3),
    (6, 24, 2, 2, 3),
    (6, 40, 2, 2, 5),
    (6, 80, 3, 2, 3),
    (6, 112, 3, 1, 5),
    (6, 192, 4, 2, 5),
    (6, 320, 1, 1, 3),
]


def _inverted_residuals(
    stages: list[tuple[int, int, int, int, int]], activation: type[nn.Module], gated: bool, classes: int
) -> nn.Sequential:
    def activated(*arguments: int) -> nn.Sequential:
        return normalized_convolution(*arguments).append(activation(inplace=True))

    network, inputs = nn.Sequential(activated(3, 32, 3, 2)), 32
    for expansion, outputs, blocks, first_stride, size in stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            wide = inputs * expansion
            parts: list[nn.Module] = [activated(inputs, wide, 1)] if expansion > 1 else []
            parts.append(activated(wide, wide, size, stride, wide))
            if gated:
                squeeze, excite = nn.Conv2d(wide, inputs // 4, 1), nn.Conv2d(inputs // 4, wide, 1)
                parts.append(Gated(nn.AdaptiveAvgPool2d(1), squeeze, activation(), excite, nn.Sigmoid()))
            parts.append(normalized_convolution(wide, outputs, 1))
            network.append(Residual(*parts) if stride == 1 and inputs == outputs else nn.Sequential(*parts))
            inputs = outputs
    return network.extend([activated(inputs, 1280, 1), *classifier(1280, classes)])


def mobilenet_v2(classes: int) -> nn.Sequential:
    """MobileNetV2 (Sandler et al., 2018)."""
    return _inverted_residuals(_MOBILENET_V2, nn.ReLU6, False, classes)


def efficientnet_b0(classes: int) -> nn.Sequential:
    """EfficientNet-B0 (Tan and Le, 2019), without stochastic depth."""
    return _inverted_residuals(_EFFICIENTNET_B0, nn.SiLU, True, classes)


class Encoder(nn.Module):
    """The Transformer's encoder (Vaswani et al., 2017), with learned positions. It classifies a sequence."""

    def __init__(self, classes: int, words: int = 1000, length: int = 64, width: int = 256) -> None:
        super().__init__()
        self.words = nn.Embedding(words, width)
        self.positions = nn.Parameter(torch.randn(length, width) * 0.02)
        layers = [nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(4)]
        self.layers, self.head = nn.Sequential(*layers), nn.Linear(width, classes)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(self.words(tokens) + self.positions[: tokens.shape[1]]).mean(1))


class VisionTransformer(nn.Module):
    """ViT (Dosovitskiy et al., 2021), in the tiny size of Touvron et al. (2021)."""

    def __init__(self, classes: int, side: int = 224, width: int = 192) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, 16, stride=16)
        self.token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(torch.randn(1 + (side // 16) ** 2, width) * 0.02)
        layers = [
            nn.TransformerEncoderLayer(width, 3, 4 * width, 0, "gelu", batch_first=True, norm_first=True)
            for _ in range(12)
        ]
        self.layers = nn.Sequential(*layers)
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, classes))

    def forward(self, pictures: torch.Tensor) -> torch.Tensor:
        patches = self.patches(pictures).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.token.expand(patches.shape[0], -1, -1), patches], 1)
        return self.head(self.layers(tokens + self.positions[: tokens.shape[1]])[:, 0])


def convnext_tiny(classes: int) -> nn.Sequential:
    """ConvNeXt-T (Liu et al., 2022), without stochastic depth."""
    network = nn.Sequential(nn.Conv2d(3, 96, 4, stride=4), ChannelsLast(nn.LayerNorm(96)))
    for width, blocks in [(96, 3), (192, 3), (384, 9), (768, 3)]:
        if width > 96:
            network.extend(
                [ChannelsLast(nn.LayerNorm(width // 2)), nn.Conv2d(width // 2, width, 2, stride=2)]
            )
        for _ in range(blocks):
            mlp = [nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)]
            mixing = ChannelsLast(nn.LayerNorm(width), *mlp, Scale(width, 1e-6))
            network.append(Residual(nn.Conv2d(width, width, 7, padding=3, groups=width), mixing))
    return network.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LayerNorm(768), nn.Linear(768, classes)])


def densenet121(classes: int, growth: int = 32) -> nn.Sequential:
    """DenseNet-121 (Huang et al., 2017)."""

    def preactivated(inputs: int, outputs: int, size: int) -> nn.Sequential:
        convolution = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False)
        return nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(inplace=True), convolution)

    network, width = nn.Sequential(_rectified(3, 64, 7, 2), nn.MaxPool2d(3, stride=2, padding=1)), 64
    for block, layers in enumerate([6, 12, 24, 16]):
        if block > 0:
            network.extend([preactivated(width, width // 2, 1), nn.AvgPool2d(2, ceil_mode=True)])
            width //= 2
        for _ in range(layers):
            layer = nn.Sequential(preactivated(width, 4 * growth, 1), preactivated(4 * growth, growth, 3))
            network.append(Joined([nn.Identity(), layer]))
            width += growth
    return network.extend([nn.BatchNorm2d(width), nn.ReLU(inplace=True), *classifier(width, classes)])


def squeezenet(classes: int) -> nn.Sequential:
    """SqueezeNet (Iandola et al., 2016)."""
    network, inputs = nn.Sequential(nn.Conv2d(3, 96, 7, stride=2), nn.ReLU(inplace=True)), 96
    for index, squeezed in enumerate([16, 16, 32, 32, 48, 48, 64, 64]):
        if index in (0, 3, 7):
            network.append(nn.MaxPool2d(3, stride=2, ceil_mode=True))
        expand = Joined(nn.Conv2d(squeezed, 4 * squeezed, size, padding=size // 2) for size in (1, 3))
        network.extend([nn.Conv2d(inputs, squeezed, 1), nn.ReLU(inplace=True), expand, nn.ReLU(inplace=True)])
        inputs = 8 * squeezed
    head = [nn.Dropout(), nn.Conv2d(inputs, classes, 1), nn.ReLU(inplace=True)]
    return network.extend([*head, nn.AdaptiveAvgPool2d(1), nn.Flatten()])


def vgg11(classes: int) -> nn.Sequential:
    """The convolutions of VGG-11 (Simonyan and Zisserman, 2015), with batch norm, under one linear layer."""
    network, inputs = nn.Sequential(), 3
    for widths in [[64], [128], [256, 256], [512, 512], [512, 512]]:
        network.extend(itertools.starmap(_rectified, itertools.pairwise([inputs, *widths])))
        network.append(nn.MaxPool2d(2))
        inputs = widths[-1]
    return network.extend(classifier(inputs, classes))


def lenet5(classes: int) -> nn.Sequential:
    """LeNet-5 (LeCun et al., 1998), with all its maps connected and plain pooling."""
    features = [
        nn.Conv2d(1, 6, 5),
        nn.Tanh(),
        nn.AvgPool2d(2),
        nn.Conv2d(6, 16, 5),
        nn.Tanh(),
        nn.AvgPool2d(2),
    ]
    head = [nn.Linear(400, 120), nn.Tanh(), nn.Linear(120, 84), nn.Tanh(), nn.Linear(84, classes)]
    return nn.Sequential(*features, nn.Flatten(), *head)


def temporal_network(classes: int, inputs: int = 9, width: int = 100) -> nn.Sequential:
    """A temporal convolutional network (Bai et al., 2018), without weight norm. It classifies a signal."""

    def causal(dilation: int) -> list[nn.Module]:
        convolution = nn.Conv1d(width, width, 5, dilation=dilation)
        return [nn.ConstantPad1d((4 * dilation, 0), 0), convolution, nn.ReLU(inplace=True)]

    blocks = [Residual(*causal(2**level), *causal(2**level)) for level in range(5)]
    head = [nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(width, classes)]
    return nn.Sequential(nn.Conv1d(inputs, width, 1), *blocks, *head)
