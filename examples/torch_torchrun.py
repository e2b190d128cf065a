"""Synchronized batch norm under DistributedDataParallel, on CPUs and with no MPI.

torchrun --standalone --nproc-per-node 3 examples/torch_torchrun.py [--resume]
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fastdist as fd
import fastdist.torch as fdt

dist.init_process_group("gloo")
comm = fdt.communicator()

torch.manual_seed(0)  # every rank makes the same data: one of three patterns, plus noise
labels = torch.randint(3, (257,))
images = torch.randn(257, 3, 8, 8) + torch.randn(3, 3, 8, 8)[labels] / 2
# The last global batch has one example, so all ranks but one get an empty shard.
sampler = fd.ShardedSampler(len(labels), 32, comm=comm)
loader = DataLoader(TensorDataset(images, labels), sampler=sampler, batch_size=None)

model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 3))
model = nn.parallel.DistributedDataParallel(fdt.convert(model, fuse=True))
model.broadcast_buffers = False  # the running statistics are the same on every rank already
model.register_comm_hook(None, fdt.all_reduce_hook)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

path, state = "runs/torchrun.safetensors", {"model": model.module, "optimizer": optimizer}
done = fd.load_checkpoint(path, state, comm=comm)["epochs"] if "--resume" in sys.argv else 0

for epoch in range(done, 3):
    sampler.set_epoch(epoch)
    losses = []
    for x, y in loader:
        loss = fdt.global_mean(nn.functional.cross_entropy(model(x), y, reduction="none"))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    fd.save_checkpoint(path, {**state, "epochs": epoch + 1}, comm=comm)
    if comm.rank == 0:
        print(f"epoch {epoch}: loss {sum(losses) / len(losses):.4f}")

del model  # DistributedDataParallel holds the process group
dist.destroy_process_group()
