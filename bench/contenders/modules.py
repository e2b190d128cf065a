"""torch modules through autograd, before and after `fastdist.torch.convert`."""

import copy
from collections.abc import Callable

import torch
from torch import nn

import fastdist.torch as fdt
from bench.cases import Case, Inputs, noise
from bench.contenders.resnet import resnet18
from bench.contenders.with_torch import operands, to_arrays, to_tensor
from bench.tables import OURS
from bench.timing import Contender


def _before_and_after(model: nn.Module, enter: Callable[[nn.Module], Contender]) -> dict[str, Contender]:
    return {OURS: enter(fdt.convert(copy.deepcopy(model))), "torch": enter(model)}


def batch_norm(inputs: Inputs, device: str = "cpu") -> dict[str, Contender]:
    x, dy, gamma, beta = (tensor.to(device) for tensor in operands(inputs))
    x.requires_grad_()
    plain = {4: nn.BatchNorm2d, 5: nn.BatchNorm3d}.get(x.ndim, nn.BatchNorm1d)(len(gamma), device=device)
    plain.load_state_dict({**plain.state_dict(), "weight": gamma, "bias": beta})

    def enter(module: nn.Module) -> Contender:
        leaves = [x, *module.parameters()]

        def call() -> list[torch.Tensor]:
            y = module(x)
            return [y, *torch.autograd.grad(y, leaves, dy)]

        return Contender(call, lambda results: to_arrays([*results, *module.buffers()], inputs.case))

    return _before_and_after(plain, enter)


def resnet_step(case: Case, device: str = "cpu") -> dict[str, Contender]:
    images, labels = (
        to_tensor(noise(case.shape, 0), case).to(device),
        torch.arange(case.sizes[0], device=device),
    )
    torch.manual_seed(0)
    plain = resnet18().to(device)
    if case.channels_last:
        plain.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def enter(model: nn.Module) -> Contender:
        parameters = list(model.parameters())
        # A small rate: once the one batch is learned, subnormal gradients would slow every step.
        optimizer = torch.optim.SGD(parameters, 1e-5, momentum=0.9, fused=True)

        def call() -> list[torch.Tensor | None]:
            optimizer.zero_grad()
            logits = model(images)
            torch.autograd.backward(nn.functional.cross_entropy(logits, labels))
            optimizer.step()
            return [logits, parameters[0].grad]

        return Contender(call, lambda results: [tensor.detach().cpu().numpy() for tensor in results])

    return _before_and_after(plain, enter)
