"""Dropout."""

import math
from typing import Any

import numpy as np

from fastdist._backend import Array, backend_for
from fastdist._strategy.step import Step
from fastdist._strategy.strategy import require_replica
from fastdist._util import randomness
from fastdist._util.arguments import real, settable
from fastdist.nn._inputs import on_this_device, upstream
from fastdist.nn._layer import last_draw, note_draw
from fastdist.nn._plan import BuiltIn
from fastdist.nn._sums import Backward


def _checked_rate(name: str, value: Any) -> float:
    rate = real(name, value, 1)
    if rate == 1:
        raise ValueError(f"{name} is 1.0, which would drop every value. Pass a probability under 1.")
    return rate


class Dropout(BuiltIn):
    """In training, sets each value to zero with probability `rate`, and scales the others to keep the mean.

    An example's mask depends on its place in the global batch, so any split of the batch gets the same
    masks. That makes forward a collective in training. `fd.set_seed` makes the masks repeat, and a state
    dict holds how far they have come.

    Examples
    --------
    >>> sorted(set(nn.Dropout(0.5)(np.ones((1, 100))).ravel().tolist()))
    [0.0, 2.0]
    """

    _owns_dx = False  # in inference it returns dy itself

    rate = settable("rate", _checked_rate, "The probability of a zero.")

    def __init__(self, rate: float) -> None:
        self._rate = _checked_rate("rate", rate)

    def _arguments(self) -> dict[str, Any]:
        return {"rate": self._rate}

    def _run_forward(self, x: Any, step: Step) -> Array:
        x = on_this_device("x", x)
        if x.ndim == 0:
            raise ValueError("x is a scalar, but needs a batch axis.")
        kept = self._draw(x, step) if step.training and self._rate else None
        self._save(step, (x, kept))
        return self._apply(x, kept)

    def _run_backward(self, dy: Any, backward: Backward, need_dx: bool, owns_dy: bool) -> Array:
        _, (x, kept) = self._recall(backward)
        return self._apply(upstream(dy, x.shape, x), kept)

    def _apply(self, values: Array, kept: Array) -> Array:
        if kept is None:
            return values
        result = values * kept
        result *= values.dtype.type(1 / (1 - self._rate))
        return result

    def _next_key(self) -> randomness.Key:
        key = last_draw(self)
        if key is None:
            return randomness.next_key(randomness.DROPOUT)
        seed, purpose, calls, layer = key
        return seed, purpose, calls + 1, layer

    def _draw(self, x: Array, step: Step) -> Array:
        """Return which of x's values are kept. A collective."""
        replica = require_replica("Dropout in training")

        def gather_lengths_and_keys(lengths: list[int]) -> Array:
            key = self._next_key() if step.keys is None else next(step.keys)
            return replica.cluster.join([np.array([[n, *key]], np.uint64) for n in lengths], "Dropout")

        # Each replica has a row: its number of examples, and then its key. All use the first one's key.
        table = replica.once("Dropout", None, gather_lengths_and_keys, len(x))
        first_example = int(table[: replica.rank, 0].sum())
        key = tuple(table[0, 1:].tolist())
        if step.keys is None:
            note_draw(self, key)

        size = math.prod(x.shape[1:])
        words = randomness.words(key, first_example, len(x), (size + 1) // 2)  # each serves two values
        draws = words.view(np.uint32)[:, :size]
        kept = draws >= int(self._rate * 2**32)
        return backend_for(x).put(kept.reshape(x.shape))
