import numpy as np

import fastdist as fd


def host(value):
    """A NumPy array, from a Variable or from an array on any device."""
    return value.get() if hasattr(value, "get") else np.asarray(value)


def on_device(array):
    """A copy of `array` on the current replica's device."""
    return fd.get_replica_context()._replica.backend.put(np.array(array))


def replica_id():
    return fd.get_replica_context().rank


def assert_close(actual, expected, tolerance=1e-12):
    np.testing.assert_allclose(host(actual), expected, rtol=tolerance, atol=tolerance)


def assert_everywhere(strategy, variable, expected=None, tolerance=1e-12):
    """Every replica of every rank reads the same bits, and they are `expected`."""
    copies = host(strategy.gather(strategy.run(lambda: variable.value[None])))
    assert len(copies) == strategy.num_replicas_in_sync
    assert {copy.tobytes() for copy in copies} == {variable.numpy().tobytes()}
    if expected is not None:
        assert_close(variable, expected, tolerance)


def the_one(strategy, result):
    """The object that all of this rank's replicas returned."""
    first, *others = strategy.local_results(result)
    assert all(other is first for other in others)
    return first


def my_shard(*shards):
    """This replica's column of values. Spare replicas get none; with too few, the last takes the rest."""
    context = fd.get_replica_context()
    stop = None if context.rank == context.size - 1 else context.rank + 1
    return np.array([value for shard in shards[context.rank : stop] for value in shard], float).reshape(-1, 1)


def my_rows(rows):
    """A very uneven split, in which replica 1, if it is not the last, has nothing."""
    context = fd.get_replica_context()
    ends = [0, *[1, 1, rows // 3, rows // 2][: context.size - 1]]
    ends += [ends[-1]] * (context.size - len(ends)) + [rows]
    return slice(ends[context.rank], ends[context.rank + 1])
