"""One GPU: batch norm against cuDNN and a copy, and modules and training steps against PyTorch's.

Times are those of a full queue, so they include each side's Python only where the GPU outruns it.
"""

import contextlib
import dataclasses
import io
import pkgutil
from argparse import Namespace
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import fastdist as fd
from bench.cases import EPSILON, IMAGES, MATRICES, Case, Inputs, cases, inputs_for
from bench.contenders import with_fastdist
from bench.networks import LOSS_TOLERANCE, PUBLISHED, Network
from bench.networks import NETWORKS as NETWORKS_OF_TORCH
from bench.options import Options
from bench.processes import RunError
from bench.tables import OURS, Measurement, Table, Target
from bench.timing import Call, Contender, check_agreement, interleave, race
from fastdist._backend import cuda
from fastdist._cli.networks import NETWORKS, build_network
from fastdist._data.loading import load_dataset
from fastdist._fit import protocols
from fastdist._fit.learner import LayerLearner
from fastdist._fit.settings import Settings

CUDNN, COPY = "cuDNN", "copy"
# The last is larger than any GPU's cache.
SHAPES = (*MATRICES, *IMAGES, (128, 256, 28, 28))
# Each section's title, dtype, work, and least speedup over cuDNN.
KERNELS: dict[str, list[tuple[str, Any, str, float]]] = {
    "float32": [
        ("float32 forward", np.float32, "forward", 1),
        ("float32 backward", np.float32, "backward", 1),
    ],
    "half": [("float16 forward and backward", np.float16, "both", 1)],
    "fused": [("BN + residual + ReLU, forward and backward", np.float32, "both", 1.5)],
}
SECTIONS = (*KERNELS, "module", "resnet", "step", "fit")
FIT_STEPS = 16


def ours(gpu: cuda.Gpu, inputs: Inputs, work: str) -> Contender:
    arrays = {name: gpu.put(value) for name, value in vars(inputs).items() if isinstance(value, np.ndarray)}
    contender = getattr(with_fastdist, work)(dataclasses.replace(inputs, **arrays))
    return Contender(contender.call, lambda result: [gpu.to_host(a) for a in contender.read(result)])


def cudnn(inputs: Inputs, work: str) -> Contender:
    """cuDNN's operators by name, since F.batch_norm may choose torch's own kernels instead."""
    import torch

    from bench.contenders.with_torch import operands, to_arrays, to_tensor

    x, dy, gamma, beta = (tensor.cuda() for tensor in operands(inputs))
    residual = None if inputs.residual is None else to_tensor(inputs.residual, inputs.case).cuda()

    def forward() -> tuple[Any, ...]:
        y, *saved = torch.ops.aten.cudnn_batch_norm.default(x, gamma, beta, None, None, True, 0.0, EPSILON)
        return y if residual is None else y.add_(residual).relu_(), *saved

    def backward(y: Any, mean: Any, inverse: Any, reserve: Any) -> list[Any]:
        g = dy if residual is None else torch.ops.aten.threshold_backward.default(dy, y, 0)
        gradients = torch.ops.aten.cudnn_batch_norm_backward.default(
            x, g, gamma, None, None, mean, inverse, EPSILON, reserve
        )
        return [*gradients] + [g] * (residual is not None)

    def both() -> list[Any]:
        saved = forward()
        return [saved[0], *backward(*saved)]

    def read(tensors: Sequence[Any]) -> Sequence[Any]:
        return to_arrays(tensors, inputs.case)

    calls: dict[str, Call] = {
        "forward": lambda: forward()[:1],
        "backward": partial(backward, *forward()),
        "both": both,
    }
    return Contender(calls[work], read)


def has_cudnn(options: Options) -> bool:
    if "torch" not in options.peers:
        return False
    import torch

    return torch.cuda.is_available() and torch.version.cuda is not None


def kernel_tables(gpu: cuda.Gpu, options: Options, setting: str, finish: Call) -> Iterator[Table]:
    compared = has_cudnn(options)
    note = "`copy` reads and writes x once." + " No cuDNN: it needs a CUDA build of PyTorch." * (not compared)
    for section in filter(options.wants, KERNELS):
        for title, dtype, work, bound in KERNELS[section]:
            table = Table(title, setting, targets=[Target(bound)], rivals=[CUDNN], note=note)
            for case in cases(options, SHAPES):
                inputs = inputs_for(case, dtype, fused=section == "fused")
                entries = {OURS: ours(gpu, inputs, work)} | ({CUDNN: cudnn(inputs, work)} if compared else {})
                # Without cuDNN, the CPU's kernels still say whether the result is right.
                judged = entries if compared else entries | {"the CPU": getattr(with_fastdist, work)(inputs)}
                check_agreement({name: each.read(each.call()) for name, each in judged.items()}, 2e-2)
                x = gpu.put(inputs.x)
                calls = {name: each.call for name, each in entries.items()}
                calls[COPY] = partial(gpu.xp.copyto, gpu.xp.empty_like(x), x)
                rounds = options.rounds_or(9)
                table.rows[case.label] = interleave(calls, rounds, options.turn_seconds, finish=finish)
            yield table


def training_steps(model: str, options: Options) -> dict[str, Contender]:
    from bench.contenders import train_torch

    data = load_dataset(
        options.data and Path(options.data), fd.Communicator(None), form=NETWORKS[model].takes
    )
    network = build_network(model, data.inputs.shape, *data.targets.output_shape)
    optimizer, settings = fd.nn.Adam(network.parameters()), Settings(1, None, 256, 0, None, None, None)
    loss, group = fd.nn.softmax_cross_entropy, fd.Communicator(None)
    learner = LayerLearner(
        protocols.FitArguments(network, optimizer, loss, None, "gpu:0", False, settings, group), data
    )
    peer = train_torch.build(model, data, (parameter.numpy() for parameter in network.parameters()))
    steps = {OURS: learner.step, "torch": train_torch.stepper(peer.cuda(), data)}
    indices = np.arange(min(256, len(data.train)))
    return {name: Contender(partial(step, indices, 0), lambda loss: [loss]) for name, step in steps.items()}


def fit_beside_a_loop(network: Network, options: Options) -> dict[str, Measurement]:
    """Both copy each batch from the host. The loop is tuned, and its examples are not shuffled."""
    import torch

    from bench.contenders import train_network

    network = network.shrunk() if options.quick else network
    batch_size, flags = 4 * network.batch_size, Namespace(channels_first=False, optimize=False, compile=False)
    x, y = train_network.make_data(network, FIT_STEPS * batch_size)
    seconds: dict[str, list[float]] = {OURS: [], "a plain loop": []}
    for _ in range(options.rounds_or(3, quick=1)):
        losses = {}
        for name, found in seconds.items():
            torch.manual_seed(0)
            module = pkgutil.resolve_name(f"bench.contenders.{network.builder}")(network.classes).cuda()
            clock = train_network.Clock()
            if name == OURS:
                with contextlib.redirect_stdout(io.StringIO()):
                    train_network.run_fit(module, (x, y), batch_size, clock, "gpu")
            else:
                train_network.run_loop(module, (x.detach(), y), batch_size, clock, flags, "cuda")
            found.append(clock.median_step())
            losses[name] = [np.mean(clock.losses)]
        check_agreement(losses, LOSS_TOLERANCE)
    return {name: Measurement.of(found) for name, found in seconds.items()}


def torch_tables(options: Options, setting: str, finish: Call) -> Iterator[Table]:
    from bench.contenders import modules

    # By default, torch's convolutions round their inputs to 10 bits.
    timed = partial(race, options=options, tolerance=5e-2, stretch=5, finish=finish)
    if options.wants("module"):
        shapes = cases(options, (IMAGES[0], IMAGES[2], SHAPES[-1]))
        rows = {case.label: timed(modules.batch_norm(inputs_for(case), "cuda")) for case in shapes}
        yield Table("torch module through autograd", setting, rows)
    if options.wants("resnet"):
        sizes = (4, 3, 64, 64) if options.quick else (128, 3, 224, 224)
        shapes = [Case(sizes, layout == "last") for layout in options.layouts]
        rows = {case.label: timed(modules.resnet_step(case, "cuda"), tolerance=0.2) for case in shapes}
        yield Table("ResNet-18 training step after convert", setting, rows)
    if options.wants("step"):
        rows = {model: timed(training_steps(model, options)) for model in options.models}
        yield Table("A step of train.py, batch 256", setting, rows)
    if options.wants("fit"):
        names = options.networks or list(PUBLISHED)[: 1 if options.quick else None]
        rows = {name: fit_beside_a_loop(NETWORKS_OF_TORCH[name], options) for name in names}
        yield Table("A step of fd.fit on a module", setting, rows, note="Batches are four times the CPU's.")


def run(options: Options) -> Iterator[Table]:
    unknown = [section for section in options.sections if section not in SECTIONS]
    if unknown:
        raise RunError(f"there is no section {unknown[0]!r} on a GPU; choose from {', '.join(SECTIONS)}")
    try:
        gpu = cuda.backend(0)
    except RuntimeError as error:
        raise RunError(str(error)) from None
    setting = gpu.xp.cuda.runtime.getDeviceProperties(0)["name"].decode()
    finish = gpu.xp.cuda.Device(0).synchronize
    yield from kernel_tables(gpu, options, setting, finish)
    if has_cudnn(options):
        yield from torch_tables(options, setting, finish)
