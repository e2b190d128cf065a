"""A stand-in for the engine: every rank runs the whole batch."""

import contextlib

import torch

from fastdist.torch._fit import generators, state


def grains_of(n):
    count = max(1, min(n // 2, 8))
    return [slice(n * i // count, n * (i + 1) // count) for i in range(count)]


@contextlib.contextmanager
def scoring(module):
    modes = state.modes_of(module)
    attrs = state.attributes_of(module)
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        state.set_modes(modes)
        state.set_attributes(module, attrs)


def differentiate(module, batch, seed, step):
    with generators.kept((seed, "t", step)):
        args, kwargs = batch.inputs()
        losses = batch.loss(module(*args, **kwargs), batch.targets())
        loss = losses[0] / losses[1].clamp(min=1e-30) if isinstance(losses, tuple) else losses.mean()
        loss.backward()
    return loss.item()
