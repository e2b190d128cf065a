"""A global batch of a module's examples, of which each rank reads only the rows that it asks for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fastdist._data.dataset import Inputs, Split
from fastdist._fit.learner import transformed
from fastdist._fit.protocols import Transform
from fastdist._util.randomness import Draws
from fastdist.torch._fit.objective import Losses, Objective
from fastdist.torch._fit.sequences import ExampleSequence, Pair
from fastdist.torch._fit.tensors import Arguments, InputFormat, viewable
from fastdist.torch._passes import generators
from fastdist.torch._structures import main_output


@dataclass(frozen=True)
class Loader:
    """Makes the batches of a run, or of a trained model."""

    inputs: Inputs
    input_format: InputFormat
    objective: Objective
    transform: Transform | None = None
    seed: int = 0

    def batch(self, split: Split, indices: NDArray[np.int64]) -> "LoadedBatch":
        """Return some examples as they always are, for scores and statistics."""
        return LoadedBatch(self, split, indices, None, ())

    def training_batch(
        self, split: Split, indices: NDArray[np.int64], step: int, grains: Sequence[slice]
    ) -> "LoadedBatch":
        """Return a step's examples. The transform gets each of the `grains`, which cover them, by itself."""
        return LoadedBatch(self, split, indices, step, grains)


class LoadedBatch:
    """A batch whose tensors have the examples on their first axes. Each example is read at most once."""

    def __init__(
        self,
        loader: Loader,
        split: Split,
        indices: NDArray[np.int64],
        step: int | None,
        grains: Sequence[slice],
    ) -> None:
        self._loader = loader
        self._split = split
        self._indices = indices
        self._step = step  # None outside training
        self._grains = grains if loader.transform is not None else ()
        stored = split.examples.stored
        self._items = stored if isinstance(stored, ExampleSequence) else None
        self._read: list[tuple[int, Pair]] = []  # stretches of the sequence's examples, with their starts

    def __len__(self) -> int:
        return len(self._indices)

    def inputs(self, rows: slice = slice(None)) -> Arguments:
        """Return the module's positional and keyword arguments for some of the rows."""
        start, stop, _ = rows.indices(len(self))
        grains = [grain for grain in self._grains if grain.start < stop and start < grain.stop]
        if grains:  # the transform takes whole grains
            offset = grains[0].start
            x = np.concatenate(list(map(self._transformed, grains)))[start - offset : stop - offset]
        else:
            x = self._x(start, stop)
        input_format = self._loader.input_format
        return input_format.arguments(input_format.tensors(x))

    def targets(self, rows: slice = slice(None)) -> Any:
        """Return y for some of the rows: a tensor, or a tuple or a dict of tensors."""
        y = self.target_array(rows)
        names, device = y.dtype.names, self._loader.input_format.device
        if names is None:
            return torch.tensor(viewable(y), device=device)
        parts = {name: torch.tensor(viewable(y[name]), device=device) for name in names}
        return tuple(parts.values()) if "0" in parts else parts

    def target_array(self, rows: slice = slice(None)) -> NDArray[Any]:
        if self._items is None:
            return self._split.targets[self._indices[rows]]
        start, stop, _ = rows.indices(len(self))
        _, y = self._examples(self._items, start, stop)
        return y

    def weights(self, rows: slice = slice(None)) -> NDArray[np.float64] | None:
        return None if self._split.weights is None else self._split.weights[self._indices[rows]]

    def loss(self, outputs: Any, y: Any, rows: slice = slice(None)) -> Losses:
        """Return the losses of some of the rows, given their outputs and their targets."""
        main_output(outputs, len(self._indices[rows]))
        return self._loader.objective(outputs, y, self.weights(rows))

    def _x(self, start: int, stop: int) -> NDArray[Any]:
        if self._items is None:
            return self._loader.inputs.batch(self._split.examples, self._indices[start:stop])
        return self._examples(self._items, start, stop)[0]

    def _transformed(self, grain: slice) -> NDArray[Any]:
        transform, seed, step = self._loader.transform, self._loader.seed, self._step
        assert transform is not None and step is not None
        x = self._x(grain.start, grain.stop)
        if self._items is not None:
            x = x.copy()  # the transform may write in place, and these rows are kept
        with generators.kept((seed, "transform", step, grain.start)):
            return transformed(transform, x, Draws(seed, step, grain.start, len(x)))

    def _examples(self, items: ExampleSequence, start: int, stop: int) -> Pair:
        """Return x and y for some rows, and read from the sequence only those that have not been read yet."""
        if items.collate is not None and not self._read:
            self._read_rows(items, 0, len(self))  # it must see the whole batch
        stretches: list[Pair] = []
        while start < stop or not stretches:
            held = [(first, pair) for first, pair in self._read if first <= start < first + len(pair[0])]
            if not held:
                later = [first for first, _ in self._read if first > start]
                held = [self._read_rows(items, start, min([stop, *later]))]
            first, (x, y) = held[0]
            stretches.append((x[start - first : stop - first], y[start - first : stop - first]))
            start += len(stretches[-1][0])
        if len(stretches) == 1:
            return stretches[0]
        return np.concatenate([x for x, _ in stretches]), np.concatenate([y for _, y in stretches])

    def _read_rows(self, items: ExampleSequence, start: int, stop: int) -> tuple[int, Pair]:
        places = map(self._split.examples.place_of, self._indices[start:stop])
        step = None if self._step is None else (self._loader.seed, self._step)
        self._read.append((start, items.read(places, step, start)))
        return self._read[-1]
