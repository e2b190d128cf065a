"""The encoding of arrays, from the user's units to a network's inputs, learned from the training rows."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._data.examples import Examples, Scaling, Survey, require_shape
from fastdist._data.moments import equal_but_for_rounding, require_moments, total
from fastdist._util.from_json import require, typed

_SAMPLED_VALUES, _BLOCKS = 1 << 22, 16
_FEWEST_PIXELS = 16
_MOST_CHANNELS = 24  # a longer last axis is a picture's width


@dataclass(frozen=True)
class ArrayInputs:
    """The shape and the scaling with which a network takes arrays."""

    shape: tuple[int, ...]  # of an example, as the network takes it
    stored_shape: tuple[int, ...]  # as training was given it
    scaling: Scaling
    dtype: str | None  # None if the network takes the values as they are
    depth: int | None = None  # the bits of the pictures that it was trained on

    @classmethod
    def learned(
        cls, examples: Examples, survey: Survey, dtype: str | None, form: str | None = None
    ) -> "ArrayInputs":
        """Learn the scaling, for a network that takes `form`."""
        scaling = Scaling(survey.low, survey.high)
        columns = _columns_with_units(examples, form) if dtype else 0
        if columns:
            scaling = _by_column_if_needed(examples, scaling, columns)
        return cls(examples.shape, examples.stored.shape[1:], scaling, dtype)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "ArrayInputs":
        """Raise a ValueError unless the fields fit together."""
        self: ArrayInputs = typed(cls, fields, "inputs")
        require_shape(self.shape, "inputs.shape")
        require_shape(self.stored_shape, "inputs.stored_shape")
        require(math.prod(self.shape) == math.prod(self.stored_shape), "inputs has shapes of two sizes")
        require(self.dtype in (None, "float32", "float64"), "inputs.dtype is neither float32 nor float64")
        require(self.depth in (None, 8, 16), "inputs.depth is neither 8 nor 16")
        require(self.scaling.low <= self.scaling.high, "inputs.scaling has its low above its high")
        columns = len(self.scaling.means or ())
        fits = columns in (0, self.shape[-1] if self.shape else 1, *self.stored_shape[-1:])
        require(fits, "inputs.scaling has means, but neither for its columns nor for its channels")
        require_moments(self.scaling.means, self.scaling.deviations, (columns,), "inputs.scaling")
        return self

    def as_json(self) -> dict[str, Any]:
        return {"kind": "array", **asdict(self)}

    def examples(self, x: Any, name: str) -> Examples:
        """Return the examples of `x` in the shape that the model takes, or refuse them."""
        owner = "the model takes"
        if self.dtype is None:
            return Examples.as_given(x, name).exactly(self.shape, owner)
        examples = Examples.of(x, name, self.shape if self.shape == self.stored_shape else None)
        if len(self.shape) == 2:
            examples = examples.as_signals()
        return examples.shaped_as(self.shape, owner)

    def batch(self, examples: Examples, indices: NDArray[np.int64] | slice) -> NDArray[Any]:
        return examples.batch(indices, self.scaling, self.dtype)

    def units_warning(self, examples: Examples, survey: Survey) -> str | None:
        """Return a warning if these examples seem to be in other units than training's."""
        low, high = self.scaling.low, self.scaling.high
        span = high - low
        own_span = survey.high - survey.low
        is_far_outside = survey.low < low - 10 * span or survey.high > high + 10 * span
        is_much_narrower = 0 < own_span < span / 50 and len(examples) * math.prod(self.shape) >= 16
        if span > 0 and (is_far_outside or is_much_narrower):
            return (
                f"{examples.name} runs from {survey.low:g} to {survey.high:g}, but the model was trained on "
                f"values from {low:g} to {high:g}. Give it examples in the units of the training data."
            )
        return None

    def is_rescaled(self, examples: Examples, survey: Survey) -> bool:
        """Return whether examples with a `units_warning` are in other units, not just dark or extreme."""
        if self.scaling.means is None:
            are_within = self.scaling.low <= survey.low and survey.high <= self.scaling.high
            return examples.stored.dtype.kind == "f" or not are_within
        sample = self.batch(examples, examples.sample(1000)).reshape(-1, len(self.scaling.means))
        return len(sample) >= 20 and bool((np.abs(np.median(sample, axis=0)) > 3).any())


def _columns_with_units(examples: Examples, form: str | None) -> int:
    """Return the number of columns or channels that may each have a unit, or 0 if all values share one."""
    shape = examples.stored.shape[1:]
    if len(examples.shape) == 1:
        return 0 if form else examples.shape[0]
    if examples.known_shape or (examples.stored.dtype == np.uint8 and form != "signals"):  # pixels
        return 0
    if len(shape) == 2:  # signals, or grey images
        are_signals = form == "signals" or (form is None and shape[1] < min(shape[0], _MOST_CHANNELS + 1))
        return shape[1] if are_signals and shape[1] > 1 else 0
    return examples.shape[2] if len(shape) == 3 and 1 < examples.shape[2] <= _MOST_CHANNELS else 0


def _by_column_if_needed(examples: Examples, shared: Scaling, columns: int) -> Scaling:
    """Return the `shared` scaling if the columns seem to have one unit, and otherwise standardise each.

    Columns in one unit each span much of the whole range, or are nearly always background, as pixels are.
    """
    means, deviations, spans = _column_statistics(examples, shared, columns)
    are_channels = math.prod(examples.shape) > columns
    are_alike = (spans >= 1 / 8) | (spans == 0)
    if not are_channels:
        are_background = np.minimum(means, 1 - means) <= spans / 20
        are_alike |= are_background
    if (are_channels or columns >= _FEWEST_PIXELS) and are_alike.all():
        return shared

    # Go back to the user's units.
    whole = (shared.high - shared.low) or 1
    means = shared.low + means * whole
    are_constant = equal_but_for_rounding(means, means + spans * whole)
    deviations = np.where(are_constant, 1, deviations) * whole
    return replace(shared, means=means.tolist(), deviations=deviations.tolist())


def _column_statistics(examples: Examples, shared: Scaling, columns: int) -> tuple[Any, Any, Any]:
    """Return each column's mean, deviation and span in a sample, scaled to 0..1 so that nothing overflows."""
    size = math.prod(examples.shape)
    rows = examples.sample(max(32, _SAMPLED_VALUES // size))
    first = examples.batch(rows[:1], shared, "float64").reshape(-1, columns)[0]
    sums, squares, lows, highs = [], [], [], []
    for block in np.array_split(rows, min(len(rows), _BLOCKS)):
        values = examples.batch(block, shared, "float64").reshape(-1, columns) - first
        sums.append(total(values))
        squares.append(total(np.square(values)))
        lows.append(values.min(axis=0))
        highs.append(values.max(axis=0))
    count = len(rows) * size // columns
    shift = sum(sums) / count
    deviations = np.sqrt(sum(squares) / count - shift * shift)
    return first + shift, deviations, np.max(highs, axis=0) - np.min(lows, axis=0)
