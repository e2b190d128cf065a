"""A real ResNet-18, built here because timm and torchvision would tie the tests to one build of torch."""

import copy

import pytest

pytest.importorskip("torch")

import torch
from safetensors.torch import load_file
from torch import nn

import fastdist.torch as fdt
from tests.torch.support import gradients_of, normal

pytestmark = pytest.mark.slow


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        projection = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)]
        self.downsample = nn.Sequential(*projection if stride > 1 else [])

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        y += self.downsample(x)
        return y.relu_()


@pytest.fixture(scope="module")
def resnet():
    hub = pytest.importorskip("huggingface_hub")
    layers = {"conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False), "bn1": nn.BatchNorm2d(64)}
    layers |= {"relu": nn.ReLU(inplace=True), "pool": nn.MaxPool2d(3, 2, 1)}
    for stage, (inputs, outputs) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        layers[f"layer{stage}"] = nn.Sequential(Block(inputs, outputs), Block(outputs, outputs))
    layers |= {"average": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "fc": nn.Linear(512, 1000)}
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    model.load_state_dict(load_file(hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model


def results(model, x):
    logits = model(x)
    nn.functional.cross_entropy(logits, torch.arange(len(x)) * 100).backward()
    groups = {"logits": [logits], "gradients": gradients_of(model).values()}
    groups["statistics"] = [tensor for name, tensor in model.named_buffers() if "running" in name]
    return {name: torch.cat([t.detach().double().ravel() for t in group]) for name, group in groups.items()}


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("training", [False, True])
def test_a_pretrained_resnet_is_unchanged_by_convert(resnet, training, memory_format):
    def run(dtype, convert):
        model = convert(copy.deepcopy(resnet).train(training).to(dtype, memory_format=memory_format))
        return results(
            model, normal(4, 3, 96, 96, dtype=torch.float32).to(dtype, memory_format=memory_format)
        )

    def error(found):
        return {name: ((found[name] - exact[name]).norm() / exact[name].norm()).item() for name in exact}

    exact = run(torch.float64, lambda model: model)
    assert max(error(run(torch.float64, fdt.convert)).values()) < 1e-11
    ours, theirs = error(run(torch.float32, fdt.convert)), error(run(torch.float32, lambda model: model))
    print(f"float32 error against float64: converted {ours}, plain {theirs}")
    # Float32 rounding is whatever torch's own float32 result loses.
    assert all(ours[name] <= 3 * theirs[name] + 1e-7 for name in ("logits", "statistics")), (ours, theirs)
    # A ReLU that rounds to the other side of zero moves the gradients by up to 2e-3, in plain torch too.
    assert ours["gradients"] < 1e-2
