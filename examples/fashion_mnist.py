"""Train a small residual network on Fashion-MNIST, with `fd.fit`.

    apt install dataset-fashion-mnist
    mpirun -n 4 python examples/fashion_mnist.py

If the run is stopped or killed, repeat the command, and it resumes.
"""

import gzip
from pathlib import Path

import numpy as np

import fastdist as fd
from fastdist import nn

FOLDER = Path("/usr/share/datasets/fashion-mnist")


def read_bytes(name, header_size):
    with gzip.open(FOLDER / name) as file:
        return np.frombuffer(file.read(), np.uint8, offset=header_size)


def read_split(split):
    """Return the images, with their channel last and pixels from 0 to 1, and the labels."""
    pixels = read_bytes(f"{split}-images-idx3-ubyte.gz", header_size=16)
    labels = read_bytes(f"{split}-labels-idx1-ubyte.gz", header_size=8)
    images = pixels.reshape(-1, 28, 28, 1) / np.float32(255)
    return images, labels


def convolution(in_channels, out_channels):
    return nn.Sequential(
        nn.Conv2D(in_channels, out_channels, 3, bias=False),
        nn.BatchNorm(out_channels, activation="relu"),
    )


def stage(in_channels, out_channels):
    """Return layers that halve an image's height and width."""
    return nn.Sequential(
        convolution(in_channels, out_channels),
        nn.MaxPool2D(2),
        nn.Residual(convolution(out_channels, out_channels)),
    )


def flip_at_random(images, random):
    """Mirror about half of the images. `random` draws the same numbers on any number of ranks."""
    flipped = random.uniform((1, 1, 1)) < 0.5  # one draw for each image
    return np.where(flipped, images[:, :, ::-1], images)


fd.set_seed(0)  # for the first weights
network = nn.Sequential(
    stage(1, 32),
    stage(32, 64),
    nn.Flatten(),
    nn.Dropout(0.3),
    nn.Dense(7 * 7 * 64, 10),
)

model = fd.fit(
    network,
    read_split("train"),
    validation=read_split("t10k"),
    transform=flip_at_random,
    optimizer=nn.AdamW(network.parameters(), learning_rate=0.003),
    schedule="cosine",
    epochs=6,
    out="runs/fashion",
    resume=True,
)
