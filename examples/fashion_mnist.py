"""A residual network: `mpirun -n 4 python fashion_mnist.py`. After a stop or a kill, run it again."""

import gzip

import numpy as np

import fastdist as fd
from fastdist import nn

FILES = "/usr/share/datasets/fashion-mnist/{}-ubyte.gz"  # from Debian's dataset-fashion-mnist
read = lambda name: np.frombuffer(gzip.open(FILES.format(name)).read(), np.uint8)
images = lambda split: read(f"{split}-images-idx3")[16:].reshape(-1, 28, 28, 1) / np.float32(255)
train, test = ((images(split), read(f"{split}-labels-idx1")[8:]) for split in ("train", "t10k"))

fd.set_seed(0)
conv = lambda a, b: nn.Sequential(nn.Conv2D(a, b, 3, bias=False), nn.BatchNorm(b, activation="relu"))
stage = lambda a, b: nn.Sequential(conv(a, b), nn.MaxPool2D(2), nn.Residual(conv(b, b)))
network = nn.Sequential(stage(1, 32), stage(32, 64), nn.Flatten(), nn.Dropout(0.3), nn.Dense(7 * 7 * 64, 10))

flip = lambda x, random: np.where(random.uniform((1, 1, 1)) < 0.5, x[:, :, ::-1], x)
settings = {"optimizer": nn.AdamW(network.parameters(), 0.003), "epochs": 6, "schedule": "cosine"}
model = fd.fit(network, train, validation=test, transform=flip, out="runs/fashion", resume=True, **settings)
