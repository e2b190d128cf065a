"""One training run: its loop, and what it must remember to be resumed."""

import copy
import math
import time
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from fastdist import _migrations, nn
from fastdist._checkpoint import load_checkpoint, save_checkpoint
from fastdist._data.dataset import Split
from fastdist._ops.partition import ShardedSampler
from fastdist._training import scores, stopping
from fastdist._training.errors import RunError, SettingError
from fastdist._training.progress import Progress
from fastdist._training.protocols import Learner
from fastdist._training.run_folder import CHECKPOINT, RunFolder
from fastdist._training.settings import Settings
from fastdist._training.signals import StopSignals
from fastdist._wording import setting, warn

# A checkpoint holds the whole history. Past this many epochs, saving may take only a tenth of the time.
_SHORT_HISTORY = 100


@dataclass
class Tally:
    """Sums over the steps of the current epoch."""

    examples: int = 0
    loss: float = 0.0
    seconds: float = 0.0


class Outcome(NamedTuple):
    """The network's states at the end of a run, each with its own statistics."""

    kept: dict[str, Any]  # the averaged weights: the best if the run chooses its epoch, or else the last
    latest: dict[str, Any]
    evaluation: scores.Evaluation | None  # of the kept ones, on the test set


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
        self._steps = settings.most_epochs * self.epoch_steps
        self.last_step = min(self._steps, settings.max_steps or self._steps)
        self._next_save = 0.0
        self._final: tuple[int, scores.Evaluation] | None = None  # a step, and its averaged weights' scores
        self._best: dict[str, Any] | None = None  # the averaged state with the least held-out loss
        self._warned = False

    @property
    def epoch(self) -> int:
        """The epoch of the latest step, counted from 1."""
        return -(-self.step // self.epoch_steps)

    def train(self, signals: StopSignals) -> str | None:
        """Take steps until the last, or until something stops the run, whose name is returned. Then save."""
        if self.folder:
            self.folder.write_metrics(self.history)
        epochs = None if self.settings.stops_itself else max(self.epoch, self.settings.most_epochs)
        self.progress.start(self.step, max(self.step, self.last_step), epochs)
        stopped_by = self._call_back()
        while self.step < self.last_step and not stopped_by:
            self._sampler.set_epoch(*divmod(self.step, self.epoch_steps))
            for batch in self._sampler:
                self._take_step(batch)
                if epoch_is_over := self.step % self.epoch_steps == 0:
                    self._measure()
                    self._end_if_stalled()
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

    def outcome(self) -> Outcome:
        """Return the states to keep, once the training is over. A collective."""
        learner, network = self.learner, self.learner.state()["model"]
        with learner.measured(averaged=False):
            latest = _copy_of(network)
        if self._best is None:
            with learner.measured(averaged=True):
                known = self._final[1] if self._final and self._final[0] == self.step else None
                return Outcome(_copy_of(network), latest, known or self._test_scores())
        before = _copy_of(network)
        try:
            self._load(network, self._best)
            return Outcome(self._best, latest, self._test_scores())
        finally:
            self._load(network, before)

    @property
    def has_stalled(self) -> bool:
        return self.settings.stops_itself and stopping.has_stalled(self.history)

    def resume(self, folder: RunFolder) -> None:
        """Continue from the folder's checkpoint, which is known to be of this run. A collective."""
        learner = self.learner
        saved = load_checkpoint(folder.path / CHECKPOINT, learner.state(), comm=learner.group)
        saved = _migrations.run_state(saved)
        self.step = self._saved_step = saved["step"]
        self._tally, self.history = Tally(**saved["tally"]), saved["history"]
        self._in_on_epoch, self._best = saved["in_on_epoch"], saved["best"]
        self._end_if_stalled()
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
        data = self.learner.data
        if data.held_out is not None or data.test is not None:
            with self.learner.measured(averaged=True):
                if data.held_out is not None:
                    metrics[stopping.HELD_OUT] = self._score(data.held_out).scores["loss"]
                    if stopping.best_line([*self.history, metrics]) is metrics:
                        self._best = _copy_of(self.learner.state()["model"])
                averaged = self._test_scores()
            if data.test is not None and averaged:
                self._final = self.step, averaged
                with self.learner.measured(averaged=False):
                    metrics |= _test_metrics(self._score(data.test), averaged)
        if not all(map(math.isfinite, metrics.values())):
            self._diverged(
                f"the loss is {metrics['train_loss']:.3g}, and {metrics.get('test_loss')} on the test set"
            )
        speed = tally.examples / tally.seconds
        self.history.append(metrics | {"weights": self.learner.digest(), "samples_per_second": speed})

    def _test_scores(self) -> scores.Evaluation | None:
        test = self.learner.data.test
        return None if test is None else self._score(test)

    def _score(self, split: Split) -> scores.Evaluation:
        """Score the network as it is now."""
        learner, data = self.learner, self.learner.data
        found = scores.evaluate(learner.infer, data.inputs, data.targets, learner.loss, split, learner.group)
        if len(found.overflowed) == len(split) or (len(found.overflowed) and not learner.is_sound()):
            self._diverged(f"the network overflows on the {'test' if split is data.test else 'held-out'} set")
        if len(found.overflowed) and not self._warned and learner.group.rank == 0:
            self._warned = True
            error = scores.overflow_error(split.examples, found.overflowed[0])
            warn(f"{error} It counts as wrong, and has no part in the loss.")
        return found

    def _end_if_stalled(self) -> None:
        if self.has_stalled:
            self.last_step = self.step

    def _load(self, network: Any, state: dict[str, Any]) -> None:
        self.learner.group.barrier()  # ranks may share memory that the others are still reading
        network.load_state_dict(state)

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
            "features": self.learner.data.features,
            "former_rules": self.learner.data.former_rules,
            "epoch": self.step // self.epoch_steps,
            "step": self.step,
            "tally": asdict(self._tally),
            "history": self.history,
            "best": self._best,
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


def _copy_of(network: Any) -> dict[str, Any]:
    """Our own state dicts are copies already, but a PyTorch module's shares its memory."""
    state = network.state_dict()
    return state if isinstance(network, nn.Layer) else copy.deepcopy(state)


def _test_metrics(latest: scores.Evaluation, averaged: scores.Evaluation) -> dict[str, float]:
    names = [name for name in ("accuracy", "rmse", "r2") if name in latest.scores]
    is_field = latest.predictions.shape[1:] == (0,)
    metrics = {f"test_{name}": latest.scores[name] for name in ("loss", *names)}
    return metrics | {
        f"ema_test_{name}": averaged.scores[name] for name in ["loss"] * (is_field or not names) + names
    }
