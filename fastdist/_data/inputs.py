"""From examples in the user's units to what a network takes. It is learned from the training rows alone."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._data.examples import Examples, Scaling, Survey, require_shape
from fastdist._data.moments import equal_but_for_rounding, require_moments, total
from fastdist._from_json import require, typed

_SAMPLED_VALUES, _BLOCKS = 1 << 22, 16
_FEWEST_PIXELS = 16


@dataclass(frozen=True)
class ArrayInputs:
    shape: tuple[int, ...]  # of an example, as the network takes it
    stored_shape: tuple[int, ...]  # as training was given it
    scaling: Scaling
    dtype: str | None  # None if the network takes the values as they are
    depth: int | None = None  # the bits of the pictures that it was trained on

    @classmethod
    def learned(cls, examples: Examples, survey: Survey, dtype: str | None) -> "ArrayInputs":
        scaling = Scaling(survey.low, survey.high)
        if dtype is not None and len(examples.shape) == 1:
            scaling = _by_column_if_needed(examples, scaling)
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
        require_moments(self.scaling.means, self.scaling.deviations, self.shape, "inputs.scaling")
        require(
            self.scaling.means is None or len(self.shape) == 1, "inputs.scaling has means, but no columns"
        )
        return self

    def as_json(self) -> dict[str, Any]:
        return {"kind": "array", **asdict(self)}

    def examples(self, x: Any, name: str) -> Examples:
        owner = "the model takes"
        if self.dtype is None:
            return Examples.as_given(x, name).exactly(self.shape, owner)
        examples = Examples.of(x, name, self.shape if self.shape == self.stored_shape else None)
        return (examples.as_signals() if len(self.shape) == 2 else examples).shaped_as(self.shape, owner)

    def batch(self, examples: Examples, indices: NDArray[np.int64] | slice) -> NDArray[Any]:
        return examples.batch(indices, self.scaling, self.dtype)

    def units_warning(self, examples: Examples, survey: Survey) -> str | None:
        """Return a warning if these examples seem to be in other units than training's."""
        low, high = self.scaling.low, self.scaling.high
        span, own = high - low, survey.high - survey.low
        far = survey.low < low - 10 * span or survey.high > high + 10 * span
        if span > 0 and (far or (0 < own < span / 50 and len(examples) * math.prod(self.shape) >= 16)):
            return (
                f"{examples.name} runs from {survey.low:g} to {survey.high:g}, but the model was trained on "
                f"values from {low:g} to {high:g}. Give it examples in the units of the training data."
            )
        return None


def _by_column_if_needed(examples: Examples, shared: Scaling) -> Scaling:
    """Pixels share a unit: each spans much of the range, or is nearly always background. Columns may not."""
    rows = examples.sample(max(32, _SAMPLED_VALUES // examples.shape[0]))
    first, found = examples.batch(rows[:1], shared, "float64")[0], []  # from 0 to 1, so nothing overflows
    for block in np.array_split(rows, min(len(rows), _BLOCKS)):
        values = examples.batch(block, shared, "float64") - first
        found.append((total(values), total(np.square(values)), values.min(axis=0), values.max(axis=0)))
    sums, squares, lows, highs = zip(*found, strict=True)
    shift, spans = sum(sums) / len(rows), np.max(highs, axis=0) - np.min(lows, axis=0)
    means, deviations = first + shift, np.sqrt(sum(squares) / len(rows) - shift * shift)
    background = np.minimum(means, 1 - means) <= spans / 20
    if len(spans) >= _FEWEST_PIXELS and ((spans >= 1 / 8) | (spans == 0) | background).all():
        return shared
    whole = (shared.high - shared.low) or 1
    means = shared.low + means * whole
    deviations = np.where(equal_but_for_rounding(means, means + spans * whole), 1, deviations) * whole
    return replace(shared, means=means.tolist(), deviations=deviations.tolist())
