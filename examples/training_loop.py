"""Write a training loop of your own, with a strategy, a moving average and checkpoints.

    mpirun -n 4 python examples/training_loop.py

If the run is stopped or killed, repeat the command, and it resumes.
"""

from pathlib import Path

import numpy as np

import fastdist as fd
from fastdist import nn

EPOCHS = 8
CHECKPOINT = Path("spiral.safetensors")


def make_spirals(count):
    """Return points on three interleaved spirals, and the spiral that each lies on."""
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=count)
    radius = rng.uniform(0.2, 1, count)
    angle = 2 * np.pi * (labels / 3 + radius / 2) + rng.normal(0, 0.15, count)
    points = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1)
    return points, labels


# Every rank makes the same data, and the sampler gives each its rows of every batch.
points, labels = make_spirals(3000)
train_points, train_labels = points[:2500], labels[:2500]
test_points, test_labels = points[2500:], labels[2500:]
comm = fd.world()
sampler = fd.ShardedSampler(len(train_points), global_batch_size=100, comm=comm)

# The variables that are made in the strategy's scope stay the same on every rank.
strategy = fd.MultiWorkerMirroredStrategy()
with strategy.scope():
    model = nn.Sequential(
        nn.Dense(2, 64, bias=False, seed=1),
        nn.BatchNorm(64, activation="relu"),
        nn.Dense(64, 3, seed=2),
    )
    optimizer = nn.Adam(model.parameters(), learning_rate=0.02)
    ema = fd.ExponentialMovingAverage(0.9, zero_debias=True)


def train_step(x, y):
    """Train on this rank's rows, and return the loss of the whole batch."""
    logits = model(x, training=True)
    loss, dlogits = nn.softmax_cross_entropy(logits, y)
    model.backward(dlogits)
    optimizer.step()  # adds up the ranks' gradients first
    ema.apply(model.parameters())
    return loss


state = {"model": model, "optimizer": optimizer, "ema": ema}
first_epoch = 0
if comm.broadcast(CHECKPOINT.exists()):  # rank 0 has the file, so it decides for all
    first_epoch = fd.load_checkpoint(CHECKPOINT, state, comm=comm)["epoch"]

for epoch in range(first_epoch, EPOCHS):
    sampler.set_epoch(epoch)
    for rows in sampler:
        losses = strategy.run(train_step, args=(train_points[rows], train_labels[rows]))
    fd.save_checkpoint(CHECKPOINT, {**state, "epoch": epoch + 1}, comm=comm)

    if comm.rank == 0:  # inference never communicates, so one rank may evaluate alone
        last_loss = strategy.local_results(losses)[0]
        with ema.swapped():  # the model has the averaged weights inside this block
            predicted = model(test_points, training=False).argmax(axis=1)
        accuracy = np.mean(predicted == test_labels)
        print(f"epoch {epoch + 1}: loss {last_loss:.4f}, accuracy {accuracy:.3f}")
