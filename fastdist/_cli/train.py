"""`fastdist train`."""

import inspect
import itertools
import os
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import fastdist as fd
from fastdist import nn
from fastdist._cli.augment import augmentation
from fastdist._cli.networks import NETWORKS, build_network
from fastdist._cli.signals import HeldSignals

LEARNING_RATE = 1e-3
EPOCHS = 10
TABLE_DECAY = 1.0
OPTIMIZERS = {"adam": "Adam", "adamw": "AdamW", "adagrad": "Adagrad", "sgd": "SGD"}  # in nn, and in torch
# Each of these arguments has a flag of its name.
_DATA_ARGUMENTS = inspect.signature(fd.load_data).parameters.keys() - {"source", "form", "comm"}


def train(options: Namespace, signals: HeldSignals) -> None:
    # `fit` cannot see these two flags, which a resumed run must repeat as well.
    augment = " ".join(sorted(set(options.augment))) or None
    own_options = {"model": Path(options.model).name, "augment": augment}
    with ExitStack() as stack:
        path = options.out or stack.enter_context(_new_folder(Path("runs")))
        folder = stack.enter_context(fd.RunFolder(path, resume=options.resume, options=own_options))
        signals.pass_on()
        _train(options, folder)


def _train(options: Namespace, folder: fd.RunFolder) -> None:
    data = _load_data(options, folder)
    network = _network(options, data)
    transform = augmentation(options.augment, data.example_shape)
    epochs = options.epochs or _default_epochs(options, folder, data)
    if _gets_table_decay(options, folder, data, epochs):
        options.optimizer, options.weight_decay = "adamw", TABLE_DECAY
    optimizer = _optimizer(options, folder, network)

    # If fit has the only reference to the data, it can free it before it draws the curves.
    handed_over = [data]
    del data
    try:
        fd.fit(
            network,
            handed_over.pop(),
            optimizer=optimizer,
            epochs=epochs,
            max_steps=options.max_steps,
            batch_size=options.batch_size,
            schedule=options.schedule,
            transform=transform,
            seed=options.seed,
            out=folder,
            checkpoint_every=options.checkpoint_every,
            device=options.device,
            comm=fd.world(),
            reproducible=options.reproducible,
        )
    except SystemExit as stop:
        if stop.code != 0:  # 0 means that a signal has stopped the run, which is saved
            raise


@contextmanager
def _new_folder(parent: Path) -> Iterator[Path]:
    """Make a folder that is named for the time, and remove it if it stays empty. A collective."""
    is_first_rank = fd.world().rank == 0
    path = parent  # only rank 0's path counts
    with fd.failing_together():
        try:
            if is_first_rank:
                path = _make_unused_folder(parent, time.strftime("%Y%m%d-%H%M%S"))
        except OSError as error:
            raise fd.RunError(f"cannot write {parent}: {error.strerror}") from error
    try:
        yield path
    finally:
        if is_first_rank:
            with suppress(OSError):
                os.removedirs(path)


def _make_unused_folder(parent: Path, name: str) -> Path:
    path, attempts = parent / name, itertools.count(2)
    while True:
        parent.mkdir(exist_ok=True)  # each time, since another job removes it if it is empty
        try:
            path.mkdir()
        except FileExistsError:
            path = parent / f"{name}-{next(attempts)}"
        else:
            return path


def _load_data(options: Namespace, folder: fd.RunFolder) -> fd.Data:
    arguments = {name: getattr(options, name) for name in _DATA_ARGUMENTS}
    if options.features is None:
        del arguments["features"]  # a resumed run keeps its own
    if options.model in NETWORKS:
        arguments["form"] = NETWORKS[options.model].takes or "any"
    data = folder.load_data(options.data, **arguments)
    shape = data.example_shape
    if options.model == "mlp" and len(shape) == 3 and min(shape[:2]) >= 4:
        data.notes += ("For pictures, --model cnn usually does better",)
    return data


def _default_epochs(options: Namespace, folder: fd.RunFolder, data: fd.Data) -> Any:
    """Return "auto" for a table, and otherwise a number. A resumed run stays of the kind that it was."""
    if folder.settings:
        is_auto = folder.settings["auto_epochs"]
    else:
        is_auto = data.is_table and options.schedule == "constant"
    return "auto" if is_auto else EPOCHS


def _gets_table_decay(options: Namespace, folder: fd.RunFolder, data: fd.Data, epochs: Any) -> bool:
    """Return whether the run gets weight decay that no flag has asked for.

    The mlp learns a table by heart within a few epochs, which ends its run. Decay delays that.
    """
    if options.optimizer is not None or options.weight_decay is not None:
        return False
    if not (epochs == "auto" and options.model == "mlp" and data.is_table):
        return False
    if folder.settings:
        return folder.settings["optimizer"] == "adamw"
    return options.learning_rate is None  # a larger rate would multiply the decay


def _optimizer(options: Namespace, folder: fd.RunFolder, network: Any) -> Any:
    name = options.optimizer or "adam"
    default_rate = folder.settings["learning_rate"] if folder.settings else LEARNING_RATE
    settings = {} if options.weight_decay is None else {"weight_decay": options.weight_decay}
    package: Any = nn
    if not isinstance(network, nn.Layer):
        package = sys.modules["torch"].optim
        settings["fused"] = name != "adagrad"
    kind = getattr(package, OPTIMIZERS[name])
    return kind(network.parameters(), options.learning_rate or default_rate, **settings)


def _network(options: Namespace, data: fd.Data) -> Any:
    """Build the network that --model names, and check it against the other flags. A collective."""
    memory = fd.memory_per_rank()
    with fd.failing_together():
        network = build_network(
            options.model,
            data.example_shape,
            data.outputs,
            dtype=options.dtype,
            seed=options.seed,
            memory=memory,
        )
        parameters = list(network.parameters())
        if not parameters:
            raise fd.SettingError(f"--model {options.model} has no parameters to train.")
        dtypes = (str(parameter.dtype).removeprefix("torch.") for parameter in parameters)
        dtype = next((name for name in dtypes if "float" in name), options.dtype)
        if dtype != options.dtype:
            raise fd.SettingError(f"--model {options.model} has {dtype} variables. Pass --dtype {dtype}.")
        if options.model in NETWORKS and data.classes is None:
            # Start near the mean: the few steps of a small table would not undo a noisier start.
            last_weight = parameters[-2]
            last_weight.assign(last_weight.value / 4)
    return network
