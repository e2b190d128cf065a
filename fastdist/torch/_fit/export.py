"""A module as an ONNX model, through torch's exporter."""

import io
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastdist._data.dataset import Inputs
from fastdist._data.records import TensorInputs
from fastdist._model.errors import SettingError
from fastdist._util.files import needed
from fastdist.torch._fit.copies import copy_of
from fastdist.torch._fit.tensors import InputFormat

_OPSET = 18  # the exporter's own
_TRACED_ROWS = 3  # a size of 0 or 1 would be taken for a constant


class _PositionalInputs(nn.Module):
    """Wraps a module so that it takes a list of the trainer's inputs, and returns its main output."""

    def __init__(self, module: nn.Module, input_format: InputFormat, names: list[str]) -> None:
        super().__init__()
        self.module = module
        self.input_format = input_format
        self.names = names

    def forward(self, tensors: list[Tensor]) -> Tensor:
        return self.input_format.call(self.module, dict(zip(self.names, tensors, strict=True)))


def onnx_model(network: nn.Module, inputs: Inputs) -> tuple[Any, tuple[int, ...]]:
    """Return the module's ONNX model in float32, and the shape of one example's output."""
    module = copy_of(network).cpu().float()
    if isinstance(inputs, TensorInputs):
        x = np.ones(_TRACED_ROWS, [(part.name, part.dtype, part.shape) for part in inputs.parts])
        x = x if inputs.are_records else x["x"]
    else:
        x = np.ones((_TRACED_ROWS, *inputs.shape), np.float32)
    input_format = InputFormat.of(module, inputs)
    named = input_format.tensors(x)
    tensors = list(named.values())
    wrapped = _PositionalInputs(module, input_format, list(named)).eval()
    export = _exported if torch.__version__ >= "2.9" else _traced
    try:
        model = export(wrapped, tensors)
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise SettingError(f"torch's exporter cannot turn the network into ONNX: {cause}") from error
    return model, tuple(wrapped(tensors).shape[1:])


def _exported(module: nn.Module, tensors: list[Tensor]) -> Any:
    needed("onnxscript", "onnxscript", "Exporting a PyTorch module")
    shapes = ([{0: torch.export.Dim.DYNAMIC}] * len(tensors),)
    program: Any = torch.onnx.export(
        module, (tensors,), dynamic_shapes=shapes, opset_version=_OPSET, verbose=False
    )
    return program.model_proto


def _traced(module: nn.Module, tensors: list[Tensor]) -> Any:
    """Use the exporter that older versions default to. The other one of 2.6 fails on a batch norm."""
    file: Any = io.BytesIO()
    axes = {f"input{place}": {0: "batch"} for place in range(len(tensors))}
    torch.onnx.export(
        module, (tensors,), file, input_names=list(axes), dynamic_axes=axes, opset_version=_OPSET
    )
    return needed("onnx", "onnx", "Exporting a model").load_from_string(file.getvalue())
