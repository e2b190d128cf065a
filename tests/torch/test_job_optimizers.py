"""PyTorch's optimizers and schedulers under `fd.fit`. A plain loop is the oracle."""

import pytest

pytest.importorskip("torch")

import torch
from torch.nn import functional
from torch.optim import lr_scheduler
from torch.testing import assert_close
from torch.utils.data import default_collate

from tests.torch.fit_networks import quietly
from tests.torch.job_parts import PAIRS, SHORT, WithoutRate, assert_resumes_as_unbroken, linear
from tests.torch.job_parts import no_curves as no_curves  # a fixture of every test here
from tests.torch.jobs import assert_same_weights, loop, warmed_up


def stepped_by_a_hook(module):
    optimizer, scheduler = warmed_up(module)
    optimizer.register_step_post_hook(lambda *_: scheduler.step())
    return optimizer, None


class Slowing(torch.optim.SGD):
    def step(self):
        super().step()
        self.param_groups[0]["lr"] *= 0.8


@pytest.mark.parametrize(
    "make",
    [
        stepped_by_a_hook,
        lambda module: (Slowing(module.parameters(), 0.5), None),
        lambda module: (WithoutRate(module.parameters()), None),
    ],
    ids=["hook", "slowing", "none"],
)
def test_without_a_schedule_the_rates_are_left_alone(make):
    module = linear()
    expected = loop(module, PAIRS, make, functional.cross_entropy, default_collate)
    quietly(module, PAIRS, optimizer=make(module)[0], **SHORT)
    assert_same_weights(module, expected, 1e-7)


SCHEDULERS = {
    "cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=6),
    "chain": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.MultiStepLR(optimizer, [1, 2])], [3]
    ),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_is_stepped_reported_and_resumed(name, tmp_path):
    def make(module):
        optimizer = torch.optim.SGD(module.parameters(), 0.3, momentum=0.9)
        return optimizer, SCHEDULERS[name](optimizer)

    def train(**options):
        modules.append(linear())
        optimizer, scheduler = make(modules[-1])
        options |= {"optimizer": optimizer, "schedule": scheduler, "on_step": reports.append}
        return quietly(modules[-1], PAIRS, **options, **SHORT)

    modules, reports, rates = [], [], []
    assert_resumes_as_unbroken(train, tmp_path)
    assert_same_weights(modules[-1], loop(linear(), PAIRS, make, functional.cross_entropy, default_collate))
    optimizer, scheduler = make(linear())
    for _ in range(6):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step(), scheduler.step()
    assert [report["learning_rate"] for report in reports] == rates * 2


def test_a_scheduler_that_on_epoch_steps_is_saved_as_state_or_else_refused(tmp_path):
    def train(saved=True, **options):
        optimizer = torch.optim.SGD((module := linear()).parameters(), 0.3)
        scheduler = lr_scheduler.StepLR(optimizer, 2, 0.1)
        options |= {"on_epoch": lambda _: scheduler.step(), "state": {"steps": scheduler} if saved else None}
        return quietly(module, PAIRS, optimizer=optimizer, epochs=5, batch_size=12, **options)

    with pytest.raises(ValueError, match="initial_lr.*state="):
        train(False, out=tmp_path, resume=True)
    assert_resumes_as_unbroken(train, tmp_path, (2, 5))


def test_a_group_that_on_epoch_adds_is_there_after_a_resume(tmp_path):
    def train(**options):
        module = linear()
        module[0].requires_grad_(False)
        optimizer = torch.optim.Adam(module[3].parameters(), 0.1)

        def thaw(metrics):
            if metrics["epoch"] == 1:
                optimizer.add_param_group({"params": module[0].requires_grad_().parameters(), "lr": 0.01})

        return quietly(module, PAIRS, optimizer=optimizer, on_epoch=thaw, **SHORT, **options)

    assert not torch.allclose(
        assert_resumes_as_unbroken(train, tmp_path).network[0].weight, linear()[0].weight
    )


def test_float32_slots_of_bfloat16_weights_are_not_rounded_by_a_resume(tmp_path):
    def slots(**options):
        optimizer = WithoutRate((module := linear(torch.bfloat16)).parameters())
        quietly(module, PAIRS, optimizer=optimizer, **SHORT, **options)
        return optimizer.state_dict()["state"], module.state_dict()

    slots(out=tmp_path, max_steps=4)
    assert_close(slots(out=tmp_path, resume=True), slots(), rtol=0, atol=0)
