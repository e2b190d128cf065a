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
    """Seed all three generators from the key."""
    seed_torch(_number_of(key))
    seed_python(key)


def state() -> Any:
    """Return the generators' states, for `restore`."""
    of_torch = [(generator, generator.get_state()) for generator in _of_torch()]
    return of_torch, np.random.get_state(legacy=False), random.getstate()


def restore(saved: Any) -> None:
    of_torch, of_numpy, of_python = saved
    for generator, own in of_torch:
        generator.set_state(own)
    np.random.set_state(of_numpy)
    random.setstate(of_python)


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


def torch_fingerprint() -> bytes:
    """Return the state of torch's generators, the GPU's too, in a form to compare."""
    return b"".join(generator.get_state().numpy().tobytes() for generator in _of_torch())


def fingerprints() -> tuple[bytes, tuple[Any, ...]]:
    """Return the state of torch's generators, and those of NumPy's and Python's, in a form to compare."""
    numpy: Any = np.random.get_state()
    return torch_fingerprint(), (numpy[1].tobytes(), *numpy[2:], random.getstate())


@contextlib.contextmanager
def torch_kept() -> Iterator[None]:
    """Put torch's generators back after a block, and leave the others alone."""
    saved = [(generator, generator.get_state()) for generator in _of_torch()]
    try:
        yield
    finally:
        for generator, own in saved:
            generator.set_state(own)


def seed_python(key: Key) -> None:
    """Seed the generators of NumPy and Python, and leave torch's."""
    number = _number_of(key)
    np.random.seed(number >> 32)  # torch's stream is the same one, and takes only the lower half
    random.seed(number)


def take_token() -> int:
    """Return a number from torch's stream, from which each grain's part of one draw is seeded.

    That stream is the same for all grains. So a checkpoint, which puts it back, repeats every grain's draws.
    """
    return int(torch.randint(1 << 62, (), device="cpu"))


def seed_grain(token: int, grain: int | None) -> None:
    """Seed torch for a grain's part of a draw or, with None, for whatever follows the draw."""
    seed_torch(grain_seed(token, grain))


def grain_seed(token: int, grain: int | None) -> int:
    return _number_of((token, -1 if grain is None else grain))


def seed_torch(number: int) -> None:
    for generator in _of_torch():
        generator.manual_seed(number)


def _number_of(key: Key) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest(), "little")


def _of_torch() -> list[torch.Generator]:
    gpus = torch.cuda.default_generators  # empty until CUDA is in use
    gpu = [gpus[torch.cuda.current_device()]] if gpus else []
    return [torch.default_generator, *gpu]
