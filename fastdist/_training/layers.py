"""The `Framework` of `nn`'s layers."""

import copy
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist import _random, nn
from fastdist._backend import CPU, move
from fastdist._backend.arrays import is_float
from fastdist._comm import resolve_group
from fastdist._comm.agreement import failing_together
from fastdist._comm.tree import count_grains
from fastdist._data.dataset import Dataset, Inputs, dataset_as_given
from fastdist._distribute.cluster import entered
from fastdist._distribute.storage import storage_of
from fastdist._training.checks import check_outputs
from fastdist._training.errors import SettingError
from fastdist._training.learner import LayerLearner, transformed
from fastdist._training.losses import is_cross_entropy, name_of
from fastdist._training.memory import check_memory
from fastdist._training.protocols import Call, Facts
from fastdist._training.rehearsal import find_irreproducible
from fastdist._training.scores import Infer
from fastdist._wording import setting, warn
from fastdist.nn import _plan
from fastdist.nn._layer import layers_in, named_variables, variables_of
from fastdist.nn._optimizer import Optimizer, settings_of

OPTIMIZERS = {"adam": nn.Adam, "adamw": nn.AdamW, "adagrad": nn.Adagrad, "sgd": nn.SGD}


class LayerSetup:
    def __init__(self, call: Call) -> None:
        self._call, self._optimizer = call, call.optimizer
        if call.optimizer is not None and not isinstance(call.optimizer, Optimizer):
            raise TypeError(
                f"optimizer is {call.optimizer!r}, but must be one such as nn.Adam(network.parameters())."
            )

    def dataset(self, data: Any, validation: Any) -> Dataset:
        if isinstance(data, Dataset):
            return data
        return dataset_as_given(data, validation, is_cross_entropy(self._call.loss), self._call.group)

    def try_out(self, data: Dataset) -> Facts:
        call, network = self._call, self._call.network
        with failing_together(call.group, SettingError, ValueError, TypeError):
            _try_out(call, data)
            self._optimizer = _fitting_optimizer(network, call.optimizer)
            copy_for_model(network)  # this should not fail only at the end
        check_memory(network, data, call.settings, call.device, call.group)
        warning = call.reproducible and find_irreproducible(call, data)
        if warning and call.group.rank == 0:
            warn(warning, stacklevel=3)
        variables, (_, rule) = named_variables(network).items(), settings_of(self._optimizer)
        return Facts(
            sum(math.prod(parameter.shape) for parameter in network.parameters()),
            dtype_of(network),
            [(name, v.shape, v.dtype.name, storage_of(v).frozen) for name, v in variables],
            rule["optimizer"],
            rule["weight_decay"],
            rule["rule"],
        )

    def learner(self, data: Dataset) -> LayerLearner:
        return LayerLearner(self._call._replace(optimizer=self._optimizer), data)


group_for, setup = resolve_group, LayerSetup


def optimizer_named(name: str, network: nn.Layer, learning_rate: float, **options: float) -> Optimizer:
    return OPTIMIZERS[name](network.parameters(), learning_rate, **options)


def dtype_of(network: nn.Layer) -> str:
    return next((v.dtype.name for v in variables_of(network) if is_float(v.dtype)), "float32")


def copy_for_model(network: nn.Layer) -> nn.Layer:
    return copy.deepcopy(network)


def load_weights(network: nn.Layer, weights: dict[str, NDArray[Any]]) -> None:
    network.load_state_dict(weights)


def inference(network: nn.Layer, inputs: Inputs) -> Infer:
    layers = layers_in(network)

    def infer(x: NDArray[Any]) -> NDArray[Any]:
        with entered(None), np.errstate(all="ignore"):
            outputs = move(network(x, training=False), CPU)
        _plan.forget(layers)
        return outputs

    return infer


def onnx_model(network: nn.Layer, inputs: Inputs) -> None:
    """`export` writes the layers' nodes itself."""


def _try_out(call: Call, data: Dataset) -> None:
    network, loss, batch_size, ranks = call.network, call.loss, call.settings.batch_size, call.group.size
    if data.train.weights is not None and not name_of(loss):
        raise SettingError(
            f"{setting('weights')} is for nn.softmax_cross_entropy and nn.mean_squared_error. A loss "
            "of your own can take its weights as a column of y."
        )
    x, y = data.inputs.batch(data.train.examples, np.arange(2)), data.train.targets[:2]
    outputs = _outputs(network, x, "the examples")
    if call.transform is not None:
        changed = transformed(call.transform, x.copy(), _random.Draws(0, 0, 0, 2))
        _outputs(network, changed, "transform's result")
    check_outputs(outputs, data.targets)
    try:
        with np.errstate(all="ignore"):
            result = loss(outputs, y)
    except (TypeError, ValueError) as error:
        raise SettingError(
            f"loss cannot compare outputs of shape {outputs.shape} with y of shape {y.shape}: {error}"
        ) from error
    if not (
        isinstance(result, tuple)
        and len(result) == 2
        and np.ndim(result[0]) == 0
        and np.shape(result[1]) == outputs.shape
    ):
        raise SettingError("loss must return two things: one number, and a gradient with the outputs' shape.")
    if count_grains(min(batch_size, len(data.train) % batch_size or batch_size)) < ranks:
        _outputs(network, x[:0], f"an empty batch, which some of the {ranks} ranks will get")


def _outputs(network: nn.Layer, x: Any, what: str) -> Any:
    try:
        with np.errstate(all="ignore"):
            outputs = network(x, training=False)
    except (TypeError, ValueError) as error:
        raise SettingError(f"The network cannot take {what}, of shape {x.shape}: {error}") from error
    if not hasattr(outputs, "shape"):
        raise SettingError(f"The network returns a {type(outputs).__name__}, but must return one array.")
    return move(outputs, CPU)


def _fitting_optimizer(network: nn.Layer, optimizer: Optimizer | None) -> Optimizer:
    parameters = network.parameters()
    if all(storage_of(parameter).frozen for parameter in parameters):
        raise SettingError("The network has nothing to train: it has no parameters, or all are frozen.")
    if optimizer is None:
        return nn.Adam(parameters)
    own = set(variables_of(network))
    if strangers := [parameter for parameter in settings_of(optimizer)[0] if parameter not in own]:
        raise SettingError(
            f"optimizer has {len(strangers)} parameters that are not the network's, such as "
            f"{strangers[0].name!r} of shape {strangers[0].shape}. Create it from this network's."
        )
    return optimizer
