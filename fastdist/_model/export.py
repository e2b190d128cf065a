"""A trained model as an ONNX graph: its input encoding, its layers and its output's decoding, in float32."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from fastdist._data.columns.encoding import TableInputs
from fastdist._data.inputs import ArrayInputs
from fastdist._data.moments import needs_float64
from fastdist._data.records import Part, TensorInputs
from fastdist._data.targets import Classes, Targets
from fastdist._model.adapters import model_adapter_of
from fastdist._model.errors import SettingError, writing
from fastdist._model.model_file import Trained
from fastdist._util.files import needed, replacing
from fastdist._util.wording import listed
from fastdist.nn._description import OwnLayerError, describe

onnx = needed("onnx", "onnx", "Exporting a model")
_OPSETS, _IR_VERSION = {"": 17, "ai.onnx.ml": 3}, 8  # what runtimes have read since 2022
_TEXT_OPSET, _TEXT_IR_VERSION = 20, 9  # the first that can trim a string
_OUTPUTS = ("label", "probabilities", "prediction")
_REMARKS = {
    "float64": "These inputs are float64, because float32 cannot tell their values apart",
    "dates": "These inputs are dates, as float64 seconds since 1970",
    "units": "These inputs are bare numbers, in the unit that training had",
    "strings": "These inputs are strings, spelled as in training or in lower, upper or title case",
    "renamed": "These inputs are not named after their columns",
}
Shape = tuple[int, ...]


class Graph:
    """An ONNX graph that is being built.

    A call adds a node, whose inputs are names or constants, and returns the name of the node's output.
    """

    def __init__(self, inputs: list[str]) -> None:
        self._prefix = "/"  # of its own names, which no input's may start with
        while any(name.startswith(self._prefix) for name in inputs):
            self._prefix += "_"
        self._taken = {"", *_OUTPUTS, *inputs}
        self.remarks: dict[str, list[str]] = defaultdict(list)  # the inputs that each of _REMARKS is about
        self.opsets, self.ir_version = dict(_OPSETS), _IR_VERSION
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.inputs: list[Any] = []
        self.outputs: list[Any] = []

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        names = [item if isinstance(item, str) else self._constant(np.asarray(item)) for item in inputs]
        self.nodes.append(
            onnx.helper.make_node(
                operator, names, [f"{self._prefix}{len(self.nodes)}/{operator}"], **attributes
            )
        )
        return self.nodes[-1].output[0]

    def cast(self, value: str, dtype: Any) -> str:
        return self("Cast", value, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def trimmed(self, strings: str) -> str:
        """Return a column of strings without the spaces around each."""
        self.opsets[""], self.ir_version = _TEXT_OPSET, _TEXT_IR_VERSION
        # Splitting no times only trims. A word in front keeps the result a column if all are empty.
        padded = self("Concat", np.array(["a"], object), self("Reshape", strings, [-1]), axis=0)
        split = self("StringSplit", padded, maxsplit=0)
        self.nodes[-1].output.append(f"{split}/counts")
        return self("Reshape", self("Slice", split, [1], [np.iinfo(np.int64).max], [0]), [-1, 1])

    def column(self, name: str, dtype: Any, remark: str | None = None) -> str:
        """Declare the input for a table's column, and return it as a matrix of one column."""
        own = name
        if name in ("", *_OUTPUTS):
            while own in self._taken:
                own += "_input"
            self._taken.add(own)
            self.remarks["renamed"].append(f"{own} for {name}")
        if remark:
            self.remarks[remark].append(own)
        return self("Reshape", self.input(own, dtype, ()), [-1, 1])

    def input(self, name: str, dtype: Any, shape: Shape) -> str:
        self.inputs.append(_declared(name, dtype, shape))
        return name

    def output(self, name: str, value: str, dtype: Any, shape: Shape) -> None:
        self.nodes.append(onnx.helper.make_node("Identity", [value], [name]))
        self.outputs.append(_declared(name, dtype, shape))

    def embed(self, model: Any, shape: Shape, inputs: list[str]) -> tuple[str, Shape]:
        """Add another model's graph, whose output has that shape. Its versions hold for the whole."""
        version = next(opset.version for opset in model.opset_import if opset.domain == "")
        if version < self.opsets[""] == _TEXT_OPSET:
            model = onnx.version_converter.convert_version(model, _TEXT_OPSET)
        inner = onnx.compose.add_prefix(model, f"{self._prefix}module/").graph
        for name, declared in zip(inputs, inner.input, strict=True):
            self.nodes.append(onnx.helper.make_node("Identity", [name], [declared.name]))
        self.nodes += inner.node
        self.constants += inner.initializer
        self.opsets |= {opset.domain: opset.version for opset in model.opset_import}
        self.ir_version = max(self.ir_version, model.ir_version)
        return inner.output[0].name, shape

    def _constant(self, array: Any) -> str:
        self.constants.append(
            onnx.numpy_helper.from_array(array, f"{self._prefix}constant/{len(self.constants)}")
        )
        return self.constants[-1].name


def _declared(name: str, dtype: Any, shape: Shape) -> Any:
    kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return onnx.helper.make_tensor_value_info(name, kind, ["batch", *shape])


def export(trained: Trained, path: Path) -> dict[str, str]:
    """Write the graph, and return what its user must know of its inputs."""
    inputs = trained.inputs
    exported = model_adapter_of(trained.network).onnx_model(trained.network, inputs)
    if isinstance(inputs, TableInputs):
        graph = Graph([column.name for column in inputs.columns])
        xs = [inputs.onnx(graph)]
    elif isinstance(inputs, TensorInputs):
        graph = Graph([])
        xs = [_tensor(graph, part) for part in inputs.parts]
    else:
        graph = Graph([])
        xs = [_encoded(graph, inputs)]
    if exported:
        module, output_shape = exported
        y, shape = graph.embed(module, output_shape, xs)
    else:
        (x,) = xs
        y, shape = _layers(graph, trained, x)
    _decode(graph, trained.targets, y, shape)
    remarks = {key: f"{_REMARKS[key]}: {listed(names)}" for key, names in graph.remarks.items()}
    body = onnx.helper.make_graph(
        graph.nodes, "fastdist", graph.inputs, graph.outputs, graph.constants, "\n".join(remarks.values())
    )
    opsets = [onnx.helper.make_opsetid(d, graph.opsets[d]) for d in sorted({n.domain for n in graph.nodes})]
    versions = {"opset_imports": opsets, "ir_version": graph.ir_version}
    content = onnx.helper.make_model(body, producer_name="fastdist", **versions).SerializeToString()
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as staged:
            staged.write_bytes(content)
    return remarks


def _layers(graph: Graph, trained: Trained, x: str) -> tuple[str, Shape]:
    try:
        network = describe(trained.network)
    except OwnLayerError as error:
        raise SettingError(f"The model has a layer of your own, {error}, which ONNX cannot hold.") from None
    weights = {name: a.astype(np.float32) for name, a in trained.network.state_dict().items()}
    return _layer(graph, network, weights, x, trained.inputs.shape)


def _tensor(graph: Graph, part: Part) -> str:
    """Declare one of a module's inputs. Those that it takes by position are x0, x1 and so on."""
    name = part.name
    if name.isdecimal():
        name = f"x{name}"
    elif name in _OUTPUTS:
        name += "_input"
    return graph.input(name, np.float32 if part.dtype.startswith("float") else part.dtype, part.shape)


def _precision(graph: Graph, name: str, offset: Any, scale: Any) -> Any:
    """Return an input's dtype."""
    if not needs_float64(offset, scale):
        return np.float32
    graph.remarks["float64"].append(name)
    return np.float64


def _encoded(graph: Graph, inputs: ArrayInputs) -> str:
    scaling = inputs.scaling
    if inputs.dtype is None:
        return graph.input("x", np.float32, inputs.stored_shape)
    offset = scaling.means or scaling.low
    scale = scaling.deviations or (scaling.high - scaling.low) or 1
    dtype = _precision(graph, "x", offset, scale)
    x = graph.input("x", dtype, inputs.stored_shape)
    if inputs.examples(np.empty((0, *inputs.stored_shape)), "x").channels_first:
        x = graph("Transpose", x, perm=[0, 2, 3, 1])
    x = graph("Reshape", x, [-1, np.size(offset)] if scaling.means else [-1, *inputs.shape])
    x = graph("Div", graph("Sub", x, np.array(offset, dtype)), np.array(scale, dtype))
    if scaling.means and len(inputs.shape) > 1:
        x = graph("Reshape", x, [-1, *inputs.shape])
    return x if dtype is np.float32 else graph.cast(x, np.float32)


def _decode(graph: Graph, targets: Targets, y: str, shape: Shape) -> None:
    if isinstance(targets, Classes):
        labels = np.array(targets.texts(), object) if targets.labels.dtype.kind in "SUO" else targets.labels
        graph.output(
            "label", graph("Gather", labels, graph("ArgMax", y, axis=1, keepdims=0)), labels.dtype, ()
        )
        graph.output("probabilities", graph("Softmax", y, axis=1), np.float32, shape)
        return
    if targets.means is not None:
        means, deviations = np.array([targets.means, targets.deviations], np.float32)
        y, shape = graph("Add", graph("Mul", y, deviations), means), targets.shape
        y = graph("Reshape", y, [-1, *shape])
    graph.output("prediction", y, np.float32, shape)


def _layer(
    graph: Graph, layer: dict[str, Any], weights: dict[str, Any], x: str, shape: Shape
) -> tuple[str, Shape]:
    """Add a layer's nodes. Return the name of its output, and the shape of one example there."""

    def inner(prefix: str, part: dict[str, Any], x: str, shape: Shape) -> tuple[str, Shape]:
        own = {name.removeprefix(prefix): a for name, a in weights.items() if name.startswith(prefix)}
        return _layer(graph, part, own, x, shape)

    match layer["layer"]:
        case "Sequential":
            for place, part in enumerate(layer["layers"]):
                x, shape = inner(f"layers.{place}.", part, x, shape)
        case "Residual":
            skipped = inner("shortcut.", layer["shortcut"], x, shape)[0] if layer["shortcut"] else x
            x, shape = inner("body.", layer["body"], x, shape)
            x = graph("Add", x, skipped)
        case "Dense":
            x, shape = graph("MatMul", x, weights["weight"]), (*shape[:-1], layer["out_features"])
        case "Conv1D" | "Conv2D":
            x, shape = _convolution(graph, layer, weights["weight"], x, shape)
        case "MaxPool1D" | "MaxPool2D":
            size = np.atleast_1d(layer["size"]).tolist()
            x = _channels_first(graph, "MaxPool", x, len(size), kernel_shape=size, strides=size)
            shape = (*(extent // side for extent, side in zip(shape, size, strict=False)), shape[-1])
        case "BatchNorm":
            x = _batch_norm(graph, layer, weights, x, axes=len(shape) + 1)
        case "ReLU":
            x = graph("Relu", x)
        case "Flatten":
            x, shape = graph("Flatten", x, axis=1), (math.prod(shape),)
        case "GlobalAveragePool":
            x, shape = graph("ReduceMean", x, axes=list(range(1, len(shape))), keepdims=0), shape[-1:]
        case kind:
            assert kind == "Dropout", kind
    if layer.get("bias"):
        x = graph("Add", x, weights["bias"])
    return x, shape


def _batch_norm(graph: Graph, layer: dict[str, Any], weights: dict[str, Any], x: str, axes: int) -> str:
    per_channel = [1] * axes
    per_channel[layer["channel_axis"] % axes] = -1
    variance = weights["moving_variance"].astype(np.float64) + layer["epsilon"]
    varies = variance > 0
    deviation = np.sqrt(np.where(varies, variance, 1))
    scale = np.where(varies, weights.get("gamma", 1) / deviation, 0).astype(np.float32)
    x = graph("Sub", x, weights["moving_mean"].reshape(per_channel))
    x = graph("Mul", x, scale.reshape(per_channel))
    if layer["center"]:
        x = graph("Add", x, weights["beta"].reshape(per_channel))
    return graph("Relu", x) if layer["activation"] else x


def _convolution(graph: Graph, layer: dict[str, Any], weight: Any, x: str, shape: Shape) -> tuple[str, Shape]:
    extents = np.array(shape[:-1])
    sizes = np.array(weight.shape[:-2])
    strides = np.atleast_1d(layer["stride"])
    outputs = (extents - (sizes if layer["padding"] == "valid" else 1)) // strides + 1
    zeros = np.maximum((outputs - 1) * strides + sizes - extents, 0)
    pads = [*(zeros // 2).tolist(), *(zeros - zeros // 2).tolist()]
    kernel = weight.transpose(-1, -2, *range(len(sizes)))
    y = _channels_first(graph, "Conv", x, len(sizes), kernel, pads=pads, strides=strides.tolist())
    return y, (*outputs.tolist(), layer["out_channels"])


def _channels_first(graph: Graph, operator: str, x: str, axes: int, *others: Any, **attributes: Any) -> str:
    """Apply an operator that takes the channels first. Runtimes cancel neighbours' transpositions."""
    y = graph(operator, graph("Transpose", x, perm=[0, axes + 1, *range(1, axes + 1)]), *others, **attributes)
    return graph("Transpose", y, perm=[0, *range(2, axes + 2), 1])
