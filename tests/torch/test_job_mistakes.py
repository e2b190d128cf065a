"""A wrong part of a module's job is an error before the first step."""

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close

import fastdist as fd
from tests.torch.job_parts import (
    PAIRS,
    WithoutRate,
    X,
    Y,
    linear,
)
from tests.torch.job_parts import no_curves as no_curves  # a fixture of every test here
from tests.torch.jobs import Tagger, texts, warmed_up


def with_scheduler(make):
    optimizer = torch.optim.SGD((module := linear()).parameters(), 0.1)
    return {"network": module, "optimizer": optimizer, "schedule": make(optimizer)}


MISTAKES = {
    "collate is 1": lambda: {"collate": 1},
    "collate fails on 2 examples of data: KeyError": lambda: {"collate": lambda examples: {}["text"]},
    "collate's result is a Tensor": lambda: {"collate": lambda examples: X},
    r"has the keys \['x', 'y'\], but needs 'labels'": lambda: {"collate": lambda _: {"x": X, "y": Y}},
    "must return a row for each example": lambda: {"collate": lambda _: (X, Y)},
    "collate's x is of <U1": lambda: {"collate": lambda examples: (["a"] * len(examples), Y[:2])},
    "pass a collate that pads them": lambda: {"network": Tagger(), "data": texts(9)},
    "y holds fractions": lambda: {"data": (X, X[:, :3].abs())},
    r"y holds fractions of shape \(1,\)": lambda: {
        "network": nn.Linear(4, 1),
        "data": (X, X[:, :1].sigmoid()),
    },
    r"y holds fractions of shape \(\)": lambda: {"data": list(zip(X, X[:, 0], strict=True))},
    "of another optimizer": lambda: {"schedule": warmed_up(linear())[1]},
    "is a ReduceLROnPlateau": lambda: with_scheduler(lr_scheduler.ReduceLROnPlateau),
    "ends after 3 steps": lambda: with_scheduler(lambda it: lr_scheduler.OneCycleLR(it, 0.1, total_steps=3)),
    "is the class StepLR": lambda: {"schedule": lr_scheduler.StepLR},
    "the optimizer has none": lambda: {"optimizer": WithoutRate(linear().parameters()), "schedule": "cosine"},
    r"metrics\['f1'\] fails": lambda: {"validation": PAIRS, "metrics": {"f1": lambda out, y: out.logits}},
    r"returns a Tensor of shape \(24,\)": lambda: {"validation": PAIRS, "metrics": {"f1": lambda _, y: y}},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_wrong_part_is_an_error_before_the_first_step(message, tmp_path):
    arguments = {"network": linear(), "data": PAIRS} | MISTAKES[message]()
    if message == "the optimizer has none":
        arguments["optimizer"] = WithoutRate(arguments["network"].parameters())
    before = [parameter.clone() for parameter in arguments["network"].parameters()]
    with pytest.raises((TypeError, ValueError), match=message):
        fd.fit(**arguments, out=tmp_path / "run")
    assert_close(list(arguments["network"].parameters()), before, rtol=0, atol=0)
    assert not (tmp_path / "run").exists()
