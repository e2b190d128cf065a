"""Data-parallel PyTorch over MPI, with synchronized batch norm and a moving average of the model.

mpirun -n 3 python examples/torch_mpirun.py [--resume]
"""

import sys

import torch
from torch import nn

import fastdist as fd
import fastdist.torch as fdt

comm = fd.world()
torch.set_num_threads(fd.get_num_threads())  # this rank's part of the host's cores

torch.manual_seed(0)  # every rank makes the same data: points inside and outside a circle
points = torch.randn(1000, 2)
inside = (points.norm(dim=1) < 1.2).long()
sampler = fd.ShardedSampler(len(points), 50, comm=comm)

model = fdt.convert(nn.Sequential(nn.Linear(2, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2)))
fdt.broadcast_state(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
ema = fdt.ModelEma(model, 0.9, zero_debias=True)

path, state = "runs/mpirun.safetensors", {"model": model, "optimizer": optimizer, "ema": ema}
done = fd.load_checkpoint(path, state, comm=comm)["epochs"] if "--resume" in sys.argv else 0

for epoch in range(done, 3):
    sampler.set_epoch(epoch)
    model.train()
    for rows in sampler:
        losses = nn.functional.cross_entropy(model(points[rows]), inside[rows], reduction="none")
        optimizer.zero_grad()
        fdt.global_mean(losses).backward()
        fdt.average_gradients(model)
        optimizer.step()
        ema.update()
    fd.save_checkpoint(path, {**state, "epochs": epoch + 1}, comm=comm)
    if comm.rank == 0:  # evaluation never communicates
        with ema.swapped(), torch.no_grad():
            loss = nn.functional.cross_entropy(model.eval()(points), inside)
        print(f"epoch {epoch}: averaged model's loss {loss:.4f}")
