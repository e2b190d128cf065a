"""The data, the module and the checks that the tests of whole jobs share."""

import sys

import pytest
import torch
from torch import nn

from tests.torch.fit_networks import bits_of
from tests.torch.support import normal

X = normal(24, 4)
Y = X[:, :3].argmax(1)
PAIRS = list(zip(X, Y, strict=True))
SHORT = {"epochs": 2, "batch_size": 8}


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)


def linear(dtype=torch.float64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Dropout(0.0), nn.Linear(5, 3)).to(dtype)


def assert_resumes_as_unbroken(train, folder, stops=(2, 4)):
    """`train(**options)` makes every object anew, as a new process would."""
    whole = train()
    for step in stops:
        train(out=folder, resume=True, max_steps=step)
    assert bits_of(train(out=folder, resume=True)) == bits_of(whole)
    return whole


class Counting(torch.utils.data.Dataset):
    def __init__(self, count, shift=0.0):
        self.count, self.shift, self.reads = count, shift, 0

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        self.reads += 1
        return X[row % 24] + self.shift, Y[row % 24]


class WithoutRate(torch.optim.Optimizer):
    """As Transformers' Adafactor, it chooses its own rate, and keeps float32 slots for any weights."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": None})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            squares = self.state[parameter].setdefault("squares", torch.ones(parameter.shape))
            squares += parameter.grad.float().square()
            parameter -= (parameter.grad / squares.sqrt()).to(parameter.dtype)
