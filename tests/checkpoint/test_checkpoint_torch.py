import copy

import ml_dtypes
import numpy as np
import pytest

import fastdist as fd
from tests.support.launch import launch

torch = pytest.importorskip("torch")


def training(seed, dtype=torch.float32, width=3):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, width))
    optimizer = torch.optim.Adam(model.to(dtype).parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
    return {"model": model, "optimizer": optimizer, "schedule": schedule}


def take_steps(objects, count):
    model, optimizer, schedule = objects.values()
    for _ in range(count):
        optimizer.zero_grad()
        model(torch.arange(8).reshape(4, 2).to(model[0].weight.dtype)).square().sum().backward()
        optimizer.step()
        schedule.step()
    return objects


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torch_training_goes_on_as_if_unbroken(tmp_path, dtype):
    fd.save_checkpoint(tmp_path / "file", take_steps(training(0, dtype), 2))
    resumed, unbroken = training(1, dtype), take_steps(training(0, dtype), 4)
    assert fd.load_checkpoint(tmp_path / "file", resumed) == {}
    take_steps(resumed, 2)
    torch.testing.assert_close(resumed["model"].state_dict(), unbroken["model"].state_dict(), rtol=0, atol=0)
    assert (
        resumed["optimizer"].state_dict()["param_groups"]
        == unbroken["optimizer"].state_dict()["param_groups"]
    )
    assert type(resumed["schedule"].milestones) is type(unbroken["schedule"].milestones)
    assert (
        fd.load_checkpoint(tmp_path / "file")["model"]._metadata == unbroken["model"].state_dict()._metadata
    )


def test_a_module_that_loads_half_of_a_state_is_put_back(tmp_path):
    fd.save_checkpoint(tmp_path / "file", take_steps(training(0), 2))
    other = training(1, width=4)
    before = copy.deepcopy(other["model"].state_dict())
    with pytest.raises(fd.CheckpointError, match="size mismatch"):
        fd.load_checkpoint(tmp_path / "file", dict(reversed(other.items())))
    torch.testing.assert_close(other["model"].state_dict(), before, rtol=0, atol=0)
    assert (other["optimizer"].state, other["schedule"].last_epoch) == ({}, 0)


def test_tensors_load_into_tensors_or_arrays_and_without_torch(tmp_path):
    tensor = torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).T
    fd.save_checkpoint(tmp_path / "file", {"a": tensor, "b": tensor})
    parameter, array = torch.nn.Parameter(torch.zeros_like(tensor)), np.zeros((3, 2), ml_dtypes.bfloat16)
    fd.load_checkpoint(tmp_path / "file", {"a": parameter, "b": array})
    assert parameter.tolist() == array.tolist() == [[0, 3], [1, 4], [2, 5]]

    script = (
        "import sys, fastdist as f; print(f.load_checkpoint(sys.argv[1])['a'].dtype, 'torch' in sys.modules)"
    )
    job = launch(None, "-c", script, tmp_path / "file")
    assert job.stdout == "bfloat16 False\n", job.stderr


def test_a_complex_buffer_comes_back(tmp_path):
    saved, loaded, turns = torch.nn.Module(), torch.nn.Module(), torch.tensor([1 + 2j, 3j])
    saved.register_buffer("turns", turns.conj())
    loaded.register_buffer("turns", torch.zeros_like(turns))
    fd.save_checkpoint(tmp_path / "file", {"model": saved})
    fd.load_checkpoint(tmp_path / "file", {"model": loaded})
    assert loaded.turns.tolist() == [1 - 2j, -3j]


class Holder:
    """Keeps its optimizers out of sight, as a wrapper or a user's trainer does."""

    def __init__(self, optimizer):
        self.optimizers, self.itself = [optimizer], self

    def state_dict(self):
        return self.optimizers[0].state_dict()

    def load_state_dict(self, state):
        self.optimizers[0].load_state_dict(state)


@pytest.mark.parametrize("wrap", [lambda optimizer: optimizer, Holder], ids=["plain", "held"])
@pytest.mark.parametrize("returned", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"), [("AdamW", {"amsgrad": True}), ("SGD", {"momentum": 0.9}), ("Adagrad", {})]
)
def test_a_fused_optimizer_resumes_over_weights_in_any_order(tmp_path, kind, options, wrap, returned):
    def train(steps, resume=False):
        torch.manual_seed(0)
        model = torch.nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        model.transposed = torch.nn.Parameter(torch.randn(2, 3).T)
        optimizer, x = (
            getattr(torch.optim, kind)(model.parameters(), 0.01, fused=True, **options),
            torch.randn(5, 3, 4, 4),
        )
        objects = {"model": model, "optimizer": wrap(optimizer)}
        if resume and returned:
            for name, state in fd.load_checkpoint(tmp_path / "file").items():
                objects[name].load_state_dict(state)
        elif resume:
            fd.load_checkpoint(tmp_path / "file", objects)
        for _ in range(steps):
            optimizer.zero_grad()
            (model(x) @ model.transposed).square().mean().backward()
            optimizer.step()
        return objects

    fd.save_checkpoint(tmp_path / "file", train(2))
    resumed, unbroken = (objects["model"].state_dict() for objects in (train(2, resume=True), train(4)))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
