"""What the log says before a run's first step, and after its last."""

from fastdist._data.dataset import Dataset
from fastdist._fit import stopping
from fastdist._fit.run import Run
from fastdist._model import scores
from fastdist._util.wording import counted, setting


def introduce(run: Run, name: str, device: str) -> None:
    """Say what the data and the network are, and where the run starts."""
    learner, description, say = run.learner, run.identity.description, run.progress.say
    for line in learner.data.log():
        say(line)
    if run.settings.scheduler is not None:
        rate = f"under {run.settings.schedule_name}"
    elif learner.learning_rate is None:
        rate = "at its own rate"
    else:
        rate = f"at {learner.learning_rate:g}"
    say(
        f"Model: {name}, {description.parameters:,} {description.dtype} parameters, {description.optimizer} "
        f"{rate}, batches of {run.settings.batch_size:,} on {counted(learner.group.size, f'{device} rank')}"
    )
    for line in learner.notes():
        say(line)
    if run.folder is None:
        return
    is_open_ended = run.settings.stops_itself and run.settings.max_steps is None
    if run.has_stalled or run.stopped_by:
        say(f"{run.folder.path} has already finished, after {run.step} steps")
    elif run.step >= run.last_step:
        totals = f"{setting('epochs')} and {setting('max_steps')} are totals"
        say(f"{run.folder.path} has already taken {run.step} steps; {totals}")
    elif run.step:
        of = "" if is_open_ended else f" of {run.last_step}"
        say(f"Resuming the run in {run.folder.path} at step {run.step}{of}")
    else:
        up_to = "" if is_open_ended else f", up to step {run.last_step}"
        say(f"Starting a run in {run.folder.path}{up_to}")


def say_how_it_ended(run: Run, signal: str | None) -> None:
    """Say what stopped the run and how to go on, or give advice on its number of epochs."""
    is_auto, history, say = run.settings.stops_itself, run.history.lines, run.progress.say
    cause = run.stopped_by or signal
    if cause and run.step < run.last_step:
        of = "" if is_auto else f" of {run.last_step}"
        line = f"Stopped by {cause} at step {run.step}{of}."
        if run.folder and run.stopped_by:
            line += f" It stays stopped, unless you resume it with more epochs or without {cause}"
        elif run.folder:
            how = f"{setting('resume', True)} and {setting('out')} {run.folder.path}"
            line += f" To continue, repeat it with {how}"
        say(line)
    elif not is_auto and run.learner.data.test is not None:
        advice = stopping.advice(history)
        if advice:
            say(advice)
    if is_auto:
        ending = "The held-out loss stopped improving. " if run.has_stalled else ""
        say(f"{ending}The model has the averaged weights of epoch {stopping.best_line(history)['epoch']}")


def score_line(data: Dataset, evaluation: scores.Evaluation | None) -> str:
    """Return the model's test scores as the end of the log's last line, or nothing without a test set."""
    if evaluation is None or data.test is None:
        return ""
    found = scores.in_full(evaluation, data.targets)
    remarks = scores.remarks(found, weighted=data.train.weights is not None)
    return "; ".join([f": {scores.summary(found)} on the {len(data.test):,} test examples", *remarks])
