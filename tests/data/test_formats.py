import gzip
import io
import struct
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from fastdist._comm import ALONE
from fastdist._data.errors import DataError
from fastdist._data.readers import npy as formats
from fastdist._data.readers.npy import npz_members, read_npy
from fastdist._data.sharing import HostReaders
from tests.data.files import IDX_CODES, idx_bytes

idx_arrays = hnp.arrays(st.sampled_from(list(IDX_CODES)), hnp.array_shapes(min_dims=0, min_side=0))
VALUES = np.arange(24, dtype=np.int16).reshape(2, 3, 4)


def stored(tmp_path, content):
    path = tmp_path / "file"
    path.unlink(missing_ok=True)  # an earlier example may still map it
    path.write_bytes(content)
    return path


def npy_bytes(array, claimed_shape=None):
    file = io.BytesIO()
    header = {"descr": array.dtype.str, "fortran_order": False, "shape": claimed_shape or array.shape}
    np.lib.format.write_array_header_1_0(file, header)
    return file.getvalue() + array.tobytes()


def npz_bytes(member, compression=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        archive.writestr(zipfile.ZipInfo("x.npy"), member, compression)
    return file.getvalue()


def decoded(planned):
    return HostReaders(ALONE, None, [0]).decode({"array": planned})["array"]


def read_idx(path):
    return decoded(formats.read_idx(path))


def read_npz_member(path, member):
    return decoded(formats.read_npz_member(path, member))


def read_npz(path):
    return [read_npz_member(path, member) for member in npz_members(path)]


@given(idx_arrays, st.booleans())
def test_idx_files_of_every_type_read_back(tmp_path, array, gzipped):
    result = read_idx(stored(tmp_path, (gzip.compress if gzipped else bytes)(idx_bytes(array))))
    np.testing.assert_array_equal(result.astype(result.dtype.newbyteorder("=")), array, strict=True)


def test_an_archive_may_have_several_members_and_padding(tmp_path):
    content = idx_bytes(VALUES)
    archive = gzip.compress(content[:5]) + gzip.compress(content[5:]) + bytes(100)
    assert read_idx(stored(tmp_path, archive)).tolist() == VALUES.tolist()


@st.composite
def mangled_idx(draw):
    content = bytearray(idx_bytes(draw(idx_arrays)))
    for _ in range(draw(st.integers(0, 3))):
        content[draw(st.integers(0, min(len(content), 16) - 1))] = draw(st.integers(0, 255))
    return bytes(content[: draw(st.none() | st.integers(0, len(content)))]) + draw(st.binary(max_size=2))


@settings(max_examples=300)
@given(mangled_idx() | st.binary(), st.booleans())
def test_idx_reader_accepts_only_what_it_can_account_for_byte_by_byte(tmp_path, content, gzipped):
    try:
        array = read_idx(stored(tmp_path, (gzip.compress if gzipped else bytes)(content)))
    except DataError as error:
        assert str(tmp_path) in str(error)
    else:
        assert idx_bytes(array) == content


@pytest.mark.parametrize(
    ("content", "read"),
    [
        (gzip.compress(idx_bytes(VALUES), mtime=0), lambda path: [read_idx(path)]),
        (npz_bytes(npy_bytes(VALUES)), read_npz),
        (npz_bytes(npy_bytes(VALUES), zipfile.ZIP_DEFLATED), read_npz),
    ],
    ids=["gzip", "npz", "compressed npz"],
)
def test_a_damaged_archive_is_refused_or_still_right(tmp_path, content, read):
    refused = 0
    for at in range(len(content)):
        for damaged in (content[:at], content[:at] + bytes([content[at] ^ 0x55]) + content[at + 1 :]):
            try:
                arrays = read(stored(tmp_path, damaged))
            except DataError:
                refused += 1
            else:
                assert all(np.array_equal(array, VALUES) for array in arrays)
    assert refused > len(content)


@given(st.integers(0, 80), st.sampled_from(b"\0\n\xff(),-19'{}[VOU"))
@settings(max_examples=300)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_a_damaged_npy_header_never_escapes_as_another_error(tmp_path, at, byte):
    content = bytearray(npy_bytes(VALUES))
    content[at] = byte
    try:
        array = read_npy(stored(tmp_path, content))
    except DataError as error:
        assert str(tmp_path) in str(error)
    else:
        assert array.tobytes() == VALUES.tobytes()


def lying_zip(claimed_bytes):
    """The archive's own directory backs the header's claim."""
    member = npy_bytes(VALUES, (claimed_bytes // 2,))
    content = bytearray(npz_bytes(member, zipfile.ZIP_DEFLATED))
    size = claimed_bytes + len(member) - VALUES.nbytes
    struct.pack_into("<I", content, content.index(b"PK\x01\x02") + 24, size)
    return content


HUGE_IDX = struct.pack(">HBB3I", 0, 8, 3, 2**31, 2**31, 2**31)
NOISE = np.random.default_rng(0).bytes(200_000)


@pytest.mark.parametrize(
    ("content", "read"),
    [
        (HUGE_IDX + b"abc", read_idx),
        (gzip.compress(HUGE_IDX + b"abc"), read_idx),
        (gzip.compress(struct.pack(">HBBI", 0, 8, 1, 10**8) + NOISE), read_idx),
        (gzip.compress(struct.pack(">HBBI", 0, 8, 1, 1) + bytes(10**7), 1), read_idx),
        (npy_bytes(VALUES, (10**9,)), read_npy),
        (npy_bytes(VALUES, (-4, -6)), read_npy),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\x7f{}", read_npy),
        (npz_bytes(npy_bytes(VALUES, (10**9,))), read_npz),
        (lying_zip(2**30), read_npz),
    ],
    ids=lambda value: getattr(value, "__name__", "file"),
)
def test_a_false_claim_is_refused_without_allocating_it(tmp_path, content, read):
    path = stored(tmp_path, content)
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match="damaged"):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


class Tripwire:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize(("save", "read"), [(np.save, read_npy), (np.savez, read_npz)])
def test_pickled_objects_are_refused_unopened(tmp_path, save, read):
    with (tmp_path / "file").open("wb") as file:
        save(file, np.array([Tripwire(tmp_path / "tripped")]))
    with pytest.raises(DataError, match="pickled"):
        read(tmp_path / "file")
    assert not (tmp_path / "tripped").exists()
