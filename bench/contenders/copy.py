"""A plain copy, which stands for the memory's limit."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.options import Options
from bench.timing import Call, quickest

_pool = functools.cache(ThreadPoolExecutor)


def best_copy(source: NDArray[Any], target: NDArray[Any], options: Options, threads: int) -> Call:
    """Return the quickest of memcpy, memcpy shared among the threads, and torch's threaded loop."""
    mine, *others = zip(*(np.array_split(a.reshape(-1), threads) for a in (target, source)), strict=True)

    def shared() -> None:
        pending = [_pool(threads - 1).submit(np.copyto, *part) for part in others]
        np.copyto(*mine)
        for part in pending:
            part.result()

    ways: list[Call] = [functools.partial(np.copyto, target, source), shared]
    if "torch" in options.peers:
        import torch

        ways.append(functools.partial(torch.from_numpy(target).copy_, torch.from_numpy(source)))
    return quickest(*ways)
