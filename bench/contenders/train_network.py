"""Train one published network in one way, and print the step's time, the loss and the peak memory.

python -m bench.contenders.train_network NETWORK {loop,fit} [flags]
"""

import argparse
import contextlib
import itertools
import json
import os
import pkgutil
import statistics
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from bench.cases import noise
from bench.networks import NETWORKS, RESULT_MARK, Network
from bench.probe import peak_bytes

WARM_STEPS = 3  # oneDNN builds its kernels, DDP its buckets, and the allocator grows


class Autocast(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16):
            return self.module(x).float()


class Clock:
    def __init__(self) -> None:
        self.ends: list[float] = [time.perf_counter()]
        self.losses: list[float] = []

    def note(self, progress: dict[str, Any]) -> None:
        self.ends.append(time.perf_counter())
        self.losses.append(float(progress["loss"]))

    def median_step(self) -> float:
        steps = [end - start for start, end in itertools.pairwise(self.ends)]
        return statistics.median(steps[WARM_STEPS:] or steps[-1:])


def make_data(network: Network, examples: int) -> tuple[torch.Tensor, torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    shape = (examples, *network.example)
    if len(network.example) == 1:
        x = torch.randint(1000, shape, generator=generator)
    else:
        x = torch.from_numpy(noise(shape, 0))
    places = network.example[1:] if network.labels_pixels else ()
    return x, torch.randint(network.classes, (examples, *places), generator=generator)


def adamw(module: nn.Module) -> torch.optim.Optimizer:
    """Make the optimizer. Its rate is small, so that every way has the same loss."""
    return torch.optim.AdamW(module.parameters(), 1e-7, fused=True)


def run_fit(
    module: nn.Module, data: tuple[torch.Tensor, ...], batch_size: int, clock: Clock, device: str = "cpu"
) -> None:
    """The module and the data are given as they come, with the channels first."""
    import fastdist as fd

    loss = nn.functional.cross_entropy
    fd.fit(
        module,
        data,
        loss=loss,
        optimizer=adamw(module),
        epochs=1,
        batch_size=batch_size,
        on_step=clock.note,
        device=device,
    )


def run_loop(
    module: Any,
    data: tuple[torch.Tensor, ...],
    batch_size: int,
    clock: Clock,
    flags: argparse.Namespace,
    device: str = "cpu",
) -> None:
    """A tuned plain loop: channels last, a fused optimizer, and under a launcher, tuned DDP."""
    x, labels = data
    torch.set_flush_denormal(True)
    if x.ndim == 4 and not flags.channels_first:
        module.to(memory_format=torch.channels_last)
        x.data = x.contiguous(memory_format=torch.channels_last)
    if flags.optimize:
        import fastdist.torch as fdt

        fdt.optimize(module)
        if any(isinstance(layer, nn.BatchNorm2d) for layer in module.modules()):
            fdt.convert(module)
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if ranks > 1:
        module = nn.parallel.DistributedDataParallel(module, gradient_as_bucket_view=True, static_graph=True)
        module.broadcast_buffers = False  # as an attribute: torch 2.13 has renamed the argument
    optimizer = adamw(module)
    forward = torch.compile(module) if flags.compile else module
    for batch in zip(x.split(batch_size), labels.split(batch_size), strict=True):
        inputs, targets = (tensor.tensor_split(ranks)[rank].to(device) for tensor in batch)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(forward(inputs), targets)
        torch.autograd.backward(loss)
        optimizer.step()
        clock.note({"loss": loss.item()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("network", choices=NETWORKS)
    parser.add_argument("way", choices=["loop", "fit"])
    for flag in ("--optimize", "--channels-first", "--compile", "--bfloat16", "--quick"):
        parser.add_argument(flag, action="store_true")
    flags = parser.parse_args()

    network = NETWORKS[flags.network]
    network = network.shrunk() if flags.quick else network
    torch.manual_seed(0)
    module = pkgutil.resolve_name(f"bench.contenders.{network.builder}")(network.classes)
    module = Autocast(module) if flags.bfloat16 else module
    data = make_data(network, (network.steps + (0 if flags.quick else WARM_STEPS)) * network.batch_size)
    with contextlib.ExitStack() as stack:
        if "LOCAL_RANK" in os.environ:
            from bench.contenders.ddp import process_group

            stack.enter_context(process_group())
        clock = Clock()
        if flags.way == "fit":
            run_fit(module, data, network.batch_size, clock)
        else:
            run_loop(module, data, network.batch_size, clock, flags)
    result = {"seconds": clock.median_step(), "loss": statistics.mean(clock.losses), "bytes": peak_bytes()}
    print(f"\n{RESULT_MARK}{json.dumps(result)}\n", end="", flush=True)


if __name__ == "__main__":
    main()
