"""One batch, which is an array or a nest of arrays: checking it, and describing it to other ranks."""

import collections
from typing import Any

import numpy as np

from fastdist._backend.arrays import checksum, refuse_masked
from fastdist._backend.devices import is_gpu_array
from fastdist._strategy.values import is_nest, leaves, map_leaves


def as_batch(batch: Any) -> Any:
    """Return the batch with an array at every leaf."""
    if type(batch) is tuple and set(map(type, batch)) == {np.ndarray}:  # the usual case
        return batch
    refuse_masked("A batch", batch)
    _refuse_lists_of_examples(batch)
    return map_leaves(lambda items: items[0] if is_gpu_array(items[0]) else np.asarray(items[0]), [batch])


def _refuse_lists_of_examples(batch: Any) -> None:
    """Raise if a list of arrays could be a batch's examples. Taken for its fields, each would be cut up."""
    if isinstance(batch, list) and all(type(item) is np.ndarray for item in batch):
        # Arrays that are unlike each other, as [x, y], can only be fields.
        is_ambiguous = len(batch) > 1 and len({(item.shape[1:], item.dtype) for item in batch}) == 1
    else:
        is_ambiguous = _has_ambiguous_field(batch)
    if is_ambiguous:
        raise ValueError(
            "A batch has a list of arrays, which may be its examples or its fields. Join examples with "
            "np.stack, and put fields in a tuple or a dict."
        )


def _has_ambiguous_field(batch: Any) -> bool:
    """Return whether a field of the batch is a list of arrays that could have an item for each example."""
    fields = _fields(tuple(batch) if isinstance(batch, list) else batch)
    lists = [field for field in fields if isinstance(field, list) and is_nest(field)]
    lengths = {(len(field),) if isinstance(field, list) else np.shape(field)[:1] for field in fields}
    # Both readings fit only if every list has as many items as every array has rows.
    if not lists or len(lengths) != 1:
        return False
    # If everything has a single row, nothing is cut, and the reading does not matter.
    lists_have_single_rows = all(np.shape(leaf)[:1] == (1,) for field in lists for leaf in leaves(field))
    return not (lists_have_single_rows and lengths == {(1,)})


def _fields(batch: Any) -> list[Any]:
    """Return what is in a batch's tuples and dicts, with each list as one item."""
    if not isinstance(batch, tuple | dict):
        return [batch]
    items = batch.values() if isinstance(batch, dict) else batch
    return [field for item in items for field in _fields(item)]


def digest_of(batch: Any) -> list[Any]:
    """Return what stands for a batch's content. Ranks may have filled their dicts in different orders."""
    return sorted((array.shape, 0 if array.dtype.hasobject else checksum(array)) for array in leaves(batch))


def count_rows(batch: Any) -> int:
    shapes = [array.shape for array in leaves(batch)]
    if () in shapes or len({shape[0] for shape in shapes}) != 1:
        raise ValueError(
            f"A batch holds arrays of shapes {shapes}, but must hold arrays with the same number of rows."
        )
    return shapes[0][0]


def form_of(batch: Any) -> list[Any]:
    """Return a batch's nesting, dtypes and row shapes as JSON values, for `empty_batch`."""
    if isinstance(batch, dict):
        return ["dict", [[key, form_of(item)] for key, item in batch.items()]]
    if hasattr(batch, "_fields"):
        return ["namedtuple", form_of(batch._asdict())]
    if isinstance(batch, tuple | list):
        return ["list" if isinstance(batch, list) else "tuple", [form_of(item) for item in batch]]
    dtype = batch.dtype.name if batch.dtype.kind == "V" else batch.dtype.str  # bfloat16 has only a name
    return [dtype, batch.shape[1:]]


def empty_batch(form: list[Any]) -> Any:
    """Return a batch of that form with no rows."""
    kind, content = form
    if kind == "dict":
        return {key: empty_batch(item) for key, item in content}
    if kind == "namedtuple":
        fields = empty_batch(content)
        return collections.namedtuple("Batch", fields)(**fields)
    if kind == "list":
        return [empty_batch(item) for item in content]
    if kind == "tuple":
        return tuple(empty_batch(item) for item in content)
    return np.empty((0, *content), kind)
