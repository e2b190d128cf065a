import csv

import numpy as np
import pytest

from tests.cli.commands import metrics_in, run_here
from tests.data.files import clean_arrays, write_pictures


@pytest.mark.slow
@pytest.mark.parametrize("channels", [(), pytest.param((2,), marks=pytest.mark.ci)])
def test_cnn1d_tells_wave_packets_apart_wherever_they_are(tmp_path, channels):
    random, time = np.random.default_rng(0), np.arange(256)
    y = np.arange(1500) % 3
    offset = time - random.uniform(30, 226, (len(y), 1))
    wave = np.sin(np.array([0.3, 0.6, 1.2])[y, None] * offset + random.uniform(0, 7, (len(y), 1)))
    x = random.normal(0, 0.4, (len(y), len(time), *channels))
    x.reshape(len(y), len(time), -1)[..., 0] += wave * np.exp(-((offset / 20) ** 2))
    np.savez(tmp_path / "waves.npz", x_train=x, y_train=y)
    assert (
        run_here("train", "--data", tmp_path / "waves.npz", "--model", "cnn1d", "--out", tmp_path / "run")
        == 0
    )
    assert metrics_in(tmp_path / "run")[-1]["ema_test_accuracy"] >= 0.95


def test_predictions_for_a_folder_name_their_pictures(tmp_path):
    arrays = clean_arrays()
    folder, out = write_pictures(tmp_path / "pictures", arrays), tmp_path / "out.csv"
    assert run_here("train", "--data", folder, "--image-size", 12, "--out", tmp_path / "run") == 0
    assert run_here("predict", tmp_path / "run/model.safetensors", folder / "test/2", "--out", out) == 0
    with out.open(newline="") as file:
        assert {row["file"]: row["label"] for row in csv.DictReader(file)} == {
            f"{row}.png": "2" for row in np.flatnonzero(arrays["y_test"] == 2)
        }
