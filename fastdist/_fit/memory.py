"""Refusing a run that cannot fit. Linux would grant its memory, and kill it later without a word."""

import socket
from collections import Counter
from typing import Any

import numpy as np

from fastdist import nn
from fastdist._comm import Group, resolve_group
from fastdist._comm.agreement import failing_together, gather_json
from fastdist._data.dataset import Dataset
from fastdist._fit.settings import Settings
from fastdist._model.errors import SettingError
from fastdist._ops.partitioning import rows_of
from fastdist._util import limits
from fastdist._util.wording import setting

# The weights, their gradient, their average and a checkpoint's copy. Every estimate here is a lower bound.
_COPIES_OF_WEIGHTS = 4


def memory_per_rank(comm: Any = "auto") -> int:
    """Return the bytes of memory that each rank may use, which is the same number on all. A collective.

    The memory of each host, and the limit of each cgroup, is divided among the ranks that share it. The
    result is the smallest such share.

    Examples
    --------
    >>> fd.memory_per_rank() > 2**20
    True
    """
    own = {f"{socket.gethostname()} {holder}": limit for holder, limit in limits.memory_limits().items()}
    ranks = gather_json(resolve_group(comm), own)
    sharers = Counter(holder for of_rank in ranks for holder in of_rank)
    return min(limit // sharers[holder] for of_rank in ranks for holder, limit in of_rank.items())


def _shortage(needed: int, available: int) -> str:
    return (
        f"needs at least {needed / 1e9:,.2f} GB of memory on each rank, which has {available / 1e9:,.2f} GB"
    )


def check_memory(network: nn.Layer, data: Dataset, settings: Settings, device: str, group: Group) -> None:
    """Refuse a run that cannot fit. A GPU's allocator fails in time by itself. A collective."""
    available = memory_per_rank(group)
    with failing_together(group, SettingError), np.errstate(all="ignore"):
        if device != "cpu":
            return
        weights = _COPIES_OF_WEIGHTS * sum(parameter.value.nbytes for parameter in network.parameters())
        if weights > available:
            raise SettingError(f"Training the network {_shortage(weights, available)}. Make it smaller.")
        x = data.inputs.batch(data.train.examples, np.arange(2))  # as many as have been tried
        per_example = (x.nbytes + _products(network, x)[1]) // 2
        rows = rows_of(0, group.size, min(settings.batch_size, len(data.train)))
        needed = weights + per_example * (rows.stop - rows.start)
        if needed > available:
            most = max(1, (available - weights) // per_example * group.size)
            flag = setting("batch_size")
            raise SettingError(
                f"{flag} is {settings.batch_size:,}, and with examples of shape {data.inputs.shape} a step "
                f"{_shortage(needed, available)}. Pass a {flag} well under {most:,}."
            )


def _products(layer: nn.Layer, x: Any) -> tuple[Any, int]:
    """Return a layer's output, and the bytes of its matrix products, which a step keeps for backward."""
    if type(layer) is nn.Residual:
        return _products(layer.body, x)
    if type(layer) is nn.Sequential:
        total = 0
        for part in layer.layers:
            x, size = _products(part, x)
            total += size
        return x, total
    y = layer(x, training=False)
    return y, y.nbytes if isinstance(layer, nn.Dense | nn.Conv1D | nn.Conv2D) else 0
