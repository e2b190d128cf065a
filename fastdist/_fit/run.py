"""One training run: its loop, and all that it must remember to be resumed."""

import copy
import math
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from fastdist._checkpoint import CheckpointError, save_checkpoint
from fastdist._comm.agreement import failing_together, gather_json
from fastdist._fit import callbacks, resuming, stopping
from fastdist._fit.history import History
from fastdist._fit.identity import Identity
from fastdist._fit.locked_folder import CHECKPOINT, LockedFolder
from fastdist._fit.progress import Progress
from fastdist._fit.protocols import FitArguments, Learner
from fastdist._fit.settings import Callback
from fastdist._fit.signals import StopSignals
from fastdist._fit.validation import DivergedError, Validation
from fastdist._migrations.runs import VERSION
from fastdist._model import scores
from fastdist._model.errors import RunError, SettingError, explained
from fastdist._model.protocols import Weights
from fastdist._ops.sampler import ShardedSampler
from fastdist._util.wording import setting

# Past this many epochs, they are evidently short, and saving may take only a tenth of the time.
_SHORT_HISTORY = 100


@dataclass
class EpochTotals:
    """Sums over the steps of the current epoch."""

    examples: int = 0
    loss: float = 0.0
    seconds: float = 0.0


class FinalWeights(NamedTuple):
    """The weights that a run's model gets, and their scores on the test set."""

    weights: Weights  # the averaged ones: the best if the run chooses its epoch, or else the last
    evaluation: scores.Evaluation | None


class Run:
    """The training loop over a learner, with its checkpoints.

    `given` has the network's attributes from before `fit` first called the network.
    """

    def __init__(
        self,
        call: FitArguments,
        learner: Learner,
        given: dict[str, Any],
        folder: LockedFolder | None,
        progress: Progress,
    ) -> None:
        self.settings, self.learner, self.folder, self.progress = call.settings, learner, folder, progress
        self._group, self._is_reproducible = call.group, call.wants_same_bits
        self._sampler = ShardedSampler(
            len(learner.data.train), self.settings.batch_size, comm=None, seed=self.settings.seed
        )
        self.epoch_steps = len(self._sampler)  # later it counts only the steps that are left
        self._steps = self.settings.most_epochs * self.epoch_steps
        self.last_step = min(self._steps, self.settings.max_steps or self._steps)

        # What a checkpoint holds, beside the learner and the user's state.
        self.step = 0
        self.history = History()  # the checkpoint's copy is the truth: metrics.jsonl is rewritten from it
        self.stopped_by: str | None = None  # the callback that has returned False
        self._tally = EpochTotals()
        self._in_on_epoch = False  # from the end of an epoch until its call has returned
        self._patient_steps = stopping.PATIENT_STEPS  # a run keeps the rule that it began with
        self.identity = Identity(call, learner, given)
        self._validation = Validation(learner, self.settings.metrics, self.identity.probe)

        self.has_advanced = False  # in this try
        self._saved_step = 0
        self._is_saved = True  # nothing has changed since the last checkpoint
        self._next_save = 0.0  # the earliest time for a save at the end of a short epoch

    @property
    def epoch(self) -> int:
        """The epoch of the latest step, counted from 1."""
        return -(-self.step // self.epoch_steps)

    @property
    def has_stalled(self) -> bool:
        return self.settings.stops_itself and stopping.has_stalled(self.history.lines, self._patient_steps)

    @property
    def is_over(self) -> bool:
        return self.step >= self.last_step or self.stopped_by is not None

    def train(self, signals: StopSignals) -> str | None:
        """Take steps until the run is over or a signal comes, whose name is returned. Then save."""
        epochs = None if self.settings.stops_itself else max(self.epoch, self.settings.most_epochs)
        self.progress.start(self.step, max(self.step, self.last_step), epochs)
        self._call_on_epoch()
        signal = None
        while not self.is_over and not signal:
            epoch, steps_done = divmod(self.step, self.epoch_steps)
            self._sampler.set_epoch(epoch, start=steps_done)
            for batch in self._sampler:
                self._take_step(batch)
                if self.step % self.epoch_steps == 0:
                    self._end_epoch()
                elif self._is_time_to_save():
                    self._save()
                if self.folder is not None:  # without one, no rank listens
                    signal = signals.agreed(self._group)
                if signal or self.is_over:
                    break
        self._save()  # before anything else: a kill may follow the signal closely
        if self._tally.examples:
            self._measure()
            self.progress.measured(self.history.lines[-1])
        return signal

    def finish(self) -> FinalWeights:
        """Return what the model gets, and leave the latest weights in the network. A collective."""
        try:
            weights, evaluation = self._validation.choose()
        except DivergedError as error:
            self._diverged(str(error))
        weights.update(self.learner.hidden_state(self.identity.asked_of_network))
        return FinalWeights(weights, evaluation)

    def check(self) -> None:
        """Find a wrong metric, or a scheduler that would run out, before the first step. A collective."""
        if self.settings.metrics and self.learner.data.test is None:
            raise SettingError("metrics are of the validation set, but there is none. Pass validation.")
        total = getattr(self.settings.scheduler, "total_steps", None)  # as OneCycleLR has
        if isinstance(total, int) and total < self.last_step:
            raise SettingError(
                f"schedule ends after {total:,} steps, but the run may take {self.last_step:,}. Give it that "
                "many, or lower epochs or max_steps."
            )
        if not self.is_over:
            with self.identity.attributes_kept():
                self._validation.try_metrics()

    # The stored form.

    def state_dict(self) -> dict[str, Any]:
        """Return the run's checkpoint. It never communicates."""
        stop = {"by": self.stopped_by, "epochs": self.settings.most_epochs} if self.stopped_by else None
        return {
            "version": VERSION,
            "command": self.folder.options if self.folder else None,
            "data": self.learner.data.state_dict(),
            **self.identity.state_dict(),
            **self.learner.state_dict(),
            "state": {name: item.state_dict() for name, item in self.settings.state.items()},
            "epoch": self.step // self.epoch_steps,
            "step": self.step,
            "tally": asdict(self._tally),
            **self.history.state_dict(packed=not self.is_over),
            "best": self._validation.best,
            "patient_steps": self._patient_steps,
            "in_on_epoch": self._in_on_epoch,
            "stopped": stop,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a checkpoint of this run. It never communicates."""
        with self.identity.restored_around(state):
            self.learner.load_state_dict(state)
        for name, saved in state["state"].items():
            self.settings.state[name].load_state_dict(saved)
        self.step = self._saved_step = state["step"]
        self._tally = EpochTotals(**state["tally"])
        self._validation.best = state["best"]
        self.history.load_state_dict(state)
        self._in_on_epoch, self._patient_steps = state["in_on_epoch"], state["patient_steps"]
        # A callback's stop holds until the call leaves that callback out, or asks for more epochs.
        stop = state["stopped"]
        holds = stop and getattr(self.settings, stop["by"]) and self.settings.most_epochs <= stop["epochs"]
        self.stopped_by = stop["by"] if holds else None
        self._end_if_stalled()

    def resume(self, folder: LockedFolder, saved: Mapping[str, Any]) -> None:
        """Continue from the folder's checkpoint, or else raise an error and change nothing. A collective."""
        resuming.refuse(folder, self.identity.differences(saved))
        before = copy.deepcopy(self.state_dict())
        self._group.barrier()  # ranks may share memory that the others are still reading
        try:
            with failing_together(self._group, CheckpointError):
                try:
                    self.load_state_dict(saved)
                except Exception as error:  # the user's objects may raise anything
                    raise CheckpointError(f"{folder.path / CHECKPOINT} does not fit: {error}") from error
            resuming.refuse(folder, self.identity.differences_in_outputs(saved))
        except CheckpointError:
            self.load_state_dict(before)
            raise

    def _is_time_to_save(self, *, at_end_of_epoch: bool = False) -> bool:
        if self.settings.checkpoint_every:
            return self.step % self.settings.checkpoint_every == 0
        if not at_end_of_epoch or self.folder is None or len(self.history.lines) <= _SHORT_HISTORY:
            return at_end_of_epoch
        return bool(self._group.broadcast(time.perf_counter() >= self._next_save))

    def _save(self) -> None:
        if self._is_saved:
            return
        started = time.perf_counter()
        if not self._validation.is_sound():  # a step can ruin the weights after a fine loss
            self._diverged("the weights have overflowed")
        self._is_saved = True
        if self.folder is None:
            return
        self.learner.gather_state()
        with failing_together(self._group, SettingError), explained("The run's state cannot be saved"):
            state = self.state_dict() if self._group.rank == 0 else {}
        save_checkpoint(self.folder.path / CHECKPOINT, state, comm=self._group)
        self._saved_step = self.step
        self._next_save = started + 10 * (time.perf_counter() - started)

    # Steps and epochs.

    def _take_step(self, batch: Any) -> None:
        started, on_step = time.perf_counter(), self.settings.on_step
        factor = self.settings.rate_factor(self.step, self._steps)
        rate = self.learner.learning_rate if on_step else None
        loss = self.learner.step(batch, self.step, factor)
        self.step += 1
        self._note_change()
        if not math.isfinite(loss):  # the global loss, so every rank stops here
            self._diverged(f"the loss is {loss}")
        self._tally.examples += len(batch)
        self._tally.loss += loss * len(batch)
        self._tally.seconds += time.perf_counter() - started
        self.progress.stepped(self.epoch, self.step, self._tally.loss / self._tally.examples)
        if on_step:
            rate = None if rate is None else rate * factor
            self._call_back("on_step", on_step, {"step": self.step, "loss": loss, "learning_rate": rate})

    def _note_change(self) -> None:
        self.has_advanced = True
        self._is_saved = False
        self._validation.averaged = None

    def _end_epoch(self) -> None:
        self._measure()
        self._end_if_stalled()
        self._in_on_epoch = self.settings.on_epoch is not None
        if self._is_time_to_save(at_end_of_epoch=True):
            self._save()
        if self.folder:
            self.folder.record(self.history.lines)
        self.progress.measured(self.history.lines[-1])
        self._call_on_epoch()

    def _end_if_stalled(self) -> None:
        if self.has_stalled:
            self.last_step = self.step

    def _call_on_epoch(self) -> None:
        """Call on_epoch if it is due. A run that dies in it makes the call again when it is resumed."""
        is_due, self._in_on_epoch = self._in_on_epoch, False
        if not is_due or self.settings.on_epoch is None:
            return
        line = self.history.lines[-1]
        given = dict(line)
        self._call_back("on_epoch", self.settings.on_epoch, given)
        added = callbacks.additions(line, given, self._group)
        line.update(added)
        was_saved = self._is_saved
        self._note_change()
        if self.folder and was_saved:
            self._save()
        if self.folder and added:
            self.folder.record(self.history.lines)

    def _call_back(self, name: str, callback: Callback, argument: dict[str, Any]) -> None:
        with self.learner.calling_back():
            answer = callback(argument)
        stops = isinstance(answer, bool | np.bool_) and not answer
        votes, rates = zip(*gather_json(self._group, [stops, self.learner.learning_rate]), strict=True)
        if len(set(rates)) > 1:
            raise SettingError(f"{name} set the learning rates {list(rates)} on the ranks. Set one on all.")
        if any(votes):
            self.stopped_by = self.stopped_by or name

    def _measure(self) -> None:
        """Turn the tally into a line of the history."""
        tally, self._tally = self._tally, EpochTotals()
        digest = self._shared_digest()
        try:
            found, own = self._validation.measure(self.history.lines)
        except DivergedError as error:
            self._diverged(str(error))
        line = {"epoch": self.epoch, "step": self.step, "train_loss": tally.loss / tally.examples, **found}
        if not all(map(math.isfinite, line.values())):
            self._diverged(
                f"the loss is {line['train_loss']:.3g}, and {line.get('test_loss')} on the test set"
            )
        speed = tally.examples / tally.seconds
        self.history.lines.append(line | own | {"weights": digest, "samples_per_second": speed})

    def _shared_digest(self) -> str:
        """Return the digest of the weights, which must be the same on every rank."""
        digests = gather_json(self._group, self.learner.digest())
        if self._is_reproducible and len(set(digests)) > 1:
            rank = next(rank for rank, digest in enumerate(digests) if digest != digests[0])
            raise RunError(
                f"the network's state differs between ranks 0 and {rank} after step {self.step}. Something "
                "in it depends on a rank's share of the batch, or a callback changed it on some ranks only. "
                f"Train on one rank, or accept it with {setting('reproducible', False)}."
            )
        return digests[0]

    def _diverged(self, symptom: str) -> NoReturn:
        kept, how = "No checkpoint had been saved", ""
        rate = self.learner.learning_rate
        if self.folder and self._saved_step:
            kept = f"{self.folder.path / CHECKPOINT} keeps step {self._saved_step}"
            how = f"{setting('resume', True)} with " if self.settings.scheduler is None else ""
        lower = f"{setting('learning_rate')} under {rate:g}" if rate else f"lower {setting('learning_rate')}"
        raise RunError(
            f"training turned non-finite at step {self.step}: {symptom}. {kept}. Try {how}a {lower}."
        ) from None
