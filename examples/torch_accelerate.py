"""Train with Accelerate, and with synchronized batch norm on CPUs.

torchrun --standalone --nproc-per-node 2 examples/torch_accelerate.py [--resume]
"""

import sys

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fastdist as fd
import fastdist.torch as fdt

EPOCHS = 3
CHECKPOINT = "runs/accelerate.safetensors"

accelerator = Accelerator(cpu=True)
comm = fdt.communicator()  # Accelerate has connected the ranks

# Every rank makes the same data: points inside and outside a circle.
torch.manual_seed(0)
points = torch.randn(257, 2)
inside = (points.norm(dim=1) < 1.2).long()
dataset = TensorDataset(points, inside)

network = nn.Sequential(nn.Linear(2, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))
network = fdt.convert(network)  # batch norm now uses the statistics of all the ranks' examples
optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
model, optimizer = accelerator.prepare(network, optimizer)

# The sampler shards the batches. Keep the loader out of `prepare`, which would shard them again.
sampler = fd.ShardedSampler(len(dataset), global_batch_size=51, comm=comm)
loader = DataLoader(dataset, sampler=sampler, batch_size=None)

state = {"network": network, "optimizer": optimizer}
first_epoch = 0
if "--resume" in sys.argv:
    first_epoch = fd.load_checkpoint(CHECKPOINT, state, comm=comm)["epochs"]

for epoch in range(first_epoch, EPOCHS):
    sampler.set_epoch(epoch)
    for x, labels in loader:
        x, labels = x.to(accelerator.device), labels.to(accelerator.device)
        losses = nn.functional.cross_entropy(model(x), labels, reduction="none")
        loss = fdt.global_mean(losses)  # the mean of the whole batch, even if the shares are uneven
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()
    fd.save_checkpoint(CHECKPOINT, {**state, "epochs": epoch + 1}, comm=comm)
    accelerator.print(f"epoch {epoch}: last loss {loss.item():.4f}")
