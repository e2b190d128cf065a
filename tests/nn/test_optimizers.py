import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastdist as fd
from fastdist import nn
from tests.support.oracle import reference_cases

OUR_NAMES = {"lr": "learning_rate", "eps": "epsilon"}


def build(case, variables):
    options = {OUR_NAMES.get(name, name): value for name, value in case["config"].items()}
    return getattr(nn, case["optimizer"])(variables, **options)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 1e-5)])
def test_steps_match_torch_also_through_a_saved_state(isa, dtype, tolerance):
    for case in reference_cases("optimizers"):
        w = fd.Variable(np.array(case["initial"], dtype))
        optimizer = build(case, [w])
        for step, (gradient, expected) in enumerate(zip(case["grads"], case["params"], strict=True)):
            if step % 2:
                optimizer.apply_gradients([gradient])
            else:
                w.grad += gradient
                optimizer.step()
            assert_allclose(w.numpy(), expected, tolerance, tolerance, err_msg=case["name"])
            state, optimizer = optimizer.state_dict(), build(case, [w])
            optimizer.load_state_dict(state)


def test_clipping_uses_the_norm_of_all_the_gradients():
    a, b = fd.Variable(np.zeros(1, np.float32)), fd.Variable(np.zeros(100_000))
    optimizer = nn.SGD([a, b], 1, max_grad_norm=2.5)
    optimizer.apply_gradients([[3], np.full(100_000, 4 / np.sqrt(100_000))])
    assert_allclose([a.numpy()[0], np.linalg.norm(b.numpy())], [-1.5, 2], 1e-6)
    optimizer.apply_gradients([[1], np.zeros(100_000)])
    assert_allclose(a.numpy(), -2.5, 1e-6)


def test_a_step_clears_the_gradient_and_an_unused_parameter_has_none():
    layer = nn.Dense(1, 1, bias=False)
    layer.weight.assign(0)
    optimizer = nn.SGD(layer.parameters(), 1)
    layer.backward(np.ones_like(layer([[3]])))
    optimizer.step()
    optimizer.step()
    assert layer.weight.numpy() == -3
    held = layer.weight.grad
    for _ in range(2):
        held += 1
        optimizer.step()
    assert (layer.weight.numpy(), held) == (-5, 0)


def test_two_optimizers_and_a_deep_copy_do_not_disturb_each_other():
    w = fd.Variable([0.0])
    first, second = nn.SGD([w], 1), nn.SGD([w], 10)
    twin, third = copy.deepcopy((w, first))
    for variable, optimizer in [(w, first), (w, second), (twin, third), (w, first)]:
        variable.grad += 1
        optimizer.step()
    assert_array_equal([w.numpy(), twin.numpy()], [[-12], [-1]])


def test_a_moment_without_gradient_ends_at_zero_and_not_among_the_subnormals(isa):
    optimizer = nn.Adam([fd.Variable(np.zeros(1, np.float32))], betas=(0.9, 0.9))
    optimizer.apply_gradients([[1e-15]])
    for _ in range(600):
        optimizer.step()
    assert not any(slot.any() for slot in optimizer.state_dict()["slots"].values())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: nn.SGD([], 1), "parameters"),
        (lambda w: nn.SGD([w, w], 1), "twice"),
        (lambda w: nn.SGD([fd.Variable([1])], 1), r"parameters\[0\]"),
        (lambda w: nn.SGD([w], -1), "learning_rate is -1"),
        (lambda w: nn.Adam([w], betas=(0.9, 1)), "betas"),
        (lambda w: nn.SGD([w], 1).apply_gradients([]), "gradients has 0 arrays"),
        (lambda w: nn.SGD([w], 1).apply_gradients([[1, 2]]), r"gradients\[0\] has shape \(2,\)"),
        (lambda w: nn.Adam([w]).load_state_dict(nn.Adagrad([w]).state_dict()), "that of Adagrad"),
    ],
)
def test_bad_input_is_refused_by_name(call, message):
    w = fd.Variable([1.0])
    with pytest.raises((TypeError, ValueError), match=message):
        call(w)
    assert w.numpy() == 1
