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
    dataset = TensorDataset(torch.arange(23))
    loader = DataLoader(dataset, sampler=sampler, batch_size=None, num_workers=2, persistent_workers=True)
    seen = [batch.tolist() for (batch,) in itertools.islice(loader, 3)]  # the workers are four ahead
    sampler.set_epoch(2, start=3)
    assert len(loader) == 5
    assert seen + [batch.tolist() for (batch,) in loader] == expected
