"""What a caller asks of a source of arrays or pictures, and what it gets back."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from fastdist._data.readers import pictures
from fastdist._data.sharing import Arrays, PendingArray

Planned: TypeAlias = dict[str, NDArray[Any] | PendingArray]


class ReadRequest(NamedTuple):
    """What to read from a source.

    Training reads both splits. Scoring and predicting read the test split, or else the training split.
    """

    use: str = "train"  # or "score", or "predict"
    picture: int | pictures.Format | None = None  # the side of a square, or all that a model needs
    ignored: Sequence[str] = ()  # folders of pictures
    layout: dict[str, Any] | None = None  # all or some of what was found before

    def splits_among(self, present: list[str]) -> list[str]:
        """Return the splits to read from a source that has the `present` ones."""
        if self.layout and "splits" in self.layout:
            return self.layout["splits"]
        if "test" not in present:
            return ["train"]
        return ["train", "test"] if self.use == "train" else ["test"]


class ReadResult(NamedTuple):
    """The arrays that a source has given, and how they were found."""

    arrays: Arrays  # as they were stored
    notes: list[str]
    layout: dict[str, Any]  # the splits that were read and, of pictures, their folders and suffixes
    files: list[str] | None = None  # if the examples are pictures, those of the last split
    format: pictures.Format | None = None
