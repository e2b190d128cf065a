"""IDX, .npy and .npz files. No memory is taken for a size that only a header claims."""

import gzip
import io
import math
import mmap
import os
import struct
import tokenize
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
from numpy.typing import NDArray

from fastdist._data.errors import DataError
from fastdist._data.sharing import PendingArray
from fastdist._util.files import reason

_IDX_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_LARGEST_DEFLATE_RATIO = 1032
_LONGEST_NPY_HEADER = 1 << 14
_CHUNK = 1 << 18


@dataclass(frozen=True)
class _Header:
    """What a file's header says of its array. `size` is the header's own length in bytes."""

    size: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    order: Literal["C", "F"] = "C"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def mismatch(self, name: object, held: object) -> DataError:
        return DataError(
            f"{name} is truncated or damaged: its header claims {self.nbytes} bytes "
            f"({self.dtype.name} of shape {self.shape}), but it holds {held}."
        )

    def array(self, name: object, buffer: Any, offset: int) -> NDArray[Any]:
        if len(buffer) - offset != self.nbytes:
            raise self.mismatch(name, len(buffer) - offset)
        try:
            return np.ndarray(self.shape, self.dtype, buffer, offset, order=self.order)
        except (ValueError, TypeError) as error:
            raise DataError(f"{name} is damaged: no array has the shape {self.shape}.") from error


def read_idx(path: Path) -> NDArray[Any] | PendingArray:
    """Map an IDX file. If it is gzipped, whatever its name, plan to decode it instead."""
    with _reading(path), path.open("rb") as file:
        if not file.peek(2).startswith(b"\x1f\x8b"):
            return _map(file, _idx_header(file, path), path)
        limit = os.fstat(file.fileno()).st_size * _LARGEST_DEFLATE_RATIO
    with _gunzipped(path) as stream:
        header = _idx_header(stream, path)
    if header.nbytes > limit:
        raise header.mismatch(path, f"at most {limit}")
    return _pending(lambda: _gunzipped(path), header, str(path))


@contextmanager
def _gunzipped(path: Path) -> Iterator[Any]:
    from zlib_ng import gzip_ng  # twice as fast as gzip, and every rank waits for it

    with _reading(path), gzip_ng.GzipFile(path) as stream:
        yield stream


def read_npy(path: Path) -> NDArray[Any]:
    """Map an .npy file."""
    with _reading(path), path.open("rb") as file:
        return _map(file, _npy_header(file, path), path)


def npz_members(path: Path) -> list[str]:
    with _reading(path):
        path.stat()
        if not zipfile.is_zipfile(path):
            raise DataError(
                f"{path} is not an .npz file, or is truncated. "
                "For IDX or .npy files, pass the folder that holds them; a table must end in .csv, .tsv, "
                ".xlsx or .parquet, and HDF5 in .h5."
            )
        with zipfile.ZipFile(path) as archive:
            return archive.namelist()


def read_npz_member(path: Path, member: str) -> PendingArray:
    name = f"{member.removesuffix('.npy')} in {path}"

    @contextmanager
    def opened() -> Iterator[Any]:
        with _reading(name), zipfile.ZipFile(path) as archive, archive.open(member) as stream:
            yield stream

    with opened() as stream, zipfile.ZipFile(path) as archive:
        header = _npy_header(stream, name)
        held = archive.getinfo(member).file_size - header.size
    if held != header.nbytes:
        raise header.mismatch(name, held)
    return _pending(opened, header, name)


def release_pages(array: NDArray[Any]) -> None:
    """Hand a mapped file's pages back to the system's cache, so that a pass over it holds none."""
    if isinstance(array.base, mmap.mmap) and not array.flags.writeable:  # a private copy would be lost
        array.base.madvise(mmap.MADV_DONTNEED)


@contextmanager
def _reading(name: object) -> Iterator[None]:
    """Turn any failure to read the file into a DataError."""
    try:
        yield
    except DataError:
        raise
    except MemoryError:
        raise DataError(f"{name} does not fit in memory. Save it as .npy, which is mapped.") from None
    except Exception as error:  # each of zipfile's decompressors has its own, and new Pythons bring more
        raise DataError(f"cannot read {name}: {reason(error)}") from error


def _idx_header(stream: IO[bytes] | gzip.GzipFile, name: object) -> _Header:
    magic = stream.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_DTYPES:
        raise DataError(f"{name} is not an IDX file: it starts with {magic!r}.")
    dtype_code, axes = magic[2], magic[3]
    extents = stream.read(4 * axes)
    if len(extents) < 4 * axes:
        raise DataError(f"{name} is truncated: it ends inside its header.")
    shape = struct.unpack(f">{axes}I", extents)
    return _Header(4 + len(extents), shape, np.dtype(_IDX_DTYPES[dtype_code]))


def _npy_header(stream: IO[bytes], name: object) -> _Header:
    start = io.BytesIO(stream.read(_LONGEST_NPY_HEADER))  # a header also claims its own length
    npy: Any = np.lib.format
    try:
        major, _ = npy.read_magic(start)
        read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(start)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        raise DataError(f"{name} is not an .npy array, or is damaged. Write it with numpy.save.") from error
    if dtype.hasobject:
        raise DataError(
            f"{name} holds pickled Python objects, which are never loaded. "
            "Save it as numbers or strings, as with array.astype(float) or array.astype(str)."
        )
    if min(shape, default=0) < 0 or dtype.itemsize == 0:
        raise DataError(f"{name} is damaged: no array of {dtype} has the shape {shape}.")
    return _Header(start.tell(), shape, dtype, "F" if fortran else "C")


def _map(file: IO[bytes], header: _Header, name: object) -> NDArray[Any]:
    return header.array(name, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), header.size)


def _pending(opened: Callable[[], AbstractContextManager[Any]], header: _Header, name: str) -> PendingArray:
    def fill(array: NDArray[Any], part: int, parts: int) -> None:
        """Decode the whole stream as part 0. Reading on to its end makes it verify its checksum."""
        if part > 0:
            return
        with opened() as stream:
            buffer = array.reshape(-1, order="A").view(np.uint8)
            filled = 0
            stream.read(header.size)
            for chunk in iter(lambda: stream.read(_CHUNK), b""):
                if filled + len(chunk) > header.nbytes:
                    raise header.mismatch(name, "more")
                buffer[filled : filled + len(chunk)] = np.frombuffer(chunk, np.uint8)
                filled += len(chunk)
        if filled != header.nbytes:
            raise header.mismatch(name, filled)

    return PendingArray(name, header.shape, header.dtype, fill, header.order)
