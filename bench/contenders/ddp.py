"""Whole training steps under DistributedDataParallel, with and without synchronized batch norm."""

import contextlib
import gc
import itertools
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn

import fastdist.torch as fdt
from bench.cases import noise
from bench.contenders.resnet import normalized_convolution, resnet20
from bench.contenders.train_torch import layers
from bench.timing import Contender

BATCH_SIZE = 256
CLASSES = 10


@contextlib.contextmanager
def process_group() -> Iterator[int]:
    """Gives the rank. Every DDP must have been dropped by the end of the block."""
    torch.set_flush_denormal(True)
    dist.init_process_group("gloo")
    yield dist.get_rank()
    gc.collect()  # DDP's reducer holds the group, whose threads would abort the interpreter as it shuts down
    dist.barrier()
    dist.destroy_process_group()


def depthwise_separable() -> nn.Sequential:
    """The first blocks of MobileNet (Howard et al., 2017), for small images."""
    parts = [normalized_convolution(3, 32, 3)]
    for inputs, outputs in itertools.pairwise([32, 64, 128, 128, 256, 256, 512]):
        stride = 2 if 64 <= inputs < outputs else 1
        parts += [normalized_convolution(inputs, inputs, 3, stride, groups=inputs)]
        parts += [normalized_convolution(inputs, outputs, 1)]
    for part in parts:
        part.append(nn.ReLU(inplace=True))
    return nn.Sequential(*parts, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, CLASSES))


def problem(name: str, quick: bool) -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    """Return a model, and a global batch with its labels. Both are channels last."""
    torch.manual_seed(0)
    rows, side = (32, 8) if quick else (BATCH_SIZE, 32)
    if name == "mlp":
        model, shape = nn.Sequential(*layers(name, (28, 28, 1), CLASSES)), (28, 28, 1)
    else:
        model, shape = resnet20(CLASSES) if name == "ResNet-20" else depthwise_separable(), (side, side, 3)
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return model, torch.from_numpy(noise((rows, *shape), 0)).movedim(-1, 1), torch.arange(rows) % CLASSES


def adam(model: nn.Module) -> torch.optim.Optimizer:
    """Make the optimizer. Its rate is small, so that the one batch is never learned."""
    return torch.optim.Adam(model.parameters(), 1e-7, fused=True)


def step(name: str, quick: bool, *, converted: bool = False, fused: bool = False) -> Contender:
    """Tuned DDP; the same after `convert`; or if `fused`, after `convert(fuse=True)` and with the hook."""
    network, *batch = problem(name, quick)
    x, labels = (tensor.tensor_split(dist.get_world_size())[dist.get_rank()] for tensor in batch)
    model = nn.parallel.DistributedDataParallel(
        fdt.convert(network, fuse=fused) if converted else network,
        gradient_as_bucket_view=True,
        static_graph=True,
    )
    model.broadcast_buffers = False  # as an attribute: torch 2.13 has renamed the argument
    if fused:
        model.register_comm_hook(None, fdt.all_reduce_hook)
    optimizer = adam(model)

    def call() -> torch.Tensor:
        loss = nn.functional.cross_entropy(model(x), labels, reduction="none" if converted else "mean")
        loss = fdt.global_mean(loss) if converted else loss
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    def mean_loss(loss: torch.Tensor) -> list[float]:
        return [fdt.global_mean(loss.detach().expand(len(x))).item()]

    for _ in range(0 if quick else 2):  # oneDNN builds its kernels, and DDP its buckets
        call()
    return Contender(call, mean_loss)
