import contextlib
import importlib.util
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import fastdist as fd
from fastdist._comm import ALONE
from fastdist._comm.agreement import gather_json
from fastdist._data.errors import DataError
from fastdist._data.loading import load_dataset
from tests.data.files import clean_arrays, write_hdf5, write_idx, write_npy, write_npz, write_pictures
from tests.support.launch import assert_check_passes, checks_in


@contextlib.contextmanager
def own_folder():
    """As on hosts with no shared file system."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@contextlib.contextmanager
def common_path(write):
    with own_folder() as folder:
        yield Path(gather_json(fd.world(), str(write(folder)) if fd.world().rank == 0 else None)[0])
        fd.world().barrier()


def write_csv(folder):
    (folder / "data.csv").write_text(
        "a,b,y\n" + "".join(f"{n % 7},{'uvw'[n % 3]},{n % 2}\n" for n in range(40))
    )
    return folder / "data.csv"


def check_one_rank_of_a_host_lists_a_folder_of_pictures():
    if not importlib.util.find_spec("PIL"):
        return
    with (
        common_path(lambda folder: write_pictures(folder, clean_arrays())) as path,
        mock.patch("os.scandir", wraps=os.scandir) as walks,
        mock.patch("os.listdir", wraps=os.listdir) as lists,
    ):
        assert len(load_dataset(path, fd.world()).train) == 40
        calls = [call for call in walks.call_args_list + lists.call_args_list if str(path) in str(call)]
    assert bool(calls) == (fd.world().rank == 0)


def check_the_ranks_of_a_host_hold_one_copy_of_what_one_rank_would_read():
    writers = {
        "numpy": lambda folder: write_npz(folder / "data", clean_arrays(), compressed=True),
        "gzip": lambda folder: write_idx(folder, clean_arrays(), "{split}-{kind}-idx{rank}.gz", gzipped=True),
        "h5py": lambda folder: write_hdf5(folder / "data.h5", clean_arrays()),
        "PIL": lambda folder: write_pictures(folder, clean_arrays()),
        "csv": write_csv,
    }
    for package in filter(importlib.util.find_spec, writers):
        with common_path(writers[package]) as path:
            flags = {"target": ["y"]} if package == "csv" else {}
            data, alone = load_dataset(path, fd.world(), **flags), load_dataset(path, ALONE, **flags)
        stored = data.train.examples.stored
        np.testing.assert_array_equal(stored, alone.train.examples.stored)
        assert (data.fingerprint, data.inputs) == (alone.fingerprint, alone.inputs)
        fd.world().barrier()
        if fd.world().rank == 2:
            stored[0] = 77
        fd.world().barrier()
        assert (stored[0] == 77).all() or sys.platform != "linux", package


def check_a_fault_that_one_rank_decodes_is_raised_on_all():
    def write(folder):
        path = write_npz(folder / "data", clean_arrays(train=4000))
        path.write_bytes(path.read_bytes()[:70_000] + b"damage" + path.read_bytes()[70_006:])
        return path

    with common_path(write) as path, pytest.raises(DataError, match="x_train"):
        load_dataset(path, fd.world())


def check_rank_0_alone_touches_the_file_and_all_get_its_values():
    rank, target = fd.world().rank, np.zeros(2)
    with own_folder() as folder:
        fd.save_checkpoint(
            folder / "file", {"step": rank} | ({} if rank else {"a": np.full(2, 7.0)}), comm="auto"
        )
        assert (folder / "file").exists() == (rank == 0)
        assert fd.load_checkpoint(folder / "file", {"a": target}, comm="auto") == {"step": 0}
    assert target.tolist() == [7, 7]


def check_failures_of_rank_0_are_raised_on_all():
    with own_folder() as folder:
        with pytest.raises(fd.CheckpointError, match="cannot write"):
            fd.save_checkpoint(folder, {}, comm="auto")
        with pytest.raises(TypeError, match="cannot save 'a'"):
            fd.save_checkpoint(folder / "file", {"a": object()}, comm="auto")
        with pytest.raises(fd.CheckpointError, match="No such file"):
            fd.load_checkpoint(folder / "file", comm="auto")


def check_a_misfit_on_one_rank_changes_nothing_on_any():
    width = 3 if fd.world().rank == 2 else 2
    with own_folder() as folder:
        saved = {"first": np.ones(2), "array": np.ones(2), "layer": fd.nn.Dense(2, 2, seed=0)}
        fd.save_checkpoint(folder / "file", saved, comm="auto")
        # An array's misfit shows before anything is written, and a layer's only after.
        for misfit in ({"array": np.zeros(width)}, {"layer": fd.nn.Dense(2, width)}):
            first = np.zeros(2)
            with pytest.raises(fd.CheckpointError, match="does not fit" if width == 3 else "on rank 2"):
                fd.load_checkpoint(folder / "file", {"first": first, **misfit}, comm="auto")
            assert first.tolist() == [0, 0]


def check_the_shared_scan_of_the_data_misses_nothing():
    x = np.zeros((7, 2**20), np.float32)  # a block for each example
    x[1, 5], x[2, -1] = -3, 9
    arrays = {"x_train": x[:5], "y_train": np.arange(5) % 2, "x_test": x[5:], "y_test": np.arange(2)}
    with own_folder() as folder:
        data = load_dataset(write_npy(folder / "good", arrays), fd.world())
        assert (data.inputs.scaling.low, data.inputs.scaling.high) == (-3, 9)
        assert data.fingerprint == load_dataset(folder / "good", ALONE).fingerprint
        x[4, 0] = np.nan
        with pytest.raises(DataError, match="NaN in example 4"):
            load_dataset(write_npy(folder / "bad", arrays), fd.world())


def check_data_that_one_rank_lacks_or_has_otherwise_is_refused_on_all():
    odd_one = fd.world().rank == 1
    with own_folder() as folder:
        with pytest.raises(DataError, match="has no x_train"):
            load_dataset(folder if odd_one else write_npy(folder, clean_arrays()), fd.world())
        with pytest.raises(DataError, match="different data on ranks 0 and 1"):
            load_dataset(write_npy(folder / "other", clean_arrays(train=40 + odd_one)), fd.world())


@pytest.mark.parametrize("name", checks_in(sys.modules[__name__]))
def test_on_three_ranks(name):
    assert_check_passes(sys.modules[__name__], name, 3)
