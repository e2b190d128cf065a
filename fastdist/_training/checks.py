"""What `fit` finds out before its first step, and before it writes anything."""

import zlib
from typing import Any

from numpy.typing import NDArray

from fastdist._backend import backend_named
from fastdist._comm import Group, rank_on_host
from fastdist._comm.agreement import gather_json
from fastdist._data.dataset import Dataset
from fastdist._data.targets import Targets
from fastdist._training.errors import SettingError
from fastdist._training.losses import name_of
from fastdist._training.protocols import Call, Facts
from fastdist._wording import setting

NAME = "_fastdist_name"  # of a network or a transform that was chosen by name, for the log and the checkpoint


def check_functions(**functions: Any) -> None:
    for name, function in functions.items():
        if not callable(function) and (function is not None or name == "loss"):
            raise TypeError(f"{name} is {function!r}, but must be a function.")


def check_device(device: str, group: Group) -> None:
    try:
        backend_named(device, rank_on_host(group))
    except (RuntimeError, ValueError) as error:
        raise SettingError(f"{setting('device')} {device}: {error}") from error


def check_outputs(outputs: NDArray[Any], targets: Targets) -> None:
    """Check the shape of the outputs for two examples."""
    wanted = targets.output_shape
    if outputs.shape[:1] != (2,) or wanted not in (None, outputs.shape[1:]):
        raise SettingError(
            f"The network turns 2 examples into shape {outputs.shape}, but {targets.summary} need "
            f"{(2, *(wanted or ['...']))}. Change its last layer."
        )


def identity_of(call: Call, facts: Facts, data: Dataset) -> dict[str, Any]:
    """Return what a resumed run must share with the first, under the checkpoint's keys."""
    settings, weights = call.settings, data.train.weights
    return {
        "data": data.fingerprint,
        "model": vars(call.network).get(NAME),
        "batch-size": settings.batch_size,
        "optimizer": facts.optimizer,
        "dtype": facts.dtype,
        "seed": settings.seed,
        "schedule": "a function" if callable(settings.schedule) else settings.schedule,
        "weight-decay": facts.weight_decay,
        "epochs": "auto" if settings.stops_itself else "a number",
        "weights": None if weights is None else f"a set with the checksum {zlib.crc32(weights.data):08x}",
        "augment": getattr(call.transform, NAME, None),
    }


def require_agreement(shared: dict[str, Any], call: Call, facts: Facts) -> None:
    """Compare the ranks' calls, and what else is `shared`. A collective."""
    settings, checksum = call.settings, zlib.crc32(repr(facts.variables).encode())
    shared = shared | {"transform": bool(call.transform), "loss": name_of(call.loss)}
    shared |= {name: getattr(settings, name) for name in ("epochs", "max_steps", "checkpoint_every")}
    shared |= {
        "reproducible": call.reproducible,
        "on_epoch": bool(settings.on_epoch),
        "the network": f"one of {len(facts.variables)} variables, with the checksum {checksum}",
        "the optimizer's next step": facts.next_step,
    }
    first, *others = gather_json(call.group, shared)
    for rank, other in enumerate(others, 1):
        if name := next((name for name in first if other[name] != first[name]), None):
            raise SettingError(
                f"{name if ' ' in name else setting(name.replace('-', '_'))} is {first[name]} on rank 0, but "
                f"{other[name]} on rank {rank}. Every rank must make the same call."
            )
