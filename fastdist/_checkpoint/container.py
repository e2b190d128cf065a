"""What checkpoints and model files share: a safetensors file with a kind, a version and a checksum."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._checkpoint.errors import CheckpointError
from fastdist._files import reason, replacing

CHECKPOINT, MODEL = "fastdist checkpoint", "fastdist model"
FORMAT_VERSIONS = {CHECKPOINT: 1, MODEL: 2}  # the latest; all earlier ones are read
DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_LARGEST_HEADER = 100_000_000  # safetensors' own limit

Arrays = dict[str, NDArray[Any]]


def dtype_named(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        raise CheckpointError("bfloat16 arrays need the ml_dtypes package: pip install ml_dtypes") from None
    return np.dtype(ml_dtypes.bfloat16)


def write(path: Path, kind: str, arrays: Arrays, fields: Mapping[str, Any]) -> None:
    """Write the arrays, with each field as JSON in the metadata."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    # safetensors writes an array's memory as it lies, whatever the strides.
    dense = {name: np.asarray(a, a.dtype.newbyteorder("="), order="C") for name, a in arrays.items()}
    metadata = {name: json.dumps(value, allow_nan=False) for name, value in fields.items()}
    metadata |= {"kind": kind, "format_version": str(FORMAT_VERSIONS[kind])}
    metadata["checksum"] = _checksum(dense, metadata)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as staged:
            save_file(dense, staged, metadata)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"cannot write {path}: {reason(error)}") from error


def read(path: Path, kind: str) -> bytes:
    """The file's bytes, once its header shows that it is worth reading."""
    try:
        with path.open("rb", buffering=0) as file:
            size = int.from_bytes(file.read(8), "little")
            _check_kind(_metadata(file.read(size) if size <= _LARGEST_HEADER else b"", path), path, kind)
            file.seek(0)
            return file.read()
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {reason(error)}") from error


def parse(content: bytes, path: Path) -> tuple[Arrays, dict[str, Any]]:
    """The arrays and fields of what `read` returned."""
    from safetensors import SafetensorError, deserialize

    metadata = _metadata(content[8 : 8 + int.from_bytes(content[:8], "little")], path)
    try:
        arrays = {
            name: np.frombuffer(entry["data"], dtype_named(DTYPES[entry["dtype"]])).reshape(entry["shape"])
            for name, entry in deserialize(content)  # type: ignore[no-untyped-call, unused-ignore]
        }
    except (SafetensorError, KeyError, ValueError) as error:
        raise CheckpointError(f"{path} is truncated or damaged ({error}). Use an earlier copy.") from error
    if metadata.pop("checksum", None) != _checksum(arrays, metadata):
        raise CheckpointError(f"{path} is damaged: its checksum does not match. Use an earlier copy.")
    del metadata["kind"], metadata["format_version"]
    return arrays, {name: json.loads(text) for name, text in metadata.items()}


def _metadata(header: bytes, path: Path) -> dict[str, str]:
    try:
        return dict(json.loads(header).get("__metadata__") or {})
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise CheckpointError(f"{path} is not a safetensors file, or is truncated or damaged.") from None


def _check_kind(metadata: dict[str, str], path: Path, kind: str) -> None:
    found, version = metadata.get("kind"), str(metadata.get("format_version"))
    if found not in (CHECKPOINT, MODEL):
        raise CheckpointError(f"{path} is not a {kind}: it is a safetensors file from another program.")
    if found != kind:
        raise CheckpointError(f"{path} is a {found}, not a {kind}. A run's folder holds one of each.")
    if version not in map(str, range(1, FORMAT_VERSIONS[kind] + 1)):
        raise CheckpointError(
            f"{path} has format version {version}, and this fastdist reads up to {FORMAT_VERSIONS[kind]}. "
            "Load it with a newer fastdist."
        )


def _checksum(arrays: Arrays, metadata: dict[str, str]) -> str:
    """Covers the meaning and not the layout, which safetensors is free to choose."""
    names = sorted(arrays)
    outline = [sorted(metadata.items()), [[n, arrays[n].dtype.name, arrays[n].shape] for n in names]]
    digest = hashlib.sha256(json.dumps(outline).encode())
    for name in names:
        digest.update(arrays[name].reshape(-1).view(np.uint8).data)
    return f"sha256:{digest.hexdigest()}"
