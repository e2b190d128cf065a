"""One training run: its loop, and what it must remember to be resumed."""

import math
import time
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from typing import Any, NoReturn, Protocol

import numpy as np
from numpy.typing import NDArray

from fastdist import _migrations
from fastdist._checkpoint import load_checkpoint, save_checkpoint
from fastdist._comm import Group
from fastdist._data.dataset import Dataset
from fastdist._ops.partition import ShardedSampler
from fastdist._training import scores
from fastdist._training.errors import RunError, SettingError
from fastdist._training.progress import Progress
from fastdist._training.run_folder import CHECKPOINT, RunFolder
from fastdist._training.settings import Settings
from fastdist._training.signals import StopSignals
from fastdist._wording import setting, warn

# A checkpoint holds the whole history. Past this many epochs, saving may take only a tenth of the time.
_SHORT_HISTORY = 100


class Learner(Protocol):
    """A network in training, with its optimizer and its moving average. Methods may be collectives."""

    data: Dataset
    group: Group
    learning_rate: float

    def step(self, batch: NDArray[np.int64], steps_done: int, rate_factor: float) -> float:
        """Learn from the examples of one global batch, and return its loss."""

    def measured(self, *, averaged: bool) -> AbstractContextManager[None]:
        """Give the network the latest or the averaged weights for a block, with statistics to match."""

    def evaluate(self) -> scores.Evaluation:
        """Score the network, as it is now, on the test set."""

    def state(self) -> dict[str, Any]:
        """Return the objects that a checkpoint saves and restores."""

    def is_sound(self) -> bool:
        """Return whether the state is finite, and not so large that the network overflows."""

    def digest(self) -> str:
        """Return a short hash of the latest weights and moving statistics."""


@dataclass
class Tally:
    """Sums over the steps of the current epoch."""

    examples: int = 0
    loss: float = 0.0
    seconds: float = 0.0


class Run:
    """The loop over a learner. `identity` is what a resumed run must share with the first."""

    def __init__(
        self,
        settings: Settings,
        identity: dict[str, Any],
        learner: Learner,
        folder: RunFolder | None,
        progress: Progress,
    ) -> None:
        self.settings, self.identity, self.learner = settings, identity, learner
        self.folder, self.progress = folder, progress
        self.step = self._saved_step = 0
        # The checkpoint's copy of the finished epochs is the truth: metrics.jsonl is rewritten from it.
        self.history: list[dict[str, Any]] = []
        self._tally = Tally()
        self._asked_rate = learner.learning_rate
        self._in_on_epoch = False  # from the end of an epoch until its call has returned
        self._sampler = ShardedSampler(
            len(learner.data.train), settings.batch_size, comm=None, seed=settings.seed
        )
        self.epoch_steps = len(self._sampler)  # later it counts only the steps that are left
        self._steps = settings.epochs * self.epoch_steps
        self.last_step = min(self._steps, settings.max_steps or self._steps)
        self._next_save = 0.0
        self._final: tuple[int, dict[str, Any]] | None = None  # a step, and its averaged weights' scores
        self._warned = False

    @property
    def epoch(self) -> int:
        """The epoch of the latest step, counted from 1."""
        return -(-self.step // self.epoch_steps)

    def train(self, signals: StopSignals) -> str | None:
        """Take steps until the last, or until something stops the run, whose name is returned. Then save."""
        if self.folder:
            self.folder.write_metrics(self.history)
        self.progress.start(self.step, max(self.step, self.last_step), max(self.epoch, self.settings.epochs))
        stopped_by = self._call_back()
        while self.step < self.last_step and not stopped_by:
            self._sampler.set_epoch(*divmod(self.step, self.epoch_steps))
            for batch in self._sampler:
                self._take_step(batch)
                if epoch_is_over := self.step % self.epoch_steps == 0:
                    self._measure()
                    self._in_on_epoch = self.settings.on_epoch is not None
                if self._should_save(epoch_is_over):
                    self._save()
                if epoch_is_over:
                    self._report()
                    stopped_by = self._call_back()
                stopped_by = signals.agreed(self.learner.group) or stopped_by
                if stopped_by or self.step == self.last_step:
                    break
        self._save()  # before anything else: a kill may follow the signal closely
        if self._tally.examples:
            self._measure()
            self._report()
        return stopped_by

    def final_scores(self) -> dict[str, Any] | None:
        """Of the averaged weights, if there is a test set. A collective."""
        if self.learner.data.test is not None and (self._final is None or self._final[0] != self.step):
            self._final = self.step, self._scores(averaged=True)
        return self._final and self._final[1]

    def resume(self, folder: RunFolder) -> None:
        """Continue from the folder's checkpoint, which is known to be of this run. A collective."""
        learner = self.learner
        saved = load_checkpoint(folder.path / CHECKPOINT, learner.state(), comm=learner.group)
        saved = _migrations.run_state(saved)
        self.step = self._saved_step = saved["step"]
        self._tally, self.history = Tally(**saved["tally"]), saved["history"]
        self._in_on_epoch = saved["in_on_epoch"]
        if self._asked_rate != saved["rate"]:  # otherwise on_epoch's changes still hold
            learner.learning_rate = self._asked_rate

    def _take_step(self, batch: Any) -> None:
        started = time.perf_counter()
        loss = self.learner.step(batch, self.step, self.settings.rate_factor(self.step, self._steps))
        self.step += 1
        if not math.isfinite(loss):  # the global loss, so every rank stops here
            self._diverged(f"the loss is {loss}")
        self._tally.examples += len(batch)
        self._tally.loss += loss * len(batch)
        self._tally.seconds += time.perf_counter() - started
        self.progress.stepped(self.epoch, self.step, self._tally.loss / self._tally.examples)

    def _measure(self) -> None:
        """Turn the tally into a line of the history."""
        tally, self._tally = self._tally, Tally()
        metrics = {"epoch": self.epoch, "step": self.step, "train_loss": tally.loss / tally.examples}
        if (averaged := self.final_scores()) is not None:
            latest = self._scores(averaged=False)
            names: list[str] = [name for name in ("accuracy", "rmse", "r2") if name in latest]
            metrics |= {f"test_{name}": latest[name] for name in ("loss", *names)}
            metrics |= {f"ema_test_{name}": averaged[name] for name in names or ["loss"]}
        if not all(map(math.isfinite, metrics.values())):
            self._diverged(
                f"the loss is {metrics['train_loss']:.3g}, and {metrics.get('test_loss')} on the test set"
            )
        speed = tally.examples / tally.seconds
        self.history.append(metrics | {"weights": self.learner.digest(), "samples_per_second": speed})

    def _scores(self, *, averaged: bool) -> dict[str, Any]:
        test = self.learner.data.test
        assert test is not None
        with self.learner.measured(averaged=averaged):
            found, overflowed = self.learner.evaluate()
        if len(overflowed) == len(test) or (len(overflowed) and not self.learner.is_sound()):
            self._diverged("the network overflows on the test set")
        if len(overflowed) and not self._warned and self.learner.group.rank == 0:
            self._warned = True
            error = scores.overflow_error(test.examples, overflowed[0])
            warn(f"{error} It counts as wrong, and has no part in the test loss.")
        return found

    def _report(self) -> None:
        if self.folder:
            self.folder.append_metrics(self.history[-1])
        self.progress.measured(self.history[-1])

    def _call_back(self) -> str | None:
        """Call on_epoch if it is due. A run that dies in it makes the call again when it is resumed."""
        due, self._in_on_epoch = self._in_on_epoch, False
        if not due or self.settings.on_epoch is None:
            return None
        answer = self.settings.on_epoch(dict(self.history[-1]))
        stop = isinstance(answer, bool | np.bool_) and not answer
        votes = self.learner.group.all_gather(np.array([[stop, self.learner.learning_rate]]))
        if len(set(votes[:, 1])) > 1:
            raise SettingError(f"on_epoch set the learning rates {votes[:, 1]} on the ranks. Set one on all.")
        if self.folder and self._saved_step == self.step:
            self._save(again=True)
        return "on_epoch" if votes[:, 0].any() else None

    def _should_save(self, epoch_is_over: bool) -> bool:
        if every := self.settings.checkpoint_every:
            return self.step % every == 0
        if not epoch_is_over or self.folder is None or len(self.history) <= _SHORT_HISTORY:
            return epoch_is_over
        return bool(self.learner.group.broadcast(time.perf_counter() >= self._next_save))

    def _save(self, *, again: bool = False) -> None:
        if self._saved_step == self.step and not again:
            return
        started = time.perf_counter()
        if not self.learner.is_sound():  # a step can ruin the weights after a fine loss
            self._diverged("the weights have overflowed")
        if self.folder is None:
            return
        state = {
            **self.learner.state(),
            "settings": self.identity,
            "rate": self._asked_rate,
            "in_on_epoch": self._in_on_epoch,
            "inputs": self.learner.data.inputs.as_json(),
            "former_rules": self.learner.data.former_rules,
            "epoch": self.step // self.epoch_steps,
            "step": self.step,
            "tally": asdict(self._tally),
            "history": self.history,
        }
        save_checkpoint(self.folder.path / CHECKPOINT, state, comm=self.learner.group)
        self._saved_step, self._next_save = self.step, started + 10 * (time.perf_counter() - started)

    def _diverged(self, symptom: str) -> NoReturn:
        kept, how = "No checkpoint had been saved", ""
        if self.folder and self._saved_step:
            kept, how = (
                f"{self.folder.path / CHECKPOINT} keeps step {self._saved_step}",
                f"{setting('resume', True)} with ",
            )
        raise RunError(
            f"training turned non-finite at step {self.step}: {symptom}. {kept}. "
            f"Try {how}a {setting('learning_rate')} under {self.learner.learning_rate:g}."
        )
