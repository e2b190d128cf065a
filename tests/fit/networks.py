"""A network with a bit of everything, and a job that trains it. As a program, it is each rank of that job."""

import json
import sys
import warnings

import numpy as np

import fastdist as fd
from fastdist import nn

WIDE = {"dtype": "float64"}
GENERATOR = np.random.default_rng(0)
Y = GENERATOR.integers(0, 3, 37)
X = GENERATOR.normal(size=(37, 6, 6, 1)) + Y[:, None, None, None] * np.linspace(-1, 1, 6)[:, None, None]


class Gain(nn.Layer):
    def __init__(self):
        self.factor = fd.Variable(1.0)

    def forward(self, x, training):
        self.x = x
        return x * self.factor.value

    def backward(self, dy):
        self.factor.grad += (dy * self.x).sum()
        return dy * self.factor.value


def residual_network():
    def block():
        return nn.Conv2D(4, 4, 3, bias=False, **WIDE), nn.BatchNorm(4, activation="relu", **WIDE)

    stem = nn.Conv2D(1, 4, 3, bias=False, **WIDE), nn.BatchNorm(4, activation="relu", **WIDE), nn.MaxPool2D(2)
    head = nn.Flatten(), nn.Dropout(0.3), nn.Dense(36, 3, **WIDE)
    return nn.Sequential(*stem, nn.Residual(nn.Sequential(*block(), *block())), Gain(), *head)


def flip(x, random):
    noise = 0.1 * random.normal(x.shape[1:])
    return (
        np.stack([np.fliplr(each) if f else each for each, f in zip(x, random.integers(2), strict=True)])
        + noise
    )


def plain_mean_loss(outputs, y):
    """Written with no thought of ranks."""
    error = outputs - np.eye(3)[y]
    return (error**2).mean(), 2 * error / error.size


def job(out, own_loss=False, **options):
    """The last batch has two examples, so that some ranks get none."""
    fd.set_seed(fd.world().rank)  # only rank 0's counts
    network = residual_network()
    options |= {"loss": plain_mean_loss} if own_loss else {}
    options |= {
        "optimizer": nn.AdamW(network.parameters(), 0.01),
        "epochs": 3,
        "batch_size": 7,
        "schedule": "cosine",
    }
    fd.fit(network, (X, Y), validation=(X[:9], Y[:9]), transform=flip, out=out, resume=True, **options)


if __name__ == "__main__":
    sys.modules["matplotlib"] = None
    warnings.filterwarnings("ignore", ".*adds to the grad of layers.4.factor")  # as Gain is meant to
    for arguments in json.loads(sys.argv[1]):
        job(**arguments)
