"""A trained model, as users hold it."""

import os
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from fastdist import _migrations
from fastdist._comm import ALONE
from fastdist._data.dataset import Split
from fastdist._data.examples import Examples
from fastdist._data.reading import reading_for_model
from fastdist._data.targets import Classes
from fastdist._data.using import read_examples
from fastdist._model import inference
from fastdist._model.adapters import model_adapter_of
from fastdist._model.model_file import Trained, assemble, read_model
from fastdist._util.wording import warn
from fastdist.nn._layer import Layer, predict_by_default

_MOST_CONFUSED_CLASSES = 2048  # whose matrix takes 32 MiB


class Model:
    """A trained network, with the encoding of its inputs and its targets. `fit` and `load_model` make one.

    It takes examples in the units and the form of its training data, and computes on the CPU. None of its
    methods communicates. A model of a table takes a file's path, a DataFrame, a dict of columns or a list of
    dicts. A model of pictures also takes a path, a folder, or a list of paths or of Pillow's images.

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
        self._trained = Trained.of(state[0], _migrations.model_fields(state[1], {}))
        self._trained.loss = state[2]
        if isinstance(state[0], Layer):
            predict_by_default(state[0])
        self._trained.weights = state[3] if len(state) > 3 else None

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

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to one safetensors file, for `load_model` and the command line."""
        self._trained.save(Path(path))

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write an ONNX graph that takes what `predict` takes, in float32. It needs the ``onnx`` package.

        Its outputs are ``label`` and ``probabilities``, or ``prediction``. Every layer must be built in,
        or else the network a PyTorch module, which needs ``onnxscript`` too. An input that float32 cannot
        resolve is float64, with a warning. The graph's ``doc_string`` says how to feed it.
        """
        from fastdist._model.export import export

        if wide := export(self._trained, Path(path)).get("float64"):
            warn(wide, stacklevel=2)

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
    network : nn.Layer or torch.nn.Module, optional
        Receives the weights. It is needed for a module, or layers of your own, since the file holds no code.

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
    if network is not None:
        model_adapter_of(network)
    return model_of(assemble(Path(path), *read_model(Path(path)), network, "network="))
