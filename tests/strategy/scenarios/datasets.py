"""Who gets which examples."""

import collections

import numpy as np
import pytest

import fastdist as fd
from tests.strategy.scenarios.support import assert_close, host

Batch = collections.namedtuple("Batch", ["ids", "extras"])


def check_global_batches_are_split_by_rows(strategy):
    batches = [{"x": np.arange(2.0 * n).reshape(n, 2), "y": (np.arange(n),)} for n in (7, 1, 0)]
    dataset = strategy.distribute_dataset(batches)
    for _ in range(2):
        for batch, inputs in zip(batches, dataset, strict=True):
            joined = strategy.gather(inputs)
            assert_close(joined["x"], batch["x"], 0)
            assert_close(joined["y"][0], batch["y"][0], 0)
            assert np.ptp(strategy.gather(strategy.run(lambda b: len(b["x"]), args=(inputs,)))) <= 1


def check_sharded_data_of_different_lengths_is_seen_once(strategy):
    world = fd.world()
    if np.ptp(world.all_gather(len(strategy.local_results(None)))) > 0:
        with pytest.raises(ValueError, match="same number of replicas on every rank"):
            strategy.distribute_dataset([], sharded=True)
        return
    for amounts in ([23, 9, 16, 1], [0, 10, 3, 0], [0, 0, 0, 0]):
        owned = [np.arange(amounts[rank % 4]) + 100 * rank for rank in range(world.size)]
        mine = owned[world.rank]
        batches = [
            Batch(ids, {"twice": [2.0 * ids[:, None]]}) for ids in np.split(mine, range(7, len(mine), 7))
        ]
        seen = []
        for inputs in strategy.distribute_dataset(batches if len(mine) else [], sharded=True):
            ids, extras = strategy.gather(strategy.run(lambda b: (b.ids, b.extras), args=(inputs,)))
            assert_close(extras["twice"][0], 2.0 * host(ids)[:, None], 0)
            seen.append(host(ids).tolist())
        assert sorted(i for step in seen for i in step) == np.concatenate(owned).tolist()
        assert set(world.all_gather(len(seen))) == {len(seen)}
        if min(amounts[: world.size]) >= 7:
            assert [len(step) for step in seen[: world.size]] == [7] * world.size


def check_the_parts_of_a_sampler_join_to_the_global_batches(strategy):
    def parts(comm):
        sampler = fd.ShardedSampler(23, 5, comm=comm, seed=3)
        sampler.set_epoch(2)
        return list(sampler)

    whole = [batch.tolist() for batch in parts(None)]
    assert sorted(i for batch in whole for i in batch) == list(range(23))
    over_replicas = strategy.gather(strategy.run(lambda: parts(fd.get_replica_context())))
    assert [batch.tolist() for batch in over_replicas] == whole
    assert [fd.world().all_gather(part).tolist() for part in parts("auto")] == whole


def check_every_replica_takes_the_same_number_of_steps(strategy):
    steps = strategy.run(lambda: len(list(fd.ShardedSampler(5, 4, comm=fd.get_replica_context()))))
    assert set(strategy.gather(steps)) == {2}


def check_evaluation_is_not_padded(strategy):
    (hits,) = strategy.distribute_dataset([np.array([True, False, False, False, False])])
    assert_close(strategy.reduce("mean", hits, axis=0), 0.2)
    assert_close(strategy.reduce("sum", hits, axis=0), 1)
