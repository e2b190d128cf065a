"""Pickles of earlier releases."""

import sys
from typing import Any, TypeAlias

Fields: TypeAlias = dict[str, Any]

# Pickles from format 1's release name the modules in which things were then defined.
_MOVED = {
    "fastdist._comm.launch": "fastdist._comm.resolve",
    "fastdist._distribute": "fastdist._strategy",
    "fastdist._distribute.context": "fastdist._strategy.context",
    "fastdist._distribute.dataset": "fastdist._strategy.dataset",
    "fastdist._distribute.gradient": "fastdist._strategy.gradient",
    "fastdist._distribute.strategy": "fastdist._strategy.strategy",
    "fastdist._distribute.values": "fastdist._strategy.values",
    "fastdist._distribute.variable": "fastdist._strategy.variable",
    "fastdist._distribute.ema": "fastdist._averages.ema",
    "fastdist._distribute.moving_average": "fastdist._averages.moving_average",
    "fastdist._distribute.normalization": "fastdist._averages.normalization",
    "fastdist._distribute.shadows": "fastdist._averages.shadows",
    "fastdist._distribute.strategies": "fastdist._strategy.presets",
    "fastdist._io": "fastdist._checkpoint",
    "fastdist._io.checkpoint": "fastdist._checkpoint",
    "fastdist._ops.partition": "fastdist",
    "fastdist._threads": "fastdist._util.threads",
    "fastdist.nn._batch_norm": "fastdist.nn",
    "fastdist.nn._containers": "fastdist.nn",
    "fastdist.nn._linear": "fastdist.nn",
    "fastdist.nn._optimizers": "fastdist.nn",
    "fastdist.nn._plain": "fastdist.nn",
}


def keep_old_names() -> None:
    """Let old pickles find the modules that have moved."""
    for old, new in _MOVED.items():
        sys.modules[old] = sys.modules[new]


def variable_state(state: Fields) -> Fields:
    """Upgrade a pickled Variable."""
    return {"_frozen": False} | {k: v for k, v in state.items() if k not in ("_others", "_gradients")}


def averages_state(state: Fields) -> tuple[Fields, dict[Any, float]]:
    """Upgrade pickled averages. Format 1 kept their debiasing weights, the second result, beside them."""
    state = {"_remainders": {}, "_loaded_names": {}} | state
    return state, state.pop("_weights", {})


def model_ema_state(state: Fields) -> Fields:
    """Upgrade a pickled ModelEma."""
    options = {"_average_buffers": False, "_warmup": False, "_updates": None}
    return options | {"_infinite": set(), "_remainders": {}} | state
