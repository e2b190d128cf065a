"""The moving statistics of nn.BatchNorm and batch_normalize."""

import itertools
import warnings

import numpy as np

import fastdist as fd
from fastdist import nn
from tests.strategy.scenarios.support import (
    assert_close,
    assert_everywhere,
    host,
    my_rows,
    my_shard,
    replica_id,
)


def _assert_moving_mean_approaches_the_global_mean(strategy, optimizer_class, decay, **options):
    count = strategy.num_replicas_in_sync
    batch = np.concatenate([np.arange(128, dtype=np.float32).reshape(16, 8) + 100 * r for r in range(count)])
    with strategy.scope():
        norm = nn.BatchNorm(8, decay=decay, **options)
        model = nn.Sequential(norm, nn.Dense(8, 1, seed=0))
        optimizer = optimizer_class(model.parameters(), 1e-6)

    def train(x):
        _, dy = nn.mean_squared_error(model(x), np.ones((16, 1)))
        model.backward(dy)
        optimizer.step()

    def step(inputs):
        before = norm.moving_mean.numpy().astype(np.float64)
        strategy.run(train, args=(inputs,))
        if options["defer_updates"]:
            assert_close(norm.moving_mean, before, 0)
            model.apply_updates()
        expected = before + (1 - decay) * (60 + np.arange(8) + 50 * (count - 1) - before)
        np.testing.assert_allclose(
            norm.moving_mean.numpy(), expected, rtol=0, atol=1e-4, err_msg=str(options)
        )

    strategy.run_steps(step, iter(strategy.distribute_dataset(itertools.repeat(batch))), 10)
    assert_everywhere(strategy, norm.moving_mean)


def _assert_moving_means(strategy, modes):
    for (optimizer, decay), (renorm, synchronized, deferred) in modes:
        _assert_moving_mean_approaches_the_global_mean(
            strategy, optimizer, decay, renorm=renorm, synchronized=synchronized, defer_updates=deferred
        )


RULES = list(itertools.product((nn.SGD, nn.Adam, nn.Adagrad), (0.8, 0.9, 0.99)))
SWITCHES = list(itertools.product((False, True), repeat=3))


def check_moving_mean_with_each_rule_and_each_set_of_switches(strategy):
    _assert_moving_means(strategy, zip(RULES, itertools.cycle(SWITCHES)))


def check_moving_mean_in_every_mode(strategy):
    _assert_moving_means(strategy, itertools.product(RULES, SWITCHES))


def _trained_on(strategy, *shards, **options):
    """A one-channel layer after one batch, and its outputs."""
    with strategy.scope():
        layer = nn.BatchNorm(1, dtype="float64", **options)
        layer.beta.assign(0.5)
    return layer, host(strategy.gather(strategy.run(lambda: layer(my_shard(*shards))))).ravel()


def _assert_moving(strategy, layer, mean, variance):
    assert_everywhere(strategy, layer.moving_mean, mean)
    assert_everywhere(strategy, layer.moving_variance, variance)


def check_even_uneven_and_empty_shards(strategy):
    for shards, mean, variance in [
        (([1, 3], [5, 7]), 4, 5),
        (([1, 2, 3], [10]), 4, 12.5),
        (([1, 3], []), 2, 1),
        (([], [1, 3]), 2, 1),
    ]:
        layer, y = _trained_on(strategy, *shards)
        assert_close(y, (np.concatenate(shards) - mean) / np.sqrt(variance + 1e-5) + 0.5)
        _assert_moving(strategy, layer, 0.1 * mean, 0.9 + 0.1 * variance)


def check_an_empty_global_batch_changes_nothing(strategy):
    for synchronized, renorm in itertools.product((True, False), repeat=2):
        layer, y = _trained_on(strategy, [], synchronized=synchronized, renorm=renorm)
        assert y.size == 0
        _assert_moving(strategy, layer, 0, 1)


def check_a_batch_of_one(strategy):
    for unbiased in (False, True):
        layer, y = _trained_on(strategy, [5], unbiased_variance=unbiased)
        assert_close(y, [0.5])
        _assert_moving(strategy, layer, 0.5, 0.9)


def check_unbiased_variance_counts_the_global_batch(strategy):
    _assert_moving(strategy, _trained_on(strategy, [1], [2, 3, 4])[0], 0.25, 1.025)
    _assert_moving(strategy, _trained_on(strategy, [1], [2, 3, 4], unbiased_variance=True)[0], 0.25, 16 / 15)


def check_decay_weighs_the_old_value(strategy):
    _assert_moving(strategy, _trained_on(strategy, [9], [11], decay=0.99)[0], 0.1, 1)


def check_a_bad_batch_warns_and_changes_nothing(strategy):
    for synchronized, renorm in itertools.product((True, False), repeat=2):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            layer, _ = _trained_on(strategy, [1, np.inf], [2, 3], synchronized=synchronized, renorm=renorm)
            _assert_moving(strategy, layer, 0, 1)
        assert ["not finite" in str(warning.message) for warning in caught] == [True]


def check_accumulated_batches_are_pooled(strategy):
    for inside in (False, True):
        layer, _ = _trained_on(strategy, [1], [3], defer_updates=True)
        strategy.run(lambda layer: layer(my_shard([5, 7], [])), args=(layer,))
        _assert_moving(strategy, layer, 0, 1)
        for _ in range(2):  # the second time, nothing is pending
            strategy.run(layer.apply_updates) if inside else layer.apply_updates()
            _assert_moving(strategy, layer, 0.4, 1.4)


def check_unsynchronized_replicas_use_their_own_moments(strategy):
    shards = [np.arange([3, 0, 2, 5][r % 4]) ** 2.0 + r for r in range(strategy.num_replicas_in_sync)]
    layer, y = _trained_on(strategy, *shards, synchronized=False)
    shards = [shard for shard in shards if len(shard)]
    assert_close(y, np.concatenate([(s - s.mean()) / np.sqrt(s.var() + 1e-5) + 0.5 for s in shards]))
    variance = np.average([s.var() for s in shards], weights=[len(s) for s in shards])
    _assert_moving(strategy, layer, 0.1 * np.concatenate(shards).mean(), 0.9 + 0.1 * variance)


def check_renorm_clips_the_corrections_of_the_global_batch(strategy):
    x, deviation = np.array([1, 2, 3, 10]), np.sqrt(12.5 + 1e-5)
    for clipping, r, d in [(None, deviation, 4), ({"rmax": 2, "dmax": 1}, 2, 1), ({"rmin": 5}, 5, 4)]:
        layer, y = _trained_on(strategy, x[:3], x[3:], renorm=True, renorm_clipping=clipping)
        assert_close(y, (x - 4) / deviation * r + d + 0.5)
        assert_everywhere(strategy, layer.renorm_mean, 0.04)
        assert_everywhere(strategy, layer.renorm_stddev, 0.99 + 0.01 * deviation)


def check_batch_normalize_creates_its_state_once(strategy):
    x, state = np.random.default_rng(0).normal(3, 2, (9, 2, 2, 3)), {}

    def normalize(training):
        return fd.batch_normalize(x[my_rows(9)], state, training=training, convnet=True, seed=replica_id())

    y = strategy.gather(strategy.run(normalize, args=(True,)))
    mean, variance, gamma = x.mean((0, 1, 2)), x.var((0, 1, 2)), state["gamma"].numpy()
    assert_close(y, gamma * (x - mean) / np.sqrt(variance + 1e-5))
    y = strategy.gather(strategy.run(normalize, args=(False,)))
    assert_close(y, gamma * (x - 0.1 * mean) / np.sqrt(0.9 + 0.1 * variance + 1e-5))
    assert_everywhere(strategy, state["gamma"])
    assert_everywhere(strategy, state["moving_mean"], 0.1 * mean)
    assert_everywhere(strategy, state["moving_var"], 0.9 + 0.1 * variance)
