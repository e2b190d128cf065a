"""The `FitAdapter` and the `ModelAdapter` of PyTorch's modules."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import nn

from fastdist._comm import Group
from fastdist._comm.agreement import failing_together
from fastdist._data.dataset import Dataset
from fastdist._data.errors import DataError
from fastdist._fit import attributes
from fastdist._fit.checks import check_outputs, require_agreement
from fastdist._fit.progress import Progress
from fastdist._fit.protocols import FitArguments
from fastdist._model.errors import SettingError
from fastdist.torch._comm.groups import choose_gpu, group_of
from fastdist.torch._fit import checks, datasets, state
from fastdist.torch._fit.batches import Loader
from fastdist.torch._fit.export import onnx_model as onnx_model
from fastdist.torch._fit.learner import ModuleLearner, describe
from fastdist.torch._fit.objective import Objective
from fastdist.torch._fit.optimizer import default_optimizer
from fastdist.torch._fit.state import attributes_of as attributes_of
from fastdist.torch._fit.state import set_attributes as set_attributes
from fastdist.torch._fit.state import weights_of as weights_of
from fastdist.torch._fit.tensors import InputFormat, move_to_device
from fastdist.torch._fit.trained import copy_for_model as copy_for_model
from fastdist.torch._fit.trained import encode_targets as encode_targets
from fastdist.torch._fit.trained import evaluate as evaluate
from fastdist.torch._fit.trained import inference as inference
from fastdist.torch._fit.trained import load_for_model as load_for_model
from fastdist.torch._passes.runner import ModuleRunner
from fastdist.torch._structures import main_output


def group_for(comm: Any, device: str) -> Group:
    """Return the group that `comm` means, having chosen this rank's GPU if `device` asks for one."""
    group = group_of(comm)
    with contextlib.suppress(RuntimeError, TypeError, ValueError):  # fit then tells all ranks of a bad device
        choose_gpu(group, device)
    return group


@contextlib.contextmanager
def learning(
    call: FitArguments, data: Any, validation: Any, prepare: Callable[[Dataset], Dataset]
) -> Iterator[ModuleLearner]:
    """Read the data, check the call, and yield the module's learner for the length of a run. A collective."""
    module, group = call.network, call.group
    with failing_together(group, SettingError, TypeError):
        objective = Objective.of(call.loss)
        checks.check_call(call)
    labels = None
    if not isinstance(data, Dataset):
        data, labels = datasets.read(call, data, validation, objective)

    say = Progress(speaks=group.rank == 0).say
    runner = ModuleRunner(
        module,
        group,
        seed=call.settings.seed,
        reproducible=call.reproducible,
        on_gpu=call.device != "cpu",
        loss=call.loss,
        say=say,
    )
    with state.in_training(module), contextlib.closing(runner):
        # The outputs for two examples tell where the classes lie, and how many there are.
        with failing_together(group, SettingError, DataError):
            move_to_device(call)
            loader = Loader(data.inputs, InputFormat.of(module, data.inputs), objective)
            batch = loader.batch(data.train, np.array([1, 0]))
            runner.give_shapes(batch)
            outputs = checks.first_outputs(runner, batch)
            objective = objective.fitted_to(outputs, batch.targets())
            checks.check_default_loss(call, batch, outputs, objective)

        data = prepare(datasets.with_classes(call, data, labels, outputs, objective))
        loader = Loader(data.inputs, loader.input_format, objective, call.transform, call.settings.seed)
        with failing_together(group, SettingError, DataError):
            check_outputs(main_output(outputs), data.targets)
            checks.check_weights(data, objective)
            call = call._replace(optimizer=call.optimizer or default_optimizer(module, call.loss))
            checks.check_state(call)
            checks.check_validation(runner, loader, data)
        del batch, outputs
        require_agreement(call, data, describe(call))
        yield ModuleLearner(call, data, loader, runner)


def structure_of(network: nn.Module) -> dict[str, str]:
    return attributes.structure(dict(network.named_modules()))
