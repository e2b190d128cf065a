"""Batch norm against the float64 oracle, over shapes, layouts, dtypes and options."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fastdist as fd
from tests.support import oracle

# One rounding of the result; float32 and float64 also get room for their arithmetic.
TOLERANCES = {np.float64: 1e-11, np.float32: 2e-5, np.float16: 1e-3, ml_dtypes.bfloat16: 8e-3}


def laid_out(values, order, gaps):
    """The same values with their axes in `order` in memory, and optionally every other element unused."""
    permuted = values.transpose(order)
    if not gaps:
        return np.ascontiguousarray(permuted).transpose(np.argsort(order))
    view = np.full((*permuted.shape[:-1], 2 * permuted.shape[-1]), np.nan, values.dtype)[..., ::-2]
    view[...] = permuted
    return view.transpose(np.argsort(order))


def assert_matches_oracle(
    device, shape, axis, dtype, *, relu, residual, masked, order=None, gaps=False, seed=0
):
    rng = np.random.default_rng(seed)
    x, dy, skip = (rng.normal(mean, 1.5, shape).astype(dtype) for mean in (3, 0, 0))
    gamma, beta = rng.normal(size=(2, shape[axis])).astype(np.float64 if dtype == np.float64 else np.float32)
    mask = rng.random(np.delete(shape, axis)) < 0.7 if masked else None
    options = {
        "axis": axis,
        "epsilon": 0.1,
        "relu": relu,
        "residual": skip if residual else None,
        "mask": mask,
    }
    if relu:
        # Rounding decides the side of the kink for these, so they get no gradient.
        dy[np.abs(oracle.batch_norm(x, None, gamma, beta, **options).z) < 1e-4] = 0
    expected = oracle.batch_norm(x, dy, gamma, beta, **options)
    if masked:
        for array in (x, dy, skip):
            np.moveaxis(array, axis, -1)[~mask] = np.nan

    x = device.put(x if order is None else laid_out(x, order, gaps))
    y, saved = fd.batch_norm_forward(
        x,
        device.put(gamma),
        device.put(beta),
        channel_axis=axis,
        epsilon=0.1,
        activation="relu" if relu else None,
        residual=device.put(options["residual"]),
        mask=device.put(mask),
    )
    g = fd.batch_norm_backward(device.put(dy), saved)

    tolerance, of_sums = TOLERANCES[dtype], TOLERANCES[np.float64 if dtype == np.float64 else np.float32]
    assert (g.dresidual is not None, g.dmean, g.dvariance) == (residual, None, None)
    for name, value in {"y": y, "dx": g.dx, **({"dresidual": g.dresidual} if residual else {})}.items():
        assert (value.dtype, value.shape) == (dtype, tuple(shape))
        assert_allclose(
            device.get(value).astype(float), getattr(expected, name), tolerance, tolerance, err_msg=name
        )
    assert saved.count == expected.count or x.size == 0
    assert_allclose(device.get(saved.mean), expected.mean, of_sums, of_sums)
    assert_allclose(device.get(saved.variance), expected.variance, of_sums, of_sums)
    assert g.dgamma.dtype == g.dbeta.dtype == gamma.dtype
    assert_allclose(device.get(g.dgamma), expected.dgamma, of_sums, of_sums * np.sqrt(expected.count))
    assert_allclose(device.get(g.dbeta), expected.dbeta, of_sums, of_sums * np.sqrt(expected.count))
    if not gaps and x.size:
        assert [s for s, n in zip(y.strides, shape, strict=True) if n > 1] == [
            s for s, n in zip(x.strides, shape, strict=True) if n > 1
        ]


@pytest.mark.parametrize("dtype", TOLERANCES)
@given(data=st.data(), relu=st.booleans(), residual=st.booleans(), masked=st.booleans(), gaps=st.booleans())
def test_any_shape_and_layout_matches_the_oracle(device, dtype, data, relu, residual, masked, gaps):
    sizes = st.sampled_from([1, 2, 3, 4, 5, 7, 8, 15, 16, 17, 33, 70, 0])
    shape = data.draw(st.lists(sizes, min_size=2, max_size=5).filter(lambda s: np.prod(s) < 20_000))
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    order = data.draw(st.permutations(range(len(shape))))
    assert_matches_oracle(
        device, shape, axis, dtype, relu=relu, residual=residual, masked=masked, order=order, gaps=gaps
    )


# As (outer, channels, inner): several panels, chunks and segments, folded rows, and short runs.
TILINGS = [
    (9, 2051, 1),
    (129, 4096, 1),
    (128, 43, 25),
    (4999, 67, 1),
    (90001, 3, 1),
    (37, 150, 7),
    (1, 2, 270001),
    (6, 130, 49),
    (75, 5, 100),
    (11, 3, 27001),
]


@pytest.mark.parametrize("shape", TILINGS, ids=str)
@pytest.mark.parametrize("extras", [False, True])
def test_every_tiling_matches_the_oracle(device, shape, extras):
    assert_matches_oracle(device, shape, 1, np.float32, relu=extras, residual=extras, masked=extras)


def test_a_constant_channel_and_a_batch_of_one_give_beta(device):
    for x in (np.float32([[5, -3]]), np.full((1000, 2), 0.1, np.float32), np.full((7, 2), 0.1)):
        for epsilon in (1e-5, 0):
            y, saved = fd.batch_norm_forward(device.put(x), [2, 3], [0.5, -1], epsilon=epsilon)
            assert_array_equal(device.get(y), np.broadcast_to([0.5, -1], x.shape))
            assert_array_equal(device.get(saved.variance), 0)


def test_no_values_give_zero_moments_and_gradients(device):
    x = device.put(np.full((4, 3), np.nan, np.float32))
    for rows, mask in [(x[:0], None), (x, device.put(np.zeros(4, bool)))]:
        y, saved = fd.batch_norm_forward(rows, [1, 1, 1], [2, 2, 2], mask=mask)
        g = fd.batch_norm_backward(rows, saved)
        assert saved.count == 0
        for value in (y, saved.mean, saved.variance, g.dx, g.dgamma, g.dbeta):
            assert_array_equal(device.get(value), 0)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_bad_value_spoils_its_own_channel_only_and_relu_does_not_hide_it(device, bad):
    x = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
    expected = oracle.batch_norm(x, relu=True).y
    x[17, 1] = bad
    y = device.get(fd.batch_norm_forward(device.put(x), activation="relu")[0])
    assert np.isnan(y[:, 1]).all()
    assert_allclose(y[:, ::2], expected[:, ::2], atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_is_widened_exactly_and_rounded_to_nearest_even(device, dtype):
    def flushed(values):
        """A GPU's kernels take float32 subnormals, and so bfloat16's, for zero."""
        return values if device.name == "cpu" else np.where(abs(values) < 2.0**-126, 0, values)

    every = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(-1, 1)
    # These factors make exact float32 products that include ties, subnormals and overflows.
    for factor in (1, 1.5, 0.5, 1.25, 2**-9):
        y = fd.batch_norm_inference(device.put(every), [0], [1], [factor], epsilon=0)
        with np.errstate(all="ignore"):
            expected = flushed(flushed(every.astype(np.float32)) * np.float32(factor)).astype(dtype)
            assert_array_equal(device.get(y).astype(np.float32), expected.astype(np.float32))


def test_out_may_lie_any_way_and_may_replace_an_input_that_is_no_longer_needed(device):
    x, dy = np.random.default_rng(0).normal(size=(2, 37, 5))
    expected = oracle.batch_norm(x, dy)
    for out in (np.empty_like(x), np.empty_like(x, order="F"), np.empty((37, 10))[:, ::2]):
        out = device.put(out)
        y, saved = fd.batch_norm_forward(device.put(x), out=out)
        assert y is out
        assert_allclose(device.get(out), expected.y, atol=1e-12)
    in_place = device.put(dy.copy())
    assert fd.batch_norm_backward(in_place, saved, out=in_place).dx is in_place
    assert_allclose(device.get(in_place), expected.dx, atol=1e-12)
    in_place = device.put(x.copy())
    fd.batch_norm_inference(in_place, saved.mean, saved.variance, out=in_place)
    assert_allclose(device.get(in_place), expected.y, atol=1e-12)
