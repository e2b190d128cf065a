import copy
import io

import pytest

pytest.importorskip("torch")

import torch
from torch import nn

import fastdist as fd
import fastdist.torch as fdt
from tests.torch.support import assert_same, cnn, normal, step


def fill(tensor, value):
    with torch.no_grad():
        tensor.fill_(value)


def average(ema, name):
    return ema.state_dict()["averages"][name].item()


def test_a_bfloat16_average_keeps_moving():
    model = nn.PReLU(init=1.0).bfloat16()
    ema = fdt.ModelEma(model, 0.9999)
    fill(model.weight, 2)
    for _ in range(10_000):
        ema.update()
    assert average(ema, "weight") == pytest.approx(2 - 0.9999**10_000, abs=1e-3)


def test_debiasing_gives_the_weighted_mean_of_the_values_seen():
    model = nn.PReLU(init=float("nan")).double()
    ema = fdt.ModelEma(model, 0.5, zero_debias=True)
    for value, expected in [(3, 3), (6, (3 + 2 * 6) / 3), (1, (3 + 2 * 6 + 4 * 1) / 7)]:
        fill(model.weight, value)
        ema.update()
        assert average(ema, "weight") == pytest.approx(expected, abs=1e-14)


@pytest.mark.parametrize(("buffers", "expected"), [("copy", 10), ("average", 1)])
def test_buffers_are_copied_or_averaged_and_counters_always_copied(buffers, expected):
    model = nn.BatchNorm1d(1)
    model.register_buffer("cache", torch.zeros(2), persistent=False)
    ema = fdt.ModelEma(model, 0.9, buffers=buffers)
    model.running_mean, model.cache = torch.tensor([10.0]), torch.zeros(5)
    fill(model.num_batches_tracked, 2**60 + 1)
    ema.update()
    assert average(ema, "running_mean") == pytest.approx(expected)
    assert average(ema, "num_batches_tracked") == 2**60 + 1


def test_swapping_restores_every_bit_even_after_an_error():
    model = fdt.convert(cnn()).bfloat16()
    start = copy.deepcopy(model.state_dict())
    ema = fdt.ModelEma(model, 0.9)
    for parameter in model.parameters():
        fill(parameter, 0.3)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match=r"update\(\) was called inside swapped"), ema.swapped():
        assert_same(model.state_dict(), start, 0)
        model(normal(4, 2, 8, 8, dtype=torch.bfloat16))  # moves the running statistics
        ema.update()
    assert_same(model.state_dict(), before, 0)


def through_torch(ema, fresh, tmp_path):
    file = io.BytesIO()
    torch.save(ema.state_dict(), file)
    file.seek(0)
    fresh.load_state_dict(torch.load(file, weights_only=True))


def through_fastdist(ema, fresh, tmp_path):
    fd.save_checkpoint(tmp_path / "ema.safetensors", {"ema": ema})
    fd.load_checkpoint(tmp_path / "ema.safetensors", {"ema": fresh})


@pytest.mark.parametrize("transfer", [through_torch, through_fastdist])
def test_a_resumed_average_continues_exactly(transfer, tmp_path):
    model = cnn()
    ema, fresh = (fdt.ModelEma(model, 0.9, zero_debias=True, buffers="average") for _ in range(2))
    for seed in range(2):
        step(model, normal(4, 2, 8, 8, seed=seed))
        ema.update()
    transfer(ema, fresh, tmp_path)
    step(model, normal(4, 2, 8, 8, seed=2))
    ema.update()
    fresh.update()
    assert_same(fresh.state_dict(), ema.state_dict(), 0)


def test_what_does_not_fit_changes_nothing():
    model = nn.Linear(2, 3)
    ema = fdt.ModelEma(model, 0.9)
    before = ema.state_dict()
    with pytest.raises(ValueError, match="'bias' is absent there"):
        ema.load_state_dict(fdt.ModelEma(nn.Linear(2, 3, bias=False), 0.9).state_dict())
    with pytest.raises(ValueError, match="no 'averages'"):
        ema.load_state_dict(model.state_dict())
    fill(model.weight, 1)
    model.bias = nn.Parameter(torch.ones(1))
    with pytest.raises(ValueError, match=r"'bias' is shaped \(1,\) there, but shaped \(3,\)"):
        ema.update()
    assert_same(ema.state_dict(), before, 0)


@pytest.mark.parametrize(
    "options", [{"decay": 1.5}, {"decay": 1, "zero_debias": True}, {"buffers": "skip", "decay": 0.9}], ids=str
)
def test_bad_arguments_are_named(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))} is"):
        fdt.ModelEma(nn.Linear(2, 2), **options)
