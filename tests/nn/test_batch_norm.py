"""The batch-norm layer's moving statistics, against Keras, PyTorch and formulas."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastdist import nn
from tests.support.oracle import reference_cases


@pytest.mark.parametrize("case", reference_cases("keras_batch_norm"), ids=lambda case: case["name"])
def test_matches_keras(isa, case):
    config, initial = case["config"], case["initial"]
    layer = nn.BatchNorm(
        len(initial["gamma"]),
        decay=config["momentum"],
        epsilon=config["epsilon"],
        unbiased_variance=config["fused"],
        renorm=config.get("renorm", False),
        renorm_decay=config.get("renorm_momentum", 0.99),
        renorm_clipping=config.get("renorm_clipping"),
        dtype=config["dtype"],
    )
    layer.load_state_dict(initial)
    for step in case["steps"]:
        layer.gamma.grad = layer.beta.grad = 0
        found = {"y": layer(np.array(step["x"], config["dtype"])), "dx": layer.backward(step["dy"])}
        found |= {"dgamma": layer.gamma.grad, "dbeta": layer.beta.grad, **layer.state_dict()}
        for name in step.keys() - {"x", "dy"}:
            assert_allclose(found[name], step[name], 5e-5, 5e-5, err_msg=name)
    assert_allclose(layer(case["inference"]["x"], training=False), case["inference"]["y"], 5e-5, 5e-5)


def test_running_statistics_match_torch(isa):
    for case in reference_cases("batch_norm_torch"):
        layer = nn.BatchNorm(
            len(case["gamma"]),
            channel_axis=1,
            decay=1 - case["momentum"],
            unbiased_variance=True,
            dtype="float64",
        )
        layer.moving_mean.assign(case["running_mean"])
        layer.moving_variance.assign(case["running_var"])
        layer(case["x"])
        assert_allclose(layer.moving_mean.numpy(), case["training"]["running_mean_after"], 1e-10)
        assert_allclose(layer.moving_variance.numpy(), case["training"]["running_var_after"], 1e-10)


@pytest.mark.parametrize(
    ("options", "values", "mean", "variance"),
    [
        ({}, [1, 2, 3, 4], 0.25, 1.025),
        ({"unbiased_variance": True}, [1, 2, 3, 4], 0.25, 0.9 + 0.5 / 3),
        ({"unbiased_variance": True}, [5], 0.5, 0.9),
        ({"decay": 0.99}, [9, 11], 0.1, 1),
        ({}, [], 0, 1),
        ({"renorm": True}, [], 0, 1),
    ],
)
def test_one_update(options, values, mean, variance):
    layer = nn.BatchNorm(1, dtype="float64", **options)
    layer(np.reshape(values, (-1, 1)), training=True)
    assert_allclose([layer.moving_mean.numpy()[0], layer.moving_variance.numpy()[0]], [mean, variance], 1e-12)


@pytest.mark.parametrize("renorm", [False, True])
@pytest.mark.parametrize("bad", [np.inf, np.nan, 1e200])
def test_a_non_finite_batch_warns_and_leaves_the_state(renorm, bad):
    layer = nn.BatchNorm(2, renorm=renorm)
    before = layer.state_dict()
    with pytest.warns(RuntimeWarning, match="not finite"):
        layer(np.array([[1, 2], [3, bad]]))
    for name, value in layer.state_dict().items():
        assert_array_equal(value, before[name])
