"""Nested state as JSON beside a flat dict of arrays, and back. Nothing is pickled."""

import math
import sys
from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._backend import CPU, move
from fastdist._backend.devices import is_gpu_array
from fastdist._checkpoint.container import SAVED_DTYPES, Arrays, dtype_named
from fastdist._ops.layout import dense_order
from fastdist._strategy.storage import combine_rows, storage_of
from fastdist._strategy.variable import Variable
from fastdist._util.arguments import choice
from fastdist.nn._layer import Layer, named_variables

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")  # nobody holds a tensor without having imported torch
    return torch is not None and isinstance(value, torch.Tensor)


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | Variable) or is_gpu_array(value) or is_tensor(value)


def to_numpy(value: Any) -> NDArray[Any]:
    """Return anything that `is_array` as a NumPy array, which may share the original's memory."""
    if isinstance(value, Variable):
        return storage_of(value).state().value
    if is_tensor(value):
        torch = sys.modules["torch"]
        tensor = value.detach().cpu().resolve_conj().resolve_neg()
        if tensor.dtype == torch.bfloat16:
            return tensor.view(torch.int16).numpy().view(dtype_named("bfloat16"))
        return tensor.numpy()
    return move(value, CPU)


def to_tensor(array: NDArray[Any]) -> Any:
    torch = sys.modules["torch"]
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def on_read_variables(value: Any) -> dict[str, Variable]:
    """Return a layer's "on_read" variables by name. Its state dict has only this rank's part of them."""
    variables = named_variables(value) if isinstance(value, Layer) else {}
    return {name: variable for name, variable in variables.items() if storage_of(variable).on_read}


class Encoding:
    """Turns objects into JSON nodes, and collects their arrays under their paths."""

    def __init__(self) -> None:
        self.arrays: Arrays = {}
        self.scalars: set[str] = set()  # the arrays that stand for plain values
        self.states: dict[str, Any] = {}  # the nodes of generators and state dicts
        self.replicas: dict[str, int] = {}  # for each array with a row for each replica, their number in all
        self.rounds_alike = True  # False for variables on both CPUs and GPUs, whose last bits differ
        self.version = 1  # the first format that has all these nodes

    def encode(self, value: Any, path: str) -> Any:
        """Return the node of a value, and keep its arrays under names that start with `path`."""
        if isinstance(value, Variable):
            return self._variable(value, path)
        if is_tensor(value):
            return {"tensor": self._store(to_numpy(value), path), **_memory_order(value)}
        if is_array(value):
            return {"array": self._store(to_numpy(value), path)}
        if isinstance(value, np.generic) and value.dtype.name in SAVED_DTYPES:
            name = self._store(np.asarray(value), path)
            self.scalars.add(name)
            return {"scalar": name}
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, np.random.Generator) and type(value.bit_generator).__name__ in _BIT_GENERATORS:
            self.version = 3
            self.states[path] = {"generator": self.encode(value.bit_generator.state, path)}
            return self.states[path]
        if hasattr(value, "state_dict"):
            self.states[path] = self.encode(self._state_of(value), path)
            return self.states[path]
        if isinstance(value, list | tuple):
            items = [self.encode(item, f"{path}/{index}") for index, item in enumerate(value)]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, Mapping):
            pairs = [[self.encode(k, path), self.encode(v, f"{path}/{k}")] for k, v in value.items()]
            if hasattr(value, "_metadata"):  # where torch keeps its modules' versions
                return {"versioned_dict": [pairs, self.encode(value._metadata, path)]}
            return {"counter" if isinstance(value, Counter) else "dict": pairs}
        raise TypeError(
            f"cannot save {path!r}, a {type(value).__name__}. A checkpoint holds arrays, Variables, NumPy's "
            "Generators, JSON values and objects with state_dict(); convert it to one of those."
        )

    def _state_of(self, value: Any) -> Any:
        """Return an object's state dict, with a layer's "on_read" variables in place of their values."""
        state = value.state_dict()
        variables = named_variables(value) if isinstance(value, Layer) else {}
        for name, variable in variables.items():
            self._note_cluster(variable)
            if storage_of(variable).on_read and name in state:
                state[name] = variable
        return state

    def _note_cluster(self, variable: Variable) -> None:
        cluster = storage_of(variable).cluster
        if cluster is not None and not cluster.rounds_alike:
            self.rounds_alike = False

    def _variable(self, variable: Variable, path: str) -> dict[str, Any]:
        self._note_cluster(variable)
        storage = storage_of(variable)
        if storage.on_read and storage.cluster is not None:
            own = storage.originals() if storage.replica() is None else [storage.current()]
            name = self._store(np.stack([move(array, CPU) for array in own]), path)
            self.replicas[name] = storage.cluster.size
            self.version = 3
            return {
                "replicas": name,
                "aggregation": storage.aggregation,
                "debias_weight": storage.debias_weight,
            }
        state = storage.state()
        node = {"array": self._store(state.value, path), "debias_weight": state.debias_weight}
        if state.remainder is not None:
            node["remainder"] = self._store(state.remainder, f"{path}/remainder")
        return node

    def _store(self, array: NDArray[Any], name: str) -> str:
        """Keep an array for the file, and return the unique name that it gets there."""
        if array.dtype.name not in SAVED_DTYPES or isinstance(array, np.ma.MaskedArray):
            raise TypeError(
                f"cannot save {name!r}, a {type(array).__name__} of {array.dtype}. Arrays must be plain ones "
                "of booleans or numbers; save strings as a list."
            )
        while name in self.arrays or name == "__metadata__":  # {"a/b": x, "a": {"b": y}} has one path twice
            name += "'"
        self.arrays[name] = array
        return name


def _memory_order(tensor: Any) -> dict[str, list[int]]:
    """Return a node's entry for a tensor's order in memory, on which a fused optimizer depends."""
    if tensor.is_contiguous():
        return {}
    return {"order": list(dense_order(tuple(tensor.shape), tensor.stride(), 1)[0])}


def holds_variables(node: Any) -> bool:
    """Return whether a Variable was saved in this node, or in the containers in it."""
    if isinstance(node, dict):
        return "debias_weight" in node or any(map(holds_variables, node.values()))
    return isinstance(node, list) and any(map(holds_variables, node))


def child_nodes(node: Any, arrays: Arrays) -> dict[Any, Any]:
    """Return the nodes of a container's items, by key or position. Any other node has none."""
    match node:
        case list(items) | {"tuple": items}:
            return dict(enumerate(items))
        case {"dict": pairs} | {"counter": pairs} | {"versioned_dict": [pairs, _]}:
            return {decode(key, arrays): child for key, child in pairs}
    return {}


def decode(node: Any, arrays: Arrays) -> Any:
    """Return the value that a node stands for. An object comes back as its state dict."""
    if isinstance(node, list):
        return [decode(item, arrays) for item in node]
    match node:
        case {"array": name}:
            return arrays[name]
        case {"replicas": name, "aggregation": how}:
            rows = arrays[name]
            if how is None and (rows != rows[:1]).any():
                return rows  # they differ, and nothing says how to combine them
            return combine_rows(rows, how)
        case {"generator": bits}:
            return _generator(decode(bits, arrays))
        case {"tensor": name, "order": order} if sys.modules.get("torch"):
            in_memory_order = to_tensor(arrays[name]).permute(order).contiguous()
            return in_memory_order.permute(np.argsort(order).tolist())
        case {"tensor": name}:
            return to_tensor(arrays[name]) if sys.modules.get("torch") else arrays[name]
        case {"scalar": name}:
            return arrays[name][()]
        case {"float": text}:
            return float(text)
        case {"tuple": items}:
            return tuple(decode(items, arrays))
        case {"dict": pairs}:
            return dict(decode(pairs, arrays))
        case {"counter": pairs}:
            return Counter(dict(decode(pairs, arrays)))
        case {"versioned_dict": [pairs, versions]}:
            state: Any = OrderedDict(decode(pairs, arrays))
            state._metadata = decode(versions, arrays)
            return state
    return node


def _generator(state: dict[str, Any]) -> "np.random.Generator":
    bits = getattr(np.random, choice("bit_generator", state["bit_generator"], _BIT_GENERATORS))()
    bits.state = state
    return np.random.Generator(bits)
