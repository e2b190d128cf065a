"""What `fit` finds out before its first step, and before it writes anything."""

import zlib
from typing import Any

from fastdist._backend import backend_named
from fastdist._comm import Group, rank_on_host
from fastdist._comm.agreement import gather_json
from fastdist._data.dataset import Dataset
from fastdist._data.targets import Targets
from fastdist._fit.callbacks import check_function
from fastdist._fit.protocols import Description, FitArguments
from fastdist._model.errors import SettingError
from fastdist._util.wording import setting


def check_functions(loss: Any, transform: Any, collate: Any) -> None:
    if not callable(loss):
        raise TypeError(f"loss is {loss!r}, but must be a function.")
    if transform is not None:
        check_function("transform", transform, "x", "random")
    if collate is not None:
        check_function("collate", collate, "examples")


def check_device(device: str, group: Group) -> None:
    try:
        backend_named(device, rank_on_host(group))
    except (RuntimeError, ValueError) as error:
        raise SettingError(f"{setting('device')} {device}: {error}") from error


def check_outputs(outputs: Any, targets: Targets) -> None:
    """Check the shape of the outputs for two examples."""
    wanted = targets.output_shape
    if outputs.shape[:1] != (2,) or wanted not in (None, outputs.shape[1:]):
        raise SettingError(
            f"The network turns 2 examples into shape {tuple(outputs.shape)}, but {targets.summary} need "
            f"{(2, *(wanted or ['...']))}. Change its last layer."
        )


def settings_of_call(call: FitArguments) -> dict[str, Any]:
    """Return the arguments that a resumed run must repeat, under the checkpoint's keys."""
    settings = call.settings
    return {
        "batch-size": settings.batch_size,
        "seed": settings.seed,
        "schedule": settings.schedule_name,
        "epochs": "auto" if settings.stops_itself else "a number",
        "transform": None if call.transform is None else "a function",
        "collate": None if call.collate is None else "a function",
        "state": sorted(settings.state),
    }


def settings_of_learner(data: Dataset, description: Description) -> dict[str, Any]:
    """Return what else a resumed run must repeat, which is known only once the data has been read."""
    weights = data.train.weights
    return {
        "optimizer": description.optimizer,
        "dtype": description.dtype,
        "loss": description.loss,
        "weights": None if weights is None else f"a set with the checksum {zlib.crc32(weights.data):08x}",
    }


def require_agreement(call: FitArguments, data: Dataset, description: Description) -> None:
    """Compare the ranks' calls. A collective."""
    settings, variables = call.settings, description.variables
    checksum = zlib.crc32(repr(variables).encode())
    shared = {"data": data.fingerprint} | settings_of_call(call) | settings_of_learner(data, description)
    shared |= {
        "epochs": settings.epochs,
        "max_steps": settings.max_steps,
        "checkpoint_every": settings.checkpoint_every,
        "reproducible": call.reproducible,
        "on_epoch": settings.on_epoch is not None,
        "on_step": settings.on_step is not None,
        "metrics": list(settings.metrics),
        "the network": f"one of {len(variables)} variables, with the checksum {checksum}",
        "the optimizer's next step": repr(description.optimizer_settings),
    }
    require_same_on_ranks(call.group, shared)


def require_same_on_ranks(group: Group, shared: dict[str, Any]) -> None:
    """Compare the ranks' values, whose keys are arguments' names or else phrases. A collective."""
    first, *others = gather_json(group, shared)
    for rank, other in enumerate(others, 1):
        for name in first:
            if other[name] != first[name]:
                subject = name if " " in name else setting(name.replace("-", "_"))
                raise SettingError(
                    f"{subject} is {first[name]} on rank 0, but {other[name]} on rank {rank}. "
                    "Every rank must make the same call."
                )
