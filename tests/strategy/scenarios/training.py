"""Losses, gradients and optimizers."""

import functools
import itertools

import numpy as np

import fastdist as fd
from fastdist import nn
from tests.strategy.scenarios.support import (
    assert_close,
    assert_everywhere,
    host,
    my_rows,
    my_shard,
    on_device,
    replica_id,
    the_one,
)

OPTIMIZERS = (functools.partial(nn.SGD, momentum=0.5), nn.Adam, nn.AdamW, nn.Adagrad)


def check_loss_reductions(strategy):
    def step(reduction, with_closure):
        x, y, w = on_device([[2.0], [7.0]]), on_device([[6.0], [21.0]]), fd.Variable([[2.0]])
        optimizer = nn.SGD([w], 0.2)

        def backward():
            _, dy = nn.mean_squared_error(x @ w.value, y, reduction=reduction)
            w.grad += x.T @ dy

        if with_closure:
            optimizer.step(backward)
        else:
            backward()
            optimizer.step()
        return w

    reductions = ("sum", "mean", "sum_over_batch_size", "sum_over_nonzero_weights")
    for reduction, with_closure in itertools.product(reductions, (False, True)):
        w = the_one(strategy, strategy.run(step, args=(reduction, with_closure)))
        assert_everywhere(
            strategy, w, 2 + 21.2 * strategy.num_replicas_in_sync if reduction == "sum" else 12.6
        )


def check_gradients_are_weighted_by_examples_not_replicas(strategy):
    with strategy.scope():
        layer = nn.Dense(1, 1, bias=False, dtype="float64")
        optimizer = nn.SGD([layer.weight.assign(1)], 1.0)

    def step():
        loss, dlosses = nn.reduce_losses(layer(my_shard([1, 2, 3], [10])))
        layer.backward(dlosses)
        optimizer.step()
        return loss

    assert_close(strategy.gather(strategy.run(step)), 4)
    assert_everywhere(strategy, layer.weight, 1 - 4)


def check_clipping_sees_the_summed_gradient(strategy):
    with strategy.scope():
        w = fd.Variable([0.0, 0.0])
        optimizer = nn.SGD([w], 1.0, max_grad_norm=1)
    strategy.run(lambda: optimizer.apply_gradients([[3.0, 4.0 * replica_id()]]))
    total = np.array([[3, 4 * r] for r in range(strategy.num_replicas_in_sync)]).sum(0)
    assert_everywhere(strategy, w, -total / np.linalg.norm(total))


def _assert_a_dense_layer_learns(strategy, optimizer_class):
    x = np.random.default_rng(0).normal(size=(12, 3))

    def create():
        layer = nn.Dense(3, 1, seed=replica_id())
        return layer, optimizer_class(layer.parameters(), 0.05)

    def step(objects):
        (layer, optimizer), mine = objects, x[my_rows(12)]
        loss, dy = nn.mean_squared_error(layer(mine), mine @ [[2.0], [-3.0], [1.0]] + 2)
        layer.backward(dy)
        optimizer.step()
        return loss

    def storage():
        """Of every local replica's layer and optimizer."""
        pairs = strategy.local_results(objects)
        slots = {id(slot) for _, optimizer in pairs for slot in optimizer._named_slots().values()}
        return {variable for layer, _ in pairs for variable in layer.parameters()}, slots

    objects = strategy.run(create)
    variables, slots = storage()
    losses = [float(strategy.reduce("max", strategy.run(step, args=(objects,)))) for _ in range(10)]
    assert (np.diff(losses) < 0).all(), losses
    assert storage() == (variables, slots)
    for layer, optimizer in strategy.local_results(objects)[:1]:
        state = optimizer.state_dict()
        assert (len(variables), len(slots), state["steps"]) == (2, len(state["slots"]), 10)
        for variable in layer.parameters():
            assert_everywhere(strategy, variable)
        for slot in state["slots"].values():
            assert len({copy.tobytes() for copy in fd.world().all_gather(slot[None])}) == 1


def check_each_optimizer_trains_a_dense_layer(strategy):
    for optimizer_class in OPTIMIZERS:
        _assert_a_dense_layer_learns(strategy, optimizer_class)


def _train_residual_cnn(strategy):
    """The state before and after. Some batches are smaller than the number of replicas."""
    rng, wide = np.random.default_rng(0), {"dtype": "float64"}
    batches = [(rng.normal(size=(n, 6, 6, 2)), rng.integers(3, size=n)) for n in (11, 7, 2, 13, 1, 5)]
    with strategy.scope():
        model = nn.Sequential(
            nn.Conv2D(2, 4, 3, bias=False, seed=1, **wide),
            nn.BatchNorm(4, activation="relu", **wide),
            nn.MaxPool2D(2),
            nn.Residual(
                nn.Sequential(nn.Conv2D(4, 4, 3, bias=False, seed=2, **wide), nn.BatchNorm(4, **wide))
            ),
            nn.ReLU(),
            nn.GlobalAveragePool(),
            nn.Flatten(),
            nn.Dense(4, 3, seed=3, **wide),
        )
        optimizer = nn.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.01)

    def step(batch):
        _, dlogits = nn.softmax_cross_entropy(model(batch[0]), batch[1])
        model.backward(dlogits)
        optimizer.step()

    before = model.state_dict()
    for inputs in strategy.distribute_dataset(batches):
        strategy.run(step, args=(inputs,))
    return before, model.state_dict()


def check_any_split_gives_one_residual_cnn(strategy):
    start, alone = _train_residual_cnn(fd.get_strategy())
    _, together = _train_residual_cnn(strategy)
    for name, expected in alone.items():
        assert np.abs(expected - start[name]).max() > 1e-3, name
        np.testing.assert_allclose(together[name], expected, rtol=0, atol=1e-8, err_msg=name)


class _Scale(nn.Layer):
    def __init__(self):
        self.factor, self.x = fd.Variable(2.0), None

    def forward(self, x, training):
        self.x = x
        fd.get_replica_context().barrier()  # every replica has now saved its own x
        return x * self.factor.value

    def backward(self, dy):
        self.factor.grad += (dy * self.x).sum()
        return dy * self.factor.value


def check_a_users_layer_saves_its_input_for_each_replica(strategy):
    with strategy.scope():
        layer = _Scale()
        optimizer = nn.SGD(layer.parameters(), 1.0)

    def step():
        y = layer(on_device(my_shard([1, 2, 3], [10])))
        layer.backward(y)
        optimizer.step()
        return y

    assert host(strategy.gather(strategy.run(step))).ravel().tolist() == [2, 4, 6, 20]
    assert_everywhere(strategy, layer.factor, 2 - 2 * (1 + 4 + 9 + 100))
