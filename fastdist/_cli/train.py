"""`fastdist train`."""

import itertools
import os
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from fastdist import nn
from fastdist._cli.networks import NETWORKS, build_network
from fastdist._comm import Group
from fastdist._comm.agreement import failing_together
from fastdist._data.dataset import Dataset
from fastdist._data.loading import load_dataset
from fastdist._data.targets import Classes
from fastdist._training.checks import NAME, dtype_of
from fastdist._training.errors import RunError, SettingError, writing
from fastdist._training.fit import fit
from fastdist._training.memory import memory_per_rank
from fastdist._training.resuming import earlier_run

OPTIMIZERS = {"adam": nn.Adam, "adamw": nn.AdamW, "adagrad": nn.Adagrad, "sgd": nn.SGD}
LEARNING_RATE = 1e-3


def train(options: Namespace, group: Group) -> None:
    network, *data = _network_and_data(options, group)
    earlier = earlier_run(options.out, group) if options.resume else None
    rate = options.learning_rate or (earlier.pop("optimizer")["learning_rate"] if earlier else LEARNING_RATE)
    decay = {} if options.weight_decay is None else {"weight_decay": options.weight_decay}
    classifies = isinstance(data[0].targets, Classes)
    with nullcontext(options.out) if options.out else _new_folder(Path("runs"), group) as out:
        fit(
            network,
            data.pop(),  # with the only reference, fit can free it before it draws the curves
            loss=nn.softmax_cross_entropy if classifies else nn.mean_squared_error,
            optimizer=OPTIMIZERS[options.optimizer](network.parameters(), rate, **decay),
            epochs=options.epochs,
            max_steps=options.max_steps,
            batch_size=options.batch_size,
            schedule=options.schedule,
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


def _network_and_data(options: Namespace, group: Group) -> tuple[nn.Layer, Dataset]:
    built_in, dtype = NETWORKS.get(options.model), options.dtype
    flags = {name: getattr(options, name) for name in ("task", "test_data", "target", "ignore", "image_size")}
    data = load_dataset(options.data, group, form=built_in and built_in.takes, dtype=dtype, **flags)
    classifies = isinstance(data.targets, Classes)
    memory = memory_per_rank(group)
    with failing_together(group, SettingError):
        assert data.targets.output_shape is not None
        network = build_network(
            options.model,
            data.inputs.shape,
            *data.targets.output_shape,
            dtype=dtype,
            seed=options.seed,
            memory=memory,
        )
        if built_in and not classifies:
            # Start near the mean: the few steps of a small table would not undo a noisier start.
            weight, _ = network.parameters()[-2:]
            weight.assign(weight.value / 4)
        if not network.parameters():
            raise SettingError(f"--model {options.model} has no parameters to train.")
        if (own := dtype_of(network)) != dtype:
            raise SettingError(f"--model {options.model} has {own} variables. Pass --dtype {own}.")
    vars(network)[NAME] = Path(options.model).name
    return network, data
