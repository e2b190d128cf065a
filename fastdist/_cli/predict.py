"""`fastdist predict`."""

from argparse import Namespace
from functools import partial

import numpy as np

from fastdist._checkpoint.errors import CheckpointError
from fastdist._comm import Group
from fastdist._comm.agreement import failing_together
from fastdist._data.errors import DataError
from fastdist._data.examples import Examples
from fastdist._data.formats import read_npy
from fastdist._files import replacing
from fastdist._training.errors import CommandError, writing
from fastdist._training.learner import logits_of
from fastdist._training.model_file import ModelFile
from fastdist._training.models import build_model


def predict(options: Namespace, group: Group) -> None:
    with failing_together(group, CommandError, CheckpointError, DataError):
        saved = ModelFile.load(options.model)
        examples = Examples.of(read_npy(options.data), str(options.data))
        examples = examples.shaped_as(saved.example_shape, "the model takes")
        with writing(options.out):
            if options.out.exists() and any(map(options.out.samefile, (options.model, options.data))):
                raise CommandError(f"--out {options.out} is one of the inputs. Name another file.")
    examples.survey(group)

    model = build_model(saved.name, saved.example_shape, len(saved.classes), dtype=saved.dtype, seed=0)
    model.load_state_dict(saved.weights)
    numbers = [np.empty(0, np.int64)]
    with failing_together(group, DataError), np.errstate(all="ignore"):
        for rows, logits in logits_of(
            partial(model, training=False), examples, saved.scaling, saved.dtype, group
        ):
            if (overflowed := np.flatnonzero(~np.isfinite(logits).all(axis=1))).size:
                raise DataError(
                    f"example {rows.start + overflowed[0]} of {options.data} overflows the model, which was "
                    f"trained on values from {saved.scaling.low:g} to {saved.scaling.high:g}. Scale it alike."
                )
            numbers.append(logits.argmax(axis=1))
    labels = saved.classes[group.all_gather(np.concatenate(numbers))]

    with failing_together(group, CommandError), writing(options.out):
        if group.rank == 0:
            options.out.parent.mkdir(parents=True, exist_ok=True)
            with replacing(options.out) as staged, staged.open("wb") as file:
                np.save(file, labels, allow_pickle=False)
            print(f"Saved {len(labels):,} labels in {options.out}")
