"""What is particular to the CUDA kernels. tests/ops holds them to the same oracles as the CPU's."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastdist as fd
from fastdist._backend import cuda
from fastdist._backend.cuda import geometry, tables
from fastdist._backend.cuda.launch import OPTIONS, THREADS
from tests.cuda import gpus
from tests.cuda.kernel_cases import DTYPES, SHAPES, check, check_averages
from tests.support import oracle


@pytest.mark.parametrize("extras", ["plain", "fused", "fused and masked"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_variant_agrees_with_float64(cupy, shape, dtype, extras):
    check(cupy, SHAPES[shape], dtype, fused="fused" in extras, masked="masked" in extras)


@pytest.mark.parametrize("resident_blocks", [6, 264])
@pytest.mark.parametrize("name", SHAPES)
def test_the_shapes_reach_what_their_names_say(name, resident_blocks):
    tiling = geometry.tiling_for(SHAPES[name], 4, False, True, resident_blocks)
    assert tiling.across == (name.startswith("rows") or "side by side" in name)
    assert (tiling.lanes == 1) == ("single" in name)
    assert (tiling.chunks > 1) == ("chunks" in name)


@pytest.mark.parametrize(
    ("shape", "resident_blocks"),
    [((4200, 32, 1), 1), ((70, 1, 2052), 1), ((8500, 32, 1), 2), ((5400, 32, 1), 1000)],
    ids=["runs of rows", "runs of planes", "runs in chunks", "more chunks than a team has threads"],
)
def test_long_sums(cupy, monkeypatch, shape, resident_blocks):
    monkeypatch.setattr(cuda.backend(0)._launch, "resident_blocks", resident_blocks)
    tiling = geometry.tiling_for(shape, 4, False, True, resident_blocks)
    assert tiling.steps > 64 or tiling.chunks > THREADS // tiling.tile_channels
    check(cupy, shape, fused=True)


@pytest.mark.gpu
@pytest.mark.parametrize("cupy", ["real"], indirect=True)
@pytest.mark.parametrize(
    "shape", [(100352, 64, 1), (32, 64, 3136), (32, 512, 49), (802816, 3, 1), (9, 300, 900)]
)
def test_shapes_that_fill_a_real_gpu(cupy, shape):
    gpus.require_hardware()
    check(cupy, shape)


@pytest.mark.parametrize("shape", [(40, 8, 1), (5, 2, 8)])
def test_arrays_that_start_off_a_packs_boundary(cupy, shape):
    def put(array):
        shifted = cupy.empty(array.size + 1, array.dtype)[1:].reshape(array.shape)
        shifted[...] = cupy.asarray(array)
        return shifted

    check(cupy, shape, fused=True, put=put)


def test_results_repeat_bit_for_bit(cupy):
    first, second = (check(cupy, (5000, 8, 1), fused=True) for _ in range(2))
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
    check_averages(cupy, [1, 0, 7, tables.BLOCK_ELEMENTS, 2 * tables.BLOCK_ELEMENTS + 5], dtype, skip)


def test_averages_share_their_launches(emulated):
    check_averages(emulated, [3] * (tables.CAPACITY + 2))
    assert emulated.cuda.launches.count("average") == 4  # two for each of two steps


@given(
    st.integers(1, 2**32),
    st.integers(1, 2**12) | st.integers(1, 40),
    st.sampled_from([1, 2, 4, 49, 255, 2**12]),
    st.sampled_from([2, 4, 8]),
    st.booleans(),
    st.booleans(),
)
def test_tiles_cover_any_array_in_one_wave(outer, channels, inner, itemsize, masked, aligned):
    t = geometry.tiling_for((outer, channels, inner), itemsize, masked, aligned, 264)
    per_chunk = t.steps * (THREADS // t.width)
    assert t.positions * (t.pitch if t.across else channels * t.lanes) == outer * channels * inner
    assert (t.chunks - 1) * per_chunk < t.positions <= t.chunks * per_chunk
    assert (t.tiles - 1) * t.tile_channels < channels <= t.tiles * t.tile_channels
    assert t.tile_channels <= 32 and per_chunk < 2**31
    assert t.chunks == 1 or t.tiles * t.chunks <= 264 or t.positions > 2**30


def test_cupys_compiler_flushes_subnormals_and_fuses_multiply_adds(cupy):
    """The emulator must do the same, or a test could pass on it alone."""
    source = """
#define KERNEL extern "C" __global__ void
struct Operands { float* values; };
KERNEL compute(Operands p) {
    if (threadIdx.x < 3) {
        float* row = p.values + 3 * threadIdx.x;
        row[0] = row[0] * row[1] + row[2];
    }
}
"""
    rows = [[2**-130, 2**20, 0], [2**-100, 2**-30, 0], [1 + 2**-13, 1 - 2**-13, -1]]
    values = cupy.asarray(np.float32(rows))
    kernel = cupy.RawModule(code=source, options=OPTIONS).get_function("compute")
    kernel((1,), (32,), (np.array([values.data.ptr], np.uint64),))
    assert values.get()[:, 0].tolist() == [0, 0, -(2**-26)]
    assert float(np.float32(2**-100) * np.float32(2**-30)) == 2**-130  # the host's arithmetic is as it was


def test_a_variance_that_overflows_is_nan(cupy):
    y, _ = fd.batch_norm_forward(cupy.asarray(np.float32([[0, 1], [3e19, 3], [-3e19, 2]] * 4000)))
    assert np.isnan(y.get()).all(axis=0).tolist() == [True, False]


def test_a_large_x_with_a_small_dy(cupy):
    x, dy = np.random.default_rng(0).normal(size=(2, 50, 4)) * [[[1e15]], [[1e-15]]]
    x, dy = x.astype(np.float32), dy.astype(np.float32)
    g = fd.batch_norm_backward(cupy.asarray(dy), fd.batch_norm_forward(cupy.asarray(x))[1])
    np.testing.assert_allclose(g.dx.get(), oracle.batch_norm(x, dy).dx, 0, 1e-36)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2**24 + 8, 128), (2**12 + 1, 2, 2**18)])
def test_offsets_past_two_to_the_31(cupy, shape):
    x = cupy.zeros(shape, np.float16)
    x[-1] = 1
    m = fd.moments(x, channel_axis=1)
    assert m.count == x.size // shape[1]
    np.testing.assert_allclose(m.mean.get(), 1 / shape[0], 1e-5)
