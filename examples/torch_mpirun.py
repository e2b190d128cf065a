"""Train in a PyTorch loop of your own under `mpirun`, with synchronized batch norm and a moving average.

mpirun -n 3 python examples/torch_mpirun.py [--resume]
"""

import sys

import torch
from torch import nn

import fastdist as fd
import fastdist.torch as fdt

EPOCHS = 3
CHECKPOINT = "runs/mpirun.safetensors"

comm = fd.world()
torch.set_num_threads(fd.get_num_threads())  # this rank's part of the host's cores

# Every rank makes the same data: points inside and outside a circle.
torch.manual_seed(0)
points = torch.randn(1000, 2)
labels = (points.norm(dim=1) < 1.2).long()
sampler = fd.ShardedSampler(len(points), global_batch_size=50, comm=comm)

model = nn.Sequential(nn.Linear(2, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))
model = fdt.convert(model)  # batch norm now uses the statistics of all the ranks' examples
fdt.broadcast_state(model)  # every rank starts from rank 0's weights
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
ema = fdt.ModelEma(model, decay=0.9, zero_debias=True)

state = {"model": model, "optimizer": optimizer, "ema": ema}
first_epoch = 0
if "--resume" in sys.argv:
    first_epoch = fd.load_checkpoint(CHECKPOINT, state, comm=comm)["epochs"]

for epoch in range(first_epoch, EPOCHS):
    sampler.set_epoch(epoch)
    model.train()
    for rows in sampler:  # this rank's rows of each batch
        losses = nn.functional.cross_entropy(model(points[rows]), labels[rows], reduction="none")
        loss = fdt.global_mean(losses)  # the mean of the whole batch, even if the shares are uneven
        optimizer.zero_grad()
        loss.backward()
        fdt.average_gradients(model)
        optimizer.step()
        ema.update()
    fd.save_checkpoint(CHECKPOINT, {**state, "epochs": epoch + 1}, comm=comm)

    if comm.rank == 0:  # evaluation never communicates, so one rank may do it alone
        model.eval()
        with ema.swapped(), torch.no_grad():
            averaged_loss = nn.functional.cross_entropy(model(points), labels)
        print(f"epoch {epoch}: averaged model's loss {averaged_loss:.4f}")
