"""Files written by the first release. Never regenerate them: users hold files like these."""

import math
from pathlib import Path

import numpy as np

import fastdist as fd
from fastdist import nn
from tests.cli.commands import run_here

FOLDER = Path(__file__).with_name("format_1")


def test_a_checkpoint_of_format_1_restores_every_kind_of_state():
    model = nn.Sequential(nn.Dense(2, 2, dtype="float64"), nn.BatchNorm(2, dtype="float64"))
    weight, smoothed = fd.Variable([0.0]), fd.Variable([0.0])
    optimizer, ema = nn.Adam([weight]), fd.ExponentialMovingAverage(0.5, zero_debias=True)
    objects = {"model": model, "weight": weight, "optimizer": optimizer, "ema": ema, "smoothed": smoothed}
    rest = fd.load_checkpoint(FOLDER / "checkpoint.safetensors", objects)

    assert rest.pop("half").astype(float).tolist() == [1.5, -2]
    assert rest == {
        "epoch": 1,
        "step": 7,
        "notes": {0: (None, True, "é"), "best": [math.inf, np.float32(0.5)]},
    }
    # The identity, then statistics that have seen the batch [[1, 10], [3, 30]] once.
    expected = (np.array([[1.0, 2.0]]) - [0.2, 2]) / np.sqrt(np.array([1, 10.9]) + 1e-5)
    np.testing.assert_allclose(model(np.array([[1.0, 2.0]]), training=False), expected, atol=1e-12)
    # Adam has taken one step of 0.1 from 1. With a steady gradient the next is as long.
    optimizer.apply_gradients([np.array([3.0])])
    np.testing.assert_allclose(weight.numpy(), [0.8])
    # Both averages have seen one value, 0.9 and 4, which now counts half as much as the new one.
    ema.apply([weight])
    np.testing.assert_allclose(ema.average(weight).numpy(), [(0.45 + 0.8) / 1.5])
    np.testing.assert_allclose(fd.assign_moving_average(smoothed, [1.0], 0.5).numpy(), [(2 + 1) / 1.5])


def test_a_model_file_of_format_1_still_predicts(tmp_path):
    # A cnn trained on 4x4 images of values from 100 to 200, to tell which half is the bright one.
    images = np.full((3, 4, 4), 110)
    images[0, :2] = images[1, 2:] = images[2, :, :2] = 190
    np.save(tmp_path / "x.npy", images)
    assert (
        run_here("predict", FOLDER / "model.safetensors", tmp_path / "x.npy", "--out", tmp_path / "y.npy")
        == 0
    )
    assert np.load(tmp_path / "y.npy").tolist() == ["top", "bottom", "left"]
