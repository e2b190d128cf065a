import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import fastdist as fd
from tests.support.oracle import reference_cases


def test_batch_sizes_match_tensorflow():
    for case in reference_cases("batch_sizes"):
        expected = case.pop("batch_sizes")
        sizes = fd.batch_sizes_for_worker(**case)
        assert (sizes.tolist(), sizes.dtype) == (expected, np.int64)


@given(st.integers(0, 2**40), st.integers(1, 9), st.integers(1, 9))
def test_every_worker_and_every_step_adds_up_to_the_global_batch(examples, workers, replicas):
    sizes = np.array([fd.batch_sizes_for_worker(examples, workers, replicas, w) for w in range(workers)])
    assert sizes.shape == (workers, workers * replicas)
    assert_array_equal(sizes.sum(axis=1), examples)
    assert_array_equal(sizes.reshape(workers, workers, replicas).sum(axis=(0, 2)), examples)
    assert np.ptp(sizes) <= 1


def test_an_even_split_with_numpy_integers():
    for index in np.arange(4):
        assert fd.batch_sizes_for_worker(np.int32(8), np.uint8(2), np.int64(2), index).tolist() == [2] * 4


@given(st.integers(0, 60), st.integers(1, 20), st.booleans(), st.integers(0, 2**64 - 1))
def test_an_epoch_holds_each_example_once_and_can_be_resumed(examples, size, drop_last, seed):
    sampler = fd.ShardedSampler(examples, size, comm=None, seed=seed, drop_last=drop_last)
    batches = [batch.tolist() for batch in sampler]
    seen = [index for batch in batches for index in batch]
    assert len(set(seen)) == len(seen) == (examples // size * size if drop_last else examples)
    assert set(seen) <= set(range(examples))
    assert len(sampler) == len(batches)
    sampler.set_epoch(0, start=len(batches) // 2)
    assert [batch.tolist() for batch in sampler] == batches[len(batches) // 2 :]


def splitmix64(state):
    while True:
        z = state = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        yield z ^ z >> 31


def test_the_shuffle_never_changes():
    assert next(splitmix64(0)) == 0xE220A8397B1DCDAF  # the generator's published first value
    for seed, epoch in [(0, 0), (0, 1), (7, 3)]:
        stream, order = splitmix64(next(splitmix64(next(splitmix64(seed)) ^ epoch))), []
        for i in range(50):
            order.append(i)
            j = next(stream) % (i + 1)
            order[i], order[j] = order[j], order[i]
        sampler = fd.ShardedSampler(50, 50, comm=None, seed=seed)
        sampler.set_epoch(epoch)
        assert next(iter(sampler)).tolist() == order


def test_weights_set_how_often_an_example_is_drawn():
    weights = np.tile([0, 1, 3], 4000)
    sampler = fd.ShardedSampler(len(weights), 100, comm=None, weights=weights)
    first = np.concatenate(list(sampler))
    np.testing.assert_allclose(np.bincount(first % 3) / len(first), [0, 0.25, 0.75], rtol=0.06)
    sampler.set_epoch(1)
    assert (np.concatenate(list(sampler)) != first).mean() > 0.99


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, 2]}, r"weights has shape \(2,\)"),
        ({"weights": [1, -1, 2]}, r"weights\[1\] is -1"),
        ({"weights": [1, 1, np.nan]}, r"weights\[2\] is nan"),
        ({"weights": [0, 0, 0]}, "all zero"),
        ({"weights": [1, 1, 1], "shuffle": False}, "shuffle is False"),
    ],
)
def test_bad_weights_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fd.ShardedSampler(3, 2, comm=None, **options)
