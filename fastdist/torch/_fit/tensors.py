"""From the trainer's arrays to a module's arguments, and from its outputs back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fastdist._backend.arrays import in_pieces
from fastdist._data.dataset import Inputs
from fastdist._data.inputs import ArrayInputs
from fastdist._fit.protocols import FitArguments
from fastdist.torch._comm.groups import choose_gpu
from fastdist.torch._structures import main_output
from fastdist.torch._tensors import widened

Arguments = tuple[tuple[Tensor, ...], dict[str, Tensor]]


def first_float(module: nn.Module) -> Tensor:
    """Return the parameter whose dtype and device are taken for the module's."""
    return next((p for p in module.parameters() if p.is_floating_point()), torch.empty(0))


def dtype_of(network: nn.Module) -> str:
    return str(first_float(network).dtype).removeprefix("torch.")


def move_to_device(call: FitArguments) -> None:
    """Take the module, the loss and the optimizer's slots to this rank's GPU, if the call asks for one."""
    index = choose_gpu(call.group, call.device)
    if index is None:
        return
    for module in call.network, call.loss:
        if isinstance(module, nn.Module):
            module.to(f"cuda:{index}")
    if call.optimizer is not None:  # which takes its slots to the parameters
        call.optimizer.load_state_dict(call.optimizer.state_dict())


@dataclass(frozen=True)
class InputFormat:
    """The dtype, device and layout in which a module takes a batch.

    The batch of a module with several inputs is an array of records, with a field for each.
    """

    dtype: torch.dtype
    device: torch.device
    pictures: bool  # the trainer has their channels last

    @classmethod
    def of(cls, module: nn.Module, inputs: Inputs) -> "InputFormat":
        parameter = first_float(module)
        is_encoded = isinstance(inputs, ArrayInputs) and inputs.dtype is not None
        return cls(parameter.dtype, parameter.device, pictures=is_encoded and len(inputs.shape) == 3)

    def tensors(self, x: NDArray[Any]) -> dict[str, Tensor]:
        """Return a copy of each input, by its name or its position.

        The copies are always aligned alike, since the last bits of a matrix product depend on that.
        """
        arrays = {name: x[name] for name in x.dtype.names} if x.dtype.names else {"0": x}
        return {name: self._tensor(array) for name, array in arrays.items()}

    def arguments(self, tensors: dict[str, Tensor]) -> Arguments:
        """Return the inputs as a module's positional and keyword arguments."""
        if self.pictures:
            return (tensors["0"].permute(0, 3, 1, 2).clone(memory_format=torch.contiguous_format),), {}
        if "0" in tensors:
            return tuple(tensors.values()), {}
        return (), tensors

    def call(self, module: Callable[..., Any], tensors: dict[str, Tensor]) -> Tensor:
        """Return the module's main output."""
        args, kwargs = self.arguments(tensors)
        examples = next(iter(tensors.values())).shape[0]
        return widened(main_output(module(*args, **kwargs), examples))

    def infer(self, module: nn.Module, x: NDArray[Any], most_rows: int) -> NDArray[Any]:
        """Return the module's main output for `x`, of which it gets at most `most_rows` at a time."""
        parts = in_pieces(x, most_rows)
        with torch.no_grad():
            return torch.cat([self.call(module, self.tensors(part)) for part in parts]).cpu().numpy()

    def _tensor(self, array: NDArray[Any]) -> Tensor:
        dtype = self.dtype if array.dtype.kind == "f" else None
        return torch.tensor(viewable(array), dtype=dtype, device=self.device)


def viewable(array: NDArray[Any]) -> NDArray[Any]:
    """Return the array, or a copy if torch cannot read it where it lies."""
    has_plain_strides = all(step >= 0 and step % array.itemsize == 0 for step in array.strides)
    if array.dtype.isnative and has_plain_strides:
        return array
    return np.array(array, array.dtype.newbyteorder("="), order="C")
