"""Modules and data for `fd.fit`, and the plain PyTorch loop that is their oracle."""

import contextlib
import copy
import io
import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import fastdist as fd
from tests.torch.support import normal


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(True))


class UNet(nn.Module):
    """Its skipped activations wait in a list on `self`."""

    def __init__(self, dropout):
        super().__init__()
        self.down, self.up = (
            nn.ModuleList([block(2, 4), block(4, 8)]),
            nn.ModuleList([block(16, 4), block(8, 4)]),
        )
        self.middle, self.head = nn.Sequential(block(8, 8), nn.Dropout2d(dropout)), nn.Conv2d(4, 3, 1)
        self.skipped = []

    def forward(self, x):
        for layer in self.down:
            self.skipped.append(layer(x))
            x = functional.max_pool2d(self.skipped[-1], 2)
        x = self.middle(x)
        for layer in self.up:
            x = layer(torch.cat([functional.interpolate(x, scale_factor=2), self.skipped.pop()], 1))
        return self.head(x)


class Transformer(nn.Module):
    """It has two inputs, tied weights and a layer that is never used."""

    def __init__(self, dropout):
        super().__init__()
        self.embedding, self.places = nn.Embedding(11, 16), nn.Parameter(torch.randn(6, 16))
        layer = nn.TransformerEncoderLayer(16, 2, 32, dropout, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head, self.unused = nn.Linear(16, 11), nn.Linear(2, 2)
        self.head.weight = self.embedding.weight

    def forward(self, tokens, padding):
        return self.head(
            self.encoder(self.embedding(tokens) + self.places, src_key_padding_mask=padding)[:, 0]
        )


class Shapes(torch.utils.data.Dataset):
    """Pictures with a class for each pixel. It augments them from all three global generators."""

    def __init__(self, count, augments, seed=0):
        self.x, self.augments = normal(count, 2, 8, 8, seed=seed), augments

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        x = self.x[row]
        if self.augments:
            x = x.flip(2) if random.random() < 0.5 else x
            x = x.roll(np.random.randint(8), 1) + torch.randn(x.shape) / 10  # noqa: NPY002
        return x, (x > 0).sum(0)


def sentences(count, seed=0):
    """The label is the second token."""
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(11, (count, 6), generator=generator)
    padding = torch.arange(6) >= torch.randint(2, 7, (count, 1), generator=generator)
    return torch.utils.data.StackDataset(
        torch.utils.data.StackDataset(tokens=tokens, padding=padding), tokens[:, 1]
    )


def unet(randomness):
    torch.manual_seed(0)
    return UNet(0.2 * randomness), Shapes(37, randomness), Shapes(5, False, 1)


def transformer(randomness):
    torch.manual_seed(0)
    return Transformer(0.1 * randomness), sentences(37), sentences(5, 1)


def mlp(dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(dropout), nn.Linear(8, 3)
    ).double()


def rows(count=24, seed=0):
    x = normal(count, 4, seed=seed)
    return x, x[:, :3].argmax(1)


def sgd(module):
    """Adam would magnify the rounding in gradients that are truly zero, as of a bias before a batch norm."""
    return torch.optim.SGD(module.parameters(), 0.05, momentum=0.9, weight_decay=0.01)


def quietly(*arguments, **options):
    with contextlib.redirect_stdout(io.StringIO()):
        return fd.fit(*arguments, **options)


def plain_loop(
    module, data, make_optimizer=sgd, loss=functional.cross_entropy, epochs=2, batch_size=16, rate=None
):
    """Return a trained copy, the average of its parameters, and each epoch's mean loss."""
    module = copy.deepcopy(module)
    data = torch.utils.data.TensorDataset(*data) if isinstance(data, tuple) else data
    optimizer, sampler = make_optimizer(module), fd.ShardedSampler(len(data), batch_size, comm=None)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, rate or (lambda step: 1))
    average, losses, step = {name: p.detach().clone() for name, p in module.named_parameters()}, [], 0
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        losses.append(0)
        for batch in sampler:
            x, y = torch.utils.data.default_collate([data[row] for row in batch])
            value = loss(
                module(**x) if isinstance(x, dict) else module(*x) if isinstance(x, list) else module(x), y
            )
            optimizer.zero_grad()
            value.backward()
            optimizer.step()
            schedule.step()
            decay, step = min(0.99, (1 + step) / (10 + step)), step + 1
            average = {n: decay * average[n] + (1 - decay) * p.detach() for n, p in module.named_parameters()}
            losses[-1] += value.item() * len(batch) / len(data)
    return module, average, losses


def assert_matches_plain_loop(module, data, make_optimizer=sgd, tolerance=1e-10, rate=None, **options):
    """`options` are for `fit`. Return its model, and the loop's module."""
    options = {"epochs": 2, "batch_size": 16} | options
    shared = {name: options[name] for name in ("loss", "epochs", "batch_size") if name in options}
    expected, average, losses = plain_loop(module, data, make_optimizer, rate=rate, **shared)
    schedule = rate and (lambda step, steps: rate(step))
    model = quietly(module, data, optimizer=make_optimizer(module), schedule=schedule, **options)
    found = dict(module.named_parameters()), dict(model.network.named_parameters())
    wanted = dict(expected.named_parameters()), average
    torch.testing.assert_close(found, wanted, rtol=0, atol=tolerance)
    np.testing.assert_allclose([line["train_loss"] for line in model.history], losses, 0, tolerance)
    return model, expected


def bits_of(model):
    state = model.network.state_dict()
    weights = {name: tensor.to_dense().numpy().tobytes() for name, tensor in state.items()}
    return weights, [{k: v for k, v in line.items() if k != "samples_per_second"} for line in model.history]
