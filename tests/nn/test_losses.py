import numpy as np
import pytest
from numpy.testing import assert_allclose

from fastdist import nn
from tests.support.oracle import numerical_gradient, reference_cases

REDUCTIONS = ["sum", "mean", "sum_over_batch_size", "sum_over_nonzero_weights"]


def test_reductions_match_tensorflow():
    for case in reference_cases("loss_reductions"):
        loss, dlosses = nn.reduce_losses(case["losses"], case["weights"], case["reduction"].lower())
        assert_allclose(loss, case["loss"], 1e-6)
        assert_allclose(dlosses, case["dlosses"], 1e-6)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_gradients_agree_with_central_differences(reduction):
    x, targets = np.random.default_rng(0).normal(size=(2, 4, 3))
    weights = np.array([1, 0, 2.5, 0.5])
    for loss in [
        lambda v: nn.softmax_cross_entropy(v, [2, 0, 1, 1], weights, reduction),
        lambda v: nn.mean_squared_error(v, targets, weights[:, None], reduction),
        lambda v: nn.reduce_losses(v, weights[:, None], reduction),
    ]:
        assert_allclose(loss(x)[1], numerical_gradient(lambda v, loss=loss: loss(v)[0], x), atol=1e-8)


def test_cross_entropy_is_the_negative_log_probability_even_for_huge_logits():
    logits = np.log(np.float32([[1, 3], [2, 2]]))
    assert_allclose(nn.softmax_cross_entropy(logits, [1, 0])[0], -np.log(0.75 * 0.5) / 2, 1e-6)
    loss, dlogits = nn.softmax_cross_entropy(np.float32([[1e30, 0, -np.inf]]), [1])
    assert_allclose(loss, 1e30, 1e-6)
    assert (dlogits.tolist(), dlogits.dtype) == ([[1, -1, 0]], np.float32)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_no_examples_and_zero_weights_count_for_nothing(reduction):
    assert nn.softmax_cross_entropy(np.ones((0, 3)), [], reduction=reduction)[0] == 0
    loss, gradient = nn.mean_squared_error([np.nan], [1], [0], reduction)
    assert (loss, gradient.tolist()) == (0, [0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.softmax_cross_entropy(np.ones((2, 3)), [0, 3]), "labels holds 3"),
        (lambda: nn.softmax_cross_entropy(np.ones((2, 3)), [0, -1]), "labels holds -1"),
        (lambda: nn.softmax_cross_entropy(np.ones((2, 3)), [0.5, 1]), "labels has dtype float64"),
        (lambda: nn.softmax_cross_entropy(np.ones((2, 3)), np.eye(2, 3)), "argmax"),
        (lambda: nn.mean_squared_error(np.ones((2, 1)), np.ones(2)), r"targets has shape \(2,\)"),
        (lambda: nn.reduce_losses(np.ones((2, 2)), np.ones(2)), r"weights has shape \(2,\)"),
        (lambda: nn.reduce_losses(np.ones(2), reduction="avg"), "reduction is 'avg'"),
    ],
)
def test_bad_input_is_refused_by_name(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
