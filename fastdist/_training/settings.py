"""How long a run goes on, and how its learning rate changes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from fastdist._arguments import choice, integer, real
from fastdist._core import cos_pi
from fastdist._training.errors import SettingError
from fastdist._training.stopping import MOST_EPOCHS
from fastdist._wording import setting

Schedule: TypeAlias = Callable[[int, int], float]
OnEpoch: TypeAlias = Callable[[dict[str, Any]], Any]

_WARM_UP = 0.05  # of the steps


@dataclass
class Settings:
    """The arguments of `fit` that steer the loop. Creating it checks them."""

    epochs: int | str
    max_steps: int | None
    batch_size: int
    seed: int
    checkpoint_every: int | None
    schedule: str | Schedule | None
    on_epoch: OnEpoch | None

    def __post_init__(self) -> None:
        is_word = isinstance(self.epochs, str) and self.epochs == "auto"
        self.epochs = self.epochs if is_word else integer("epochs", self.epochs, 1)
        self.batch_size = integer("batch_size", self.batch_size, 1)
        self.seed = integer("seed", self.seed, 0, 2**64 - 1)
        if self.max_steps is not None:
            self.max_steps = integer("max_steps", self.max_steps, 1)
        if self.checkpoint_every is not None:
            self.checkpoint_every = integer("checkpoint_every", self.checkpoint_every, 1)
        if not callable(self.schedule):
            self.schedule = choice("schedule", self.schedule, (None, "constant", "cosine")) or "constant"
        if self.stops_itself and self.schedule != "constant":
            raise SettingError(
                f"{setting('schedule')} needs the last step, which {setting('epochs', 'auto')} does not "
                "know. Leave one out."
            )

    @property
    def stops_itself(self) -> bool:
        return self.epochs == "auto"

    @property
    def most_epochs(self) -> int:
        return MOST_EPOCHS if isinstance(self.epochs, str) else self.epochs

    def rate_factor(self, step: int, steps: int) -> float:
        if callable(self.schedule):
            return real(f"schedule({step}, {steps})", self.schedule(step, steps))
        if self.schedule == "constant":
            return 1.0
        warm_up = math.ceil(_WARM_UP * steps)
        if step < warm_up:
            return (step + 1) / warm_up
        return (1 + cos_pi((step + 1 - warm_up) / (steps + 1 - warm_up))) / 2
