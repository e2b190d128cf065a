"""A trained network with all that is needed to use it, and its file."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fastdist import _migrations, nn
from fastdist._checkpoint import CheckpointError, container
from fastdist._checkpoint.tree import to_numpy
from fastdist._data.dataset import Inputs, inputs_from_json
from fastdist._data.targets import Targets, targets_from_json
from fastdist._model import losses
from fastdist._model.adapters import model_adapter_of
from fastdist._model.protocols import Weights
from fastdist._strategy.cluster import entered
from fastdist._util.from_json import require, typed
from fastdist._util.wording import setting
from fastdist.nn import _plan
from fastdist.nn._description import OwnLayerError, build, describe
from fastdist.nn._layer import layers_in

_FIELDS = {"network": dict, "inputs": dict, "targets": dict, "loss": str | None, "history": list}


class _Placeholder:
    """Stands for any value in a message, as in ``network=...``."""

    def __repr__(self) -> str:
        return "..."


_PLACEHOLDER = _Placeholder()


@dataclass
class Trained:
    """A network with its encodings, its loss and its history: all that a `Model` holds."""

    network: Any  # a layer, or a PyTorch module
    inputs: Inputs
    targets: Targets
    loss: losses.Loss | None  # None for a user's own, once it has been through a file
    history: list[dict[str, Any]]
    trained_on: list[int] | None = None  # the identity of the data that `load_data` read
    weights: Weights | None = None  # for the file, if a module's eval() has changed the network's own

    def save(self, path: Path) -> None:
        try:
            if not isinstance(self.network, nn.Layer):
                raise OwnLayerError(f"the PyTorch module {type(self.network).__name__}")
            network = describe(self.network)
        except OwnLayerError as error:
            network = {"own_layer": str(error)}
        state = self.weights or model_adapter_of(self.network).weights_of(self.network)
        weights = {name: to_numpy(value) for name, value in state.items()}
        # Without the speeds, two files of the same run have the same bytes.
        history = [{k: v for k, v in line.items() if k != "samples_per_second"} for line in self.history]
        container.write(
            path, container.MODEL, weights, {"network": network, **self.fields(), "history": history}
        )

    def fields(self) -> dict[str, Any]:
        encodings = {"inputs": self.inputs.as_json(), "targets": self.targets.as_json()}
        return encodings | {
            "loss": losses.name_of(self.loss),
            "history": self.history,
            "trained_on": self.trained_on,
        }

    @classmethod
    def of(cls, network: nn.Layer, fields: dict[str, Any]) -> "Trained":
        return cls(
            network,
            inputs=inputs_from_json(fields["inputs"]),
            targets=targets_from_json(fields["targets"]),
            loss=losses.BUILT_IN.get(fields["loss"]),
            history=fields["history"],
            trained_on=fields["trained_on"],
        )


def read_model(path: Path) -> tuple[container.Arrays, dict[str, Any]]:
    """Return the weights, and the fields of the current format, with their encodings checked."""
    contents = container.read(path, container.MODEL)
    with _refusing(path):
        weights, fields = container.parse(contents, path)
        fields = _migrations.model_fields(fields, weights)
        for name, kind in _FIELDS.items():
            typed(kind, fields[name], name)
        Trained.of(nn.Sequential(), fields)
    return weights, fields


def assemble(path: Path, weights: container.Arrays, fields: dict[str, Any], network: Any) -> Trained:
    """Put what `read_model` returned into the given network, or else into the one that the file describes."""
    if network is None and "own_layer" in fields["network"]:
        raise CheckpointError(
            f"{path} has a layer of your own, {fields['network']['own_layer']}, and a model file holds no "
            f"code. Build the same network, and pass it as {setting('network', _PLACEHOLDER)}."
        )
    with entered(None):
        with _refusing(path):
            trained = Trained.of(build(fields["network"], weights) if network is None else network, fields)
            if network is None:
                _check_shapes(trained)
        try:
            trained.weights = model_adapter_of(trained.network).load_for_model(trained.network, weights)
        except (TypeError, ValueError) as error:
            raise CheckpointError(f"{path} does not fit the network: {error}") from error
    return trained


def _check_shapes(trained: Trained) -> None:
    """Check that the network fits both encodings, with an empty batch, which takes no memory."""
    found = trained.network(np.empty((0, *trained.inputs.shape), np.float32), training=False).shape[1:]
    _plan.forget(layers_in(trained.network))
    wanted = trained.targets.output_shape
    require(
        wanted in (None, found), f"its network's outputs have the shape {found}, and its targets {wanted}"
    )


@contextlib.contextmanager
def _refusing(path: Path) -> Iterator[None]:
    """Blame the file for what goes wrong with its fields. Its checksum shows only that it arrived whole."""
    try:
        yield
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        problem = f"it has no {error}" if isinstance(error, KeyError) else str(error)[:500].rstrip(".")
        raise CheckpointError(f"{path} is not a valid model: {problem}.") from error
