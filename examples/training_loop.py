"""A whole training loop to copy: `mpirun -n 4 python training_loop.py`. Run it again and it resumes."""

from pathlib import Path

import numpy as np

import fastdist as fd
from fastdist import nn

EPOCHS, CHECKPOINT = 8, Path("spiral.safetensors")

# Three interleaved spirals. Every rank makes the same data, and the sampler picks its rows.
rng = np.random.default_rng(0)
labels, radius = rng.integers(3, size=3000), rng.uniform(0.2, 1, 3000)
angle = 2 * np.pi * (labels / 3 + radius / 2) + rng.normal(0, 0.15, 3000)
points = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1)

comm = fd.world()
strategy = fd.MultiWorkerMirroredStrategy()
with strategy.scope():
    model = nn.Sequential(
        nn.Dense(2, 64, bias=False, seed=1), nn.BatchNorm(64, activation="relu"), nn.Dense(64, 3, seed=2)
    )
    optimizer = nn.Adam(model.parameters(), learning_rate=0.02)
    ema = fd.ExponentialMovingAverage(0.9, zero_debias=True)
state = {"model": model, "optimizer": optimizer, "ema": ema}
sampler = fd.ShardedSampler(2500, global_batch_size=100, comm=comm)


def train_step(x, y):
    loss, dlogits = nn.softmax_cross_entropy(model(x, training=True), y)  # the loss of the global batch
    model.backward(dlogits)
    optimizer.step()
    ema.apply(model.parameters())
    return loss


resuming = comm.broadcast(CHECKPOINT.exists())  # all ranks must decide alike
start = fd.load_checkpoint(CHECKPOINT, state, comm=comm)["epoch"] if resuming else 0
for epoch in range(start, EPOCHS):
    sampler.set_epoch(epoch)
    for rows in sampler:
        result = strategy.run(train_step, args=(points[rows], labels[rows]))
    fd.save_checkpoint(CHECKPOINT, {**state, "epoch": epoch + 1}, comm=comm)

    if comm.rank == 0:  # reading never communicates, so one rank may evaluate alone
        with ema.swapped():
            accuracy = np.mean(model(points[2500:], training=False).argmax(1) == labels[2500:])
        print(f"epoch {epoch + 1}: loss {strategy.local_results(result)[0]:.4f}, accuracy {accuracy:.3f}")
