"""The `FitAdapter` of `nn`'s layers."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from fastdist import nn
from fastdist._backend import CPU, move
from fastdist._comm import Group, resolve_group
from fastdist._comm.agreement import failing_together
from fastdist._comm.tree import count_grains
from fastdist._data.dataset import Dataset, dataset_as_given
from fastdist._fit import attributes
from fastdist._fit.checks import check_outputs, require_agreement
from fastdist._fit.learner import LayerLearner, describe, transformed
from fastdist._fit.memory import check_memory
from fastdist._fit.protocols import FitArguments
from fastdist._fit.rehearsal import find_irreproducible
from fastdist._model.errors import SettingError
from fastdist._model.losses import is_cross_entropy, name_of
from fastdist._strategy.storage import storage_of
from fastdist._util import randomness
from fastdist._util.wording import setting, warn
from fastdist.nn import _description, _plan
from fastdist.nn._layer import named_layers, variables_of
from fastdist.nn._optimizer import Optimizer, settings_of


def group_for(comm: Any, device: str) -> Group:
    return resolve_group(comm)


@contextlib.contextmanager
def learning(
    call: FitArguments, data: Any, validation: Any, prepare: Callable[[Dataset], Dataset]
) -> Iterator[LayerLearner]:
    network, group = call.network, call.group
    with failing_together(group, SettingError, TypeError):
        _check_kinds(call)
    if not isinstance(data, Dataset):
        data = dataset_as_given(data, validation, is_cross_entropy(call.loss), group)
    data = prepare(data)
    with failing_together(group, SettingError, ValueError, TypeError):
        _dry_run(call, data)
        call = call._replace(optimizer=_fitting_optimizer(network, call.optimizer))
        copy.deepcopy(network)  # the model's copy should not fail only at the end
    check_memory(network, data, call.settings, call.device, group)
    warning = find_irreproducible(call, data) if call.reproducible else None
    if warning and group.rank == 0:
        warn(warning, stacklevel=4)
    require_agreement(call, data, describe(call))
    with contextlib.closing(LayerLearner(call, data)) as learner:
        yield learner


def structure_of(network: nn.Layer) -> dict[str, str]:
    return attributes.structure(named_layers(network))


def attributes_of(network: nn.Layer) -> dict[str, Any]:
    return {
        attributes.joined(path, name): value
        for path, layer in named_layers(network).items()
        for name, value in _attributes_of_one(layer).items()
    }


def _attributes_of_one(layer: nn.Layer) -> dict[str, Any]:
    found = {} if _plan.is_built_in(layer) else attributes.plain_attributes(layer)
    if not isinstance(layer, nn.Sequential | nn.Residual):
        with contextlib.suppress(_description.OwnLayerError):
            found |= _description.describe(layer)
            del found["layer"]
    found["trainable"] = layer.trainable
    return {name: value for name, value in found.items() if attributes.is_plain(value)}


def set_attributes(network: nn.Layer, wanted: Mapping[str, Any]) -> None:
    layers = named_layers(network)
    for key, value in wanted.items():  # outer layers come first, as `trainable` reaches those inside
        path, _, name = key.rpartition(".")
        own = _attributes_of_one(layers[path])
        if name not in own or not attributes.are_same(own[name], value):
            setattr(layers[path], name, value)


def _check_kinds(call: FitArguments) -> None:
    if call.optimizer is not None and not isinstance(call.optimizer, Optimizer):
        raise TypeError(
            f"optimizer is {call.optimizer!r}, but must be one such as nn.Adam(network.parameters())."
        )
    if call.collate is not None:
        raise SettingError("collate is for a PyTorch module. For nn's layers, pass arrays and a transform.")
    if call.settings.scheduler is not None:
        raise TypeError(
            f"schedule is {call.settings.schedule_name}, which is for a PyTorch module. For nn's layers, "
            "pass 'cosine' or a function, f(step, steps)."
        )


def _dry_run(call: FitArguments, data: Dataset) -> None:
    """Run the network, the transform and the loss on two examples, to find an error before any step."""
    network, loss = call.network, call.loss
    if data.train.weights is not None and not name_of(loss):
        raise SettingError(
            f"{setting('weights')} is for nn.softmax_cross_entropy and nn.mean_squared_error. A loss "
            "of your own can take its weights as a column of y."
        )
    x, y = data.inputs.batch(data.train.examples, np.arange(2)), data.train.targets[:2]
    outputs = _outputs(network, x, "the examples")
    if call.transform is not None:
        changed = transformed(call.transform, x.copy(), randomness.Draws(0, 0, 0, 2))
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
    batch_size, ranks = call.settings.batch_size, call.group.size
    smallest_batch = len(data.train) % batch_size or batch_size
    if count_grains(smallest_batch) < ranks:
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
    held, _ = settings_of(optimizer)
    strangers = [parameter for parameter in held if parameter not in own]
    if strangers:
        raise SettingError(
            f"optimizer has {len(strangers)} parameters that are not the network's, such as "
            f"{strangers[0].name!r} of shape {strangers[0].shape}. Create it from this network's."
        )
    return optimizer
