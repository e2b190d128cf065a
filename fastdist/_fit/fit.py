"""The trainer."""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fastdist import nn
from fastdist._comm.agreement import failing_together
from fastdist._data.data import Data, dataset_of
from fastdist._data.dataset import Dataset
from fastdist._data.targets import Values
from fastdist._fit import checks, log, resuming
from fastdist._fit.adapters import fit_adapter_of
from fastdist._fit.curves import draw_curves
from fastdist._fit.locked_folder import CURVES, METRICS, MODEL, TEST_ROWS, LockedFolder, locked_folder
from fastdist._fit.progress import Progress
from fastdist._fit.protocols import FitArguments, Transform
from fastdist._fit.run import FinalWeights, Run
from fastdist._fit.run_folder import RunFolder, is_resumed, take_for_fit
from fastdist._fit.settings import Settings
from fastdist._fit.signals import StopSignals
from fastdist._model import scores
from fastdist._model.adapters import model_adapter_of
from fastdist._model.errors import Preempted, SettingError
from fastdist._model.model import Model, model_of
from fastdist._model.model_file import Trained
from fastdist._strategy.cluster import current
from fastdist._util.arguments import flag


def fit(
    network: Any,
    data: Any,
    *,
    validation: Any = None,
    collate: Callable[[list[Any]], Any] | None = None,
    loss: Callable[..., Any] = nn.softmax_cross_entropy,
    optimizer: Any = None,
    epochs: int | Literal["auto"] = 10,
    max_steps: int | None = None,
    batch_size: int = 256,
    schedule: Any = None,
    transform: Transform | None = None,
    metrics: Mapping[str, Callable[[Any, Any], Any]] | None = None,
    on_step: Callable[[dict[str, Any]], Any] | None = None,
    on_epoch: Callable[[dict[str, Any]], Any] | None = None,
    state: Mapping[str, Any] | None = None,
    seed: int = 0,
    out: str | os.PathLike[str] | RunFolder | None = None,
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
        A layer is made with no strategy in sight. A module is a plain one. If it is wholly in ``eval()``, it
        is trained in ``train()``; otherwise its parts in ``eval()`` stay so.
    data : (x, y), Data, or a sequence of examples
        `x` is used as it is, and may be memory-mapped. Any other object with ``__len__`` and
        ``__getitem__`` is read batch by batch. For cross entropy, `y` has a label for each example: a whole
        number, a string or a one-hot row. Any other loss gets `y` as it is. A `Data` brings its own test
        split, and the model keeps its encoding. For a module, `x` and `y` may be tuples or dicts, and `data`
        may be a list or a Dataset whose examples are pairs (x, y), or mappings whose "labels" is `y`.
    validation : as `data`, optional
        Scored after each epoch. It never chooses anything.
    collate : function, optional
        For a module. ``collate(examples)`` turns the list of a whole batch into such a pair or mapping, with
        a row for each example.
    loss : function
        ``loss(outputs, y)`` returns the loss and its gradient for `outputs`. It sees the whole global batch.
        For a `Data` of values, the default is `nn.mean_squared_error`. A module's loss returns only a tensor.
        If that is no scalar, the loss is its mean over the global batch, and it may be given part of a batch.
    optimizer : optimizer, optional
        Over the network's parameters. The default is `nn.Adam`, or torch's Adam for a module.
    epochs : int or "auto"
        In all, across resumes. "auto" sets aside a tenth of the training examples, trains until their loss
        stops improving, and returns the best averaged weights.
    max_steps : int, optional
        In all, across resumes. Training ends here if it has not ended before.
    batch_size : int
        Over all the ranks.
    schedule : "cosine", function or torch's LRScheduler, optional
        ``schedule(step, steps)`` is a factor on the learning rate, where `steps` are those of all the
        `epochs`. The cosine falls to zero after a short warm-up. A scheduler is stepped after each step.
    transform : function, optional
        ``transform(x, random)`` returns the training batch to use. ``random.uniform(shape=())``,
        ``.normal(shape=())`` and ``.integers(high, shape=())`` give ``(len(x), *shape)`` values, which are
        the same on any number of ranks.
    metrics : dict of functions, optional
        Each is ``f(outputs, y)`` of the whole validation set, and is recorded as "test_" and its name.
    on_step : function, optional
        Called on every rank after each step, with a dict of "step", "loss" and "learning_rate". If it
        returns False on any, all stop.
    on_epoch : function, optional
        The same, with each epoch's metrics. Keys that it adds to them are recorded.
    state : dict, optional
        Objects with ``state_dict`` and ``load_state_dict``, which are saved and restored with the run.
    seed : int
        For the order of the examples, dropout and `transform`. `set_seed` is for the first weights.
    out : path or RunFolder, optional
        A folder for checkpoints, metrics and the model. With one, SIGUSR1 or SIGTERM saves the run, and then
        raises ``SystemExit(0)``.
    resume : bool
        Continue the run in `out`, or start it if it has not begun. A call that differs is refused.
    checkpoint_every : int, optional
        In steps. The default is each epoch.
    device : {"cpu", "gpu", "gpu:N"}
    comm
        The ranks that train together. None is this process alone. For a module, "auto" includes torchrun's.
    reproducible : bool
        On CPUs, give the same bits on any number of ranks. A batch of up to 4,095 examples then keeps at most
        32 ranks busy, and a module's batch of up to 511 at most 8. On GPUs the results agree to rounding.
        On both, a network that mixes its examples is refused on several ranks, unless this is False.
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
    adapter = fit_adapter_of(network)
    group = adapter.group_for(comm, device)
    with failing_together(group, SettingError, ValueError, TypeError):
        checks.check_functions(loss, transform, collate)
        checks.check_device(device, group)
        resume = flag("resume", resume)
        _check_out(out, resume, checkpoint_every)
        if isinstance(out, RunFolder):
            resume = is_resumed(out)
        settings = Settings(
            epochs, max_steps, batch_size, seed, checkpoint_every, schedule, on_epoch, on_step, metrics, state
        )
        reproducible = flag("reproducible", reproducible)
        if isinstance(data, Data):
            data = _dataset_of(data, validation, collate)
            if isinstance(data.targets, Values) and loss is nn.softmax_cross_entropy:
                loss = nn.mean_squared_error
    call = FitArguments(
        network, optimizer, loss, transform, device, reproducible, settings, group, collate, weights, resume
    )
    checks.require_same_on_ranks(group, {"out": out is not None, "resume": resume})

    progress = Progress(speaks=group.rank == 0)
    first_attributes = adapter.attributes_of(network)  # before a trial call can change any
    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(StopSignals(listening=out is not None))
        folder = _folder(out, call, stack)
        name = _name_in_log(network, folder)
        with adapter.learning(call, data, validation, functools.partial(_prepared, call, folder)) as learner:
            run = Run(call, learner, first_attributes, folder, progress)
            outcome = _train(run, signals, name, device)
        data = learner.data
        averaged, stored = model_adapter_of(network).copy_for_model(network, outcome.weights)
        trained = Trained(
            averaged, data.inputs, data.targets, learner.loss, run.history.lines, data.trained_on, stored
        )
        score = log.score_line(data, outcome.evaluation)
        if folder is None:
            progress.say(f"Trained{score}")
            return model_of(trained)

        _write_results(folder, run, trained, outcome.evaluation)
        title = f"{name} on {len(data.train):,} examples, {data.targets.summary}"
        epoch_steps = run.epoch_steps
        del data, learner, run, outcome  # matplotlib can have their memory, unless the caller holds the data
        if folder.lacks(CURVES) and group.rank == 0:
            problem = draw_curves(folder.path / CURVES, trained.history, epoch_steps, title)
            if problem:
                progress.say(problem)
        progress.say(f"Saved {folder.path / MODEL}{score}")
        if signals.agreed(group, now=True):
            raise Preempted(0)  # or the script would go on, with a model that may be half trained
    return model_of(trained)


def _check_out(out: Any, resume: bool, checkpoint_every: int | None) -> None:
    if out is None and (resume or checkpoint_every):
        raise SettingError(f"{'resume' if resume else 'checkpoint_every'} needs out, the folder of the run.")
    is_path = isinstance(out, str | os.PathLike) and os.fspath(out)
    if out is not None and not is_path and not isinstance(out, RunFolder):
        raise SettingError(f"out is {out!r}, but must be the path of a folder, or None.")


def _dataset_of(data: Data, validation: Any, collate: Any) -> Dataset:
    if validation is not None:
        raise SettingError("validation is for (x, y). A Data has its own test split: see load_data's test.")
    if collate is not None:
        raise SettingError("collate is for a sequence of examples, but a Data makes its own batches.")
    return dataset_of(data)


def _folder(out: Any, call: FitArguments, stack: contextlib.ExitStack) -> LockedFolder | None:
    """Open the run's folder, unless the caller has, and compare the call with that of a saved run."""
    if out is None:
        return None
    if isinstance(out, RunFolder):
        folder = take_for_fit(out, call.group)
    else:
        folder = stack.enter_context(locked_folder(Path(out), call.resume, call.group))
    if folder.saved:
        resuming.require_same_call(folder, folder.saved, call)
    return folder


def _name_in_log(network: Any, folder: LockedFolder | None) -> str:
    if folder and folder.options and folder.options.get("model"):
        return str(folder.options["model"])
    return type(network).__name__


def _prepared(call: FitArguments, folder: LockedFolder | None, data: Dataset) -> Dataset:
    """Give the data a resumed run's encoding, its weights, and its held-out examples. A collective."""
    if folder and folder.saved:
        data = resuming.same_data(folder, folder.saved, data)
    with failing_together(call.group, SettingError, ValueError, TypeError):
        data = data.weighted(call.weights)
        return data.with_held_out() if call.settings.stops_itself else data


def _train(run: Run, signals: StopSignals, name: str, device: str) -> FinalWeights:
    """Resume the run if it has begun, and take it to its end."""
    # The run itself reports a non-finite loss, once and not per rank and layer.
    with np.errstate(all="ignore"):
        if run.folder and run.folder.saved:
            run.resume(run.folder, run.folder.saved)
            run.folder.saved = None
        run.check()
        log.introduce(run, name, device)
        signal = run.train(signals)
        outcome = run.finish()
    log.say_how_it_ended(run, signal)
    return outcome


def _write_results(
    folder: LockedFolder, run: Run, trained: Trained, evaluation: scores.Evaluation | None
) -> None:
    """Write the files of a run that has stopped. Those of one that had finished before stay as they are."""
    is_new = run.has_advanced or not folder.has_model_of(run.step)
    if is_new or folder.lacks(METRICS):
        folder.record(trained.history)
    if evaluation and run.learner.data.is_table and (is_new or folder.lacks(TEST_ROWS)):
        folder.write_test_rows(run.learner.data, evaluation)
    if is_new:
        folder.write_model(trained)
