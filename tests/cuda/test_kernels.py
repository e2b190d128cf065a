"""What is particular to the CUDA kernels. tests/ops holds them to the same oracles as the CPU's."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastdist as fd
from fastdist._backend.cuda import average, geometry
from fastdist._backend.cuda.launch import THREADS
from tests.cuda.kernel_cases import DTYPES, SHAPES, check, check_averages


@pytest.mark.parametrize("extras", ["plain", "fused", "fused and masked"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_variant_agrees_with_float64(cupy, shape, dtype, extras):
    check(cupy, SHAPES[shape], dtype, fused="fused" in extras, masked="masked" in extras)


def test_a_thread_merges_several_chunks(cupy):
    shape = (4200, 128, 1)
    tiling = geometry.tiling_for(shape, 4)
    assert tiling.chunks > THREADS // tiling.merge_width
    check(cupy, shape)


@pytest.mark.parametrize("shape", [(40, 8, 1), (5, 2, 8)])
def test_arrays_that_start_off_a_packs_boundary(cupy, shape):
    def put(array):
        shifted = cupy.empty(array.size + 1, array.dtype)[1:].reshape(array.shape)
        shifted[...] = cupy.asarray(array)
        return shifted

    check(cupy, shape, fused=True, put=put)


def test_results_repeat_bit_for_bit(cupy):
    first, second = (check(cupy, (3000, 8, 1), fused=True) for _ in range(2))
    for name in first:
        assert first[name].get().tobytes() == second[name].get().tobytes(), name


@pytest.mark.parametrize("shape", [(6000, 4, 1), (3, 4, 2000)])
@pytest.mark.parametrize(("dtype", "offset", "bound"), [(np.float32, 1e4, 1e-6), (np.float64, 1e12, 1e-12)])
def test_a_large_mean_or_a_wild_first_value_costs_no_digits(cupy, shape, dtype, offset, bound):
    x = (np.random.default_rng(0).normal(size=shape) + offset).astype(dtype)
    x[0, 1, 0], x[:, 2] = -30 * offset, 0.1
    variance = fd.moments(cupy.asarray(x), channel_axis=1).variance.get()
    wanted = (x.astype(np.float64) - x[-1:, :, -1:]).var(axis=(0, 2))
    np.testing.assert_allclose(variance, wanted, bound)


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=str)
def test_half_results_round_to_nearest_even_and_keep_nan(cupy, dtype):
    step = float(np.spacing(dtype.type(1)))
    beta = np.array([*(1 + step * np.arange(8) / 4), np.nan, -np.inf, 3.4e38, 1e5], np.float32)
    zeros = cupy.zeros(beta.size)
    y = fd.batch_norm_inference(cupy.zeros((1, beta.size), dtype), zeros, zeros + 1, None, cupy.asarray(beta))
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(y.get()[0].astype(np.float32), beta.astype(dtype).astype(np.float32))


@pytest.mark.parametrize("skip", [0, 1])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_averages_of_every_size(cupy, dtype, skip):
    check_averages(cupy, [1, 0, 7, average.BLOCK_ELEMENTS, 2 * average.BLOCK_ELEMENTS + 5], dtype, skip)


def test_averages_share_their_launches(emulated):
    check_averages(emulated, [3] * (average.CAPACITY + 2))
    assert emulated.cuda.launches == ["average"] * 4  # two for each of two steps


@given(st.integers(1, 2**26), st.integers(1, 2**12), st.sampled_from([1, 4, 49, 2**12]), st.booleans())
def test_tiles_cover_any_array_with_short_sums(outer, channels, inner, masked):
    lanes = geometry.lanes_for((outer, channels, inner), 4, masked, 0)
    t = geometry.tiling_for((outer, channels, inner), lanes)
    per_chunk, per_tile = t.steps * THREADS // t.width, t.width * (lanes if inner == 1 else 1)
    assert t.positions * (1 if inner == 1 else lanes) == outer * inner
    assert (t.chunks - 1) * per_chunk < t.positions <= t.chunks * per_chunk
    assert (t.tiles - 1) * per_tile < channels <= t.tiles * per_tile
    assert t.steps <= 64


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2**24 + 8, 128), (2**12 + 1, 2, 2**18)])
def test_offsets_past_two_to_the_31(cupy, shape):
    x = cupy.zeros(shape, np.float16)
    x[-1] = 1
    m = fd.moments(x, channel_axis=1)
    assert m.count == x.size // shape[1]
    np.testing.assert_allclose(m.mean.get(), 1 / shape[0], 1e-5)
