"""A trained model as an ONNX graph: its input encoding, its layers and its output's decoding, in float32."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from fastdist._data.inputs import ArrayInputs
from fastdist._data.moments import needs_float64
from fastdist._data.records import Part, TensorInputs
from fastdist._data.tables.dates import DAY
from fastdist._data.tables.encoding import LARGEST, Feature, TableInputs
from fastdist._data.tables.numbers import numbers_among
from fastdist._data.tables.table import MISSING
from fastdist._data.targets import Classes, Targets
from fastdist._files import needed, replacing
from fastdist._training.errors import SettingError, writing
from fastdist._training.frameworks import framework_of
from fastdist._training.model_file import Trained
from fastdist._wording import listed
from fastdist.nn._description import OwnLayerError, describe

onnx = needed("onnx", "onnx", "Exporting a model")
_OPSETS, _IR_VERSION = {"": 17, "ai.onnx.ml": 3}, 8  # what runtimes have read since 2022
_OUTPUTS = ("label", "probabilities", "prediction")
_REMARKS = {
    "float64": "These inputs are float64, because float32 cannot tell their values apart",
    "dates": "These inputs are dates, as float64 seconds since 1970",
    "strings": "Strings must be trimmed, and spelled as in training, in these inputs",
    "renamed": "These inputs are not named after their columns",
}
Shape = tuple[int, ...]


class Graph:
    """Calling it adds a node, whose inputs are names or constants, and gives the name of its output."""

    def __init__(self, inputs: list[str]) -> None:
        self._prefix = "/"  # of its own names, which no input's may start with
        while any(name.startswith(self._prefix) for name in inputs):
            self._prefix += "_"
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

    def input(self, name: str, dtype: Any, shape: Shape) -> str:
        self.inputs.append(_declared(name, dtype, shape))
        return name

    def output(self, name: str, value: str, dtype: Any, shape: Shape) -> None:
        self.nodes.append(onnx.helper.make_node("Identity", [value], [name]))
        self.outputs.append(_declared(name, dtype, shape))

    def embed(self, model: Any, shape: Shape, inputs: list[str]) -> tuple[str, Shape]:
        """Add another model's graph, whose output has that shape. Its versions hold for the whole."""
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
    exported = framework_of(trained.network).onnx_model(trained.network, inputs)
    if isinstance(inputs, TableInputs):
        graph = Graph([feature.name for feature in inputs.features])
        xs = [_encoded_table(graph, inputs)]
    elif isinstance(inputs, TensorInputs):
        graph = Graph([])
        xs = [_tensor(graph, part) for part in inputs.parts]
    else:
        xs = [_encoded(graph := Graph([]), inputs)]
    _decode(graph, trained.targets, *graph.embed(*exported, xs) if exported else _layers(graph, trained, *xs))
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
    name = f"x{part.name}" if part.name.isdecimal() else part.name + "_input" * (part.name in _OUTPUTS)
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
    offset, scale = scaling.means or scaling.low, scaling.deviations or (scaling.high - scaling.low) or 1
    x = graph.input("x", dtype := _precision(graph, "x", offset, scale), inputs.stored_shape)
    if inputs.examples(np.empty((0, *inputs.stored_shape)), "x").channels_first:
        x = graph("Transpose", x, perm=[0, 2, 3, 1])
    x = graph(
        "Div",
        graph("Sub", graph("Reshape", x, [-1, *inputs.shape]), np.array(offset, dtype)),
        np.array(scale, dtype),
    )
    return x if dtype is np.float32 else graph("Cast", x, to=onnx.TensorProto.FLOAT)


def _encoded_table(graph: Graph, inputs: TableInputs) -> str:
    parts, columns = [], dict[str, str]()
    taken = {"", *_OUTPUTS, *(feature.name for feature in inputs.features)}
    for feature in inputs.features:
        if feature.name not in columns:  # the parts of a date share an input
            name = feature.name
            while name in taken and feature.name in ("", *_OUTPUTS):
                name += "_input"
            if name != feature.name:
                graph.remarks["renamed"].append(f"{name} for {feature.name}")
            columns[feature.name] = _column(graph, name, feature, inputs.missing)
        x = columns[feature.name]
        parts += (
            [_categories(graph, x, feature, inputs.missing)]
            if feature.categories
            else _numbers(graph, x, feature)
        )
    return graph("Concat", *parts, axis=1)


def _column(graph: Graph, name: str, feature: Feature, missing: list[str]) -> str:
    """Declare a column's input, and return it as a matrix of one column, of strings or of float64."""
    if feature.categories or feature.part:
        graph.remarks["dates" if feature.part else "strings"].append(name)
        return graph("Reshape", graph.input(name, np.float64 if feature.part else object, ()), [-1, 1])
    dtype = _precision(graph, name, feature.mean, feature.deviation)
    x = graph("Reshape", graph.input(name, dtype, ()), [-1, 1])
    for number in numbers_among(missing):
        x = graph("Where", graph("Equal", x, dtype(number)), dtype(np.nan), x)
    return graph("Cast", x, to=onnx.TensorProto.DOUBLE)


def _categories(graph: Graph, x: str, feature: Feature, missing: list[str]) -> str:
    texts = feature.categories or []
    spellings = {"": (*MISSING, *missing), "true": ("True", "TRUE", "1"), "false": ("False", "FALSE", "0")}
    places = {key: place for place, text in enumerate(texts) for key in spellings.get(text, ())}
    places |= {text: place for place, text in enumerate([*texts, *(feature.rare or ())])}
    table = {"keys_strings": list(places), "values_int64s": list(places.values()), "default_int64": -1}
    matches = graph("Equal", graph("LabelEncoder", x, domain="ai.onnx.ml", **table), np.arange(len(texts)))
    return graph("Cast", matches, to=onnx.TensorProto.FLOAT)


def _numbers(graph: Graph, x: str, feature: Feature) -> list[str]:
    """Return the inputs that _kernels/core/expand.pxi computes."""

    def narrow(value: str) -> str:
        return graph("Cast", value, to=onnx.TensorProto.FLOAT)

    absent = graph("IsNaN", narrow(x))
    x = _date_part(graph, x, feature.part) if feature.part else x
    wide = graph("Div", graph("Sub", x, np.float64(feature.mean)), np.float64(feature.deviation))
    z = narrow(wide := graph("Clip", wide, np.float64(-LARGEST), np.float64(LARGEST)))
    if feature.edges:
        lows, slopes, centres = feature.bins()[:, : len(feature.edges)].astype(np.float32)
        square = graph("Add", graph("Div", graph("Mul", wide, wide), np.float64(9)), np.float64(1))
        parts = [narrow(graph("Div", wide, graph("Sqrt", square)))]
        if len(lows) > 1:
            ramps = graph("Mul", graph("Sub", z, lows[1:]), slopes[1:])
            parts.append(graph("Clip", ramps, np.float32(0), np.float32(1)))
        z = graph("Sub", graph("Concat", *parts, axis=1), centres)
    return [graph("Where", absent, np.float32(0), z), *([narrow(absent)] if feature.flags_missing else [])]


def _date_part(graph: Graph, seconds: str, part: str) -> str:
    """As `dates.part_of`."""
    elapsed = graph("Div", seconds, np.float64(DAY))
    if part == "days":
        return elapsed
    days = graph("Floor", elapsed)
    if part == "hour":
        return graph("Div", graph("Sub", seconds, graph("Mul", days, np.float64(DAY))), np.float64(3600))
    days = graph("Add", days, np.float64(3))
    return graph("Sub", days, graph("Mul", graph("Floor", graph("Div", days, np.float64(7))), np.float64(7)))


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
    """The output's name, and the shape of one example there."""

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
            along = [
                -1 if axis == layer["channel_axis"] % (len(shape) + 1) else 1
                for axis in range(len(shape) + 1)
            ]
            padded = weights["moving_variance"].astype(np.float64) + layer["epsilon"]
            scale = np.float32(
                weights.get("gamma", 1) * (padded > 0) / np.sqrt(np.where(padded > 0, padded, 1))
            )
            x = graph("Mul", graph("Sub", x, weights["moving_mean"].reshape(along)), scale.reshape(along))
            x = graph("Add", x, weights["beta"].reshape(along)) if layer["center"] else x
            x = graph("Relu", x) if layer["activation"] else x
        case "ReLU":
            x = graph("Relu", x)
        case "Flatten":
            x, shape = graph("Flatten", x, axis=1), (math.prod(shape),)
        case "GlobalAveragePool":
            x, shape = graph("ReduceMean", x, axes=list(range(1, len(shape))), keepdims=0), shape[-1:]
        case kind:
            assert kind == "Dropout", kind
    return graph("Add", x, weights["bias"]) if layer.get("bias") else x, shape


def _convolution(graph: Graph, layer: dict[str, Any], weight: Any, x: str, shape: Shape) -> tuple[str, Shape]:
    extents, sizes, strides = (
        np.array(shape[:-1]),
        np.array(weight.shape[:-2]),
        np.atleast_1d(layer["stride"]),
    )
    outputs = (extents - (sizes if layer["padding"] == "valid" else 1)) // strides + 1
    zeros = np.maximum((outputs - 1) * strides + sizes - extents, 0)
    pads = [*(zeros // 2).tolist(), *(zeros - zeros // 2).tolist()]
    kernel = weight.transpose(-1, -2, *range(len(sizes)))
    y = _channels_first(graph, "Conv", x, len(sizes), kernel, pads=pads, strides=strides.tolist())
    return y, (*outputs.tolist(), layer["out_channels"])


def _channels_first(graph: Graph, operator: str, x: str, axes: int, *others: Any, **attributes: Any) -> str:
    """Runtimes cancel the transpositions between neighbours."""
    y = graph(operator, graph("Transpose", x, perm=[0, axes + 1, *range(1, axes + 1)]), *others, **attributes)
    return graph("Transpose", y, perm=[0, *range(2, axes + 2), 1])
