"""How long a run goes on, and how its learning rate changes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from fastdist._core import cos_pi
from fastdist._fit import callbacks
from fastdist._fit.stopping import MOST_EPOCHS
from fastdist._model.errors import SettingError
from fastdist._util.arguments import choice, integer, real
from fastdist._util.wording import setting

Schedule: TypeAlias = Callable[[int, int], float]
Callback: TypeAlias = Callable[[dict[str, Any]], Any]

_WARM_UP = 0.05  # of the steps


@dataclass
class Settings:
    """The arguments of `fit` that steer the loop. Creating it checks them."""

    epochs: int | str
    max_steps: int | None
    batch_size: int
    seed: int
    checkpoint_every: int | None
    schedule: Any  # a name, a `Schedule`, or a scheduler of torch's
    on_epoch: Callback | None
    on_step: Callback | None = None
    metrics: Any = None
    state: Any = None

    def __post_init__(self) -> None:
        is_auto = isinstance(self.epochs, str) and self.epochs == "auto"
        if not is_auto:
            self.epochs = integer("epochs", self.epochs, 1)
        self.batch_size = integer("batch_size", self.batch_size, 1)
        self.seed = integer("seed", self.seed, 0, 2**64 - 1)
        if self.max_steps is not None:
            self.max_steps = integer("max_steps", self.max_steps, 1)
        if self.checkpoint_every is not None:
            self.checkpoint_every = integer("checkpoint_every", self.checkpoint_every, 1)
        self._check_schedule()
        if self.on_epoch is not None:
            callbacks.check_function("on_epoch", self.on_epoch, "metrics")
        if self.on_step is not None:
            callbacks.check_function("on_step", self.on_step, "progress")
        self.metrics = callbacks.checked_metrics(self.metrics)
        self.state = callbacks.checked_state(self.state)

    def _check_schedule(self) -> None:
        if self.scheduler is not None:
            return  # the learner knows which kinds it can step
        if callable(self.schedule):
            callbacks.check_function("schedule", self.schedule, "step", "steps")
        else:
            self.schedule = choice("schedule", self.schedule, (None, "constant", "cosine")) or "constant"
        if self.stops_itself and self.schedule != "constant":
            raise SettingError(
                f"{setting('schedule')} needs the last step, which {setting('epochs', 'auto')} does not "
                "know. Leave one out."
            )

    @property
    def scheduler(self) -> Any:
        """The schedule, if it is an object that sets the optimizer's rates itself."""
        return self.schedule if hasattr(self.schedule, "step") else None

    @property
    def schedule_name(self) -> str:
        if self.scheduler is not None:
            return f"a {type(self.scheduler).__name__}"
        return "a function" if callable(self.schedule) else self.schedule

    @property
    def stops_itself(self) -> bool:
        return self.epochs == "auto"

    @property
    def most_epochs(self) -> int:
        return MOST_EPOCHS if isinstance(self.epochs, str) else self.epochs

    def rate_factor(self, step: int, steps: int) -> float:
        """Return what the schedule multiplies the learning rate by, at this one of so many steps."""
        if self.schedule == "constant" or self.scheduler is not None:
            return 1.0
        if callable(self.schedule):
            return real(f"schedule({step}, {steps})", self.schedule(step, steps))
        warm_up = math.ceil(_WARM_UP * steps)
        if step < warm_up:
            return (step + 1) / warm_up
        return (1 + cos_pi((step + 1 - warm_up) / (steps + 1 - warm_up))) / 2
