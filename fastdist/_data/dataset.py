"""A data set, checked and ready to give batches."""

import math
import zlib
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fastdist._comm import Group
from fastdist._comm.agreement import failing_together, gather_json
from fastdist._data import splits, weights
from fastdist._data.columns.encoding import TableInputs
from fastdist._data.decisions import Decisions, Origin
from fastdist._data.errors import DataError
from fastdist._data.examples import Examples, Survey
from fastdist._data.inputs import ArrayInputs
from fastdist._data.lazy import LazyRows
from fastdist._data.records import TensorInputs
from fastdist._data.targets import Classes, Targets, Values, as_labels, as_values, classes_of
from fastdist._util.from_json import require
from fastdist._util.wording import setting

Inputs: TypeAlias = ArrayInputs | TableInputs

COMPARED_VALUES = 1 << 22  # between the ranks' copies of a file, or of a mapped array


@dataclass(frozen=True)
class Split:
    """The examples of one split, with their targets and any weights."""

    examples: Examples
    targets: NDArray[Any]  # as the loss takes them
    weights: NDArray[np.float64] | None = None

    def __len__(self) -> int:
        return len(self.targets)

    def only(self, rows: NDArray[np.int64]) -> "Split":
        return Split(
            self.examples.only(rows), self.targets[rows], None if self.weights is None else self.weights[rows]
        )


@dataclass(frozen=True)
class Dataset:
    """The splits of a data set, with the encodings of its inputs and targets."""

    train: Split
    test: Split | None
    inputs: Inputs
    targets: Targets
    checksums: str  # of the targets and the examples
    source: str | None = None  # None for arrays that were given to `fit`
    notes: tuple[str, ...] = ()
    held_out: Split | None = None  # of the training examples, to choose the epoch
    trained_on: list[int] | None = None  # the `identity` of the examples from which the training ones came
    origin: Origin | None = None  # None unless the data came from `load_data`, as is `decisions`
    decisions: Decisions | None = None
    row_groups: splits.RowGroups | None = None  # of a table's training rows
    held_out_rows: splits.Rows | None = None  # the places of `held_out` among the training examples

    @property
    def fingerprint(self) -> str:
        """The checksums by which a resumed run recognises its data."""
        return f"{_outline(self.train, self.targets):08x}{self.checksums}"

    @property
    def is_table(self) -> bool:
        return isinstance(self.inputs, TableInputs)

    def state_dict(self) -> dict[str, Any]:
        """Return what a run stores of its data, so that resuming guesses nothing again."""
        return {
            "fingerprint": self.fingerprint,
            "features": self.decisions and self.decisions.options["features"],
            "inputs": self.inputs.as_json(),
            "targets": self.targets.as_json() if self.decisions else None,
            "decisions": self.decisions and dict(vars(self.decisions)),
            "held_out_rows": self.held_out_rows,
        }

    def log(self) -> list[str]:
        """Return the lines that say what was read, and how."""
        notes = list(self.notes)
        if self.held_out is not None:
            notes.append(
                f"A further {len(self.held_out):,} examples are set aside from training, to choose the epoch"
            )
        if self.source is None or self.test is None:
            return notes
        task = "classification into" if isinstance(self.targets, Classes) else "regression on"
        lines = [
            f"Data: {self.source}, {len(self.train):,} training and {len(self.test):,} test examples of "
            f"shape {self.inputs.shape}, for {task} {self.targets.summary} ({setting('task')} chooses)"
        ]
        if self.test.examples.stored is self.train.examples.stored:
            lines.append(
                f"The data has no test split, so a fixed random 20% of it is held out as one (or pass "
                f"{setting('test')})"
            )
        if isinstance(self.inputs, ArrayInputs) and self.inputs.scaling.means:
            parts = "columns" if len(self.inputs.shape) == 1 else "channels"
            lines.append(f"Its {parts} differ in their units, so each is standardised")
        return lines + notes

    def weighted(self, given: Any) -> "Dataset":
        """Give the training examples the weights that `fit` or `load_data` was asked for."""
        if given is None:
            return self
        if self.train.weights is not None:
            raise DataError("weights was given to load_data already. Give it once.")
        if isinstance(given, str) and given == weights.BALANCED:
            found = weights.balanced(self.targets, self.train.targets)
        elif self.source is None:
            found = weights.given(given, len(self.train))
        else:
            raise DataError(
                f"{setting('weights')} must be {weights.BALANCED!r} for {self.source}, or else name a "
                "column of a table as it is loaded."
            )
        return replace(self, train=replace(self.train, weights=found))

    def with_held_out(self) -> "Dataset":
        """Set aside a tenth of the training examples."""
        if len(self.train) < 3:
            raise DataError(
                f"{setting('epochs', 'auto')} needs at least three training examples. Give a number."
            )
        rows = self.held_out_rows
        if rows is None:
            classes = self.train.targets if isinstance(self.targets, Classes) else None
            row_groups = self.row_groups if self.is_table else splits.copies_of_examples(self.train.examples)
            rows = splits.held_out_rows(len(self.train), classes, parts=10, row_groups=row_groups)[1]
        other_rows = np.delete(np.arange(len(self.train)), rows)
        train = self.train.only(other_rows)
        held = self.train.only(rows)
        if len(train) < 2:
            raise DataError(
                f"{setting('epochs', 'auto')} sets aside whole groups, and too few are left. Give a number."
            )
        if not all(split.weights is None or split.weights.any() for split in (train, held)):
            raise DataError(
                f"{setting('epochs', 'auto')} sets aside a tenth of the examples, but it or the rest has "
                "only weights of 0. Remove such examples, or give a number of epochs."
            )
        return replace(self, train=train, held_out=held, held_out_rows=rows)

    def presented_as(self, form: str | None) -> "Dataset":
        """Return the data with its examples shaped as "images" or as "signals"."""
        if form is None:
            return self
        assert self.test is not None and isinstance(self.inputs, ArrayInputs)
        first = self.train.examples.as_images() if form == "images" else self.train.examples.as_signals()
        train = replace(self.train, examples=replace(self.train.examples, shape=first.shape))
        test = replace(self.test, examples=replace(self.test.examples, shape=first.shape))
        return replace(self, train=train, test=test, inputs=replace(self.inputs, shape=first.shape))


class StoredReading(NamedTuple):
    """The encodings and decisions that a run has stored, by which its data is read again."""

    inputs: Inputs | None  # arrays can do without
    targets: Targets
    decisions: Decisions


def inputs_from_json(fields: dict[str, Any]) -> Inputs:
    kinds: dict[str, type[Inputs]] = {"table": TableInputs, "array": ArrayInputs, "tensors": TensorInputs}
    require(fields.get("kind") in tuple(kinds), "inputs is neither of a table nor of arrays")
    return kinds[fields["kind"]].from_json(fields)


def dataset_as_given(data: Any, validation: Any, classify: bool, group: Group) -> Dataset:
    """Make a data set of the `(x, y)` pairs that were given to `fit`. A collective."""
    with failing_together(group, DataError):
        x, y = _pair("data", data)
        examples = enough(Examples.as_given(x, "x"))
        if classify:
            targets: Targets = Classes(classes_of(as_labels(y, "y", examples), "y"))
        else:
            targets = Values(as_values(y, "y", examples).shape[1:], [])
        train = Split(examples, targets.encode(y, "y", examples))
        test = None
        if validation is not None:
            x, y = _pair("validation", validation)
            others = Examples.as_given(x, "validation's x").exactly(examples.shape, "x has")
            if len(others) == 0:
                raise DataError("validation has no examples. Pass None instead.")
            test = Split(others, targets.encode(y, "validation's y", others))
    # Data that is in memory on every rank is compared in full. Of other data, only a sample is.
    is_mapped = isinstance(examples.stored, LazyRows) or isinstance(examples.stored.base, np.memmap)
    is_mapped_anywhere = group.all_reduce(np.array([is_mapped]), "max")[0]
    compared = COMPARED_VALUES if is_mapped_anywhere else 2**62
    given = [train] if test is None else [train, test]
    checksums, survey = surveyed("x and y", given, targets, group, compared)
    return Dataset(train, test, ArrayInputs.learned(examples, survey, None), targets, checksums)


def _pair(name: str, value: Any) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        other = ", or come from fd.load_data" if name == "data" else ""
        raise DataError(f"{name} is a {type(value).__name__}, but must be a pair of arrays, (x, y){other}.")
    return value[0], value[1]


def enough(examples: Examples) -> Examples:
    """Return the examples, or raise a DataError if there are too few to train on."""
    if len(examples) < 2:
        raise DataError(
            f"{examples.name} has shape {examples.stored.shape}; training needs at least two examples."
        )
    return examples


def _outline(train: Split, targets: Targets) -> int:
    """Return a checksum of the examples' shape and the classes' labels."""
    labels = targets.labels.tolist() if isinstance(targets, Classes) else None
    return zlib.crc32(repr((train.examples.shape, labels)).encode())


def surveyed(
    name: str, splits: list[Split], targets: Targets, group: Group, compared: int
) -> tuple[str, Survey]:
    """Return the data's checksums, and the survey of its first split. A collective.

    The ranks first check that their copies agree in a sample of `compared` values. Then they share
    one pass over all the data.
    """
    train = splits[0].examples
    checksums = [zlib.crc32(np.ascontiguousarray(split.targets).data) for split in splits]
    samples = [split.examples.digest(compared) for split in splits if group.size > 1]
    outlines = gather_json(group, [_outline(splits[0], targets), checksums, samples])
    for rank, other in enumerate(outlines):
        if other != outlines[0]:
            raise DataError(f"{name}: there is different data on ranks 0 and {rank}. Give all the same copy.")
    surveys = [split.examples.survey(group) for split in splits]
    low, high = surveys[0].low, surveys[0].high
    if not math.isfinite(high - low):
        raise DataError(f"{train.name} runs from {low} to {high}, a range beyond float64. Scale it down.")
    checksums += (survey.checksum for survey in surveys)
    return "".join(f"{part:08x}" for part in checksums), surveys[0]
