"""One training run: its loop, and all that it must remember to be resumed."""

import contextlib
import copy
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np

from fastdist._checkpoint import CheckpointError, save_checkpoint
from fastdist._comm.agreement import failing_together, gather_json
from fastdist._data.dataset import Split
from fastdist._migrations.runs import VERSION
from fastdist._ops.partition import ShardedSampler
from fastdist._training import attributes, callbacks, checks, resuming, scores, stopping
from fastdist._training.adapters import adapter_of
from fastdist._training.errors import RunError, SettingError, explained
from fastdist._training.history import History
from fastdist._training.progress import Progress
from fastdist._training.protocols import Call, Learner, Weights
from fastdist._training.run_folder import CHECKPOINT, RunFolder
from fastdist._training.settings import Callback
from fastdist._training.signals import StopSignals
from fastdist._wording import setting, warn

# Past this many epochs, they are evidently short, and saving may take only a tenth of the time.
_SHORT_HISTORY = 100
# How far a resumed network's outputs may be from the saved ones: on CPUs in full precision, and otherwise.
_ROUNDING, _COARSE_ROUNDING = 1e-3, 5e-2


@dataclass
class Tally:
    """Sums over the steps of the current epoch."""

    examples: int = 0
    loss: float = 0.0
    seconds: float = 0.0


class Outcome(NamedTuple):
    """The weights that a run's model gets, and their scores on the test set."""

    weights: Weights  # the averaged ones: the best if the run chooses its epoch, or else the last
    evaluation: scores.Evaluation | None


class Run:
    """The loop over a learner. `given` has the network's attributes from before `fit` first called it."""

    def __init__(
        self,
        call: Call,
        learner: Learner,
        given: dict[str, Any],
        folder: RunFolder | None,
        progress: Progress,
    ) -> None:
        self.settings, self.learner, self.folder, self.progress = call.settings, learner, folder, progress
        self._call, self._group, self._adapter = call, call.group, adapter_of(call.network)
        self.description = learner.describe()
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
        self._tally = Tally()
        self._in_on_epoch = False  # from the end of an epoch until its call has returned
        self._best: Weights | None = None  # the averaged weights with the least held-out loss
        self._structure = self._adapter.structure_of(call.network)
        self._asked = {"network": given, "optimizer": self.description.optimizer_settings}
        self._probe: list[float] | None = None  # some outputs of the saved weights

        self.has_advanced = False  # in this try
        self._saved_step, self._is_saved, self._next_save = 0, True, 0.0
        self._final: scores.Evaluation | None = None  # of the present averaged weights, if it is known
        self._warned = False

    @property
    def epoch(self) -> int:
        """The epoch of the latest step, counted from 1."""
        return -(-self.step // self.epoch_steps)

    @property
    def has_stalled(self) -> bool:
        return self.settings.stops_itself and stopping.has_stalled(self.history.lines)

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
            self._sampler.set_epoch(*divmod(self.step, self.epoch_steps))
            for batch in self._sampler:
                self._take_step(batch)
                if self.step % self.epoch_steps == 0:
                    self._end_epoch()
                elif self._is_time_to_save():
                    self._save()
                signal = signals.agreed(self._group)
                if signal or self.is_over:
                    break
        self._save()  # before anything else: a kill may follow the signal closely
        if self._tally.examples:
            self._measure()
            self.progress.measured(self.history.lines[-1])
        return signal

    def finish(self) -> Outcome:
        """Return the model's weights, and leave the latest in the network. Both get statistics to match."""
        learner = self.learner
        with learner.measured(averaged=False):
            latest = learner.weights()
        try:
            if self._best is not None:
                self._load_weights(self._best)
                weights, evaluation = copy.copy(self._best), self._test_scores()
            else:
                with learner.measured(averaged=True):
                    weights, evaluation = learner.weights(), self._final or self._test_scores()
            weights.update(learner.hidden_state(self._asked["network"]))
            return Outcome(weights, evaluation)
        finally:
            self._load_weights(latest)

    def try_metrics(self) -> None:
        """Compute the user's metrics once, so that a wrong one is found before the first step."""
        test = self.learner.data.test
        if self.settings.metrics and test is None:
            raise SettingError(
                "metrics are computed on the validation set, but there is none. Pass validation."
            )
        if self.settings.metrics and test is not None and not self.is_over:
            with self._attributes_kept():
                self._own_metrics(self.learner.evaluate(test, keep_outputs=True))

    # The stored form.

    def state_dict(self) -> dict[str, Any]:
        """Return the run's checkpoint. It never communicates."""
        now = {
            "network": self._adapter.attributes_of(self._call.network),
            "optimizer": self.learner.describe().optimizer_settings,
        }
        return {
            "version": VERSION,
            "command": self.folder and self.folder.command,
            "settings": checks.settings_of_call(self._call)
            | checks.settings_of_learner(self.learner.data, self.description),
            "data": self.learner.data.state_dict(),
            "structure": self._structure,
            "attributes": {
                part: {"asked": asked, "changed": attributes.changes(asked, now[part])}
                for part, asked in self._asked.items()
            },
            "probe": {"outputs": self._probe, "is_precise": self._is_precise},
            **self.learner.state_dict(),
            "state": {name: item.state_dict() for name, item in self.settings.state.items()},
            "epoch": self.step // self.epoch_steps,
            "step": self.step,
            "tally": asdict(self._tally),
            **self.history.state_dict(packed=not self.is_over),
            "best": self._best,
            "in_on_epoch": self._in_on_epoch,
            "stopped": self.stopped_by and {"by": self.stopped_by, "epochs": self.settings.most_epochs},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a checkpoint of this run. It never communicates."""
        self._load_network(state)
        self._load_optimizer_settings(state["attributes"]["optimizer"])
        for name, saved in state["state"].items():
            self.settings.state[name].load_state_dict(saved)
        self.step = self._saved_step = state["step"]
        self._tally, self._best = Tally(**state["tally"]), state["best"]
        self.history.load_state_dict(state)
        self._in_on_epoch = state["in_on_epoch"]
        # A callback's stop holds until the call leaves that callback out, or asks for more epochs.
        stop = state["stopped"]
        holds = stop and getattr(self.settings, stop["by"]) and self.settings.most_epochs <= stop["epochs"]
        self.stopped_by = stop["by"] if holds else None
        self._end_if_stalled()

    def resume(self, folder: RunFolder, saved: Mapping[str, Any]) -> None:
        """Continue from the folder's checkpoint, or else raise an error and change nothing. A collective."""
        settings = checks.settings_of_learner(self.learner.data, self.description)
        resuming.refuse(folder, resuming.of_settings(saved["settings"], settings))
        resuming.refuse(folder, resuming.of_structure(saved["structure"], self._structure))
        differences = [
            *resuming.of_attributes(saved["attributes"]["network"], self._asked["network"]),
            *resuming.of_optimizer(saved["attributes"]["optimizer"], self._asked["optimizer"]),
        ]
        resuming.refuse(folder, differences)
        before = copy.deepcopy(self.state_dict())
        self._group.barrier()  # ranks may share memory that the others are still reading
        try:
            with failing_together(self._group, CheckpointError):
                try:
                    self.load_state_dict(saved)
                except Exception as error:  # the user's objects may raise anything
                    raise CheckpointError(f"{folder.path / CHECKPOINT} does not fit: {error}") from error
            resuming.refuse(folder, self._differences_in_outputs(saved))
        except CheckpointError:
            self.load_state_dict(before)
            raise

    def _load_network(self, state: Mapping[str, Any]) -> None:
        stored = state["attributes"]["network"]
        asked = self._asked["network"] | stored["asked"]
        # The layers' order matters, and so the present attributes give the order.
        kept = {path: value for path, value in asked.items() if _is_restored(path)}
        wanted = kept | stored["changed"]
        wanted = {path: wanted[path] for path in {**asked, **wanted} if path in wanted}
        self._adapter.set_attributes(self._call.network, wanted)  # first, as a mode may change the weights
        self.learner.load_state_dict(state)
        self._adapter.set_attributes(self._call.network, wanted)
        self._asked["network"] = asked

    def _load_optimizer_settings(self, stored: Mapping[str, Any]) -> None:
        """Go on with the settings that the run had reached, but take a rate that the call gives anew."""
        given = self.description.optimizer_settings
        reached = stored["asked"] | stored["changed"]
        new_rates = {
            name: rate
            for name, rate in given.items()
            if name.startswith(resuming.RATE) and rate not in (stored["asked"].get(name), reached.get(name))
        }
        self.learner.set_optimizer_settings(stored["changed"] | new_rates)
        self._asked["optimizer"] = given | stored["asked"] | new_rates

    def _differences_in_outputs(self, saved: Mapping[str, Any]) -> list[str]:
        """Find a change in the network's code, which no description shows."""
        then = saved["probe"]["outputs"]
        if then is None:
            return []
        tolerance = _ROUNDING if self._is_precise and saved["probe"]["is_precise"] else _COARSE_ROUNDING
        with self._attributes_kept():
            found = resuming.sample_of(self.learner.probe())
            is_same = resuming.are_close(then, found, tolerance)
            # Outputs that are drawn from a generator of the user's own say nothing.
            is_same = is_same or not resuming.are_close(found, resuming.sample_of(self.learner.probe()), 0)
        return [] if is_same else ["the network's code gives other outputs for the saved weights than it did"]

    @contextlib.contextmanager
    def _attributes_kept(self) -> Iterator[None]:
        """Undo what a block does to the layers' attributes: when a run saves or resumes must not matter."""
        network = self._call.network
        before = self._adapter.attributes_of(network)
        yield
        if attributes.changes(before, self._adapter.attributes_of(network)):
            self._adapter.set_attributes(network, before)

    @property
    def _is_precise(self) -> bool:
        return self._call.device == "cpu" and self.description.dtype in ("float32", "float64")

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
        if not self._is_sound():  # a step can ruin the weights after a fine loss
            self._diverged("the weights have overflowed")
        self._is_saved = True
        if self.folder is None:
            return
        with failing_together(self._group, SettingError), explained("The run's state cannot be saved"):
            state = self.state_dict() if self._group.rank == 0 else {}
        save_checkpoint(self.folder.path / CHECKPOINT, state, comm=self._group)
        self._saved_step, self._next_save = self.step, started + 10 * (time.perf_counter() - started)

    def _is_sound(self) -> bool:
        """Return whether the state is finite, and not so large that the network overflows. A collective."""
        with self._attributes_kept():
            outputs = self.learner.probe()
        self._probe = resuming.sample_of(outputs)
        largest = outputs.reshape(len(outputs), -1).max(axis=1)  # masked logits may be -inf
        is_sound = bool(np.isfinite(largest).all()) and self.learner.is_finite()
        return bool(self._group.all_reduce(np.array([is_sound]), "min")[0])

    # Steps and epochs.

    def _take_step(self, batch: Any) -> None:
        started, on_step = time.perf_counter(), self.settings.on_step
        factor = self.settings.rate_factor(self.step, self._steps)
        rate = self.learner.learning_rate if on_step else None
        loss = self.learner.step(batch, self.step, factor)
        self.step += 1
        self.has_advanced, self._is_saved, self._final = True, False, None
        if not math.isfinite(loss):  # the global loss, so every rank stops here
            self._diverged(f"the loss is {loss}")
        self._tally.examples += len(batch)
        self._tally.loss += loss * len(batch)
        self._tally.seconds += time.perf_counter() - started
        self.progress.stepped(self.epoch, self.step, self._tally.loss / self._tally.examples)
        if on_step:
            rate = None if rate is None else rate * factor
            self._call_back("on_step", on_step, {"step": self.step, "loss": loss, "learning_rate": rate})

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
        self.has_advanced, self._is_saved, self._final = True, False, None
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

    # Scores.

    def _measure(self) -> None:
        """Turn the tally into a line of the history."""
        tally, self._tally = self._tally, Tally()
        digest = self._shared_digest()
        line = {"epoch": self.epoch, "step": self.step, "train_loss": tally.loss / tally.examples}
        data, own = self.learner.data, {}
        if data.held_out is not None or data.test is not None:
            with self.learner.measured(averaged=True):
                if data.held_out is not None:
                    line[stopping.HELD_OUT] = self._score(data.held_out).scores["loss"]
                    if stopping.best_line([*self.history.lines, line]) is line:
                        self._best = self.learner.weights()
                self._final = self._test_scores()
        if data.test is not None and self._final is not None:
            with self.learner.measured(averaged=False):
                latest = self._score(data.test, keep_outputs=bool(self.settings.metrics))
            line |= _test_metrics(latest, self._final)
        if not all(map(math.isfinite, line.values())):
            self._diverged(
                f"the loss is {line['train_loss']:.3g}, and {line.get('test_loss')} on the test set"
            )
        if self.settings.metrics:
            own = self._own_metrics(latest)
        speed = tally.examples / tally.seconds
        self.history.lines.append(line | own | {"weights": digest, "samples_per_second": speed})

    def _shared_digest(self) -> str:
        """Return the digest of the weights, which must be the same on every rank."""
        digests = gather_json(self._group, self.learner.digest())
        if self._call.reproducible and len(set(digests)) > 1:
            rank = next(rank for rank, digest in enumerate(digests) if digest != digests[0])
            raise RunError(
                f"the network's state differs between ranks 0 and {rank} after step {self.step}. Something "
                "in it depends on a rank's share of the batch, or a callback changed it on some ranks only. "
                f"Train on one rank, or accept it with {setting('reproducible', False)}."
            )
        return digests[0]

    def _own_metrics(self, found: scores.Evaluation) -> dict[str, Any]:
        return callbacks.measure(self.settings.metrics, found.outputs, found.y, self._group)

    def _test_scores(self) -> scores.Evaluation | None:
        test = self.learner.data.test
        return None if test is None else self._score(test)

    def _score(self, split: Split, *, keep_outputs: bool = False) -> scores.Evaluation:
        """Score the network as it is now."""
        found = self.learner.evaluate(split, keep_outputs=keep_outputs)
        if len(found.overflowed) == len(split) or (len(found.overflowed) and not self._is_sound()):
            name = "test" if split is self.learner.data.test else "held-out"
            self._diverged(f"the network overflows on the {name} set")
        if len(found.overflowed) and not self._warned and self._group.rank == 0:
            self._warned = True
            error = scores.overflow_error(split.examples, found.overflowed[0])
            warn(f"{error} It counts as wrong, and has no part in the loss.")
        return found

    def _load_weights(self, weights: Weights) -> None:
        self._group.barrier()  # ranks may share memory that the others are still reading
        self.learner.load_weights(weights)

    def _diverged(self, symptom: str) -> NoReturn:
        kept, how, rate = "No checkpoint had been saved", "", self.learner.learning_rate
        if self.folder and self._saved_step:
            kept = f"{self.folder.path / CHECKPOINT} keeps step {self._saved_step}"
            how = f"{setting('resume', True)} with " if self.settings.scheduler is None else ""
        lower = f"{setting('learning_rate')} under {rate:g}" if rate else f"lower {setting('learning_rate')}"
        raise RunError(
            f"training turned non-finite at step {self.step}: {symptom}. {kept}. Try {how}a {lower}."
        )


def _is_restored(path: str) -> bool:
    """Return whether an attribute is set at a resume even if the run never changed it.

    A mode need not be repeated. And setting either of these on a layer reaches the layers inside it.
    """
    return resuming.is_mode(path) or path.rpartition(".")[2] == "trainable"


def _test_metrics(latest: scores.Evaluation, averaged: scores.Evaluation) -> dict[str, float]:
    names = [name for name in ("accuracy", "rmse", "r2") if name in latest.scores]
    is_field = latest.predictions.shape[1:] == (0,)
    metrics = {f"test_{name}": latest.scores[name] for name in ("loss", *names)}
    averaged_names = ["loss", *names] if is_field or not names else names
    return metrics | {f"ema_test_{name}": averaged.scores[name] for name in averaged_names}
