"""`fastdist train`."""

import inspect
import itertools
import os
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastdist._cli.augment import augmentation
from fastdist._cli.networks import NETWORKS, build_network
from fastdist._comm import Group
from fastdist._comm.agreement import failing_together
from fastdist._data.data import Data, data_of, dataset_of, load_data
from fastdist._data.loading import load_dataset
from fastdist._data.targets import Classes
from fastdist._training.checks import NAME
from fastdist._training.errors import RunError, SettingError, writing
from fastdist._training.fit import fit
from fastdist._training.frameworks import framework_of
from fastdist._training.memory import memory_per_rank
from fastdist._training.resuming import earlier_run

LEARNING_RATE = 1e-3
_READING = inspect.signature(load_data).parameters.keys() - {"source", "comm"}  # each has a flag


def train(options: Namespace, group: Group) -> None:
    earlier = earlier_run(options.out, group) if options.resume else None
    rate = options.learning_rate or (earlier.pop("optimizer")["learning_rate"] if earlier else LEARNING_RATE)
    decay = {} if options.weight_decay is None else {"weight_decay": options.weight_decay}
    data = [_data(options, earlier, group)]
    network = _network(options, data[0], group)
    transform = augmentation(options.augment, data[0].example_shape)
    with nullcontext(options.out) if options.out else _new_folder(Path("runs"), group) as out:
        fit(
            network,
            data.pop(),  # with the only reference, fit can free it before it draws the curves
            optimizer=framework_of(network).optimizer_named(options.optimizer, network, rate, **decay),
            epochs=options.epochs,
            max_steps=options.max_steps,
            batch_size=options.batch_size,
            schedule=options.schedule,
            transform=transform,
            seed=options.seed,
            out=out,
            resume=options.resume,
            checkpoint_every=options.checkpoint_every,
            device=options.device,
            comm=group,
            reproducible=options.reproducible,
        )


@contextmanager
def _new_folder(parent: Path, group: Group) -> Iterator[Path]:
    """Make a folder that is named for the time, and remove it if it stays empty. A collective."""
    path = parent / (stamp := time.strftime("%Y%m%d-%H%M%S"))
    with failing_together(group, RunError), writing(parent):
        for attempt in itertools.count(2) if group.rank == 0 else ():
            parent.mkdir(exist_ok=True)
            with suppress(FileExistsError):
                path.mkdir()
                break
            path = parent / f"{stamp}-{attempt}"
    try:
        yield path
    finally:
        with suppress(OSError):
            if group.rank == 0:
                os.removedirs(path)


def _data(options: Namespace, earlier: dict[str, Any] | None, group: Group) -> Data:
    arguments = {name: getattr(options, name) for name in _READING}
    arguments["features"] = options.features or _default_features(options.model, earlier)
    if earlier and earlier["former_rules"]:  # today's may choose other rows and columns
        dataset = load_dataset(
            options.data, group, **arguments, former_rules=True, recorded=earlier["inputs"]
        )
    else:
        dataset = dataset_of(load_data(options.data, **arguments, comm=group))
    if options.model == "mlp" and len(shape := dataset.inputs.shape) == 3 and min(shape[:2]) >= 4:
        dataset = replace(dataset, notes=(*dataset.notes, "For pictures, --model cnn usually does better"))
    return data_of(dataset.presented_as(NETWORKS[options.model].takes if options.model in NETWORKS else None))


def _default_features(model: str, earlier: dict[str, Any] | None) -> str:
    """A resumed run keeps its encoding, and a user's function may expect one input for each number."""
    if earlier and earlier["features"]:
        return earlier["features"]
    return "rich" if model in NETWORKS else "plain"


def _network(options: Namespace, data: Data, group: Group) -> Any:
    built_in, dtype = NETWORKS.get(options.model), options.dtype
    classifies = isinstance(dataset_of(data).targets, Classes)
    memory = memory_per_rank(group)
    with failing_together(group, SettingError):
        network = build_network(
            options.model,
            data.example_shape,
            data.outputs,
            dtype=dtype,
            seed=options.seed,
            memory=memory,
        )
        if built_in and not classifies:
            # Start near the mean: the few steps of a small table would not undo a noisier start.
            weight, _ = network.parameters()[-2:]
            weight.assign(weight.value / 4)
        if not list(network.parameters()):
            raise SettingError(f"--model {options.model} has no parameters to train.")
        if (own := framework_of(network).dtype_of(network)) != dtype:
            raise SettingError(f"--model {options.model} has {own} variables. Pass --dtype {own}.")
    vars(network)[NAME] = Path(options.model).name
    return network
