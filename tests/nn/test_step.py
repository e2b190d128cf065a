"""What a pass depends on is in its step, and nowhere else."""

import concurrent.futures
import sys
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import fastdist as fd
from fastdist import _core, nn

X = np.random.default_rng(0).normal(3, 2, (70, 4))


class Block(nn.Layer):
    def __init__(self):
        self.norm, self.drop = nn.BatchNorm(4, dtype="float64"), nn.Dropout(0.5)

    def forward(self, x, training):
        return self.drop(self.norm(x))

    def backward(self, dy):
        return self.norm.backward(self.drop.backward(dy))


@pytest.mark.parametrize("wrap", [lambda block: block, nn.Sequential])
def test_an_inner_call_without_a_mode_takes_the_outer_one(wrap):
    network = wrap(block := Block())
    assert_allclose(network(X, training=False), X / np.sqrt(1 + 1e-5))
    assert_array_equal(block.norm.moving_mean.numpy(), 0)
    assert (network(X) == 0).any()
    assert_allclose(block.norm.moving_mean.numpy(), 0.1 * X.mean(axis=0))


def test_predict_leaves_a_users_block_alone():
    model = fd.fit(nn.Sequential(Block(), nn.Dense(4, 2, dtype="float64")), (X, X[:, 0] > 3), epochs=1)
    before = model.network.state_dict()
    assert_array_equal(model.predict_proba(X)[:3], model.predict_proba(X[:3]))
    assert_equal(model.network.state_dict(), before)


class Twice(nn.Layer):
    def __init__(self, inner):
        self.inner = inner

    def forward(self, x, training):
        return self.inner(self.inner(x))

    def backward(self, dy):
        return self.inner.backward(self.inner.backward(dy))


def block_and_relu():
    return nn.Sequential(nn.Residual(nn.BatchNorm(4)), nn.ReLU())


@pytest.mark.parametrize("make", [lambda: nn.Dense(4, 4), nn.ReLU, lambda: nn.BatchNorm(4), block_and_relu])
def test_a_layer_that_is_called_twice_refuses_a_second_backward(make):
    network = Twice(make())
    with pytest.raises(RuntimeError, match="called twice.*Create another"):
        network.backward(network(X))
    network.inner(X)
    assert_array_equal(network.inner.backward(X), network.inner.backward(X))  # after one call, as ever


def test_flatten_may_be_called_twice():
    network = Twice(nn.Flatten())
    assert_array_equal(network.backward(network(X)), X)


class Scale(nn.Layer):
    """It has two rows of terms for each example, so their number does not tell the batch's size."""

    def __init__(self):
        self.factor = fd.Variable(np.ones(2, np.float32))

    def forward(self, x, training):
        self.x = x.reshape(-1, 2)
        return (self.x * self.factor.value).reshape(x.shape)

    def backward(self, dy):
        nn.add_gradient(self.factor, dy.reshape(-1, 2) * self.x)
        return dy


def gradients_on(replicas, make, training):
    strategy = fd.MirroredStrategy(["cpu"] * replicas, reproducible=True)
    with strategy.scope():
        networks = make(), make()

    def step(*batches):
        outputs = [network(x, training) for network, x in zip(networks, batches, strict=True)]
        for network, y in zip(networks, outputs, strict=True):
            network.backward(np.sin(y))
        return tuple(parameter.grad for network in networks for parameter in network.parameters())

    shares = strategy.run(step, list(strategy.distribute_dataset([X[:50], X])))
    return [gradient.tobytes() for gradient in strategy.reduce("sum", shares)]


def stack():
    return nn.Sequential(nn.Dense(4, 4, seed=0, dtype="float64"), nn.BatchNorm(4, dtype="float64"), Scale())


@pytest.mark.parametrize(("make", "training"), [(stack, True), (stack, False), (Scale, True)])
def test_backward_has_the_batch_of_its_own_forward(make, training):
    assert gradients_on(1, make, training) == gradients_on(3, make, training)


def test_the_functions_sums_do_not_depend_on_the_order_in_memory():
    def moments_on(replicas):
        strategy = fd.MirroredStrategy(["cpu"] * replicas, reproducible=True)

        def step(x):
            x, comm = np.asfortranarray(x), fd.get_replica_context()
            _, saved = fd.batch_norm_forward(x, mask=x[..., 0] > 1, comm=comm)
            return np.stack([fd.moments(x, comm=comm).variance, saved.variance])

        (batch,) = strategy.distribute_dataset([x])
        return strategy.local_results(strategy.run(step, (batch,)))[0]

    x = X.reshape(35, 4, 2)
    assert_array_equal(moments_on(1), moments_on(3))
    assert_allclose(moments_on(3), [x.var(axis=(0, 1)), x[x[..., 0] > 1].var(axis=0)])


def test_a_plan_follows_changes_to_the_network():
    inner = nn.Sequential(nn.ReLU())
    network, x = nn.Sequential(inner), X - 3
    assert_array_equal(network(x), np.maximum(x, 0))
    inner.layers[0].forward = lambda x, training: -x
    assert_array_equal(network(x), -x)
    inner.layers = (nn.Flatten(),)
    assert_array_equal(network(x), x)


def test_a_buffer_is_used_again_only_when_nothing_refers_to_it():
    buffers, form = _core.Buffers(), ((1 << 16,), np.dtype("f"))
    first = buffers.empty(*form)
    address, view = first.ctypes.data, first[5:][::2]
    del first
    second = buffers.empty(*form)
    assert not np.may_share_memory(second, view)
    del view
    assert buffers.empty(*form).ctypes.data == address


def test_threads_predict_and_fit_side_by_side():
    def fit(_):
        layers = nn.Dense(4, 8, seed=0), nn.BatchNorm(8), nn.Dropout(0.5), nn.Dense(8, 2, seed=1)
        return fd.fit(nn.Sequential(*layers), (X, X[:, 0] > 3), batch_size=8, comm=None)

    model, filters, interval = fit(0), list(warnings.filters), sys.getswitchinterval()
    wanted = model.predict_proba(X)
    sys.setswitchinterval(1e-6)
    try:
        with concurrent.futures.ThreadPoolExecutor(2) as threads:
            found = [*threads.map(model.predict_proba, [X] * 300)]
            found += [other.predict_proba(X) for other in threads.map(fit, range(2))]
    finally:
        sys.setswitchinterval(interval)
    assert_array_equal(found, [wanted] * len(found))
    assert warnings.filters == filters
    with pytest.warns(RuntimeWarning, match="not finite"):
        nn.BatchNorm(1)([[np.nan], [0.0]])
