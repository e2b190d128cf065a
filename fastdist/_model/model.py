"""A trained model, as users hold it."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from fastdist import _migrations
from fastdist._comm import ALONE, resolve_group
from fastdist._comm.agreement import failing_together
from fastdist._data.dataset import Split, inputs_from_json
from fastdist._data.errors import DataError
from fastdist._data.examples import Examples
from fastdist._data.reading import is_path, reading_for_model
from fastdist._data.targets import Classes, targets_from_json
from fastdist._data.using import read_examples, read_split
from fastdist._model import inference, prediction_files, reports
from fastdist._model.adapters import is_network, model_adapter_of
from fastdist._model.model_file import Trained, assemble, read_model
from fastdist._util.arguments import flag
from fastdist._util.wording import escaped, warn
from fastdist.nn._layer import Layer, predict_by_default

_MOST_CONFUSED_CLASSES = 2048  # whose matrix takes 32 MiB


class Model:
    """A trained network, with the encoding of its inputs and its targets. `fit` and `load_model` make one.

    It takes examples in the units and the form of its training data, and computes on the CPU. No method
    communicates unless it is given a `comm`. A model of a table takes a file's path, a DataFrame, a dict of
    columns or a list of dicts. A model of pictures also takes a path, a folder, or a list of paths or of
    Pillow's images.

    Examples that are clearly unlike training's, as in other units, are a ValueError unless ``as_is=True``.
    The `file_options` say how a table's file is written, as for `load_data`: `encoding`, `header`,
    `separator`, `quoting`, `decimal` and `sheet`.

    Examples
    --------
    >>> x = np.linspace(-1, 1, 100).reshape(100, 1)
    >>> model = fd.fit(nn.Dense(1, 2), (x, np.where(x[:, 0] > 0, "right", "left")))  # doctest: +ELLIPSIS
    Model: ...
    >>> model.classes.tolist(), model.predict_proba(x).shape
    (['left', 'right'], (100, 2))
    """

    _trained: Trained

    def __init__(self) -> None:
        raise TypeError("A Model comes from fd.fit or fd.load_model.")

    def __repr__(self) -> str:
        inputs, targets = self._trained.inputs, self._trained.targets
        return f"<fastdist.Model from examples of shape {inputs.shape} to {targets.summary}>"

    def __getstate__(self) -> tuple[Any, ...]:
        return self.network, self._trained.fields(), self._trained.loss, self._trained.weights

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        network, fields, loss = state[:3]
        self._trained = Trained.of(network, _migrations.model_fields(fields, {}))
        self._trained.loss = loss
        self._trained.weights = state[3] if len(state) > 3 else None  # older pickles have three items
        if isinstance(network, Layer):
            predict_by_default(network)

    @property
    def network(self) -> Any:
        """The network with the averaged weights. That of `fastdist train` takes scaled inputs."""
        return self._trained.network

    @property
    def classes(self) -> NDArray[Any] | None:
        """The labels, in the order of the network's outputs; None unless the model classifies."""
        targets = self._trained.targets
        return targets.labels.copy() if isinstance(targets, Classes) else None

    @property
    def history(self) -> list[dict[str, Any]]:
        """The metrics of each epoch: the lines of ``metrics.jsonl``."""
        return self._trained.history

    def predict(self, x: Any, *, as_is: bool = False, **file_options: Any) -> NDArray[Any]:
        """Return each example's label or, if the model does not classify, its predicted values."""
        found = inference.predictions(self._trained, self._examples(x, as_is, file_options), ALONE)
        targets = self._trained.targets
        return targets.decode(found) if isinstance(targets, Classes) else found

    def predict_proba(self, x: Any, *, as_is: bool = False, **file_options: Any) -> NDArray[Any]:
        """Return each example's probabilities, with a column for each of `classes`."""
        return inference.predictions(
            self._trained, self._examples(x, as_is, file_options), ALONE, probabilities=True
        )

    def evaluate(self, x: Any, y: Any, *, as_is: bool = False, **file_options: Any) -> dict[str, Any]:
        """Return the ``loss`` on these examples, and further scores.

        A classifier has ``accuracy``; ``baseline_accuracy``, that of always guessing the commonest of `y`;
        ``auc``, if it has two classes and both occur; the labels that occur but are ``never_predicted``; each
        class's ``precision`` and ``recall``; and up to 2,048 classes the ``confusion_matrix``, whose rows
        are the true classes. A model of the squared error has ``rmse``, ``mae`` and ``r2``; with a row of
        targets also ``rmse_by_target``, ``mae_by_target`` and ``r2_by_target``.
        """
        trained, examples = self._trained, self._examples(x, as_is, file_options)
        y = model_adapter_of(trained.network).encode_targets(y, examples, trained.inputs, trained.targets)
        split = Split(examples, y)
        return inference.evaluation(trained, split, ALONE, _MOST_CONFUSED_CLASSES)

    def write_predictions(
        self,
        x: Any,
        out: str | os.PathLike[str],
        *,
        probabilities: bool = False,
        keep: str | Sequence[str] = (),
        as_is: bool = False,
        comm: Any = None,
        **file_options: Any,
    ) -> str:
        """Write each example's label or values to a file, and return a line that says what was written.

        Parameters
        ----------
        x
            What `predict` takes.
        out : path
            A .csv, .tsv, .parquet or .npy file. Text that a spreadsheet would run gets a leading apostrophe.
        probabilities : bool
            Write each class's probability.
        keep : str or list of str
            Columns of the table `x` to copy to the file, as text.
        comm
            Ranks that share the work, of which the first writes the file. The call is then a collective.
        """
        group = resolve_group(comm)
        with failing_together(group, DataError):
            reading = reading_for_model(as_is, file_options)
        probabilities = flag("probabilities", probabilities)
        columns = [keep] if isinstance(keep, str) else [str(name) for name in keep]
        return prediction_files.predict_to_file(
            self._trained, x, Path(out), reading, group, probabilities=probabilities, keep=columns
        )

    def report(
        self,
        path: str | os.PathLike[str],
        *,
        ignore: str | Sequence[str] = (),
        totals: bool | None = None,
        as_is: bool = False,
        comm: Any = None,
        **file_options: Any,
    ) -> str:
        """Score the model on a labelled file or folder, and return the scores as text to print.

        The test split is used if the data has one. A table follows the line of scores, with each class's
        precision and recall, or the errors of each of several targets. `ignore` and `totals` are as for
        `load_data`. With a `comm`, its ranks share the work, and the call is a collective.
        """
        if not is_path(path):
            raise TypeError(f"path is a {type(path).__name__}, but must be a path. Give arrays to evaluate.")
        trained, group = self._trained, resolve_group(comm)
        with failing_together(group, DataError):
            reading = reading_for_model(as_is, file_options)
            reading = dataclasses.replace(reading, ignore=ignore, totals=totals)
        split, notes = read_split(Path(path), trained.inputs, trained.targets, reading, group)
        found = inference.evaluation(trained, split, group, reports.MOST_CLASSES_SHOWN)
        return reports.report_of(found, split.examples, trained.targets, notes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to one safetensors file, for `load_model` and the command line."""
        self._trained.save(Path(path))

    def export_onnx(self, path: str | os.PathLike[str]) -> list[str]:
        """Write an ONNX graph that takes what `predict` takes, in float32. It needs the ``onnx`` package.

        Its outputs are ``label`` and ``probabilities``, or ``prediction``. Every layer must be built in,
        or else the network a PyTorch module, which needs ``onnxscript`` too. An input that float32 cannot
        resolve is float64, with a warning. The graph's ``doc_string`` says how to feed it, in the lines that
        are returned.
        """
        from fastdist._model.export import export

        remarks = export(self._trained, Path(path))
        if "float64" in remarks:
            warn(remarks["float64"], stacklevel=2)
        return [escaped(remark) for remark in remarks.values()]

    def _examples(self, x: Any, as_is: bool, file_options: dict[str, Any]) -> Examples:
        return read_examples(x, self._trained.inputs, reading_for_model(as_is, file_options), ALONE).examples


def model_of(trained: Trained) -> Model:
    model = object.__new__(Model)
    model._trained = trained
    return model


def load_model(path: str | os.PathLike[str], network: Any = None) -> Model:
    """Read a model that `fit`, `Model.save` or ``fastdist train`` wrote. It never communicates.

    Parameters
    ----------
    path : str or path-like
    network : nn.Layer, torch.nn.Module or function, optional
        Receives the weights. It is needed for a module, or layers of your own, since the file holds no code.
        A function builds the network, and is called as ``network(example_shape, outputs)``.

    Raises
    ------
    CheckpointError
        The file is missing, damaged or too new, or needs another `network`.

    Examples
    --------
    >>> x = np.linspace(-1, 1, 100).reshape(100, 1)
    >>> _ = fd.fit(nn.Dense(1, 2), (x, x[:, 0] > 0), out="run")  # doctest: +ELLIPSIS
    Model: ...
    >>> fd.load_model("run/model.safetensors")
    <fastdist.Model from examples of shape (1,) to 2 classes>
    """
    is_builder = callable(network) and not is_network(network)
    if network is not None and not is_builder:
        model_adapter_of(network)  # a wrong type is refused before the file is read
    weights, fields = read_model(Path(path))
    if is_builder:
        output_shape = targets_from_json(fields["targets"]).output_shape or (1,)
        network = network(inputs_from_json(fields["inputs"]).shape, output_shape[-1])
        model_adapter_of(network)
    return model_of(assemble(Path(path), weights, fields, network))
