"""`fastdist train`."""

import inspect
import itertools
import os
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastdist import nn
from fastdist._cli.augment import augmentation
from fastdist._cli.networks import NETWORKS, build_network
from fastdist._comm import Group
from fastdist._comm.agreement import failing_together
from fastdist._data.data import Data, data_of, dataset_of, load_data
from fastdist._data.targets import Classes
from fastdist._fit.fit import fit
from fastdist._fit.memory import memory_per_rank
from fastdist._fit.resumed_data import load_for_run
from fastdist._fit.resuming import require_same_command
from fastdist._fit.run_folder import RunFolder, opened_folder
from fastdist._model.adapters import model_adapter_of
from fastdist._model.errors import Preempted, RunError, SettingError, writing

LEARNING_RATE, EPOCHS, TABLE_DECAY = 1e-3, 10, 1.0
_OPTIMIZERS = {"adam": "Adam", "adamw": "AdamW", "adagrad": "Adagrad", "sgd": "SGD"}  # in nn, and in torch
_READING = inspect.signature(load_data).parameters.keys() - {"source", "comm"}  # each has a flag


def train(options: Namespace, group: Group) -> None:
    with ExitStack() as stack:
        path = options.out or stack.enter_context(_new_folder(Path("runs"), group))
        folder = stack.enter_context(opened_folder(path, options.resume, group))
        augment = " ".join(sorted(set(options.augment))) or None
        folder.command = {"model": Path(options.model).name, "augment": augment}
        if folder.saved:
            require_same_command(folder, folder.saved)
        with suppress(Preempted):  # the command ends here anyway
            _train(options, folder, group)


def _train(options: Namespace, folder: RunFolder, group: Group) -> None:
    data = [_data(options, folder, group)]
    network = _network(options, data[0], group)
    transform = augmentation(options.augment, data[0].example_shape)
    epochs = options.epochs or _default_epochs(options, folder, data[0])
    if _gets_table_decay(options, folder, data[0], epochs):
        options.optimizer, options.weight_decay = "adamw", TABLE_DECAY
    options.optimizer = options.optimizer or "adam"
    fit(
        network,
        data.pop(),  # with the only reference, fit can free it before it draws the curves
        optimizer=_optimizer(options, folder, network),
        epochs=epochs,
        max_steps=options.max_steps,
        batch_size=options.batch_size,
        schedule=options.schedule,
        transform=transform,
        seed=options.seed,
        out=folder,  # type: ignore[arg-type]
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


def _data(options: Namespace, folder: RunFolder, group: Group) -> Data:
    stored = folder.saved["data"] if folder.saved else None
    arguments = {name: getattr(options, name) for name in _READING}
    arguments["features"] = options.features or (stored["features"] if stored else None) or "rich"
    form = NETWORKS[options.model].takes if options.model in NETWORKS else None
    dataset = load_for_run(options.data, group, stored, form=form, **arguments)
    shape = dataset.inputs.shape
    if options.model == "mlp" and len(shape) == 3 and min(shape[:2]) >= 4:
        dataset = replace(dataset, notes=(*dataset.notes, "For pictures, --model cnn usually does better"))
    return data_of(dataset)


def _default_epochs(options: Namespace, folder: RunFolder, data: Data) -> Any:
    """A table trains until it stops improving. A resumed run stays of the kind that it was."""
    if folder.saved:
        return "auto" if folder.saved["settings"]["epochs"] == "auto" else EPOCHS
    return "auto" if dataset_of(data).is_table and options.schedule == "constant" else EPOCHS


def _gets_table_decay(options: Namespace, folder: RunFolder, data: Data, epochs: Any) -> bool:
    """The mlp learns a table by heart within a few epochs, which ends its run. Decay delays that."""
    is_unasked = options.optimizer is None and options.weight_decay is None
    if not (is_unasked and epochs == "auto" and options.model == "mlp" and dataset_of(data).is_table):
        return False
    if folder.saved:
        return folder.saved["settings"]["optimizer"] == "adamw"
    return options.learning_rate is None  # a larger rate would multiply the decay


def _optimizer(options: Namespace, folder: RunFolder, network: Any) -> Any:
    usual = folder.saved["optimizer"]["learning_rate"] if folder.saved else LEARNING_RATE
    settings = {} if options.weight_decay is None else {"weight_decay": options.weight_decay}
    package: Any = nn
    if not isinstance(network, nn.Layer):
        package = sys.modules["torch"].optim
        settings["fused"] = options.optimizer != "adagrad"
    kind = getattr(package, _OPTIMIZERS[options.optimizer])
    return kind(network.parameters(), options.learning_rate or usual, **settings)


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
        own = model_adapter_of(network).dtype_of(network)
        if own != dtype:
            raise SettingError(f"--model {options.model} has {own} variables. Pass --dtype {own}.")
    return network
