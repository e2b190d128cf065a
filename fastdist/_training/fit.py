"""The trainer."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fastdist import nn
from fastdist._arguments import flag
from fastdist._comm.agreement import failing_together
from fastdist._data.data import Data, dataset_of
from fastdist._data.dataset import Dataset
from fastdist._data.tables.encoding import TableInputs
from fastdist._data.targets import Values
from fastdist._distribute.cluster import current
from fastdist._training import checks, scores, stopping
from fastdist._training.curves import draw_curves
from fastdist._training.errors import SettingError
from fastdist._training.frameworks import framework_of
from fastdist._training.model import Model, model_of
from fastdist._training.model_file import Trained
from fastdist._training.progress import Progress
from fastdist._training.protocols import Call, Transform
from fastdist._training.resuming import earlier_run, require_same_run
from fastdist._training.run import Outcome, Run
from fastdist._training.run_folder import CURVES, MODEL, RunFolder, locked_folder
from fastdist._training.settings import Settings
from fastdist._training.signals import StopSignals
from fastdist._wording import setting


def fit(
    network: Any,
    data: Any,
    *,
    validation: Any = None,
    loss: Callable[..., Any] = nn.softmax_cross_entropy,
    optimizer: Any = None,
    epochs: int | Literal["auto"] = 10,
    max_steps: int | None = None,
    batch_size: int = 256,
    schedule: str | Callable[[int, int], float] | None = None,
    transform: Transform | None = None,
    on_epoch: Callable[[dict[str, Any]], Any] | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    checkpoint_every: int | None = None,
    device: str = "cpu",
    comm: Any = "auto",
    reproducible: bool = True,
    weights: Any = None,
) -> Model:
    """Train a network on every rank of the launch, and return it as a `Model`. A collective.

    Every rank makes the same call, and rank 0's weights are the start. `network` ends with the latest
    weights, and the result has their moving average. Both get batch-norm statistics measured anew for them.

    Parameters
    ----------
    network : nn.Layer or torch.nn.Module
        A layer is made with no strategy in sight. A module is a plain one: its batch norms are synchronized
        for the run, and its parts in ``eval()`` stay so.
    data : (x, y), Data or torch.utils.data.Dataset
        `x` is used as it is, and may be memory-mapped. Any other object with ``__len__`` and
        ``__getitem__`` is read batch by batch. For cross entropy, `y` has a label for each example: a whole
        number, a string or a one-hot row. Any other loss gets `y` as it is. A `Data` brings its own test
        split, and the model keeps its encoding. A Dataset is for a module, and gives pairs (x, y). A module's
        `x` may be a tuple or a dict of inputs.
    validation : (x, y) or torch.utils.data.Dataset, optional
        Scored after each epoch. It never chooses anything.
    loss : function
        ``loss(outputs, y)`` returns the loss and its gradient for `outputs`. It sees the whole global batch.
        For a `Data` of values, the default is `nn.mean_squared_error`. A module's loss returns only a scalar
        tensor, as torch's do.
    optimizer : optimizer, optional
        Over the network's parameters. The default is `nn.Adam`, or torch's Adam for a module.
    epochs : int or "auto"
        In all, across resumes. "auto" sets aside a tenth of the training examples, trains until their loss
        stops improving, and returns the best averaged weights.
    max_steps : int, optional
        In all, across resumes. Training ends here if it has not ended before.
    batch_size : int
        Over all the ranks.
    schedule : "cosine" or function, optional
        ``schedule(step, steps)`` is a factor on the learning rate, where `steps` are those of all the
        `epochs`. The cosine falls to zero after a short warm-up.
    transform : function, optional
        ``transform(x, random)`` returns the training batch to use. ``random.uniform(shape=())``,
        ``.normal(shape=())`` and ``.integers(high, shape=())`` give ``(len(x), *shape)`` values, which are
        the same on any number of ranks.
    on_epoch : function, optional
        Called on every rank with each epoch's metrics. If it returns False on any, all stop.
    seed : int
        For the order of the examples, dropout and `transform`. `set_seed` is for the first weights.
    out : path, optional
        A folder for checkpoints, metrics and the model. With one, SIGUSR1 or SIGTERM saves and stops the run.
    resume : bool
        Continue the run in `out`, or start it if it has not begun.
    checkpoint_every : int, optional
        In steps. The default is each epoch.
    device : {"cpu", "gpu", "gpu:N"}
    comm
        The ranks that train together. None is this process alone. For a module, "auto" includes torchrun's.
    reproducible : bool
        On CPUs, give the same bits on any number of ranks. A batch of up to 4,095 examples then keeps at most
        32 ranks busy, and a module's batch of up to 511 at most 8. It has no effect on GPUs.
    weights : array or "balanced", optional
        Each training example's weight in a built-in loss. "balanced" weighs all classes alike.

    Examples
    --------
    >>> x = np.linspace(-1, 1, 100).reshape(100, 1)
    >>> network = nn.Dense(1, 2, seed=0)
    >>> optimizer = nn.Adam(network.parameters(), 0.5)
    >>> model = fd.fit(network, (x, x[:, 0] > 0), optimizer=optimizer)  # doctest: +ELLIPSIS
    Model: ...
    >>> model.predict([[-0.9], [0.9]])
    array([False,  True])
    """
    if current.frame is not None:
        raise RuntimeError("fit was called inside a strategy's scope, but makes its own. Call it outside.")
    framework = framework_of(network)
    group = framework.group_for(comm)
    with failing_together(group, SettingError, ValueError, TypeError):
        checks.check_functions(loss=loss, transform=transform, on_epoch=on_epoch)
        checks.check_device(device, group)
        settings = Settings(epochs, max_steps, batch_size, seed, checkpoint_every, schedule, on_epoch)
        reproducible = flag("reproducible", reproducible) and device == "cpu"
        path = _folder(out, flag("resume", resume), checkpoint_every)
        if isinstance(data, Data):
            if validation is not None:
                raise SettingError(
                    "validation is for (x, y). A Data has its own test split: see load_data's test."
                )
            data = dataset_of(data)
            if isinstance(data.targets, Values) and loss is nn.softmax_cross_entropy:
                loss = nn.mean_squared_error
        call = Call(network, optimizer, loss, transform, device, reproducible, settings, group)
        setup = framework.setup(call)
    data = setup.dataset(data, validation)
    with failing_together(group, SettingError, ValueError, TypeError):
        data = data.weighted(weights)
        data = data.with_held_out() if settings.stops_itself else data
    facts = setup.try_out(data)
    identity = checks.identity_of(call, facts, data)
    checks.require_agreement(identity | {"out": bool(path), "resume": resume}, call, facts)

    progress, name = Progress(speaks=group.rank == 0), identity["model"] or type(network).__name__
    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(StopSignals(listening=bool(path)))
        folder = stack.enter_context(locked_folder(path, resume, group)) if path else None
        resumed = folder and _resumed(folder, data, identity)
        data = resumed or data
        with contextlib.closing(setup.learner(data)) as learner:
            run = Run(settings, identity, learner, folder, progress)
            if folder and resumed:
                run.resume(folder)
            _introduce(run, f"{name}, {facts.parameters:,} {facts.dtype} parameters", device)
            outcome = _train(run, signals)
        network.load_state_dict(outcome.latest)
        kept = framework.copy_for_model(network)
        trained = Trained(kept, data.inputs, data.targets, learner.loss, run.history, data.trained_on)
        kept.load_state_dict(outcome.kept)
        score = _score_line(data, outcome.evaluation)
        if folder and outcome.evaluation and isinstance(data.inputs, TableInputs):
            folder.write_test_rows(data, outcome.evaluation)
        title, epoch_steps = (
            f"{name} on {len(data.train):,} examples, {data.targets.summary}",
            run.epoch_steps,
        )
        # matplotlib can have their memory, unless the caller holds the data.
        del data, resumed, learner, run, outcome
        if folder is None:
            progress.say(f"Trained{score}")
        else:
            folder.write_model(trained)
            if group.rank == 0 and (
                problem := draw_curves(folder.path / CURVES, trained.history, epoch_steps, title)
            ):
                progress.say(problem)
            progress.say(f"Saved {folder.path / MODEL}{score}")
    return model_of(trained)


def _resumed(folder: RunFolder, data: Dataset, identity: dict[str, Any]) -> Dataset | None:
    """Return the data as the run in the folder encodes it, or None if no run has begun there."""
    if (earlier := earlier_run(folder.path, folder.group)) is None:
        return None
    require_same_run(folder.path, earlier["settings"], identity)
    return data.encoded_as(earlier["inputs"])


def _train(run: Run, signals: StopSignals) -> Outcome:
    """Train, and say how the run ended."""
    # The run itself reports a non-finite loss, once and not per rank and layer.
    with np.errstate(all="ignore"):
        stopped_by = run.train(signals)
        outcome = run.outcome()
    is_auto, say = run.settings.stops_itself, run.progress.say
    if stopped_by and run.step < run.last_step:
        line = f"Stopped by {stopped_by} at step {run.step}{f' of {run.last_step}' * (not is_auto)}."
        if run.folder:
            how = f"{setting('resume', True)} and {setting('out')} {run.folder.path}"
            line += f" To continue, repeat it with {how}"
        say(line)
    elif not is_auto and (advice := stopping.advice(run.history)):
        say(advice)
    if is_auto:
        ending = "The held-out loss stopped improving. " * run.has_stalled
        say(f"{ending}The model has the averaged weights of epoch {stopping.best_line(run.history)['epoch']}")
    return outcome


def _score_line(data: Dataset, evaluation: scores.Evaluation | None) -> str:
    if evaluation is None or data.test is None:
        return ""
    found = scores.in_full(evaluation, data.targets, data.test.targets)
    remarks = scores.remarks(found, weighted=data.train.weights is not None)
    return "; ".join([f": {scores.summary(found)} on the {len(data.test):,} test examples", *remarks])


def _folder(out: Any, resume: bool, checkpoint_every: int | None) -> Path | None:
    if out is None and (resume or checkpoint_every):
        raise SettingError(f"{'resume' if resume else 'checkpoint_every'} needs out, the folder of the run.")
    if out is not None and not (isinstance(out, str | os.PathLike) and os.fspath(out)):
        raise SettingError(f"out is {out!r}, but must be the path of a folder, or None.")
    return None if out is None else Path(out)


def _introduce(run: Run, model: str, device: str) -> None:
    learner, say, ranks = run.learner, run.progress.say, run.learner.group.size
    for line in learner.data.log():
        say(line)
    say(
        f"Model: {model}, {run.identity['optimizer']} at {learner.learning_rate:g}, batches of "
        f"{run.settings.batch_size:,} on {ranks} {device} rank{'s' * (ranks > 1)}"
    )
    for line in learner.notes():
        say(line)
    if run.folder is None:
        return
    is_open = run.settings.stops_itself and run.settings.max_steps is None
    if run.has_stalled:
        say(f"{run.folder.path} has already finished, after {run.step} steps")
    elif run.step >= run.last_step:
        totals = f"{setting('epochs')} and {setting('max_steps')} are totals"
        say(f"{run.folder.path} has already taken {run.step} steps; {totals}")
    elif run.step:
        of = f" of {run.last_step}" * (not is_open)
        say(f"Resuming the run in {run.folder.path} at step {run.step}{of}")
    else:
        say(f"Starting a run in {run.folder.path}{f', up to step {run.last_step}' * (not is_open)}")
