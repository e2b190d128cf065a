"""`fastdist train`."""

import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

from fastdist._backend import backend_named
from fastdist._comm import Group, rank_on_host
from fastdist._comm.agreement import failing_together
from fastdist._data.dataset import load_dataset
from fastdist._distribute.presets import MultiWorkerMirroredStrategy
from fastdist._files import reason
from fastdist._training.allocator import reusing_freed_memory
from fastdist._training.curves import draw_curves
from fastdist._training.errors import CommandError
from fastdist._training.learner import LEARNING_RATE, Learner
from fastdist._training.progress import Progress
from fastdist._training.run import Run
from fastdist._training.run_folder import CURVES, MODEL, claim_folder
from fastdist._training.signals import StopSignals


def train(options: Namespace, group: Group, signals: StopSignals) -> None:
    progress = Progress(speaks=group.rank == 0)
    with reusing_freed_memory():
        folder, history = _train(options, group, signals, progress)
    if group.rank == 0:  # only now, so that matplotlib does not share the memory with the data
        try:
            draw_curves(folder / CURVES, history)
        except ImportError as error:
            progress.say(f"{CURVES} needs matplotlib ({error})")
        except OSError as error:
            progress.say(f"{CURVES} was not drawn: {reason(error)}")


def _train(
    options: Namespace, group: Group, signals: StopSignals, progress: Progress
) -> tuple[Path, list[dict[str, Any]]]:
    learner = _prepare(options, group)
    with claim_folder(options.out, options.resume, group) as folder:
        run = Run(options, learner, folder, progress)
        if folder.had_checkpoint:
            run.resume()
        _introduce(run)
        # The run itself reports a non-finite loss, once and not per rank and layer.
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*not finite", RuntimeWarning)
            stopped_by = run.train(signals)
        if stopped_by and run.step < run.last_step:
            progress.say(
                f"Stopped by {stopped_by} at step {run.step} of {run.last_step}. "
                f"To continue, repeat the command with --resume --out {folder.path}"
            )
        progress.say(f"Saved {folder.path / MODEL}")
        return folder.path, run.history


def _prepare(options: Namespace, group: Group) -> Learner:
    with failing_together(group, CommandError):
        try:
            backend_named(options.device, rank_on_host(group))
        except (ImportError, RuntimeError, ValueError) as error:
            raise CommandError(f"--device {options.device}: {error}") from error
    return Learner(
        MultiWorkerMirroredStrategy([options.device]),
        load_dataset(options.data, group, images=options.model == "cnn"),
        model=options.model,
        optimizer=options.optimizer,
        learning_rate=options.learning_rate or LEARNING_RATE,
        dtype=options.dtype,
        seed=options.seed,
    )


def _introduce(run: Run) -> None:
    options, data, say, ranks = run.options, run.data, run.progress.say, run.group.size
    say(
        f"Data: {options.data or 'the built-in digits'}, {len(data.train):,} training and {len(data.test):,} "
        f"test examples of shape {data.example_shape}, {len(data.classes):,} classes"
    )
    if data.test_is_held_out:
        say("The data has no test split, so a fixed random 20% of it is held out as one")
    parameters = sum(parameter.value.size for parameter in run.learner.model.parameters())
    say(
        f"Model: {options.model}, {parameters:,} {options.dtype} parameters, {options.optimizer} at "
        f"{run.learner.optimizer.learning_rate:g}, batches of {options.batch_size:,} "
        f"on {ranks} {options.device} rank{'s' * (ranks > 1)}"
    )
    if run.step >= run.last_step:
        say(f"{run.folder.path} has already taken {run.step} steps; --epochs and --max-steps are totals")
    elif run.step:
        say(f"Resuming the run in {run.folder.path} at step {run.step} of {run.last_step}")
    else:
        say(f"Starting a run in {run.folder.path}, up to step {run.last_step}")
