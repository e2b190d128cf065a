"""What reading the data has decided. A run stores it, so that resuming guesses nothing again."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Origin(NamedTuple):
    """The call that has loaded a data set, by which a resumed run can load it again."""

    source: Any
    options: dict[str, Any]
    form: str | None


@dataclass(frozen=True)
class Decisions:
    """What reading decided about the layouts and the splits. The encodings are stored separately.

    Rows are places in the source, counted from 0.
    """

    options: dict[str, Any]  # the arguments of `load_data`
    layouts: dict[str, Any] = field(default_factory=dict)  # how the "source" and the "test" data are laid out
    unused_rows: NDArray[np.int64] | None = None  # that have a target, but are in no split
    test_rows: NDArray[np.int64] | None = None  # None if the test split is not held out from the source

    def split(self, rows: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64] | None]:
        """Return the places among these rows of those to train on, and of those to test on."""
        is_used = np.isin(rows, () if self.unused_rows is None else self.unused_rows, invert=True)
        if self.test_rows is None:
            return np.flatnonzero(is_used), None
        is_tested = np.isin(rows, self.test_rows)
        return np.flatnonzero(is_used & ~is_tested), np.flatnonzero(is_used & is_tested)
