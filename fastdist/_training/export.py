"""A trained model as an ONNX graph: its input encoding, its layers and its output's decoding, in float32."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from fastdist._data.inputs import ArrayInputs
from fastdist._data.tables.encoding import TableInputs
from fastdist._data.tables.numbers import numbers_among
from fastdist._data.tables.table import MISSING
from fastdist._data.targets import Classes, Targets
from fastdist._files import needed, replacing
from fastdist._training.errors import SettingError, writing
from fastdist._training.model_file import Trained
from fastdist.nn._description import OwnLayerError, describe

onnx = needed("onnx", "onnx", "Exporting a model")
_OPSETS, _IR_VERSION = {"": 17, "ai.onnx.ml": 3}, 8  # what runtimes have read since 2022
Shape = tuple[int, ...]


class Graph:
    """Calling it adds a node, whose inputs are names or constants, and gives the name of its output."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.inputs: list[Any] = []
        self.outputs: list[Any] = []

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        names = [item if isinstance(item, str) else self._constant(np.asarray(item)) for item in inputs]
        self.nodes.append(
            onnx.helper.make_node(operator, names, [f"/{len(self.nodes)}/{operator}"], **attributes)
        )
        return self.nodes[-1].output[0]

    def input(self, name: str, dtype: Any, shape: Shape) -> str:
        self.inputs.append(_declared(name, dtype, shape))
        return name

    def output(self, name: str, value: str, dtype: Any, shape: Shape) -> None:
        self.nodes.append(onnx.helper.make_node("Identity", [value], [name]))
        self.outputs.append(_declared(name, dtype, shape))

    def _constant(self, array: Any) -> str:
        self.constants.append(onnx.numpy_helper.from_array(array, f"/constant/{len(self.constants)}"))
        return self.constants[-1].name


def _declared(name: str, dtype: Any, shape: Shape) -> Any:
    kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return onnx.helper.make_tensor_value_info(name, kind, ["batch", *shape])


def export(trained: Trained, path: Path) -> None:
    try:
        network = describe(trained.network)
    except OwnLayerError as error:
        raise SettingError(f"The model has a layer of your own, {error}, which ONNX cannot hold.") from None
    graph, weights = Graph(), {name: a.astype(np.float32) for name, a in trained.network.state_dict().items()}
    inputs = trained.inputs
    x = _encoded_table(graph, inputs) if isinstance(inputs, TableInputs) else _encoded(graph, inputs)
    _decode(graph, trained.targets, *_layer(graph, network, weights, x, trained.inputs.shape))
    body = onnx.helper.make_graph(graph.nodes, "fastdist", graph.inputs, graph.outputs, graph.constants)
    opsets = [
        onnx.helper.make_opsetid(domain, _OPSETS[domain])
        for domain in sorted({n.domain for n in graph.nodes})
    ]
    versions = {"opset_imports": opsets, "ir_version": _IR_VERSION}
    content = onnx.helper.make_model(body, producer_name="fastdist", **versions).SerializeToString()
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as staged:
            staged.write_bytes(content)


def _encoded(graph: Graph, inputs: ArrayInputs) -> str:
    x, scaling = graph.input("x", np.float32, inputs.stored_shape), inputs.scaling
    if inputs.dtype is None:
        return x
    if inputs.examples(np.empty((0, *inputs.stored_shape)), "x").channels_first:
        x = graph("Transpose", x, perm=[0, 2, 3, 1])
    x = graph("Reshape", x, [-1, *inputs.shape])
    offset, scale = scaling.means or scaling.low, scaling.deviations or (scaling.high - scaling.low) or 1
    return graph("Div", graph("Sub", x, np.array(offset, np.float32)), np.array(scale, np.float32))


def _encoded_table(graph: Graph, inputs: TableInputs) -> str:
    parts = []
    for feature in inputs.features:
        name = feature.name + "_input" * (feature.name in ("label", "probabilities", "prediction", ""))
        x = graph("Reshape", graph.input(name, object if feature.categories else np.float32, ()), [-1, 1])
        if feature.categories is None:
            for number in numbers_among(inputs.missing):
                x = graph("Where", graph("Equal", x, np.float32(number)), np.float32(np.nan), x)
            x = graph("Div", graph("Sub", x, np.float32(feature.mean)), np.float32(feature.deviation))
            parts.append(graph("Where", graph("IsNaN", x), np.float32(0), x))
            continue
        spellings = {
            "": (*MISSING, *inputs.missing),
            "true": ("true", "True", "TRUE"),
            "false": ("false", "False", "FALSE"),
        }
        places = {
            key: place for place, text in enumerate(feature.categories) for key in spellings.get(text, ())
        } | {text: place for place, text in enumerate(feature.categories)}
        table = {"keys_strings": list(places), "values_int64s": list(places.values()), "default_int64": -1}
        matches = graph(
            "Equal",
            graph("LabelEncoder", x, domain="ai.onnx.ml", **table),
            np.arange(len(feature.categories)),
        )
        parts.append(graph("Cast", matches, to=onnx.TensorProto.FLOAT))
    return graph("Concat", *parts, axis=1)


def _decode(graph: Graph, targets: Targets, y: str, shape: Shape) -> None:
    if isinstance(targets, Classes):
        labels = np.array(targets.texts(), object) if targets.labels.dtype.kind in "SUO" else targets.labels
        graph.output(
            "label", graph("Gather", labels, graph("ArgMax", y, axis=1, keepdims=0)), labels.dtype, ()
        )
        graph.output("probabilities", graph("Softmax", y, axis=1), np.float32, shape)
        return
    if targets.means is not None:
        y, shape = (
            graph(
                "Add",
                graph("Mul", y, np.array(targets.deviations, np.float32)),
                np.array(targets.means, np.float32),
            ),
            targets.shape,
        )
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
