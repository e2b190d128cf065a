import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastdist as fd
from fastdist import nn
from fastdist._util import randomness


@pytest.fixture(autouse=True)
def no_seed_afterwards(monkeypatch):
    monkeypatch.setattr(randomness, "_keys", {})


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_it_drops_its_rate_and_backward_uses_the_same_mask(dtype):
    fd.set_seed(0)
    layer, x = nn.Dropout(0.2), np.ones((400, 5, 7), dtype)
    y = layer(x)
    assert (y.dtype, set(y.ravel().tolist())) == (x.dtype, {0, 1.25})
    assert abs((y == 0).mean() - 0.2) < 4 * np.sqrt(0.2 * 0.8 / x.size)
    assert_array_equal(layer.backward(2 * x), 2 * y)
    assert abs(((layer(x) == 0) & (y == 0)).mean() - 0.04) < 0.01  # the next mask is independent
    assert_array_equal(layer(x, training=False), x)
    assert_array_equal(layer.backward(x), x)


@pytest.mark.parametrize("rows", [[7, 0], [2, 0, 5], [1, 3, 3]])
def test_any_split_of_the_batch_gets_the_same_masks(rows):
    model, x = nn.Sequential(nn.Dropout(0.5), nn.Dropout(0.1)), np.ones((7, 9))
    strategy, shards = (
        fd.MirroredStrategy(["cpu"] * len(rows)),
        fd.PerReplica(np.split(x, np.cumsum(rows[:-1]))),
    )
    fd.set_seed(1)
    whole = [model(x) for _ in range(2)]
    fd.set_seed(1)
    assert_array_equal([strategy.gather(strategy.run(model, (shards,))) for _ in range(2)], whole)


def test_a_seed_repeats_a_sequence_of_different_layers_and_none_does_not():
    def weights():
        return [nn.Dense(3, 3).weight.numpy().tobytes() for _ in range(2)]

    unseeded = weights() + weights()
    fd.set_seed(5)
    seeded = weights()
    fd.set_seed(5)
    assert weights() == seeded
    assert len({*unseeded, *seeded}) == 6


def test_a_transforms_draws_have_their_distributions_and_ignore_the_split():
    def draws(first, rows, step=3):
        random = randomness.Draws(0, step, first, rows)
        return np.hstack([random.uniform()[:, None], random.normal(2), random.integers(3, (1,))])

    whole = draws(0, 20_000)
    assert_array_equal(np.vstack([draws(0, 7), draws(7, 0), draws(7, 19_993)]), whole)
    assert_allclose([whole.mean(0), whole.var(0)], [[0.5, 0, 0, 1], [1 / 12, 1, 1, 2 / 3]], atol=0.04)
    assert_allclose(np.corrcoef(np.hstack([whole, draws(0, 20_000, step=4)]).T), np.eye(8), atol=0.04)
