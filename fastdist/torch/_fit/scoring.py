"""Scoring a module on many examples, in the memory of one batch. The ranks share the batches."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastdist._comm import Group
from fastdist._comm.agreement import failing_together, gather_json
from fastdist._data.dataset import Split
from fastdist._data.errors import DataError
from fastdist._data.targets import Classes, Targets
from fastdist._model.errors import SettingError
from fastdist._model.scores import Evaluation, ScoreSheet
from fastdist._ops.partitioning import rows_of
from fastdist.torch._fit.batches import LoadedBatch, Loader
from fastdist.torch._fit.objective import is_scalar, sum_and_count
from fastdist.torch._fit.tensors import Arguments
from fastdist.torch._passes import generators
from fastdist.torch._structures import main_output, mapped, tensors_in
from fastdist.torch._tensors import widened

_PIECE_VALUES = 1 << 22  # of outputs, where the loss can take a part of a batch


class ScoredRows(NamedTuple):
    """Some rows of a batch, with the module's outputs for them and their targets."""

    batch: LoadedBatch
    rows: slice
    outputs: Any
    y: Any

    @property
    def size(self) -> int:
        return self.rows.stop - self.rows.start


class Scorer:
    """Runs `forward`, which is a module in eval(), on a loader's batches. Nothing depends on the ranks."""

    def __init__(
        self, forward: Callable[..., Any], loader: Loader, targets: Targets, batch_size: int
    ) -> None:
        self._forward = forward
        self._loader = loader
        self._targets = targets
        self._batch_size = batch_size

    @torch.no_grad()
    def first_outputs(self, split: Split) -> NDArray[Any]:
        """Return the main outputs for the first two examples."""
        with generators.kept(("inference",)):
            return _on_host(main_output(self._first_piece(split).outputs))

    @torch.no_grad()
    def evaluate(self, split: Split, group: Group, *, keep_outputs: bool = False) -> Evaluation:
        """Score the examples by the loader's loss. A collective."""
        sheet = ScoreSheet(self._targets, squared=self._loader.objective.is_squared_error)
        kept: list[tuple[int, Any]] = []
        with failing_together(group, DataError, SettingError), generators.kept(("inference",)):
            first = self._first_piece(split)
            for piece in self._pieces(split, group, first):
                self._enter(sheet, piece, split)
                if keep_outputs:
                    tensors = tensors_in((piece.outputs, piece.y))
                    kept.append((piece.size, [_on_host(tensor).copy() for tensor in tensors]))
        found = sheet.evaluation(group)
        if not keep_outputs:
            return found
        outputs, y = self._joined(first, kept, group)
        if not isinstance(self._targets, Classes) and self._targets.means:
            outputs, y = (torch.tensor(self._targets.decode(main_output(t).numpy())) for t in (outputs, y))
        return found._replace(outputs=outputs, y=y)

    def _first_piece(self, split: Split) -> ScoredRows:
        batch = self._loader.batch(split, np.arange(min(2, len(split))))
        return self._piece(batch, slice(0, len(batch)))

    def _piece(self, batch: LoadedBatch, rows: slice) -> ScoredRows:
        args, kwargs = batch.inputs(rows)
        outputs = self._forward(*args, **kwargs)
        main_output(outputs, rows.stop - rows.start)
        return ScoredRows(batch, rows, outputs, batch.targets(rows))

    def _pieces(self, split: Split, group: Group, first: ScoredRows) -> Iterator[ScoredRows]:
        """Run this rank's batches: whole if the loss needs that, and otherwise in pieces of small outputs."""
        needs_whole_batch = is_scalar(first.batch.loss(first.outputs, first.y, first.rows))
        outputs_per_input = main_output(first.outputs).numel() / _size_of(first.batch.inputs(first.rows))
        starts = range(0, len(split), self._batch_size)
        for start in starts[rows_of(group.rank, group.size, len(starts))]:
            generators.seed(("inference", start))
            batch = self._loader.batch(split, np.arange(start, min(start + self._batch_size, len(split))))
            size = len(batch)
            if not needs_whole_batch:
                batch.target_array()  # a sequence's examples are then read together
                per_example = outputs_per_input * _size_of(batch.inputs(slice(0, 1)))
                size = max(1, int(_PIECE_VALUES / per_example))
            for row in range(0, len(batch), size):
                yield self._piece(batch, slice(row, min(row + size, len(batch))))

    def _enter(self, sheet: ScoreSheet, piece: ScoredRows, split: Split) -> None:
        """Add a piece's outputs and loss to the score sheet."""
        main = _on_host(main_output(piece.outputs))
        y = piece.batch.target_array(piece.rows)
        if isinstance(self._targets, Classes):
            y = self._labels(y, split)
        good = ~sheet.overflows(main)
        weights = piece.batch.weights(piece.rows)
        loss = self._loss(piece, good, weights) if good.any() else (0, 0)
        sheet.add(main, y, good, weights, loss)

    def _labels(self, y: NDArray[Any], split: Split) -> NDArray[np.int64]:
        """Return the classes' numbers, with -1 for the label that the loss ignores."""
        assert isinstance(self._targets, Classes)
        classes = len(self._targets.labels)
        is_ignored = y == self._loader.objective.ignored_label
        unknown = y[((y < 0) | (y >= classes)) & ~is_ignored]
        if unknown.size:
            raise DataError(
                f"{split.examples.name} has the label {unknown[0]}, but with {classes} outputs the labels "
                f"must be from 0 to {classes - 1}. Change them, or the network's last layer."
            )
        return np.where(is_ignored, -1, y.astype(np.int64))

    def _loss(
        self, piece: ScoredRows, good: NDArray[np.bool_], weights: NDArray[np.float64] | None
    ) -> tuple[float, float]:
        """Return the sum of the losses of the `good` examples, and the count or weight to divide it by."""
        both = piece.outputs, piece.y
        if not good.all():
            chosen = torch.from_numpy(good)
            both = mapped(lambda t: t[chosen.to(t.device)] if t.shape[:1] == chosen.shape else t, both)
        weights = None if weights is None else weights[good]
        losses = self._loader.objective(*both, weights)
        total, count = sum_and_count(losses, int(good.sum()))
        if is_scalar(losses) and math.isnan(total):  # the mean of nothing, as when every position is ignored
            return 0, 0
        return total, count if weights is None else float(weights.sum())

    def _joined(self, first: ScoredRows, kept: list[tuple[int, Any]], group: Group) -> tuple[Any, Any]:
        """Return the outputs and y of all the examples, in their structures. A collective.

        Shorter batches are padded: y's whole numbers with the ignored label, and all else with zeros. A
        tensor without a row for each example becomes None.
        """
        templates = tensors_in((first.outputs, first.y))
        joined: list[Tensor | None] = []
        for place, template in enumerate(templates):
            parts = [arrays[place] for _, arrays in kept if len(arrays) == len(templates)]
            has_rows = len(parts) == len(kept) and template.shape[:1] == (first.size,)
            has_rows = has_rows and all(
                part.shape[:1] == (size,) and part.ndim == template.ndim
                for (size, _), part in zip(kept, parts, strict=True)
            )
            reports = gather_json(group, [has_rows, [part.shape[1:] for part in parts]])
            if not all(report[0] for report in reports):
                joined.append(None)
                continue
            all_shapes = [shape for _, shapes in reports for shape in shapes]
            shape = tuple(max(sizes) for sizes in zip(*all_shapes, strict=True))
            dtype = _on_host(template[:0]).dtype
            is_label = place >= len(tensors_in(first.outputs)) and dtype.kind == "i"
            own = _padded(parts, shape, dtype, self._loader.objective.ignored_label if is_label else 0)
            joined.append(torch.from_numpy(group.all_gather(own)))
        results = iter(joined)
        return mapped(lambda _: next(results), (first.outputs, first.y))


def _padded(parts: list[NDArray[Any]], shape: tuple[int, ...], dtype: Any, filling: int) -> NDArray[Any]:
    """Join the parts along axis 0, with each row padded to `shape`."""
    joined = np.full((sum(map(len, parts)), *shape), filling, dtype)
    start = 0
    for part in parts:
        joined[slice(start, start + len(part)), *map(slice, part.shape[1:])] = part
        start += len(part)
    return joined


def _on_host(tensor: Tensor) -> NDArray[Any]:
    return widened(tensor).numpy(force=True)


def _size_of(arguments: Arguments) -> int:
    return max(1, sum(tensor.numel() for tensor in tensors_in(arguments)))
