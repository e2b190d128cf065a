"""Whole models on a GPU: the CPU's results, no waiting between layers, and checkpoints that move."""

import sys

import ml_dtypes
import numpy as np
import pytest

import fastdist as fd
from fastdist import nn
from tests.cli.commands import assert_same_run, run_here
from tests.cuda import gpus
from tests.data.files import clean_arrays, write_npz
from tests.support.launch import launch

GENERATOR = np.random.default_rng(0)
IMAGES, LABELS = GENERATOR.normal(size=(7, 6, 6, 2)), GENERATOR.integers(0, 3, 7)


class Learner:
    """Every kind of layer, in float64."""

    def __init__(self, strategy, seed=0, **clipping):
        self.strategy, wide = strategy, {"dtype": "float64"}
        with strategy.scope():
            self.model = nn.Sequential(
                nn.Conv2D(2, 4, 3, bias=False, seed=seed, **wide),
                nn.BatchNorm(4, activation="relu", unbiased_variance=True, **wide),
                nn.MaxPool2D(2),
                nn.Residual(nn.BatchNorm(4, renorm=True, renorm_clipping={"dmax": 0.1}, **wide)),
                nn.ReLU(),
                nn.GlobalAveragePool(),
                nn.Flatten(),
                nn.BatchNorm(4, defer_updates=True, **wide),
                nn.Dense(4, 3, seed=seed, **wide),
            )
            self.optimizer = nn.AdamW(self.model.parameters(), 0.01, epsilon=1e-3, **clipping)
            self.ema = fd.ExponentialMovingAverage(0.9)
        self.parts = {"model": self.model, "optimizer": self.optimizer, "ema": self.ema}

    def step(self, x, labels):
        loss, dlogits = nn.softmax_cross_entropy(self.model(x), labels)
        self.model.backward(dlogits)
        self.model.apply_updates()
        self.optimizer.step()
        self.ema.apply(self.model.parameters())
        return loss

    def train(self, steps):
        for batch in self.strategy.distribute_dataset([(IMAGES, LABELS)] * steps):
            self.strategy.run(lambda inputs: self.step(*inputs), args=(batch,))
        return self

    def assert_equals(self, other):
        for found, wanted in zip(self._arrays(), other._arrays(), strict=True):
            np.testing.assert_allclose(found, wanted, 1e-9, 1e-11, equal_nan=False)

    def _arrays(self):
        with self.ema.swapped():
            logits = self.model(IMAGES, training=False)  # outside every scope
        yield logits if isinstance(logits, np.ndarray) else logits.get()
        yield from self.model.state_dict().values()
        yield from self.optimizer.state_dict()["slots"].values()


@pytest.mark.parametrize(
    "strategy",
    [
        lambda last: fd.OneDeviceStrategy(last),
        lambda last: fd.MirroredStrategy([last, "cpu", "gpu:0"]),
        lambda last: fd.MirroredStrategy(["cpu", last]),
        lambda last: fd.CentralStorageStrategy([last, "cpu"]),
        lambda last: fd.CentralStorageStrategy(["gpu:0", "cpu"], last),
    ],
    ids=["one", "mirrored from a GPU", "mirrored from the CPU", "central on the CPU", "central on a GPU"],
)
def test_training_gives_the_cpus_result(cupy, strategy):
    last = f"gpu:{cupy.cuda.runtime.getDeviceCount() - 1}"
    reference = Learner(fd.OneDeviceStrategy(), max_grad_norm=0.1).train(2)
    Learner(strategy(last), max_grad_norm=0.1).train(2).assert_equals(reference)


def test_a_one_replica_step_never_waits_for_the_gpu(emulated):
    learner = Learner(fd.OneDeviceStrategy("gpu:0"))
    emulated.cuda.waits.clear()
    for _ in range(2):
        learner.strategy.run(learner.step, args=(IMAGES, LABELS))
    assert emulated.cuda.launches.count("backward") == 6
    assert emulated.cuda.waits == []


def test_a_non_finite_batch_warns_when_the_host_next_waits(cupy):
    strategy = fd.OneDeviceStrategy("gpu:0")
    with strategy.scope():
        layer = nn.BatchNorm(1)
    strategy.run(layer, args=([[1.0], [np.inf]],))
    with pytest.warns(RuntimeWarning, match="not finite"):
        assert layer.moving_mean.numpy() == 0


def test_layers_keep_bfloat16(cupy):
    x = cupy.asarray(IMAGES.astype(ml_dtypes.bfloat16))
    for layer in (nn.ReLU(), nn.MaxPool2D(2), nn.GlobalAveragePool()):
        y = layer(x)
        assert y.dtype == layer.backward(y).dtype == x.dtype


@pytest.mark.parametrize(("before", "after"), [("cpu", "gpu:0"), ("gpu:0", "cpu")])
def test_training_resumes_on_the_other_device(cupy, tmp_path, before, after):
    fd.save_checkpoint(tmp_path / "state", Learner(fd.OneDeviceStrategy(before)).train(1).parts)
    resumed = Learner(fd.OneDeviceStrategy(after), seed=1)
    fd.load_checkpoint(tmp_path / "state", resumed.parts)
    resumed.train(1).assert_equals(Learner(fd.OneDeviceStrategy()).train(2))


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_plain_arrays_are_saved_from_and_loaded_into_a_gpu(cupy, tmp_path, dtype):
    values = np.arange(6).reshape(2, 3).astype(dtype)
    fd.save_checkpoint(tmp_path / "state", {"a": cupy.asarray(values).T})
    target = cupy.zeros((3, 4), dtype)[:, ::2]
    fd.load_checkpoint(tmp_path / "state", {"a": target})
    assert (
        target.get().tobytes() == fd.load_checkpoint(tmp_path / "state")["a"].tobytes() == values.T.tobytes()
    )


@pytest.mark.parametrize("kind", gpus.KINDS)
@pytest.mark.parametrize(("model", "ranks"), [("mlp", None), ("cnn", 2)])
def test_train_py_on_gpus_gives_the_cpus_run(kind, model, ranks, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    data = write_npz(tmp_path / "data", clean_arrays())
    words = ["--data", data, "--model", model, "--epochs", 1, "--batch-size", 21, "--dtype", "float64"]
    words += ["--optimizer", "sgd", "--learning-rate", 0.1]
    on_gpus = ["train.py", *words, "--device", "gpu", "--out", tmp_path / "gpu"]
    job = launch(ranks, *on_gpus, env=gpus.environment_for(kind))
    assert job.returncode == 0, job.stdout + job.stderr
    assert " gpu rank" in job.stdout
    assert run_here("train", *words, "--out", tmp_path / "cpu") == 0
    assert_same_run(tmp_path / "gpu", tmp_path / "cpu", 1e-9)


def test_remainders_totals_and_integer_sums_hold_on_a_gpu(cupy, tmp_path):
    strategy = fd.MirroredStrategy(["gpu:0", "cpu"])
    with strategy.scope():
        average, norm = fd.Variable(np.float32([5000])), nn.BatchNorm(1, decay=0.9999)
        seen, loaded = (fd.Variable(np.int8(0), aggregation="sum", synchronization="on_read") for _ in "ab")
    norm.moving_mean.assign(5000)

    def step():
        fd.assign_moving_average(average, np.float32([5001]), 0.9999, False)
        norm(np.float32([[5000], [5002]]))
        seen.assign_add(1 + fd.get_replica_context().rank)

    for _ in range(30):
        strategy.run(step)
    found = [average.numpy(), norm.moving_mean.numpy()]
    np.testing.assert_allclose(found, 5001 - 0.9999**30, rtol=0, atol=5e-4)
    fd.save_checkpoint(tmp_path / "state", {"seen": seen, "average": average})
    fd.load_checkpoint(tmp_path / "state", {"seen": loaded, "average": average})
    assert loaded.numpy() == 90
    strategy.run(loaded.assign_add, (30,))
    with pytest.raises(OverflowError):
        loaded.numpy()


def test_a_float32_gradient_of_float16_examples_is_not_rounded_first(cupy):
    x, dy = cupy.asarray(np.float16([[1], [3]])), cupy.asarray(np.float32([[1e-8], [3e-8]]))
    gradients = fd.batch_norm_backward(dy, fd.batch_norm_forward(x, [1e6], epsilon=1.0)[1])
    np.testing.assert_allclose(gradients.dbeta.get(), 4e-8, 1e-6)
    np.testing.assert_allclose(gradients.dx.get().ravel(), np.array([-5e-3, 5e-3]) / np.sqrt(2), 2e-3)
