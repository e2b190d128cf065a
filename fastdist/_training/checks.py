"""What `fit` finds out before its first step, and before it writes anything."""

import zlib
from typing import Any

import numpy as np

from fastdist import _random, nn
from fastdist._backend import CPU, backend_named, move
from fastdist._backend.arrays import is_float
from fastdist._comm import Group, rank_on_host
from fastdist._comm.agreement import gather_json
from fastdist._comm.tree import count_grains
from fastdist._data.dataset import Dataset
from fastdist._distribute.storage import storage_of
from fastdist._training.errors import SettingError
from fastdist._training.learner import Transform, transformed
from fastdist._training.losses import Loss
from fastdist._training.settings import Settings
from fastdist._wording import setting
from fastdist.nn._layer import named_variables, variables_of
from fastdist.nn._optimizer import Optimizer, settings_of

NAME = "_fastdist_name"  # of a network or a transform that was chosen by name, for the log and the checkpoint


def check_kinds(network: Any, optimizer: Any, **functions: Any) -> None:
    if not isinstance(network, nn.Layer):
        raise TypeError(f"network is a {type(network).__name__}, but must be a fastdist.nn.Layer.")
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer is {optimizer!r}, but must be one such as nn.Adam(network.parameters()).")
    for name, function in functions.items():
        if not callable(function) and (function is not None or name == "loss"):
            raise TypeError(f"{name} is {function!r}, but must be a function.")


def check_device(device: str, group: Group) -> None:
    try:
        backend_named(device, rank_on_host(group))
    except (RuntimeError, ValueError) as error:
        raise SettingError(f"{setting('device')} {device}: {error}") from error


def try_out(
    network: nn.Layer, data: Dataset, loss: Loss, transform: Transform | None, batch_size: int, ranks: int
) -> None:
    """Run two examples through it all, which changes nothing but creates what the network makes lazily."""
    x, y = data.inputs.batch(data.train.examples, np.arange(2)), data.train.targets[:2]
    outputs = _outputs(network, x, "the examples")
    if transform is not None:
        _outputs(network, transformed(transform, x.copy(), _random.Draws(0, 0, 0, 2)), "transform's result")
    wanted = data.targets.output_shape
    if outputs.shape[:1] != (2,) or wanted not in (None, outputs.shape[1:]):
        raise SettingError(
            f"The network turns 2 examples into shape {outputs.shape}, but {data.targets.summary} need "
            f"{(2, *(wanted or ['...']))}. Change its last layer."
        )
    try:
        with np.errstate(all="ignore"):
            result = loss(outputs, y)
    except (TypeError, ValueError) as error:
        raise SettingError(
            f"loss cannot compare outputs of shape {outputs.shape} with y of shape {y.shape}: {error}"
        ) from error
    if not (
        isinstance(result, tuple)
        and len(result) == 2
        and np.ndim(result[0]) == 0
        and np.shape(result[1]) == outputs.shape
    ):
        raise SettingError("loss must return two things: one number, and a gradient with the outputs' shape.")
    if count_grains(min(batch_size, len(data.train) % batch_size or batch_size)) < ranks:
        _outputs(network, x[:0], f"an empty batch, which some of the {ranks} ranks will get")


def _outputs(network: nn.Layer, x: Any, what: str) -> Any:
    try:
        with np.errstate(all="ignore"):
            outputs = network(x, training=False)
    except (TypeError, ValueError) as error:
        raise SettingError(f"The network cannot take {what}, of shape {x.shape}: {error}") from error
    if not hasattr(outputs, "shape"):
        raise SettingError(f"The network returns a {type(outputs).__name__}, but must return one array.")
    return move(outputs, CPU)


def fitting_optimizer(network: nn.Layer, optimizer: Optimizer | None) -> Optimizer:
    parameters = network.parameters()
    if all(storage_of(parameter).frozen for parameter in parameters):
        raise SettingError("The network has nothing to train: it has no parameters, or all are frozen.")
    if optimizer is None:
        return nn.Adam(parameters)
    own = set(variables_of(network))
    if strangers := [parameter for parameter in settings_of(optimizer)[0] if parameter not in own]:
        raise SettingError(
            f"optimizer has {len(strangers)} parameters that are not the network's, such as "
            f"{strangers[0].name!r} of shape {strangers[0].shape}. Create it from this network's."
        )
    return optimizer


def dtype_of(network: nn.Layer) -> str:
    """That of its first variable of floats."""
    return next((v.dtype.name for v in variables_of(network) if is_float(v.dtype)), "float32")


def identity_of(
    network: nn.Layer, optimizer: Optimizer, data: Dataset, settings: Settings, transform: Transform | None
) -> dict[str, Any]:
    """Return what a resumed run must share with the first, under the checkpoint's keys."""
    _, rule = settings_of(optimizer)
    weights = data.train.weights
    return {
        "data": data.fingerprint,
        "model": vars(network).get(NAME),
        "batch-size": settings.batch_size,
        "optimizer": rule["optimizer"],
        "dtype": dtype_of(network),
        "seed": settings.seed,
        "schedule": "a function" if callable(settings.schedule) else settings.schedule,
        "weight-decay": rule["weight_decay"],
        "epochs": "auto" if settings.stops_itself else "a number",
        "weights": None if weights is None else f"a set with the checksum {zlib.crc32(weights.data):08x}",
        "augment": getattr(transform, NAME, None),
    }


def require_agreement(
    facts: dict[str, Any], network: nn.Layer, optimizer: Optimizer, settings: Settings, group: Group
) -> None:
    variables = named_variables(network)
    outline = [(name, v.shape, v.dtype.name, storage_of(v).frozen) for name, v in variables.items()]
    checksum = zlib.crc32(repr(outline).encode())
    facts = facts | {name: getattr(settings, name) for name in ("epochs", "max_steps", "checkpoint_every")}
    facts |= {
        "on_epoch": bool(settings.on_epoch),
        "the network": f"one of {len(outline)} variables, with the checksum {checksum}",
        "the optimizer's next step": settings_of(optimizer)[1]["rule"],
    }
    first, *others = gather_json(group, facts)
    for rank, other in enumerate(others, 1):
        if name := next((name for name in first if other[name] != first[name]), None):
            raise SettingError(
                f"{name if ' ' in name else setting(name.replace('-', '_'))} is {first[name]} on rank 0, but "
                f"{other[name]} on rank {rank}. Every rank must make the same call."
            )
