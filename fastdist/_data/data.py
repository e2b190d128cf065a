"""Data, as users hold it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from numpy.typing import NDArray

from fastdist._comm import resolve_group
from fastdist._data.dataset import Dataset
from fastdist._data.loading import load_dataset
from fastdist._data.targets import Classes
from fastdist._util.arguments import choice

Names: TypeAlias = str | Sequence[str]


class Data:
    """Examples and targets for `fit`, split and with their encoding. `load_data` makes one.

    Examples
    --------
    >>> data = fd.load_data(None)
    >>> data
    <fastdist.Data of 1,438 training and 359 test examples of shape (8, 8, 1), for 10 classes>
    """

    _dataset: Dataset

    def __init__(self) -> None:
        raise TypeError("A Data comes from fd.load_data.")

    def __repr__(self) -> str:
        dataset = self._dataset
        counts = f"{len(dataset.train):,} training and {len(dataset.test or ()):,} test examples"
        return f"<fastdist.Data of {counts} of shape {self.example_shape}, for {dataset.targets.summary}>"

    @property
    def example_shape(self) -> tuple[int, ...]:
        """The shape of one example as the network takes it. Pictures have their channels last."""
        return self._dataset.inputs.shape

    @property
    def outputs(self) -> int:
        """The number of outputs that the network needs: one for each class, or for each target."""
        (outputs,) = self._dataset.targets.output_shape or ()
        return outputs

    @property
    def classes(self) -> NDArray[Any] | None:
        """The labels, in the order of the network's outputs; None for a regression."""
        targets = self._dataset.targets
        return targets.labels.copy() if isinstance(targets, Classes) else None

    @property
    def is_table(self) -> bool:
        """True if the examples are a table's rows, and False for pictures and arrays."""
        return self._dataset.is_table

    @property
    def notes(self) -> tuple[str, ...]:
        """The lines that say how the data was read, which `fit` prints. You may add your own."""
        return self._dataset.notes

    @notes.setter
    def notes(self, lines: Sequence[str]) -> None:
        if not isinstance(lines, list | tuple) or not all(isinstance(line, str) for line in lines):
            raise TypeError(f"notes is {lines!r}, but must be a tuple or a list of texts.")
        self._dataset = replace(self._dataset, notes=tuple(lines))


def data_of(dataset: Dataset) -> Data:
    data = object.__new__(Data)
    data._dataset = dataset
    return data


def dataset_of(data: Data) -> Dataset:
    return data._dataset


def internal_form(form: str) -> str | None:
    """Check the `form` of `load_data`, and return it as `load_dataset` takes it."""
    choice("form", form, ("any", "images", "signals"))
    return None if form == "any" else form


def load_data(
    source: Any,
    target: Names | None = None,
    *,
    test: Any = None,
    ignore: Names = (),
    categories: Names = (),
    numbers: Names = (),
    dates: Names = (),
    date_format: Names = (),
    first_year: int | None = None,
    missing: Names = (),
    groups: str | None = None,
    weights: str | None = None,
    features: str = "rich",
    task: str | None = None,
    encoding: str = "utf-8",
    header: bool | None = None,
    separator: str | None = None,
    quoting: str | None = None,
    decimal: str | None = None,
    totals: bool | None = None,
    sheet: str | None = None,
    image_size: int | None = None,
    form: str = "any",
    dtype: str = "float32",
    comm: Any = "auto",
) -> Data:
    """Read a table, pictures or arrays, and learn their encoding from the training examples. A collective.

    Data that can be read in two ways is a ValueError, which names the argument for each. `fit` prints how
    the data was read.

    Parameters
    ----------
    source : path, table or None
        A file or a folder, as for ``fastdist train --data``; a DataFrame, a dict of columns or a list of
        dicts; or None for the built-in digits.
    target : str or list of str
        Of a table: the column to predict, or several for a regression.
    test : path or table, optional
        The test split. The default is the source's own, or else a fixed fifth of it.
    ignore : str or list of str
        Columns not to learn from, or folders of pictures that are no class.
    categories, numbers : str or list of str
        Columns to read so, whatever they look like.
    dates : str or list of str
        Columns of dates or times, each of which gives its days since 1970, its weekday and its hour.
    date_format : str or list of str
        Formats of `datetime.strptime`, such as ``"%d/%m/%y"``. Each column takes the first that fits it.
    first_year : int, optional
        The first of the hundred years that a date's two digits may stand for.
    missing : str or list of str
        What stands for a missing value, such as ``"-999"``. Among text, it replaces ``NA`` and the like.
    groups : str, optional
        A column whose rows of one value stay on one side of every split. It is no input. The default is any
        key, such as ``customer_id``.
    weights : str, optional
        The column with each row's weight in the loss, or ``"balanced"`` to weigh all classes alike.
    features : {"rich", "plain"}
        Of a table. Rich spreads each number over bins, and groups rare categories. Plain has one input for
        each number.
    task : {"classification", "regression"}, optional
        The default follows the targets.
    encoding : str
        Of a CSV.
    header : bool, optional
        Without one, the columns are named ``"1"``, ``"2"`` and so on. The default is the first line, unless
        that looks like a row.
    separator : {"comma", "semicolon", "tab", "bar", "space"}, optional
        Of a CSV. The default is what its first lines show.
    quoting : {"double", "backslash", "single", "none"}, optional
        Of a CSV: ``"`` is doubled within a cell, or follows a backslash; ``'`` is the quote; or none is.
    decimal : {".", ","}, optional
        The decimal mark. The default is whichever the numbers show.
    totals : bool, optional
        Whether a table's last row holds totals, and is left out. The default is what it looks like.
    sheet : str, optional
        Of a workbook. The default is the first visible one that has rows.
    image_size : int, optional
        Pictures become squares of this side. The default is their usual size, up to 64.
    form : {"any", "images", "signals"}
        What the network takes. "images" gives arrays the shape (height, width, channels), even if they are
        stored flat, and "signals" the shape (length, channels). Both refuse a table.
    dtype : {"float32", "float64"}
        That of the network.
    comm
        The ranks that will train together. Those of a host share one copy of a file's data.

    Examples
    --------
    >>> plants = {"height": np.arange(200) % 40 / 10, "soil": ["wet", "dry", "dry", "dry"] * 50}
    >>> data = fd.load_data({**plants, "kind": np.where(plants["height"] > 2, "tall", "short")}, "kind")
    >>> network = nn.Dense(*data.example_shape, data.outputs, seed=0)
    >>> model = fd.fit(network, data, optimizer=nn.Adam(network.parameters(), 0.5))  # doctest: +ELLIPSIS
    Data: ...
    >>> model.predict([{"height": 3.5, "soil": "wet"}]).tolist()
    ['tall']
    """
    options = {name: value for name, value in locals().items() if name not in ("source", "form", "comm")}
    return data_of(load_dataset(source, resolve_group(comm), form=internal_form(form), **options))
