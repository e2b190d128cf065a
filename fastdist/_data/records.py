"""Examples as a PyTorch module takes them. Those of several inputs are records, with a field for each."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._data.errors import DataError
from fastdist._data.examples import Examples, Scaling, Survey, host_array, require_shape
from fastdist._data.inputs import ArrayInputs
from fastdist._data.lazy import is_lazy
from fastdist._util.from_json import require

_NUMBERS = re.compile("bool|u?int(8|16|32|64)|float(16|32|64)")


def parts_of(x: Any) -> dict[str, Any] | None:
    """Return a module's several inputs by their names or their positions, or None if `x` is one input."""
    if isinstance(x, tuple):
        return {str(place): part for place, part in enumerate(x)}
    return {str(name): part for name, part in x.items()} if isinstance(x, Mapping) else None


def records(parts: dict[str, NDArray[Any]], name: str) -> NDArray[Any]:
    """Join arrays, whose first axes are the examples, into one array with a field for each."""
    lengths = {array.shape[:1] for array in parts.values()}
    if len(lengths) != 1 or () in lengths:
        shapes = {part: array.shape for part, array in parts.items()}
        raise DataError(f"{name} has inputs of the shapes {shapes}, but each needs a row for every example.")
    layout = [(part, array.dtype, array.shape[1:]) for part, array in parts.items()]
    joined = np.empty(len(next(iter(parts.values()))), layout)
    for part, array in parts.items():
        joined[part] = array
    return joined


@dataclass(frozen=True)
class Part:
    """One of a module's inputs. The name is its position, or its key."""

    name: str
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class TensorInputs(ArrayInputs):
    """Inputs that reach a module unscaled. The `shape` of a record is the number of its values."""

    parts: tuple[Part, ...] = ()
    are_records: bool = False

    @classmethod
    def of(cls, examples: Examples, scaling: Scaling) -> "TensorInputs":
        shape, stored = examples.shape, examples.stored
        return cls(shape, shape, scaling, None, None, _parts(stored), bool(stored.dtype.names))

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> ArrayInputs:
        self = super().from_json(fields)
        assert isinstance(self, cls)
        for part in self.parts:
            require_shape(part.shape, "the shape of each of inputs.parts")
            require(_NUMBERS.fullmatch(part.dtype), "inputs.parts has a dtype that is not of numbers")
        size = sum(math.prod(part.shape) for part in self.parts)
        require(size == math.prod(self.shape), "inputs.parts do not add up to inputs.shape")
        return self

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {"kind": "tensors"}

    def examples(self, x: Any, name: str) -> Examples:
        """Take examples of any lengths or sizes: only the module knows which it can run on."""
        if is_lazy(x) and len(x) and isinstance(x[0], tuple | Mapping):
            raise DataError(f"{name} is a Dataset, but the model takes tensors. Stack its examples.")
        parts = parts_of(x)
        if not self.are_records:
            examples = Examples.as_given(x, name)
            if len(examples.shape) != len(self.shape):
                examples.exactly(self.shape, "the model takes")
            return examples
        if parts is None:
            raise DataError(f"{name} is a {type(x).__name__}, but the model takes {_listing(self.parts)}.")
        axes = {part.name: len(part.shape) for part in self.parts}
        # A collator adds the labels to its batches, but they are no input.
        parts = {key: part for key, part in parts.items() if key != "labels" or key in axes}
        arrays = {part: Examples.as_given(host_array(a, name), name).stored for part, a in parts.items()}
        joined = records(arrays, name)
        found = _parts(joined)
        if {part.name: len(part.shape) for part in found} != axes:
            raise DataError(f"{name} has {_listing(found)}, but the model takes {_listing(self.parts)}.")
        return Examples(name, joined, shape_of(joined))

    def units_warning(self, examples: Examples, survey: Survey) -> str | None:
        """Warn only of one input of floats or bytes. Records mix units, and token numbers have none."""
        has_unit = not self.are_records and self.parts[0].dtype.startswith(("float", "uint8"))
        return super().units_warning(examples, survey) if has_unit else None


def shape_of(stored: Any) -> tuple[int, ...]:
    """Return the shape of one example. A record counts as one row of all its values."""
    if stored.dtype.names is None:
        return stored.shape[1:]
    return (sum(math.prod(part.shape) for part in _parts(stored)),)


def _parts(stored: Any) -> tuple[Part, ...]:
    dtype = stored.dtype
    if dtype.names is None:
        return (Part("x", dtype.name, stored.shape[1:]),)
    return tuple(Part(name, dtype[name].base.name, dtype[name].shape) for name in dtype.names)


def _listing(parts: tuple[Part, ...]) -> str:
    shapes = {part.name: part.shape for part in parts}
    are_positional = "0" in shapes
    return f"inputs whose examples have the shapes {tuple(shapes.values()) if are_positional else shapes}"
