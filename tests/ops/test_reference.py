"""The operations against values recorded from PyTorch and TensorFlow, and against exact formulas."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastdist as fd
from tests.support.oracle import reference_cases


def arrays(device, case, *names):
    return [device.put(np.array(case[name], np.float64)) for name in names]


@pytest.mark.parametrize("mode", ["training", "inference"])
def test_batch_norm_matches_torch(device, mode):
    for case in reference_cases("batch_norm_torch"):
        x, dy, gamma, beta, mean, variance = arrays(
            device, case, "x", "dy", "gamma", "beta", "running_mean", "running_var"
        )
        options = {"channel_axis": 1, "epsilon": case["eps"]}
        given = {"mean": mean, "variance": variance} if mode == "inference" else {}
        y, saved = fd.batch_norm_forward(x, gamma, beta, **options, **given)
        g = fd.batch_norm_backward(dy, saved)
        found = {"y": y, "dx": g.dx, "dgamma": g.dgamma, "dbeta": g.dbeta}
        if mode == "training":
            found |= {"batch_mean": saved.mean, "batch_var": saved.variance}
        else:
            inferred = fd.batch_norm_inference(x, mean, variance, gamma, beta, **options)
            assert_allclose(device.get(inferred), case[mode]["y"], 1e-9, 1e-9)
        for name, value in found.items():
            assert_allclose(
                device.get(value), case[mode][name], 1e-9, 1e-9, err_msg=f"{case['name']}: {name}"
            )


def test_global_normalization_matches_tensorflow(device):
    for case in reference_cases("global_normalization"):
        x, dy, mean, variance, beta, gamma = arrays(
            device, case, "x", "dy", "mean", "variance", "beta", "gamma"
        )
        scaled = case["scale_after_normalization"]
        y = fd.batch_norm_with_global_normalization(x, mean, variance, beta, gamma, case["eps"], scaled)
        assert_allclose(device.get(y), case["y"], 1e-12, 1e-12)
        _, saved = fd.batch_norm_forward(
            x, gamma if scaled else None, beta, mean=mean, variance=variance, epsilon=case["eps"]
        )
        g = fd.batch_norm_backward(dy, saved)
        for name in ("dx", "dmean", "dvariance", "dbeta", "dgamma"):
            assert_allclose(device.get(getattr(g, name)), case[name], 1e-11, 1e-11, err_msg=name)


def global_normalization(x, mean, variance, beta, gamma, scaled):
    return (x - mean) / np.sqrt(variance + 0.001) * (gamma if scaled else 1) + beta


def uniform_inputs(shape, dtype):
    rng = np.random.default_rng(0)
    return [rng.random(size).astype(dtype) for size in [shape] + [shape[-1]] * 4]


@pytest.mark.parametrize("scaled", [True, False])
def test_float32_global_normalization_agrees_with_numpy(device, scaled):
    inputs = uniform_inputs((3, 5, 4, 2), np.float32)
    y = device.get(fd.batch_norm_with_global_normalization(*map(device.put, inputs), 0.001, scaled))
    assert y.dtype == np.float32
    assert_allclose(y, global_normalization(*(a.astype(np.float64) for a in inputs), scaled), 1e-6, 1e-6)


@pytest.mark.parametrize("scaled", [True, False])
def test_gradients_with_given_statistics_agree_with_the_complex_step(device, scaled):
    inputs = uniform_inputs((3, 5, 4, 5), np.float64)
    dy = np.random.default_rng(1).random((3, 5, 4, 5))
    x, mean, variance, beta, gamma = map(device.put, inputs)
    _, saved = fd.batch_norm_forward(
        x, gamma if scaled else None, beta, mean=mean, variance=variance, epsilon=0.001
    )
    g = fd.batch_norm_backward(device.put(dy), saved)
    for place, found in enumerate([g.dx, g.dmean, g.dvariance, g.dbeta, g.dgamma]):
        exact = np.zeros(inputs[place].shape)
        for index in np.ndindex(exact.shape):
            nudged = [array.astype(complex) for array in inputs]
            nudged[place][index] += 1e-30j
            exact[index] = (global_normalization(*nudged, scaled) * dy).sum().imag / 1e-30
        assert_allclose(device.get(found), exact, 0, 1e-11)
    assert scaled or not device.get(g.dgamma).any()


def test_moving_averages_match_tensorflow(device):
    # TensorFlow rounds its decays to float32.
    for case in reference_cases("moving_average"):
        initial, values = arrays(device, case, "initial", "values")
        plain, variable = initial.copy(), fd.Variable(case["initial"])
        ema = fd.ExponentialMovingAverage(case["decay"], zero_debias=case["zero_debias"])
        if case.get("target") == "variable":
            ema.apply({"w": initial})
        for step, expected in enumerate(case["averages"]):
            if case["op"] == "assign_moving_average":
                fd.assign_moving_average(
                    plain, values[step], case["decay"], case["zero_debias"], step=step + 1
                )
                fd.assign_moving_average(variable, values[step], case["decay"], case["zero_debias"])
                assert_allclose(device.get(plain), expected, 5e-5, 5e-5)
            else:
                ema.apply({"w": values[step]}, case["num_updates"] and case["num_updates"][step])
                variable = ema.average("w")
            assert_allclose(variable.numpy(), expected, 5e-5, 5e-5)
