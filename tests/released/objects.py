"""What the pickles in format_1/ hold. They were written by running this file with commit d1b52a5."""

import pickle
import sys
from pathlib import Path

import numpy as np

import fastdist as fd
from fastdist import nn

X, LABELS = np.sin(np.arange(96.0)).reshape(6, 4, 4, 1), np.arange(6) % 3
OPTIMIZERS = [(nn.SGD, {"momentum": 0.9}), (nn.Adam, {}), (nn.AdamW, {}), (nn.Adagrad, {})]


class Scale(nn.Layer):
    def __init__(self):
        self.factor = fd.Variable(2.0)

    def forward(self, x, training):
        self.cache = (x, self.factor)
        return x * self.factor.value

    def backward(self, dy):
        x, factor = self.cache
        factor.grad += (dy * x).sum()
        return dy * factor.value


def step(job):
    model = job["model"]
    model.backward(job["loss"](model(X), LABELS)[1])
    model.apply_updates()
    for optimizer in job["optimizers"]:
        optimizer.step()
    job["ema"].apply(model.parameters())
    job["ema"].apply({"first": model.parameters()[0].numpy()})
    job["functions"][0](job["smoothed"], model.parameters()[0], 0.5)
    model(X[:4])  # leaves an update pending


def outcome(job):
    arrays = [job["model"](X, training=False), job["smoothed"].numpy(), job["ema"].average("first").numpy()]
    return arrays + [job["ema"].average(parameter).numpy() for parameter in job["model"].parameters()]


def job():
    wide = {"dtype": "float64"}
    model = nn.Sequential(
        nn.Conv2D(1, 2, 3, bias=False, seed=0, **wide),
        nn.BatchNorm(2, activation="relu", defer_updates=True, **wide),
        nn.MaxPool2D(2),
        nn.Residual(nn.BatchNorm(2, renorm=True, **wide), nn.ReLU()),
        nn.GlobalAveragePool(),
        nn.Flatten(),
        Scale(),
        nn.Dense(2, 3, seed=1, **wide),
    )
    parameters = model.parameters()
    return {
        "model": model,
        "optimizers": [kind(parameters[i::4], 0.1, **extra) for i, (kind, extra) in enumerate(OPTIMIZERS)],
        "ema": fd.ExponentialMovingAverage(0.5, zero_debias=True),
        "smoothed": fd.Variable(np.zeros((3, 3, 1, 2)), name="smoothed", synchronization="on_read"),
        "loss": nn.softmax_cross_entropy,
        "functions": [fd.assign_moving_average, *(getattr(fd, name) for name in fd.__all__ if name != "nn")],
        "others": [fd.ShardedSampler(5, 2, comm=None), fd.moments([[1.0], [3.0]]), fd.get_strategy()],
    }


if __name__ == "__main__":
    import torch

    import fastdist.torch as fdt
    from tests.released import objects, torch_objects

    folder, made = Path(sys.argv[1]), objects.job()
    step(made)
    (folder / "numpy.pickle").write_bytes(pickle.dumps(made))
    fd.save_checkpoint(folder / "cached_weight.safetensors", {"layer": made["model"].layers[6]})
    step(made)
    np.savez(folder / "next_step.npz", *outcome(made))

    model = fdt.convert(torch_objects.model())
    ema = fdt.ModelEma(model, 0.5, zero_debias=True)
    model(torch_objects.X)
    ema.update()
    torch.save((model, ema), folder / "torch.pickle")
