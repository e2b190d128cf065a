"""Checkpoints and data take no more memory than the docs say, and a lack of it is one error on all ranks."""

import sys

import numpy as np
import pytest

import fastdist as fd
from fastdist import nn
from fastdist._comm.agreement import failing_together
from fastdist._data.errors import DataError
from fastdist._data.loading import load_dataset
from tests.data.test_across_ranks import common_path, own_folder
from tests.support.launch import assert_check_passes, checks_in
from tests.support.memory import needs_rlimits, room_for

SIZE = 66 << 20

# `room_for` limits the address space, so whatever malloc reserves or gives back changes the room. Left to
# itself, glibc keeps up to 64 MiB of freed memory, and reserves 64 MiB when a thread first allocates.
STEADY_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(128 << 10), "MALLOC_ARENA_MAX": "1"}


def on_rank(rank, size):
    return room_for(size if fd.world().rank == rank else None)


def check_loading_takes_twice_the_file():
    layer = nn.Dense(1, SIZE // 4, bias=False, seed=0)
    with own_folder() as folder:
        for target in (layer, layer.weight, np.ones(SIZE // 4, np.float32)):
            fd.save_checkpoint(folder / "file", {"a": target}, comm="auto")
            with room_for(2.4 * SIZE):
                assert fd.load_checkpoint(folder / "file", {"a": target}, comm="auto") == {}
        with room_for(1.4 * SIZE):
            assert fd.load_checkpoint(folder / "file", comm="auto")["a"][-1] == 1


def check_too_little_memory_on_one_rank_fails_a_checkpoint_on_all():
    target = np.ones(SIZE // 8)
    with own_folder() as folder:
        fd.save_checkpoint(folder / "file", {"a": target}, comm="auto")
        target[...] = 2
        for rank, room in [(0, 0.5), (1, 0.5), (1, 1.5)]:
            with on_rank(rank, room * SIZE), pytest.raises(fd.CheckpointError, match="out of memory.*66"):
                fd.load_checkpoint(folder / "file", {"a": target}, comm="auto")
        with on_rank(0, SIZE / 4), pytest.raises(fd.CheckpointError, match="cannot save.*out of memory"):
            fd.save_checkpoint(folder / "file", {"a": target[::-1]}, comm="auto")
    assert target.min() == 2


def check_data_that_one_rank_has_no_room_for():
    def write(folder):
        np.savez(folder / "data", x_train=np.zeros((4, SIZE // 4), np.uint8), y_train=np.arange(4))
        return folder / "data.npz"

    refused = pytest.raises(DataError, match="x_train .* does not fit in memory")
    with common_path(write) as path, on_rank(1, SIZE / 2), refused:
        load_dataset(path, fd.world())


def check_any_agreed_step_shares_a_memory_error():
    with (
        pytest.raises(MemoryError, match=r"out of memory \(Unable to allocate"),
        failing_together(fd.world()),
    ):
        np.empty(2**60 * fd.world().rank, np.uint8)


@needs_rlimits
@pytest.mark.parametrize("name", checks_in(sys.modules[__name__]))
def test_on_two_ranks(name):
    assert_check_passes(sys.modules[__name__], name, 2, env={"RUST_BACKTRACE": "1", **STEADY_MALLOC})
