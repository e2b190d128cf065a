"""What checkpoints and model files share: a safetensors file with a kind, a version and a checksum."""

import contextlib
import hashlib
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdist._backend.arrays import as_bytes
from fastdist._checkpoint.errors import CheckpointError
from fastdist._util.files import reason, replacing

CHECKPOINT, MODEL = "fastdist checkpoint", "fastdist model"
FORMAT_VERSIONS = {CHECKPOINT: 3, MODEL: 4}  # the latest; all earlier ones are read
DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
# The format has no complex128, so complex arrays are stored as pairs of floats, and listed in a field.
SAVED_DTYPES = {*DTYPES.values(), "complex64", "complex128"}
_LARGEST_HEADER = 100_000_000  # safetensors' own limit

Arrays = dict[str, NDArray[Any]]


class Contents(NamedTuple):
    """A file as it was read, not yet verified."""

    arrays: Arrays
    metadata: dict[str, str]


def dtype_named(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        raise CheckpointError("bfloat16 arrays need the ml_dtypes package: pip install ml_dtypes") from None
    return np.dtype(ml_dtypes.bfloat16)


def write(path: Path, kind: str, arrays: Arrays, fields: Mapping[str, Any], version: int = 1) -> None:
    """Write the arrays, with each field as JSON in the metadata.

    A checkpoint gets the lowest format version, from `version` up, that can hold it, so that older releases
    can read it if possible.
    """
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    # safetensors writes an array's memory as it lies, whatever the strides.
    dense = {name: np.asarray(a, a.dtype.newbyteorder("="), order="C") for name, a in arrays.items()}
    complex_names = [name for name, array in dense.items() if array.dtype.kind == "c"]
    for name in complex_names:
        dense[name] = dense[name][..., None].view(dense[name].real.dtype)
    if complex_names:
        fields = {**fields, "complex": complex_names}
        version = max(version, 2)
    if kind != CHECKPOINT:
        version = FORMAT_VERSIONS[kind]
    metadata = {name: json.dumps(value, allow_nan=False) for name, value in fields.items()}
    metadata |= {"kind": kind, "format_version": str(version)}
    metadata["checksum"] = _checksum(dense, metadata)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as staged:
            save_file(dense, staged, metadata)
            _sort_metadata(staged, metadata)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"cannot write {path}: {reason(error)}") from error


def _sort_metadata(path: Path, metadata: dict[str, str]) -> None:
    """Sort a file's metadata in place, so that equal contents give equal files. safetensors shuffles it."""
    opening = b'{"__metadata__":'
    with path.open("r+b") as file:
        file.seek(8)
        if file.read(len(opening)) == opening:
            # It is all printable ASCII, so any order has the same length.
            file.write(json.dumps(metadata, separators=(",", ":"), sort_keys=True).encode())


def read(path: Path, kind: str) -> Contents:
    """Read a file of that kind straight into new arrays, without verifying its checksum.

    safetensors' own reader would copy the arrays, and panic if memory ran out.
    """
    try:
        with path.open("rb") as file:
            entries, metadata = _header(file, path)
            _check_kind(metadata, path, kind)
            versions = [str(number) for number in range(1, FORMAT_VERSIONS[kind] + 1)]
            if metadata.get("format_version") not in versions:
                raise _unknown_version(file, entries, metadata, path, versions)
            arrays = _read_arrays(file, entries, path)
    except (OSError, ValueError, MemoryError) as error:
        raise CheckpointError(f"cannot read {path}: {reason(error)}") from error
    return Contents(arrays, metadata)


def _read_arrays(file: IO[bytes], entries: dict[str, Any], path: Path) -> Arrays:
    layout = _layout(entries, os.fstat(file.fileno()).st_size - file.tell(), path)
    arrays = {name: np.empty(shape, dtype) for name, (shape, dtype) in layout.items()}
    for array in arrays.values():
        file.readinto(as_bytes(array).data)  # type: ignore[attr-defined]
    return arrays


def _unknown_version(
    file: IO[bytes], entries: dict[str, Any], metadata: dict[str, str], path: Path, versions: list[str]
) -> CheckpointError:
    """Return the error for a version that we do not know, which means a newer file or a damaged one.

    The file is damaged if its checksum would be right with one of the known `versions`.
    """
    others = {name: text for name, text in metadata.items() if name != "checksum"}
    version = metadata.get("format_version")
    is_damaged = not str(version).isdecimal()
    with contextlib.suppress(CheckpointError):  # a newer format may have other dtypes
        arrays = _read_arrays(file, entries, path)
        checksums = [_checksum(arrays, others | {"format_version": known}) for known in versions]
        is_damaged = is_damaged or metadata.get("checksum") in checksums
    if is_damaged:
        return CheckpointError(f"{path} is damaged: its format version is {version!r}. Use an earlier copy.")
    return CheckpointError(
        f"{path} has format version {version}, and this fastdist reads up to {versions[-1]}. "
        "Load it with a newer fastdist."
    )


def parse(contents: Contents, path: Path) -> tuple[Arrays, dict[str, Any]]:
    """Verify the checksum of what `read` returned, and return its arrays and fields."""
    arrays, metadata = dict(contents.arrays), dict(contents.metadata)
    if metadata.pop("checksum", None) != _checksum(arrays, metadata):
        raise CheckpointError(f"{path} is damaged: its checksum does not match. Use an earlier copy.")
    del metadata["kind"], metadata["format_version"]
    fields = {name: json.loads(text) for name, text in metadata.items()}
    for name in fields.pop("complex", ()):
        pairs = arrays[name]
        arrays[name] = pairs.view(f"c{2 * pairs.itemsize}")[..., 0]
    return arrays, fields


def _header(file: IO[bytes], path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """Read a safetensors header, and return its entries for the arrays, and its metadata."""
    size = int.from_bytes(file.read(8), "little")
    try:
        entries = json.loads(file.read(size) if size <= _LARGEST_HEADER else b"")
        return entries, dict(entries.pop("__metadata__", None) or {})
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise CheckpointError(f"{path} is not a safetensors file, or is truncated or damaged.") from None


def _layout(entries: dict[str, Any], size: int, path: Path) -> dict[str, tuple[list[int], np.dtype[Any]]]:
    """Return each array's shape and dtype, in the file's order.

    The arrays must fill the `size` bytes exactly, so a false header is refused before it costs any memory.
    """
    layout, end = {}, 0
    try:
        for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
            shape, dtype = entry["shape"], dtype_named(DTYPES[entry["dtype"]])
            if not all(type(extent) is int and extent >= 0 for extent in shape):
                raise ValueError(f"{name!r} has the shape {shape}")
            start, end = end, end + math.prod(shape) * dtype.itemsize
            if entry["data_offsets"] != [start, end]:
                raise ValueError(f"{name!r} is out of place")
            layout[name] = shape, dtype
        if end != size:
            raise ValueError(f"its arrays need {end:,} bytes, and have {size:,}")
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} is truncated or damaged ({error}). Use an earlier copy.") from error
    return layout


def _check_kind(metadata: dict[str, str], path: Path, kind: str) -> None:
    found = metadata.get("kind")
    if found not in (CHECKPOINT, MODEL) and {"format_version", "checksum"} <= metadata.keys():
        raise CheckpointError(f"{path} is damaged: its kind is {found!r}. Use an earlier copy.")
    if found not in (CHECKPOINT, MODEL):
        raise CheckpointError(f"{path} is not a {kind}: it is a safetensors file from another program.")
    if found != kind:
        raise CheckpointError(f"{path} is a {found}, not a {kind}. A run's folder holds one of each.")


def _checksum(arrays: Arrays, metadata: dict[str, str]) -> str:
    """Return a checksum of the contents. It ignores their layout, which safetensors is free to choose."""
    names = sorted(arrays)
    forms = [[name, arrays[name].dtype.name, arrays[name].shape] for name in names]
    outline = [sorted(metadata.items()), forms]
    digest = hashlib.sha256(json.dumps(outline).encode())
    for name in names:
        digest.update(as_bytes(arrays[name]).data)
    return f"sha256:{digest.hexdigest()}"
