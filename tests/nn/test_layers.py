"""Every layer's output against a naive twin, and its gradients against central differences."""

import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import fastdist as fd
from fastdist import nn
from fastdist._backend.layers import methods
from fastdist._util.threads import limited_to
from fastdist.nn._plan import fusion_of
from fastdist.nn._sums import Backward
from tests.support import oracle
from tests.support.launch import launch
from tests.support.oracle import numerical_gradient

F64 = {"dtype": "float64"}
LAYERS = {
    "dense": (lambda: nn.Dense(4, 3, seed=0, **F64), (5, 4)),
    "dense over more axes": (lambda: nn.Dense(4, 3, bias=False, seed=0, **F64), (2, 3, 4)),
    "conv": (lambda: nn.Conv2D(2, 3, 3, seed=0, **F64), (2, 4, 5, 2)),
    "strided conv": (lambda: nn.Conv2D(2, 3, (2, 3), stride=2, padding="valid", seed=0, **F64), (2, 5, 6, 2)),
    "conv 1d": (lambda: nn.Conv1D(2, 3, 4, stride=2, seed=0, **F64), (2, 7, 2)),
    "max pool 1d": (lambda: nn.MaxPool1D(2), (2, 5, 3)),
    "average pool 1d": (nn.GlobalAveragePool, (2, 5, 3)),
    "max pool": (lambda: nn.MaxPool2D(2), (2, 5, 4, 3)),
    "average pool": (nn.GlobalAveragePool, (2, 3, 2, 3)),
    "flatten": (nn.Flatten, (2, 3, 2)),
    "relu": (nn.ReLU, (4, 3)),
    "batch norm": (lambda: nn.BatchNorm(3, activation="relu", **F64), (4, 2, 3)),
    "channels first": (lambda: nn.BatchNorm(2, channel_axis=1, scale=False, **F64), (4, 2, 3)),
    "residual": (lambda: nn.Residual(nn.Sequential(nn.Dense(3, 3, seed=0, **F64), nn.ReLU())), (4, 3)),
    "shortcut": (lambda: nn.Residual(nn.Dense(3, 2, seed=0, **F64), nn.Dense(3, 2, seed=1, **F64)), (4, 3)),
    "pooled block": (
        lambda: nn.Sequential(
            nn.Conv2D(1, 3, 3, seed=0, **F64), nn.BatchNorm(3, activation="relu", **F64), nn.MaxPool2D(2)
        ),
        (2, 5, 4, 1),
    ),
}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", LAYERS)
def test_gradients_agree_with_central_differences(name, training):
    build, shape = LAYERS[name]
    layer, rng = build(), np.random.default_rng(0)
    for parameter in layer.parameters():
        parameter.assign(rng.normal(size=parameter.shape))
    x = rng.normal(size=shape)
    dy = rng.normal(size=layer(x, training).shape)
    dx = layer.backward(dy)
    assert layer.backward(dy, input_gradient=False) is None  # so each grad should be double

    assert_allclose(dx, numerical_gradient(lambda v: (layer(v, training) * dy).sum(), x), atol=1e-7)
    for parameter in layer.parameters():
        start = parameter.numpy()

        def loss(value, parameter=parameter):
            parameter.assign(value)
            return (layer(x, training) * dy).sum()

        assert_allclose(parameter.grad, 2 * numerical_gradient(loss, start), atol=2e-7)
        parameter.assign(start)


@pytest.mark.parametrize("name", LAYERS)
def test_an_empty_batch_gives_empty_results_and_zero_gradients(name):
    build, shape = LAYERS[name]
    layer, x = build(), np.ones((0, *shape[1:]))
    assert layer.backward(layer(x)).shape == x.shape
    assert not any(parameter.grad.any() for parameter in layer.parameters())


def test_a_large_gradient_written_in_place_is_the_same():
    layers = nn.BatchNorm(8, activation="relu"), nn.Dense(8, 2)
    model, x = nn.Sequential(*layers), np.random.default_rng(0).standard_normal((40, 32, 32, 8), np.float32)
    dy = model(x) - 1
    assert_array_equal(model.backward(dy), layers[0].backward(layers[1].backward(dy)))


@pytest.mark.parametrize("last_gamma", [0.5, 0, -2])
@pytest.mark.parametrize("activation", [None, "relu"])
def test_batch_norm_and_pooling_together_are_one_after_the_other(isa, activation, last_gamma):
    rng = np.random.default_rng(0)
    x, dy = rng.integers(0, 6, (7, 5, 7, 3)).astype(float), rng.normal(size=(7, 2, 2, 3))  # with ties
    gamma, beta = [1, 3, last_gamma], [0.5, -3, 1]
    norm, pool = nn.BatchNorm(3, activation=activation, **F64), nn.MaxPool2D((2, 3))
    norm.gamma.assign(gamma), norm.beta.assign(beta)
    y = pool(oracle.batch_norm(x, None, gamma, beta, relu=bool(activation)).y)
    expected = oracle.batch_norm(x, pool.backward(dy), gamma, beta, relu=bool(activation))

    model = nn.Sequential(norm, pool)
    assert_allclose(model(x), y, atol=1e-12)
    assert bool(fusion_of(norm, pool, Backward())) == (last_gamma > 0)
    assert_allclose(norm.moving_mean.numpy(), 0.1 * expected.mean)
    for dx in (model.backward(dy), norm.backward(pool.backward(dy))):
        assert_allclose(dx, expected.dx, atol=1e-12)
    assert_allclose([norm.gamma.grad / 2, norm.beta.grad / 2], [expected.dgamma, expected.dbeta], atol=1e-12)


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def assert_convolution_matches(image, kernel, stride, channels, outputs, same, single):
    def assert_close(found, expected):
        assert_allclose(found, expected, 0, 1e-5 * np.abs(expected).max() if single else 1e-12)

    dtype, padding = "float32" if single else "float64", "same" if same else "valid"
    layer = nn.Conv2D(channels, outputs, kernel, stride=stride, padding=padding, dtype=dtype)
    rng = np.random.default_rng(0)
    layer.load_state_dict({"weight": rng.normal(size=layer.weight.shape), "bias": rng.normal(size=outputs)})
    x, weight = rng.normal(size=(5, *image, channels)), layer.weight.numpy().astype(float)

    extra = [
        max((-(-n // s) - 1) * s + k - n, 0) * same for n, k, s in zip(image, kernel, stride, strict=True)
    ]
    padded = np.pad(x, [(0, 0), *((e // 2, e - e // 2) for e in extra), (0, 0)])
    windows = sliding_window_view(padded, kernel, (1, 2))[:, :: stride[0], :: stride[1]]
    product = np.einsum("nhwcij,ijco->nhwo", windows, weight)
    assert_close(layer(x), product + layer.bias.numpy())

    dy = rng.normal(size=product.shape)
    dpadded = np.zeros_like(padded)
    for i, j in np.ndindex(kernel):
        dpadded[:, i :: stride[0], j :: stride[1]][:, : dy.shape[1], : dy.shape[2]] += dy @ weight[i, j].T
    dx = dpadded[:, extra[0] // 2 :, extra[1] // 2 :][:, : image[0], : image[1]]
    assert_close(layer.backward(dy), dx)
    assert_close(layer.weight.grad, np.einsum("nhwcij,nhwo->ijco", windows, dy))


CHANNELS = st.sampled_from([1, 3, 8, 16, 19, 32, 37])


@given(pairs(4, 9), pairs(1, 4), pairs(1, 3), CHANNELS, CHANNELS, st.booleans(), st.booleans())
def test_convolution_matches_its_definition(
    isa, monkeypatch, image, kernel, stride, channels, outputs, same, single
):
    monkeypatch.setattr(methods, "_VALUES_OF_PATCHES", 500)  # several pieces
    assert_convolution_matches(image, kernel, stride, channels, outputs, same, single)


@given(pairs(4, 11), *[st.sampled_from([16, 32, 48, 96])] * 2, st.booleans(), st.booleans())
def test_so_does_winograds(isa, image, channels, outputs, same, single):
    assert_convolution_matches(image, (3, 3), (1, 1), channels, outputs, same, single)


@pytest.mark.parametrize(
    ("image", "channels", "outputs"),
    [((3, 4), 263, 5), ((3, 4), 5, 531), ((3, 4), 70, 150), ((3, 401), 2, 3)],
)
def test_convolutions_of_several_blocks_match_too(isa, image, channels, outputs):
    assert_convolution_matches(image, (2, 3), (1, 1), channels, outputs, True, False)


@given(st.sampled_from([0, 1, 7, 140]), *[st.sampled_from([1, 5, 32, 144, 401])] * 2)
def test_a_dense_layer_is_the_product(isa, rows, inputs, outputs):
    layer, rng = nn.Dense(inputs, outputs, bias=False, seed=0, **F64), np.random.default_rng(0)
    x, dy, weight = rng.normal(size=(rows, inputs)), rng.normal(size=(rows, outputs)), layer.weight.numpy()
    assert_allclose(layer(x), x @ weight, atol=1e-12, strict=True)
    for passes in (1, 2):
        assert_allclose(layer.backward(dy), dy @ weight.T, atol=1e-12, strict=True)
        assert_allclose(layer.weight.grad, passes * x.T @ dy, atol=1e-12)


def test_a_convolutional_network_gives_the_same_bits_on_any_number_of_threads(isa):
    x, results = np.random.default_rng(0).standard_normal((20, 7, 7, 24), np.float32), set()
    for threads in (1, 2, 3):
        with limited_to(threads):
            layers = (nn.Conv2D(*channels, 3, seed=0) for channels in ((24, 32), (32, 48), (48, 40)))
            model = nn.Sequential(*layers, nn.Flatten(), nn.Dense(1960, 50, seed=0))
            y = model(x)
            arrays = [y, model.backward(y), *(parameter.grad for parameter in model.parameters())]
            results.add(b"".join(array.tobytes() for array in arrays))
    assert len(results) == 1


@given(pairs(3, 8), pairs(1, 3), st.sampled_from([1, 3, 16, 37]), st.sampled_from(["f2", "f4", "f8"]))
def test_pooling_picks_the_first_maximum(isa, image, size, channels, dtype):
    x = np.random.default_rng(0).integers(-3, 0, (2, *image, channels)).astype(dtype)
    windows = sliding_window_view(x, size, (1, 2))[:, :: size[0], :: size[1]]
    flat = windows.reshape(*windows.shape[:4], -1)
    layer = nn.MaxPool2D(size)
    assert_array_equal(layer(x), flat.max(-1), strict=True)
    expected = np.zeros_like(x)
    (n, i, j, c), (down, right) = np.indices(flat.shape[:4]), np.divmod(flat.argmax(-1), size[1])
    expected[n, i * size[0] + down, j * size[1] + right, c] = flat.max(-1)
    assert_array_equal(layer.backward(flat.max(-1)), expected, strict=True)


def test_pooling_and_relu_keep_a_nan(isa):
    for place in range(4):
        x = np.where(np.arange(4) == place, np.nan, 1).reshape(1, 2, 2, 1)
        assert np.isnan(nn.Sequential(nn.ReLU(), nn.MaxPool2D(2))(x)).all()


def test_a_state_that_does_not_match_changes_nothing():
    layer = nn.Dense(2, 3, seed=0)
    before = layer.state_dict()
    for state, message in [
        ({"weight": np.ones((2, 3)), "bias": np.ones(4)}, r"state\['bias'\] is float64 \(4,\)"),
        ({"weight": np.ones((2, 3))}, r"lacks \['bias'\]"),
        ({**before, "gamma": 1}, r"unknown entries \['gamma'\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer.load_state_dict(state)
        assert_array_equal(layer.weight.numpy(), before["weight"])


def test_a_replaced_weight_of_half_precision_is_never_misread():
    convolution, dense = nn.Sequential(nn.Conv2D(1, 1, 1), nn.Dense(2, 1)).layers
    convolution.weight = fd.Variable(np.ones((1, 1, 1, 1), np.float16))
    dense.weight = fd.Variable(np.float16([[2], [3]]))
    assert dense([[1, 10]]).item() == 32
    with pytest.raises(TypeError, match="weight has dtype float16"):
        convolution(np.ones((1, 2, 2, 1)))


def backward_of(layer, x, dy):
    layer(x)
    layer.backward(dy)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.Dense(0, 3), "in_features is 0"),
        (lambda: nn.Dense(2, 3, dtype="float16"), "dtype is 'float16'"),
        (lambda: nn.Dense(2, 3)(np.ones((4, 5))), r"x has shape \(4, 5\)"),
        (lambda: nn.Dense(2, 3).backward(np.ones((4, 3))), "before its forward"),
        (lambda: backward_of(nn.Dense(2, 3), np.ones((4, 2)), np.ones((5, 3))), r"dy has shape \(5, 3\)"),
        (lambda: nn.Conv2D(3, 4, 3)(np.ones((2, 3, 8, 8))), "channels-last"),
        (lambda: nn.Conv2D(1, 4, 3, padding="valid")(np.ones((2, 2, 8, 1))), "at least 3×3"),
        (lambda: nn.Conv2D(1, 4, 3, padding=1), "padding is 1"),
        (lambda: nn.MaxPool2D(2)(np.ones((2, 1, 8, 1))), "at least 2×2"),
        (lambda: nn.BatchNorm(3)(np.ones((2, 3, 8))), "channel_axis=1"),
        (lambda: nn.Conv1D(3, 4, 3)(np.ones((2, 3, 8))), r"\(batch, length, 3\)"),
        (lambda: nn.MaxPool1D(4)(np.ones((2, 3, 8))), "at least 4 long"),
        (lambda: nn.Dropout(1), "rate is 1.0"),
        (lambda: nn.BatchNorm(3, decay=1.1), "decay is 1.1"),
        (lambda: nn.BatchNorm(3, renorm=True, renorm_clipping={"max": 3}), "renorm_clipping is 'max'"),
        (lambda: nn.Sequential(nn.ReLU), r"layers\[0\]"),
        (lambda: nn.Sequential(*[nn.ReLU()] * 2), "a second time"),
        (lambda: nn.Residual(nn.Dense(2, 1))(np.ones((4, 2))), "shortcut"),
    ],
)
def test_bad_input_is_refused_by_name(call, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        call()


@pytest.mark.parametrize(("padding", "stride"), [("same", 1), ("same", 2), ("valid", 3)])
def test_a_1d_convolution_matches_its_definition(padding, stride):
    layer = nn.Conv1D(2, 3, 3, stride=stride, padding=padding, **F64)
    x = np.random.default_rng(0).normal(size=(4, 9, 2))
    padded = np.pad(x, [(0, 0), (1, 1), (0, 0)]) if padding == "same" else x
    windows = sliding_window_view(padded, 3, 1)[:, ::stride]
    assert_allclose(layer(x), np.einsum("nlck,kco->nlo", windows, layer.weight.numpy()), atol=1e-12)


def test_1d_pooling_matches_its_definition():
    x = np.random.default_rng(0).normal(size=(4, 7, 2))
    assert_array_equal(nn.MaxPool1D(3)(x), x[:, :6].reshape(4, 2, 3, 2).max(axis=2))
    assert_allclose(nn.GlobalAveragePool()(x), x.mean(axis=1))


def test_a_mask_leaves_padding_out_of_the_layer():
    x, dy = np.random.default_rng(0).normal(size=(2, 3, 5, 4))
    mask = np.arange(5) < [[2], [5], [1]]
    x[~mask] = np.nan
    layer, expected = nn.BatchNorm(4, **F64), oracle.batch_norm(x, dy, mask=mask)
    assert_allclose([layer(x, mask=mask), layer.backward(dy)], [expected.y, expected.dx], atol=1e-12)
    assert_allclose(layer.moving_mean.numpy(), 0.1 * expected.mean)
    assert not layer(x, training=False, mask=mask)[~mask].any()


def test_one_example_with_training_left_out_warns_once():
    model, x = nn.Sequential(nn.Dense(2, 2), nn.BatchNorm(2)), np.ones((1, 2))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for quiet in (model(x, True), model(x, training=False), model(np.ones((2, 2))), nn.Dense(2, 2)(x)):
            assert quiet.shape[1] == 2 and not caught
        model(x), model(x)
    assert [("training=False" in str(w.message), w.filename) for w in caught] == [(True, __file__)]


SMALL_STACK = """
import threading, numpy as np
from fastdist import nn

def step():
    for dtype in ("float32", "float64"):
        layers = nn.Conv2D(8, 40, 3, dtype=dtype), nn.BatchNorm(40, dtype=dtype)
        network = nn.Sequential(*layers, nn.Dense(40, 200, dtype=dtype))
        network.backward(network(np.random.default_rng(0).normal(size=(9, 8, 8, 8))))
        nn.Adam(network.parameters()).step()
    print("done")

step()  # importing needs a larger stack
threading.stack_size(65536)
threading.Thread(target=step).start()
"""


def test_the_kernels_fit_a_small_stack():
    job = launch(None, "-c", SMALL_STACK, env={"OMP_STACKSIZE": "64K", "FASTDIST_NUM_THREADS": "2"})
    assert (job.returncode, job.stdout) == (0, "done\ndone\n"), job.stderr
