"""The batch-norm functions with a replica context as `comm`, against the whole batch in float64."""

import itertools

import numpy as np

import fastdist as fd
from tests.strategy.scenarios.support import assert_close, host, my_rows, my_shard, on_device


def _oracle(x, dy, residual, mask, gamma, beta, relu):
    """For channels-last arrays."""
    kept = x[mask].astype(np.float64)
    deviation = np.sqrt(kept.var(0) + 1e-5)
    normal = (kept - kept.mean(0)) / deviation
    y = gamma * normal + beta + residual[mask]
    dz = dy[mask].astype(np.float64) * (y > 0 if relu else 1)
    dx = gamma / deviation * (dz - dz.mean(0) - normal * (dz * normal).mean(0))
    rows = {name: np.zeros(x.shape) for name in ("y", "dx", "dresidual")}
    rows["y"][mask], rows["dx"][mask], rows["dresidual"][mask] = np.maximum(y, 0) if relu else y, dx, dz
    return rows, {"dgamma": (dz * normal).sum(0), "dbeta": dz.sum(0)}


def _assert_like_the_whole_batch(strategy, dtype, axis, masked, relu):
    rng = np.random.default_rng(1)
    x, dy, residual = rng.normal(1, 2, (3, 11, 4, 5)).astype(dtype)
    gamma, beta = rng.normal(size=(2, 5)).astype(dtype)
    mask = rng.random((11, 4)) < (0.7 if masked else 1)
    mask[0] = not masked  # among several replicas, the first then has rows but no values
    x[~mask] = dy[~mask] = np.nan

    def step():
        mine = my_rows(len(x))
        inputs, upstream, skipped = (
            on_device(np.moveaxis(a[mine], -1, axis).copy()) for a in (x, dy, residual)
        )
        y, saved = fd.batch_norm_forward(
            inputs,
            on_device(gamma),
            on_device(beta),
            channel_axis=axis,
            activation="relu" if relu else None,
            residual=skipped,
            mask=on_device(mask[mine]) if masked else None,
            comm=fd.get_replica_context(),
        )
        g = fd.batch_norm_backward(upstream, saved)
        assert saved.count == mask.sum()
        return {"y": y, "dx": g.dx, "dresidual": g.dresidual}, {"dgamma": g.dgamma, "dbeta": g.dbeta}

    results = strategy.local_results(strategy.run(step))
    rows, shares = (fd.PerReplica(part) for part in zip(*results, strict=True))
    expected_rows, expected_sums = _oracle(x, dy, residual, mask, gamma, beta, relu)
    tolerance = 1e-12 if dtype == np.float64 else 2e-5
    for name, found in strategy.gather(rows).items():
        assert_close(np.moveaxis(host(found), axis, -1), expected_rows[name], tolerance)
    for name, found in strategy.reduce("sum", shares).items():
        assert_close(found, expected_sums[name], tolerance)


def check_forward_and_backward_with_masks_and_empty_shards(strategy):
    for options in itertools.product((np.float32, np.float64), (-1, 1), (False, True), (False, True)):
        _assert_like_the_whole_batch(strategy, *options)


def check_no_values_on_any_replica(strategy):
    def step():
        y, saved = fd.batch_norm_forward(on_device(np.ones((0, 2))), comm=fd.get_replica_context())
        g = fd.batch_norm_backward(y, saved)
        assert y.shape == g.dx.shape == (0, 2) and saved.count == 0
        for zeros in (saved.mean, saved.variance, g.dgamma, g.dbeta):
            assert_close(zeros, [0, 0], 0)

    strategy.run(step)


def check_a_large_offset_keeps_the_variance(strategy):
    def step():
        x = on_device(my_shard([9999], [10001]).astype(np.float32))
        found = fd.moments(x, comm=fd.get_replica_context())
        assert (host(found.mean), host(found.variance), found.count) == (10000, 1, 2)

    strategy.run(step)
