"""train.py's steps in tuned PyTorch: one process, or DistributedDataParallel over gloo under mpirun.

The first weights, the batches and the code that assembles them are train.py's, so the losses must agree.
Where the work differs, this side has less: DDP cannot synchronize batch norm on a CPU, nothing is evaluated
or saved, and the first steps are not timed. mpirun only starts the ranks, which is quicker than torchrun.
"""

import argparse
import contextlib
import copy
import gc
import itertools
import json
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fastdist as fd
from bench.contenders.resnet import resnet20
from bench.probe import samples_per_second
from fastdist._cli.networks import NETWORKS
from fastdist._data.dataset import Dataset
from fastdist._data.loading import load_dataset

AVERAGE_DECAY = 0.99


class FlattenChannelsLast(nn.Module):
    """Flattens to a view, where nn.Flatten would copy."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.movedim(1, -1).flatten(1)


def layers(model: str, shape: tuple[int, ...], classes: int) -> Iterator[nn.Module]:
    if model == "resnet":
        yield from resnet20(classes, shape[2])
        return
    widths = [math.prod(shape), 512, 256]
    if model == "cnn":
        for inputs, outputs in itertools.pairwise((shape[2], 32, 64)):
            yield nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
            # Pooling first gives the same result, and leaves ReLU a quarter of the work.
            yield from (nn.BatchNorm2d(outputs), nn.MaxPool2d(2), nn.ReLU(inplace=True))
        widths = [(shape[0] // 4) * (shape[1] // 4) * 64, 128]
    yield FlattenChannelsLast()
    for inputs, outputs in itertools.pairwise(widths):
        yield from (nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU(inplace=True))
    yield nn.Linear(widths[-1], classes)


def build(name: str, data: Dataset, weights: Iterable[NDArray[np.float32]]) -> nn.Module:
    model = nn.Sequential(*layers(name, data.inputs.shape, *data.targets.output_shape))
    state = model.state_dict()
    for (key, _), array in zip(model.named_parameters(), weights, strict=True):
        state[key] = torch.from_numpy(array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T)
    model.load_state_dict(state)
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def stepper(
    network: nn.Module, data: Dataset, *, compiled: bool = False, bfloat16: bool = False
) -> Callable[[NDArray[np.int64], int], float]:
    """The counterpart of the trainer's step, on the network's device."""
    optimizer = torch.optim.Adam(network.parameters(), 1e-3, fused=True)
    averaged = [tensor for tensor in network.state_dict().values() if tensor.is_floating_point()]
    shadows, device = [tensor.clone() for tensor in averaged], averaged[0].device

    def loss_of(x: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16) if bfloat16 else contextlib.nullcontext():
            return nn.functional.cross_entropy(network(x), targets)

    forward = torch.compile(loss_of) if compiled else loss_of

    def step(indices: NDArray[np.int64], done: int) -> float:
        arrays = data.inputs.batch(data.train.examples, indices), data.train.targets[indices]
        x, targets = (torch.from_numpy(array).to(device, non_blocking=True) for array in arrays)
        loss = forward(x.movedim(-1, 1), targets)
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        torch._foreach_lerp_(shadows, averaged, 1 - min(AVERAGE_DECAY, (1 + done) / (10 + done)))
        return loss.item()

    return step


def flops_per_example(model: nn.Module, data: Dataset) -> float:
    """Of the products in forward and backward, as torch counts them."""
    with FlopCounterMode(display=False) as counter:
        copy.deepcopy(model)(torch.zeros(2, *data.inputs.shape).movedim(-1, 1)).sum().backward()
    return counter.get_total_flops() / 2


def train(model: nn.Module, data: Dataset, options: argparse.Namespace, rank: int) -> dict[str, float]:
    network = model
    if options.ranks > 1:
        network = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, static_graph=True)
        network.broadcast_buffers = False
    step = stepper(network, data, compiled=options.compile, bfloat16=options.bfloat16)
    total_loss, sizes, ends = 0.0, [], []
    batches = fd.ShardedSampler(len(data.train), options.batch_size, comm=None)
    for done, batch in enumerate(itertools.islice(batches, options.max_steps)):
        indices = np.array_split(batch, options.ranks)[rank]
        total_loss += step(indices, done) * len(indices)
        sizes.append(len(batch))
        ends.append(time.perf_counter())

    total = torch.tensor(total_loss)
    if options.ranks > 1:
        dist.all_reduce(total)
    speed = samples_per_second(ends, options.batch_size)
    metrics = {"train_loss": total.item() / sum(sizes), "samples_per_second": speed}
    return metrics if options.ranks > 1 else metrics | {"flops_per_example": flops_per_example(model, data)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--data", "--weights", "--out"):
        parser.add_argument(flag, type=Path, required=flag != "--data")
    for flag in ("--batch-size", "--max-steps"):
        parser.add_argument(flag, type=int, required=True)
    for flag in ("--compile", "--bfloat16"):
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--model", choices=["mlp", "cnn", "resnet"], required=True)
    options = parser.parse_args()

    torch.set_flush_denormal(True)
    options.out.mkdir(exist_ok=True)
    rank = 0
    if options.ranks > 1:
        rank = int(os.environ.get("PMI_RANK") or os.environ["PMIX_RANK"])
        dist.init_process_group("gloo", (options.out / "store").as_uri(), rank=rank, world_size=options.ranks)
    data = load_dataset(options.data, fd.Communicator(None), form=NETWORKS[options.model].takes)
    with np.load(options.weights) as weights:
        metrics = train(build(options.model, data, weights.values()), data, options, rank)
    if rank == 0:
        (options.out / "metrics.jsonl").write_text(json.dumps(metrics) + "\n")
    if options.ranks > 1:
        # DDP's reducer holds the group, whose threads would abort the interpreter as it shuts down.
        gc.collect()
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
