"""Runs whose bits must not depend on the ranks. As a program, it is each rank of a launch that makes some."""

import contextlib
import json
import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy as np

import fastdist as fd
from fastdist import _core, nn
from fastdist._backend import CPU
from fastdist._cli.networks import NETWORKS, build_network
from fastdist.nn import _sums

SHAPES = {"mlp": (20,), "cnn": (8, 8, 1), "cnn1d": (12, 2), "resnet": (4, 4, 1), "own": (6, 6, 1)}
SHAPES["clipped"] = SHAPES["own"]
assert SHAPES.keys() > NETWORKS.keys()


class Gain(nn.Layer):
    def __init__(self, dtype):
        self.factor = fd.Variable(np.ones(4, dtype))

    def forward(self, x, training):
        self.x = x
        return x * self.factor.value

    def backward(self, dy):
        nn.add_gradient(self.factor, dy * self.x)
        return dy * self.factor.value


class Masked(nn.Layer):
    """It also gives its norm channels-first data, and several rows for each example."""

    def __init__(self, dtype):
        self.norm = nn.BatchNorm(4, channel_axis=1, dtype=dtype)

    def forward(self, x, training):
        self.shape = x.shape
        rows = x.reshape(len(x) * 3, 3, 4).mT
        return self.norm(rows, training, mask=rows[:, 0] < 1).mT.reshape(x.shape)

    def backward(self, dy):
        return self.norm.backward(dy.reshape(len(dy) * 3, 3, 4).mT).mT.reshape(self.shape)


def own_network(dtype):
    wide = {"dtype": dtype}
    stem = nn.Conv2D(1, 4, 3, **wide), nn.BatchNorm(4, activation="relu", **wide), nn.MaxPool2D(2)
    block = nn.Residual(nn.Sequential(nn.Dense(4, 4, **wide), nn.BatchNorm(4, renorm=True, **wide)))
    head = nn.Dense(36, 40, **wide), nn.BatchNorm(40, defer_updates=True, **wide), nn.Dense(40, 3, **wide)
    return nn.Sequential(
        *stem, block, nn.ReLU(), Gain(dtype), Masked(dtype), nn.Flatten(), nn.Dropout(0.2), *head
    )


def train(out, name, max_steps=None):
    """`name` is like mlp-float32-37. An epoch is two whole batches, and one of two examples."""
    model, dtype, batch = name.split("-")[:3]
    rng, examples = np.random.default_rng(0), 2 * int(batch) + 2
    y = np.arange(examples) % 3
    x = (rng.normal(size=(examples, *SHAPES[model])).T + y).T.astype(dtype)
    fd.set_seed(0)
    network = build_network(model, x.shape[1:], 3, dtype=dtype) if model in NETWORKS else own_network(dtype)
    optimizer = nn.Adam(network.parameters(), 0.01, max_grad_norm=0.1 if model == "clipped" else None)
    options = {"epochs": 2, "batch_size": int(batch), "max_steps": max_steps, "out": out, "resume": True}
    fd.fit(network, (x, y), validation=(x[:40], y[:40]), optimizer=optimizer, transform=noisy, **options)


def noisy(x, random):
    return x + 0.1 * random.normal(x.shape[1:]).astype(x.dtype)


def hand_written_loop(strategy, sampled=False):
    """The weights and the losses, as bytes."""
    rng, losses = np.random.default_rng(0), []
    x, y, weights = rng.normal(size=(80, 6, 6, 1)).astype("f"), rng.integers(0, 3, 80), rng.random(80)
    fd.set_seed(0)
    with strategy.scope():
        network, state = own_network("float32"), {}
        optimizer = nn.SGD(network.parameters(), 0.1, momentum=0.9)
        fd.batch_normalize(x[:0], state, training=False, convnet=True, seed=0)
        for_state = nn.SGD([state["gamma"]], 0.1)

    def step(batch):
        x, y, weights = batch
        x, saved = fd.batch_normalize(x, state, training=True, convnet=True, return_saved=True)
        for _ in range(2):  # gradients accumulate
            loss, dy = nn.softmax_cross_entropy(network(x), y, weights, "mean")
            dx = network.backward(dy)
            network.layers[0].weight.grad *= 0.5
        state["gamma"].grad += fd.batch_norm_backward(dx, saved).dgamma
        network.apply_updates()
        optimizer.step()
        for_state.step()
        return loss

    sampler = fd.ShardedSampler(80, 39, comm="auto" if sampled else None, reproducible=True)
    batches = [(x[rows], y[rows], weights[rows]) for rows in sampler]
    for batch in batches if sampled else strategy.distribute_dataset(batches):
        losses.append(strategy.local_results(strategy.run(step, (batch,)))[0])
    arrays = [*network.state_dict().values(), *(v.numpy() for v in state.values()), *losses]
    return b"".join(np.asarray(array).tobytes() for array in arrays)


@contextlib.contextmanager
def reversed_order(of):
    """Each rank takes its own terms of one kind of sum backwards."""
    by_grain, sum_rows, weight_gradients = CPU.sum_by_grain, _core.sum_rows, CPU.weight_gradients
    add_product = _sums.Backward.add_product

    def grains(operands, edges, statistics=None, dy=None):
        table = by_grain(operands, edges, statistics, dy)
        return table[::-1].copy() if (dy is None) == (of == "moments") else table

    def rows(matrix, edges):
        sums = sum_rows(matrix, edges)
        return sums[::-1].copy() if matrix.shape[1] == 3 else sums

    def subtrees(window, images, dy, leaves):
        return weight_gradients(window, images[::-1].copy(), dy[::-1].copy(), leaves)

    def factors(backward, *arguments):
        add_product(backward, *arguments)
        gradient, terms = backward.waiting[-1]
        if len(terms) == 2:
            backward.waiting[-1] = gradient, tuple(factor[::-1].copy() for factor in terms)

    with (
        {
            "moments": mock.patch.object(CPU, "sum_by_grain", grains),
            "backward": mock.patch.object(CPU, "sum_by_grain", grains),
            "bias": mock.patch.object(_core, "sum_rows", rows),
            "subtrees": mock.patch.object(CPU, "weight_gradients", subtrees),
            "factors": mock.patch.object(_sums.Backward, "add_product", factors),
        }[of],
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "This run will not give the same bits")
        yield


if __name__ == "__main__":
    sys.modules["matplotlib"] = None
    _sums._BUCKET_BYTES = 4096  # so that these small networks send ahead, as large ones do
    folder = Path(sys.argv[1])
    for job in json.loads(sys.argv[2]):
        if job.get("name") == "loop":
            result = hand_written_loop(fd.MultiWorkerMirroredStrategy(reproducible=True), sampled=True)
            if fd.world().rank == 0:
                (folder / job["out"]).write_bytes(result)
            continue
        with reversed_order(job.pop("reverse")) if "reverse" in job else contextlib.nullcontext():
            train(folder / job.pop("out"), **job)
