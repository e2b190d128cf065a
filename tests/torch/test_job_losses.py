"""Losses, structured outputs and validation under `fd.fit`. A plain loop is the oracle."""

import functools
import pickle

import pytest

pytest.importorskip("torch")

import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.data import StackDataset, default_collate

from tests.torch import jobs
from tests.torch.fit_networks import quietly
from tests.torch.job_parts import PAIRS, SHORT, X, Y, assert_resumes_as_unbroken, linear
from tests.torch.job_parts import no_curves as no_curves  # a fixture of every test here
from tests.torch.jobs import Tagger, assert_same_weights, loop, pad, texts, token_loss, warmed_up
from tests.torch.support import normal


@pytest.mark.parametrize(
    "loss", [None, token_loss, jobs.loss_of_each_token], ids=["default", "scalar", "each"]
)
def test_padded_texts_train_as_in_a_plain_loop(loss):
    module, examples = Tagger(), texts(21)
    expected = loop(module, examples, warmed_up, token_loss, pad)
    optimizer, scheduler = warmed_up(module)
    options = {"optimizer": optimizer, "schedule": scheduler} | ({"loss": loss} if loss else {})
    quietly(module, examples, collate=pad, **options, **SHORT)
    assert_same_weights(module, expected)


@pytest.mark.parametrize("loss", [None, jobs.loss_of_each_token], ids=["default", "each"])
def test_validation_is_the_mean_over_the_tokens_that_count(loss):
    module, validation = Tagger(), texts(9, 1)
    validation[:0] = [validation[0]] * 4  # a whole batch that is ignored
    options = {"loss": loss} if loss else {}
    model = quietly(module, texts(8), validation=validation, collate=pad, epochs=1, batch_size=4, **options)
    batch = pad(validation)
    y = batch.pop("labels")
    assert model.history[0]["test_loss"] == pytest.approx(token_loss(module(**batch), y).item(), 1e-12)
    averaged = token_loss(model.network(**batch), y).item()
    for each in model, pickle.loads(pickle.dumps(model)):
        assert each.evaluate(batch, y)["loss"] == pytest.approx(averaged, 1e-12)


def test_a_scalar_loss_skips_a_validation_batch_in_which_nothing_counts():
    module, validation = Tagger(), texts(1) * 4 + texts(4, 1)
    options = {"collate": pad, "loss": token_loss, "epochs": 1, "batch_size": 4}
    model = quietly(module, texts(3)[1:], validation=validation, **options)
    batch = pad(validation[4:])
    y = batch.pop("labels")
    assert model.history[0]["test_loss"] == pytest.approx(token_loss(module(**batch), y).item(), 1e-12)


def test_validation_holds_only_a_piece_of_a_batchs_logits():
    module, sizes = nn.Sequential(nn.Embedding(9, 2), nn.Linear(2, 20_000)), []
    module.register_forward_hook(lambda _, x, logits: sizes.append(logits.nbytes))
    tokens = torch.arange(64 * 16).reshape(64, 16) % 9
    model = quietly(module, (tokens[:2], tokens[:2]), validation=(tokens, tokens), epochs=1)
    model.evaluate(tokens, tokens)
    assert max(sizes) < 64 * 16 * 20_000 * 4 / 4


def test_metrics_get_the_whole_validation_set_in_its_structure():
    def right(outputs, y):
        seen.append((outputs, y))
        return (outputs.logits.argmax(-1) == y)[y != -100].double().mean()

    module, validation, seen = Tagger(), texts(11, 1), []
    options = {"collate": pad, "metrics": {"right": right}, "epochs": 1, "batch_size": 4}
    model = quietly(module, texts(8), validation=validation, **options)
    (outputs, found), batch = seen[-1], pad(validation)
    y = batch.pop("labels")
    expected = module(**batch)
    assert_close((found, outputs.logits[y >= 0]), (y, expected.logits[y >= 0].detach()))
    assert model.history[0]["test_right"] == right(expected, y).item()


class TwoHeads(nn.Module):
    def __init__(self, named):
        super().__init__()
        self.body, self.named = linear(), named

    def forward(self, x):
        logits = self.body(x)
        return {"size": logits.sum(1), "logits": logits} if self.named else (logits, logits.sum(1), None)


@pytest.mark.parametrize("form", ["arrays", "list"])
@pytest.mark.parametrize("named", [False, True])
def test_outputs_and_y_may_be_tuples_or_dicts(named, form):
    first, second = ("logits", "size") if named else (0, 1)

    def loss(outputs, y):
        errors = (outputs[second] - y[second]).square()
        return functional.cross_entropy(outputs[first], y[first], reduction="none") + errors

    y = {"logits": Y, "size": X[:, 3]} if named else (Y, X[:, 3])
    examples = list(StackDataset(X, StackDataset(**y) if named else StackDataset(*y)))
    data, module = (X, y) if form == "arrays" else examples, TwoHeads(named)
    expected = loop(module, examples, warmed_up, lambda *both: loss(*both).mean(), default_collate)
    optimizer, scheduler = warmed_up(module)
    model = quietly(
        module, data, validation=data, loss=loss, optimizer=optimizer, schedule=scheduler, **SHORT
    )
    assert_same_weights(module, expected)
    assert model.history[-1]["test_loss"] == pytest.approx(loss(expected(X), y).mean().item(), 1e-12)
    assert_close(torch.tensor(model.predict(X)), model.network(X)[first].detach())
    assert model.evaluate(X, y)["loss"] == pytest.approx(loss(model.network(X), y).mean().item(), 1e-12)


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        (nn.CrossEntropyLoss(torch.tensor([1.0, 2, 5]).double(), ignore_index=1, label_smoothing=0.1), Y),
        (functools.partial(functional.nll_loss, ignore_index=0), Y),
        (nn.CrossEntropyLoss(torch.tensor([1.0, 2, 5]).double()), X[:, :3].softmax(1)),
        (nn.BCEWithLogitsLoss(pos_weight=torch.tensor([1.0, 2, 3])), (X[:, :3] > 0).double()),
        (nn.HuberLoss(delta=0.5), X[:, :3]),
        (nn.CrossEntropyLoss(reduction="sum"), Y),
    ],
    ids=["weighted", "nll", "probabilities", "binary", "huber", "sum"],
)
def test_torchs_losses_keep_their_means(loss, y):
    module, examples = linear(), list(zip(X, y, strict=True))
    expected = loop(module, examples, warmed_up, loss, default_collate, batch_size=24)
    optimizer, scheduler = warmed_up(module)
    options = {"optimizer": optimizer, "schedule": scheduler, "epochs": 2, "batch_size": 24}
    model = quietly(module, examples, validation=examples, loss=loss, **options)
    assert_same_weights(module, expected)
    assert model.history[-1]["test_loss"] == pytest.approx(loss(expected(X), y).item(), 1e-12)


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones((), dtype=torch.float64))

    def forward(self, outputs, y):
        return functional.cross_entropy(outputs * self.scale, y)


def test_a_loss_may_have_parameters_which_a_checkpoint_keeps(tmp_path):
    def train(**options):
        module, losses[:] = linear(), [Tempered()]
        optimizer = torch.optim.SGD([*module.parameters(), losses[0].scale], 0.3, momentum=0.9)
        return quietly(module, PAIRS, loss=losses[0], optimizer=optimizer, **SHORT, **options)

    def make(module):
        return torch.optim.SGD([*module.parameters(), expected.scale], 0.3, momentum=0.9), None

    losses, expected = [], Tempered()
    loop(linear(), PAIRS, make, expected, default_collate)
    assert_resumes_as_unbroken(train, tmp_path)
    assert losses[0].scale.item() == pytest.approx(expected.scale.item(), 1e-12) != 1


def test_auto_stops_by_the_loss_that_is_trained():
    module, loss = linear(), nn.CrossEntropyLoss(torch.tensor([1.0, 9, 3]).double(), label_smoothing=0.3)
    x, y = X[:1].expand(40, 4), torch.ones(40, dtype=torch.int64)  # so any tenth of it has one loss
    model = quietly(module, StackDataset(x, y), loss=loss, epochs="auto", max_steps=1)
    assert model.history[0]["held_out_loss"] == pytest.approx(loss(model.network(x), y).item(), 1e-12)


def test_validation_and_predict_take_other_sizes():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(2, 3, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()).double()
    small, large = normal(24, 2, 4, 4), normal(24, 2, 7, 6)
    model = quietly(module, (small, Y), validation=(large, Y), epochs=1)
    assert model.history[0]["test_loss"] == pytest.approx(functional.cross_entropy(module(large), Y).item())
    assert model.predict(large).tolist() == model.network(large).argmax(1).tolist()
    with pytest.raises(ValueError, match=r"cannot take x.*\(2, 4, 4\)"):
        model.predict(normal(2, 3, 4, 4))


def test_a_field_is_scored_at_another_size():
    torch.manual_seed(0)
    module, small, large = nn.Conv1d(2, 2, 1).double(), normal(8, 2, 4), normal(5, 2, 7)
    model = quietly(module, (small, small), validation=(large, large), loss=nn.MSELoss(), epochs=1)
    error = functional.mse_loss(module(large), large).item()
    assert [model.history[0][name] for name in ("test_loss", "test_rmse")] == pytest.approx(
        [error, error**0.5]
    )
    error = functional.mse_loss(model.network(large), large).item()
    assert model.evaluate(large, large)["rmse"] == pytest.approx(error**0.5)
