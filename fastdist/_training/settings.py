"""How long a run goes on, and how its learning rate changes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from fastdist._arguments import choice, integer, real
from fastdist._training.errors import Words

Schedule: TypeAlias = Callable[[int, int], float]
OnEpoch: TypeAlias = Callable[[dict[str, Any]], Any]

_WARM_UP = 0.05  # of the steps


@dataclass(frozen=True)
class Settings:
    epochs: int
    max_steps: int | None
    batch_size: int
    seed: int
    checkpoint_every: int | None
    schedule: str | Schedule
    on_epoch: OnEpoch | None
    words: Words

    @classmethod
    def checked(
        cls,
        epochs: Any,
        max_steps: Any,
        batch_size: Any,
        seed: Any,
        checkpoint_every: Any,
        schedule: Any,
        *rest: Any,
    ) -> "Settings":
        return cls(
            integer("epochs", epochs, 1),
            None if max_steps is None else integer("max_steps", max_steps, 1),
            integer("batch_size", batch_size, 1),
            integer("seed", seed, 0, 2**64 - 1),
            None if checkpoint_every is None else integer("checkpoint_every", checkpoint_every, 1),
            schedule
            if callable(schedule)
            else choice("schedule", schedule, (None, "constant", "cosine")) or "constant",
            *rest,
        )

    def rate_factor(self, step: int, steps: int) -> float:
        if callable(self.schedule):
            return real(f"schedule({step}, {steps})", self.schedule(step, steps))
        if self.schedule == "constant":
            return 1.0
        warm_up = math.ceil(_WARM_UP * steps)
        if step < warm_up:
            return (step + 1) / warm_up
        return (1 + math.cos(math.pi * (step + 1 - warm_up) / (steps + 1 - warm_up))) / 2
