"""Train under DistributedDataParallel, with synchronized batch norm on CPUs. No MPI is needed.

torchrun --standalone --nproc-per-node 3 examples/torch_torchrun.py [--resume]
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fastdist as fd
import fastdist.torch as fdt

CHECKPOINT = "runs/torchrun.safetensors"

dist.init_process_group("gloo")
comm = fdt.communicator()

# Every rank makes the same data: each image is one of three patterns, plus noise.
torch.manual_seed(0)
labels = torch.randint(3, (257,))
noise = torch.randn(257, 3, 8, 8)
patterns = torch.randn(3, 3, 8, 8) / 2
dataset = TensorDataset(patterns[labels] + noise, labels)

# The sampler gives this rank's rows of each batch. The last has one example, so most shares are empty.
sampler = fd.ShardedSampler(len(dataset), global_batch_size=32, comm=comm)
loader = DataLoader(dataset, sampler=sampler, batch_size=None)

network = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 3))
network = fdt.convert(network, fuse=True)  # synchronizes the batch norm, and moves the ReLU into it
model = nn.parallel.DistributedDataParallel(network)
model.broadcast_buffers = False  # the running statistics are the same on every rank already
model.register_comm_hook(None, fdt.all_reduce_hook)  # on one host, gradients go through shared memory
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

state = {"model": network, "optimizer": optimizer}
first_epoch = 0
if "--resume" in sys.argv:
    first_epoch = fd.load_checkpoint(CHECKPOINT, state, comm=comm)["epochs"]

for epoch in range(first_epoch, 3):
    sampler.set_epoch(epoch)
    total_loss = 0.0
    for x, y in loader:
        losses = nn.functional.cross_entropy(model(x), y, reduction="none")
        loss = fdt.global_mean(losses)  # the mean of the whole batch, even if the shares are uneven
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total_loss += loss.item()
    fd.save_checkpoint(CHECKPOINT, {**state, "epochs": epoch + 1}, comm=comm)
    if comm.rank == 0:
        print(f"epoch {epoch}: loss {total_loss / len(loader):.4f}")

del model  # DistributedDataParallel holds on to the process group
dist.destroy_process_group()
