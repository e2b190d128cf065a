"""The global generators of torch, NumPy and Python, from which users' code draws."""

# ruff: noqa: NPY002

import contextlib
import hashlib
import random
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
import torch

Key: TypeAlias = tuple[int | str, ...]  # the run's seed, what the numbers are for, and where


def seed(key: Key) -> None:
    number = int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest(), "little")
    for generator in _of_torch():
        generator.manual_seed(number)
    np.random.seed(number >> 32)  # torch's stream is the same one, and takes only the lower half
    random.seed(number)


def state() -> Any:
    return [(g, g.get_state()) for g in _of_torch()], np.random.get_state(legacy=False), random.getstate()


def restore(saved: Any) -> None:
    for generator, own in saved[0]:
        generator.set_state(own)
    np.random.set_state(saved[1])
    random.setstate(saved[2])


@contextlib.contextmanager
def kept(key: Key | None = None) -> Iterator[None]:
    """Put the generators back after a block, which starts from the key if there is one."""
    saved = state()
    try:
        if key is not None:
            seed(key)
        yield
    finally:
        restore(saved)


def have_moved(key: Key) -> bool:
    """Return whether anything has drawn on the CPU since `seed(key)`, and seed them so again."""
    found = _draw()
    seed(key)
    expected = _draw()
    seed(key)
    return found != expected


def _draw() -> tuple[float, ...]:
    return torch.rand((), dtype=torch.float64, device="cpu").item(), np.random.random(), random.random()


def _of_torch() -> list[torch.Generator]:
    gpus = torch.cuda.default_generators  # empty until CUDA is in use
    gpu = [gpus[torch.cuda.current_device()]] if gpus else []
    return [torch.default_generator, *gpu]
