"""What a loop of one's own may do to layers and optimizers gives the right result, or an error."""

import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import fastdist as fd
from fastdist import nn

X = np.random.default_rng(0).normal(size=(2, 6, 3))


class Square(nn.Layer):
    def forward(self, x, training):
        self.x = x
        return x * x

    def backward(self, dy):
        return 2 * self.x * dy


class SquareWithStack(nn.Layer):
    inputs = ()

    def forward(self, x, training):
        self.inputs = (*self.inputs, x)
        return x * x

    def backward(self, dy):
        *self.inputs, x = self.inputs
        return 2 * x * dy


LAYERS = [lambda: nn.Dense(3, 3), lambda: nn.Sequential(nn.BatchNorm(3), nn.ReLU()), Square]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("make", LAYERS)
def test_two_forward_passes_cannot_have_a_backward_each(make, training):
    layer = make()
    first, second = (layer(x, training) for x in X)
    layer.backward(second)
    with pytest.raises(RuntimeError, match="Follow each forward pass with its backward"):
        layer.backward(first)


@pytest.mark.parametrize("make", LAYERS)
def test_one_forward_pass_may_have_several_even_after_a_prediction(make):
    layer = make()
    for _ in range(2):
        layer(X[0], training=False)
        y = layer(X[1], training=True)
        assert_allclose(2 * layer.backward(y), layer.backward(2 * y))


def test_a_layer_that_keeps_a_stack_gets_each_pass_its_own():
    layer = SquareWithStack()
    layer(X[0]), layer(X[1])
    assert_array_equal([layer.backward(1.0), layer.backward(1.0)], 2 * X[::-1])


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("pick", [lambda model: model, lambda model: model.state_dict()])
def test_dropout_goes_on_from_where_it_was_saved(tmp_path, monkeypatch, seed, pick):
    def start():
        monkeypatch.setattr("fastdist._util.randomness._keys", {})
        if seed is not None:
            fd.set_seed(seed)
        return nn.Sequential(nn.Dropout(0.3), nn.Dropout(0.3))

    x, unbroken = np.ones((4, 50)), start()
    first = unbroken(x)
    fd.save_checkpoint(tmp_path / "file", {"model": pick(unbroken)})
    expected = [unbroken(x), unbroken(x)]
    resumed = start()
    resumed.load_state_dict(fd.load_checkpoint(tmp_path / "file")["model"])
    assert_array_equal([resumed(x), resumed(x)], expected)
    assert len({mask.tobytes() for mask in (first, *expected)}) == 3


def test_the_settings_of_a_layer_are_obeyed_or_cannot_be_set():
    norm, dropout = nn.BatchNorm(1, dtype="float64"), nn.Dropout(0.5)
    norm.decay, norm.epsilon, dropout.rate = 0.25, 3.0, 0.0
    assert_allclose(dropout(norm([[3.0], [5.0]])), [[-0.5], [0.5]])
    assert norm.moving_mean.numpy() == 3
    for layer, name in [(norm, "activation"), (norm, "momentum"), (nn.Conv2D(1, 1, 3), "stride")]:
        with pytest.raises(AttributeError, match=f"{name} cannot be"):
            setattr(layer, name, 1)
    with pytest.raises(ValueError, match="decay is 2.0"):
        norm.decay = 2


@pytest.mark.parametrize(
    ("kind", "name", "before", "after"),
    [
        *((kind, "weight_decay", 0.0, 0.5) for kind in (nn.SGD, nn.Adam, nn.AdamW, nn.Adagrad)),
        (nn.SGD, "momentum", 0.9, 0.5),
        (nn.SGD, "max_grad_norm", None, 0.1),
        (nn.Adam, "betas", (0.9, 0.999), (0.5, 0.5)),
        (nn.Adagrad, "epsilon", 1e-10, 1.0),
    ],
)
def test_the_settings_of_an_optimizer_are_obeyed_and_saved(kind, name, before, after):
    weights = [fd.Variable([1.0]) for _ in range(4)]
    unchanged, changed, loaded = (kind([w], 0.1, **{name: before}) for w in weights[:3])
    setattr(changed, name, after)
    loaded.load_state_dict(changed.state_dict())
    for optimizer in (unchanged, changed, loaded, kind(weights[3:], 0.1, **{name: after})):
        for gradient in (2.0, -1.0):
            optimizer.apply_gradients([[gradient]])
    results = [weight.numpy().item() for weight in weights]
    assert results[0] != results[1] == results[2] == results[3]


def test_what_an_optimizer_cannot_obey_is_refused():
    optimizer = nn.SGD([fd.Variable(1.0)], 0.1)
    with pytest.raises(AttributeError, match="learning_rate"):
        optimizer.lr = 0.5
    with pytest.raises(ValueError, match="Create another optimizer"):
        optimizer.momentum = 0.9


def test_float16_examples_with_a_gradient_too_small_for_float16():
    x, dy = X[0].astype("f2"), (X[1] * 1e-8).astype("f4")
    unit = (x.astype(float) - x.astype(float).mean(0)) / np.sqrt(x.astype(float).var(0) + 1e-5)
    layer = nn.BatchNorm(3)
    layer(x)
    layer.backward(dy, input_gradient=False)
    assert_allclose([layer.gamma.grad, layer.beta.grad], [(dy * unit).sum(0), dy.sum(0)], 1e-4)
    for backward in (layer.backward, lambda dy: fd.batch_norm_backward(dy, fd.batch_norm_forward(x)[1])):
        with pytest.raises(ValueError, match="float16 cannot hold"):
            backward(dy)
    found = fd.batch_norm_backward(dy, fd.batch_norm_forward(x, np.full(3, 1e6))[1])
    dx = 1e6 * (dy - dy.mean(0) - unit * (dy * unit).mean(0)) / x.astype(float).std(0)
    assert found.dx.dtype == x.dtype
    assert_allclose(found.dx, dx, 2e-3, 1e-6)


def test_a_checkpoint_is_not_loaded_into_an_empty_state(tmp_path):
    state, path = {}, tmp_path / "file"
    fd.batch_normalize(X[0], state, training=True)
    fd.save_checkpoint(path, {"norm": state, "nested": {"norm": state, "array": np.ones(1)}})
    for objects in ({"norm": {}}, {"nested": {"norm": {}, "array": np.ones(1)}}):
        with pytest.raises(fd.CheckpointError, match="call it once with training=False"):
            fd.load_checkpoint(path, objects)
    fd.batch_normalize(X[1], resumed := {}, training=False)
    fd.load_checkpoint(path, {"norm": resumed})
    assert_allclose(resumed["moving_mean"], 0.1 * X[0].mean(0))


@pytest.mark.parametrize("bits", [np.random.PCG64, np.random.MT19937, np.random.Philox, np.random.SFC64])
def test_a_generator_comes_back(tmp_path, bits):
    saved, target = np.random.Generator(bits(1)), np.random.Generator(bits(2))
    saved.random(3, "f4")
    fd.save_checkpoint(tmp_path / "file", {"restored": saved, "returned": saved})
    returned = fd.load_checkpoint(tmp_path / "file", {"restored": target})["returned"]
    assert_array_equal([target.random(5, "f4"), returned.random(5, "f4")], [saved.random(5, "f4")] * 2)


def test_a_models_network_predicts_unless_it_is_told_to_train(tmp_path):
    network = nn.Sequential(nn.Dense(3, 4), nn.BatchNorm(4), nn.Dropout(0.5), nn.Dense(4, 2))
    fitted = fd.fit(network, (X[0], X[0, :, 0] > 0), epochs=1)
    fitted.save(tmp_path / "model")
    for model in (fitted, fd.load_model(tmp_path / "model"), pickle.loads(pickle.dumps(fitted))):
        before = model.network.state_dict()
        assert_array_equal(model.network(X[1]), model.network(X[1], training=False))
        assert_equal(model.network.state_dict(), before)
        model.network(X[1], training=True)
        assert (model.network.layers[1].moving_mean.numpy() != before["layers.1.moving_mean"]).all()
    assert (network(X[1]) != network(X[1], training=False)).any()


def test_pictures_that_grow_each_epoch_take_the_largest_sizes_memory():
    def peak(sides):
        def resize(x, random):
            return np.ones((len(x), sides[0], sides[0], 1), "f")

        network = nn.Sequential(
            nn.Conv2D(1, 16, 3), nn.BatchNorm(16), nn.GlobalAveragePool(), nn.Dense(16, 2)
        )
        data, epochs = (np.ones((8, 4, 4, 1), "f"), np.arange(8) % 2), len(sides)
        tracemalloc.start()
        fd.fit(network, data, transform=resize, epochs=epochs, on_epoch=lambda _: sides.pop(0))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    peak([96])  # the kernels keep their workspace, which would count only in the first run
    assert peak(list(range(32, 97, 4))) < 1.2 * peak([96] * 3)
