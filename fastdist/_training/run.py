"""One training run: its loop, and what it must remember to be resumed."""

import math
import time
from argparse import Namespace
from dataclasses import asdict, dataclass, field
from typing import Any, NoReturn

from fastdist._checkpoint import load_checkpoint, save_checkpoint
from fastdist._ops.partition import ShardedSampler
from fastdist._training.errors import CommandError
from fastdist._training.learner import Learner
from fastdist._training.model_file import ModelFile
from fastdist._training.progress import Progress
from fastdist._training.run_folder import CHECKPOINT, RunFolder
from fastdist._training.signals import StopSignals


@dataclass
class Tally:
    """Sums over the steps of the current epoch."""

    examples: int = 0
    loss: float = 0.0
    seconds: float = 0.0


@dataclass
class Run:
    options: Namespace
    learner: Learner
    folder: RunFolder
    progress: Progress
    step: int = 0
    saved_step: int = 0
    tally: Tally = field(default_factory=Tally)
    # The checkpoint's copy of the finished epochs is the truth: metrics.jsonl is rewritten from it.
    history: list[dict[str, Any]] = field(default_factory=list)

    def __post_init__(self) -> None:
        options, self.group, self.data = self.options, self.folder.group, self.learner.data
        self.sampler = ShardedSampler(
            len(self.data.train), options.batch_size, comm=self.group, seed=options.seed
        )
        self.epoch_steps = len(self.sampler)  # later it counts only the steps that are left
        steps: int = options.epochs * self.epoch_steps
        self.last_step: int = min(steps, options.max_steps or steps)

    @property
    def epoch(self) -> int:
        """The epoch of the latest step, counted from 1."""
        return -(-self.step // self.epoch_steps)

    def train(self, signals: StopSignals) -> str | None:
        """Take steps until the last, or until a signal, whose name is returned. Either way, save."""
        self.folder.write_metrics(self.history)
        self.progress.start(self.step, max(self.step, self.last_step), max(self.epoch, self.options.epochs))
        stopped_by = None
        while self.step < self.last_step and not stopped_by:
            self.sampler.set_epoch(*divmod(self.step, self.epoch_steps))
            for indices in self.sampler:
                self._take_step(indices)
                if epoch_is_over := self.step % self.epoch_steps == 0:
                    self._measure()
                if self.step % (self.options.checkpoint_every or self.epoch_steps) == 0:
                    self._save()
                if epoch_is_over:
                    self._report()
                stopped_by = signals.agreed(self.group)
                if stopped_by or self.step == self.last_step:
                    break
        self._save()  # before anything else: a kill may follow the signal closely
        if self.tally.examples:
            self._measure()
            self._report()
        self._write_model()
        return stopped_by

    def resume(self) -> None:
        path = self.folder.path / CHECKPOINT
        settings = load_checkpoint(path, comm=self.group).get("settings")
        if not isinstance(settings, dict) or settings.keys() != self._settings().keys():
            raise CommandError(f"{path} was not written by `fastdist train`. Name another --out.")
        if differences := [
            "--data holds other examples or labels" if flag == "data" else f"--{flag} is {now}, not {then}"
            for flag, now in self._settings().items()
            # The cnn gives flat images another shape, and with it another fingerprint.
            if now != (then := settings[flag]) and (flag != "data" or settings["model"] == self.options.model)
        ]:
            raise CommandError(
                f"cannot resume the run in {self.folder.path}: {'; '.join(differences)}. "
                "Repeat its options, or name another --out."
            )
        saved = load_checkpoint(path, self._stateful(), comm=self.group)
        self.step = self.saved_step = saved["step"]
        self.tally, self.history = Tally(**saved["tally"]), saved["history"]
        if self.options.learning_rate is not None:
            self.learner.optimizer.learning_rate = self.options.learning_rate

    def _take_step(self, indices: Any) -> None:
        started = time.perf_counter()
        loss = self.learner.step(indices, self.step)
        self.step += 1
        if not math.isfinite(loss):  # the global loss, so every rank stops here
            self._diverged(f"the loss is {loss}")
        examples = min(self.options.batch_size, len(self.data.train) - self.tally.examples)
        self.tally.examples += examples
        self.tally.loss += loss * examples
        self.tally.seconds += time.perf_counter() - started
        self.progress.stepped(self.epoch, self.step, self.tally.loss / self.tally.examples)

    def _measure(self) -> None:
        """Turn the tally into a line of the history."""
        test_loss, test_accuracy = self.learner.evaluate(self.group)
        with self.learner.average.swapped():
            _, ema_test_accuracy = self.learner.evaluate(self.group)
        train_loss = self.tally.loss / self.tally.examples
        if not math.isfinite(train_loss + test_loss):
            self._diverged(f"the loss is {train_loss:.3g} in training and {test_loss:.3g} on the test set")
        metrics = {
            "epoch": self.epoch,
            "step": self.step,
            "train_loss": train_loss,
            "test_loss": test_loss,
            "test_accuracy": test_accuracy,
            "ema_test_accuracy": ema_test_accuracy,
            "samples_per_second": self.tally.examples / self.tally.seconds,
        }
        self.history.append(metrics)
        self.tally = Tally()

    def _report(self) -> None:
        self.folder.append_metrics(self.history[-1])
        self.progress.measured(self.history[-1])

    def _save(self) -> None:
        if self.saved_step == self.step:
            return
        if not self.learner.is_sound(self.group):  # a step can ruin the weights after a fine loss
            self._diverged("the weights have overflowed")
        state = {
            **self._stateful(),
            "settings": self._settings(),
            "epoch": self.step // self.epoch_steps,
            "step": self.step,
            "tally": asdict(self.tally),
            "history": self.history,
        }
        save_checkpoint(self.folder.path / CHECKPOINT, state, comm=self.group)
        self.saved_step = self.step

    def _write_model(self) -> None:
        with self.learner.average.swapped():
            weights = self.learner.model.state_dict()
        options, data = self.options, self.data
        self.folder.write_model(
            ModelFile(options.model, options.dtype, data.example_shape, data.scaling, data.classes, weights)
        )

    def _stateful(self) -> dict[str, Any]:
        learner = self.learner
        return {"model": learner.model, "optimizer": learner.optimizer, "average": learner.average}

    def _settings(self) -> dict[str, Any]:
        """What a resumed run must share with the first, by flag."""
        names = ("model", "batch_size", "optimizer", "dtype", "seed")
        return {"data": self.data.fingerprint} | {
            n.replace("_", "-"): getattr(self.options, n) for n in names
        }

    def _diverged(self, symptom: str) -> NoReturn:
        path = self.folder.path / CHECKPOINT
        kept = f"{path} keeps step {self.saved_step}" if self.saved_step else "No checkpoint had been saved"
        raise CommandError(
            f"training turned non-finite at step {self.step}: {symptom}. {kept}. "
            f"Try --resume with a --learning-rate under {self.learner.optimizer.learning_rate:g}."
        )
