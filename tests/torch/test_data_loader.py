import itertools

import pytest

pytest.importorskip("torch")

import torch
from torch.utils.data import DataLoader, TensorDataset

import fastdist as fd


def test_resuming_does_not_skip_batches_that_were_only_prefetched():
    sampler = fd.ShardedSampler(23, 3, comm=None, seed=5)
    sampler.set_epoch(2)
    expected = [indices.tolist() for indices in sampler]
    sampler.set_epoch(2)
    dataset = TensorDataset(torch.arange(23))
    loader = DataLoader(dataset, sampler=sampler, batch_size=None, num_workers=2, persistent_workers=True)
    seen = [batch.tolist() for (batch,) in itertools.islice(loader, 3)]  # the workers are four ahead
    sampler.set_epoch(2, start=3)
    assert len(loader) == 5
    assert seen + [batch.tolist() for (batch,) in loader] == expected


def test_only_an_iterator_from_before_any_set_epoch_waits_for_one():
    sampler, expected = (fd.ShardedSampler(8, 8, comm=None) for _ in range(2))
    early = iter(DataLoader(torch.arange(8), batch_sampler=sampler))  # as Lightning's, on resuming
    sampler.set_epoch(1)
    late = iter(sampler)
    sampler.set_epoch(2)
    for epoch, batches in [(2, early), (1, late)]:
        expected.set_epoch(epoch)
        assert next(batches).tolist() == next(iter(expected)).tolist()
