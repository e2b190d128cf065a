"""Bad input gets an error that names the argument, and changes nothing."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal

import fastdist as fd

ROOM = np.arange(30.0).reshape(10, 3)
X = ROOM[:4]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": np.ones(3)}, r"x has shape \(3,\)"),
        ({"x": X.astype(complex)}, "x has dtype complex128"),
        ({"x": [["a"]]}, "x has dtype <U1"),
        ({"x": [[1], [1, 2]]}, "x cannot be read as an array"),
        ({"x": None}, "x is None"),
        ({"x": np.ma.masked_array(X)}, "x is a masked array"),
        ({"x": np.ones((2, 5, 3)), "gamma": np.ones(5)}, r"gamma has shape \(5,\).*channel_axis=1"),
        ({"beta": np.ones((1, 3))}, r"beta has shape \(1, 3\)"),
        ({"channel_axis": 2}, "channel_axis is 2"),
        ({"channel_axis": 1.0}, "channel_axis is 1.0"),
        ({"epsilon": -1e-5}, "epsilon is -1e-05"),
        ({"epsilon": np.nan}, "epsilon is nan"),
        ({"epsilon": "0.1"}, "epsilon is '0.1'"),
        ({"activation": "gelu"}, "activation is 'gelu'"),
        ({"residual": X[:1]}, r"residual has shape \(1, 3\)"),
        ({"mask": np.ones(4)}, "mask has dtype float64"),
        ({"mask": np.ones((4, 3), bool)}, r"mask has shape \(4, 3\)"),
        ({"mean": np.ones(3)}, "variance is None"),
        ({"mean": np.ones(3), "variance": [1, -2, 1]}, "variance holds -2"),
        ({"comm": "world"}, "comm is 'world'"),
        ({"out": np.empty((4, 3), np.float32)}, "out has shape .* float32"),
        ({"out": np.broadcast_to(np.empty((4, 3)), (4, 3))}, "out is read-only"),
        ({"out": as_strided(np.empty(9), (4, 3), (8, 8))}, "overlap each other"),
        ({"out": [[0] * 3] * 4}, "out is a list"),
        ({"out": X}, "out overlaps x"),
        ({"out": ROOM[3:7]}, "out overlaps x"),
        ({"residual": ROOM[4:8], "out": ROOM[4:8]}, "out overlaps residual"),
        ({"gamma": ROOM[9], "out": ROOM[6:]}, "out overlaps gamma"),
    ],
)
def test_forward_refuses(changes, message):
    arguments = {"x": X, "out": ROOM[6:], **changes}
    with pytest.raises((TypeError, ValueError), match=message):
        fd.batch_norm_forward(**arguments)
    assert_array_equal(ROOM.ravel(), np.arange(30))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda saved: fd.batch_norm_backward(X[:2], saved), r"dy has shape \(2, 3\)"),
        (lambda saved: fd.batch_norm_backward(X, (X, saved)), "saved is a tuple"),
        (lambda saved: fd.batch_norm_backward(ROOM[4:8], saved, out=X), "out overlaps x"),
        (lambda saved: fd.batch_norm_backward(ROOM[4:8], saved, out=ROOM[5:9]), "out partly overlaps dy"),
        (lambda saved: fd.batch_norm_inference(X, [0] * 3, [1] * 3, out=ROOM[1:5]), "out partly overlaps x"),
        (lambda _: fd.assign_moving_average(X, X + 1, 1.5, False), "decay is 1.5"),
        (lambda _: fd.assign_moving_average(X, X + 1, -0.1, False), "decay is -0.1"),
        (lambda _: fd.assign_moving_average(X, X + 1, 1, step=1), "decay is 1.0"),
        (lambda _: fd.assign_moving_average(X, X + 1, 0.5), "step="),
        (lambda _: fd.assign_moving_average(X, X[0], 0.5, False), r"value has shape \(3,\)"),
        (
            lambda _: fd.assign_moving_average(np.ones(2, "f2"), [1, 2], 0.5, False),
            "ExponentialMovingAverage",
        ),
        (lambda _: fd.assign_moving_average(np.ones(2, int), [1, 2], 0.5, False), "variable has dtype int64"),
        (lambda _: fd.batch_sizes_for_worker(8, 0, 1, 0), "num_workers is 0"),
        (lambda _: fd.batch_sizes_for_worker(8.0, 1, 1, 0), "global_batch_size is 8.0"),
        (lambda _: fd.batch_sizes_for_worker(8, 2, 1, -1), "worker_index is -1"),
        (lambda _: fd.ShardedSampler(8, 0, comm=None), "global_batch_size is 0"),
        (lambda _: fd.ShardedSampler(8, 4, comm=None).set_epoch(0, 3), "start is 3"),
        (lambda _: fd.set_num_threads(0), "n is 0"),
    ],
)
def test_other_calls_refuse(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(fd.batch_norm_forward(X)[1])
    assert_array_equal(ROOM.ravel(), np.arange(30))
