"""Accelerate, with synchronized batch norm on CPUs.

torchrun --standalone --nproc-per-node 2 examples/torch_accelerate.py [--resume]
"""

import sys

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fastdist as fd
import fastdist.torch as fdt

accelerator = Accelerator(cpu=True)

torch.manual_seed(0)  # every rank makes the same data: points inside and outside a circle
points = torch.randn(257, 2)
dataset = TensorDataset(points, (points.norm(dim=1) < 1.2).long())
network = nn.Sequential(nn.Linear(2, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))

comm = fdt.communicator()
sampler = fd.ShardedSampler(len(dataset), 51, comm=comm)
loader = DataLoader(dataset, sampler=sampler, batch_size=None)
optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
# Not the loader, which prepare would shard again.
model, optimizer = accelerator.prepare(fdt.convert(network), optimizer)

path, state = "runs/accelerate.safetensors", {"network": network, "optimizer": optimizer}
done = fd.load_checkpoint(path, state, comm=comm)["epochs"] if "--resume" in sys.argv else 0

for epoch in range(done, 3):
    sampler.set_epoch(epoch)
    for batch in loader:
        x, labels = (tensor.to(accelerator.device) for tensor in batch)
        loss = fdt.global_mean(nn.functional.cross_entropy(model(x), labels, reduction="none"))
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()
    fd.save_checkpoint(path, {**state, "epochs": epoch + 1}, comm=comm)
    accelerator.print(f"epoch {epoch}: last loss {loss.item():.4f}")
