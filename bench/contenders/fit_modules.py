"""`fd.fit` on a PyTorch module: its step, or as a program, its peak memory and DDP's.

torchrun -m bench.contenders.fit_modules ddp|same-bits|any-bits NETWORK [--quick]
"""

import contextlib
import itertools
import sys

import numpy as np
import torch

import fastdist as fd
from bench.contenders import ddp
from bench.probe import peak_bytes
from bench.timing import Contender
from fastdist._fit.adapters import fit_adapter_of
from fastdist._fit.protocols import FitArguments
from fastdist._fit.settings import Settings

_STEPS_FOR_MEMORY = 8
_OPEN = contextlib.ExitStack()  # the learners, which are stepped until the process ends


def step(name: str, quick: bool, *, reproducible: bool) -> Contender:
    """Unlike DDP's, it also picks its examples out of the data, and updates a moving average."""
    module, x, labels = ddp.problem(name, quick)
    adapter, batch, steps = fit_adapter_of(module), np.arange(len(x)), itertools.count()
    settings, loss = Settings(1, None, len(x), 0, None, None, None), torch.nn.functional.cross_entropy
    call = FitArguments(
        module, ddp.adam(module), loss, None, "cpu", reproducible, settings, adapter.group_for("auto", "cpu")
    )
    learner = _OPEN.enter_context(adapter.learning(call, (x, labels), None, lambda data: data))
    contender = Contender(lambda: learner.step(batch, next(steps), 1.0), lambda loss: [loss])
    for _ in range(0 if quick else 2):  # oneDNN builds its kernels
        contender.call()
    return contender


def train(way: str, name: str, quick: bool) -> None:
    if way == "ddp":
        contender = ddp.step(name, quick)
        for _ in range(_STEPS_FOR_MEMORY - 2):
            contender.call()
        return
    module, x, labels = ddp.problem(name, quick)
    settings = {"epochs": _STEPS_FOR_MEMORY, "batch_size": len(x), "reproducible": way == "same-bits"}
    fd.fit(module, (x, labels), optimizer=ddp.adam(module), **settings)


if __name__ == "__main__":
    with ddp.process_group():
        train(sys.argv[1], sys.argv[2], "--quick" in sys.argv)
    print(f"@peak {peak_bytes()}")
