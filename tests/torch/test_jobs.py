"""Real jobs under `fd.fit`: collators, schedulers, structures and metrics. A plain loop is the oracle."""

import functools
import pickle
import signal
import sys
import tempfile

import pytest

pytest.importorskip("torch")

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler
from torch.testing import assert_close
from torch.utils.data import StackDataset, default_collate

import fastdist as fd
from tests.support.launch import assert_check_passes, checks_in
from tests.torch import jobs
from tests.torch.fit_networks import bits_of, quietly
from tests.torch.jobs import Tagger, assert_same_weights, loop, pad, texts, token_loss, warmed_up
from tests.torch.support import normal

X = normal(24, 4)
Y = X[:, :3].argmax(1)
PAIRS = list(zip(X, Y, strict=True))
SHORT = {"epochs": 2, "batch_size": 8}


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)


def linear(dtype=torch.float64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Dropout(0.0), nn.Linear(5, 3)).to(dtype)


def assert_resumes_as_unbroken(train, folder, stops=(2, 4)):
    """`train(**options)` makes every object anew, as a new process would."""
    whole = train()
    for step in stops:
        train(out=folder, resume=True, max_steps=step)
    assert bits_of(train(out=folder, resume=True)) == bits_of(whole)
    return whole


# Collators, structures and losses.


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


def test_collate_gets_whole_batches_and_draws_by_the_seed_and_the_step():
    def draws(seed):
        seen = []

        def collate(examples):
            seen.append((len(examples), torch.rand(()).item()))
            return pad(examples)

        quietly(Tagger(), texts(26), collate=collate, seed=seed, epochs=2, batch_size=13)
        return list(dict.fromkeys(draw for size, draw in seen if size == 13))

    assert len(draws(0)) == 4 and draws(0) == draws(0) and not set(draws(0)) & set(draws(1))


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


def test_a_transform_may_return_a_tensor():
    found = [
        bits_of(quietly(linear(), (X, Y), transform=transform, **SHORT))
        for transform in (lambda x, _: torch.tensor(x).flip(1), lambda x, _: x[:, ::-1])
    ]
    assert found[0] == found[1] != bits_of(quietly(linear(), (X, Y), **SHORT))


# Reading.


class Counting(torch.utils.data.Dataset):
    def __init__(self, count, shift=0.0):
        self.count, self.shift, self.reads = count, shift, 0

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        self.reads += 1
        return X[row % 24] + self.shift, Y[row % 24]


def test_one_step_on_a_large_dataset_reads_a_few_hundred_examples(tmp_path):
    data = Counting(20_000)
    model = quietly(linear(), data, max_steps=1, batch_size=32, out=tmp_path)
    assert 32 < data.reads < 400 and model.classes.tolist() == [0, 1, 2]


def test_balanced_weights_and_auto_read_a_datasets_labels():
    found = [
        quietly(linear(), data, weights="balanced", epochs="auto", max_steps=2) for data in (PAIRS, (X, Y))
    ]
    assert bits_of(found[0]) == bits_of(found[1])


@pytest.mark.parametrize("form", ["dataset", "tuple", "texts"])
def test_a_resume_on_other_content_is_refused(form, tmp_path):
    def train(shift, epochs):
        module, options = linear(), {"out": tmp_path, "resume": True, "epochs": epochs}
        if form == "texts":
            examples = [each | {"tokens": [(t + shift) % 13 for t in each["tokens"]]} for each in texts(9)]
            return quietly(Tagger(), examples, collate=pad, **options)
        return quietly(module, Counting(300, shift) if form == "dataset" else ((X + shift,), Y), **options)

    train(0, 1)
    for epochs in 1, 2:
        with pytest.raises(ValueError, match="data holds other examples"):
            train(1, epochs)
    assert len(train(0, 2).history) == 2


# Optimizers and schedulers.


def stepped_by_a_hook(module):
    optimizer, scheduler = warmed_up(module)
    optimizer.register_step_post_hook(lambda *_: scheduler.step())
    return optimizer, None


class Slowing(torch.optim.SGD):
    def step(self):
        super().step()
        self.param_groups[0]["lr"] *= 0.8


class WithoutRate(torch.optim.Optimizer):
    """As Transformers' Adafactor, it chooses its own rate, and keeps float32 slots for any weights."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": None})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            squares = self.state[parameter].setdefault("squares", torch.ones(parameter.shape))
            squares += parameter.grad.float().square()
            parameter -= (parameter.grad / squares.sqrt()).to(parameter.dtype)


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


# Resuming as itself.


class Annealed(nn.Module):
    """Its state is in a number, in a buffer that is not persistent, and in one that starts as None."""

    def __init__(self):
        super().__init__()
        self.body, self.calls = linear(), 0
        self.register_buffer("scale", torch.ones(()), persistent=False)
        self.register_buffer("shift", None)

    def forward(self, x):
        if self.training:
            self.calls += 1
            self.scale = self.scale * 0.9
            self.shift = torch.arange(3.0) if self.shift is None else self.shift / 2
        return self.body(x) * self.scale * (1 + self.calls) + (0 if self.shift is None else self.shift)


def test_what_forward_changes_survives_a_resume_and_the_model_file(tmp_path):
    model = assert_resumes_as_unbroken(lambda **more: quietly(Annealed(), PAIRS, **SHORT, **more), tmp_path)
    assert model.network.calls == 6
    loaded = fd.load_model(tmp_path / "model.safetensors", Annealed())
    np.testing.assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))


class Activated(nn.Module):
    activation = nn.Identity  # a class, so that nothing but the code differs

    def __init__(self):
        super().__init__()
        self.body = linear()

    def forward(self, x):
        return self.body(self.activation()(x))


def changed_job(change, monkeypatch):
    module, options = Activated(), {}
    optimizer = torch.optim.SGD(module.parameters(), 0.1, momentum=0.5 if change == "momentum" else 0.9)
    limit = 2.0 if change == "clipping" else 1.0
    optimizer.register_step_pre_hook(
        lambda *_: nn.utils.clip_grad_norm_(module.parameters(), limit) * 0 or None
    )
    module.body[2].p = 0.5 if change == "body.2.p" else 0.0
    module.body[0].bias.requires_grad_(change != "requires_grad")
    if change == "body.1 is ReLU":
        module.body[1] = nn.ReLU()
    if change == "code gives other outputs":
        monkeypatch.setattr(Activated, "activation", nn.ReLU)
    options |= {"loss": nn.CrossEntropyLoss(label_smoothing=0.1)} if change == "label_smoothing" else {}
    options |= {"collate": default_collate} if change == "collate" else {}
    options |= {"schedule": lr_scheduler.StepLR(optimizer, 1)} if change == "StepLR" else {}
    return {"network": module, "data": PAIRS, "optimizer": optimizer, **options}


CHANGES = ["momentum", "clipping", "body.2.p", "requires_grad", "body.1 is ReLU", "code gives other outputs"]


@pytest.mark.parametrize("change", [*CHANGES, "label_smoothing", "collate", "StepLR"])
def test_a_resume_that_differs_is_refused_by_name_and_changes_nothing(change, tmp_path, monkeypatch):
    quietly(**changed_job(None, monkeypatch), epochs=1, out=tmp_path)
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    job = changed_job(change, monkeypatch)
    with pytest.raises(ValueError, match=f"cannot resume the run.*{change}"):
        quietly(**job, epochs=2, out=tmp_path, resume=True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files
    assert_same_weights(job["network"], Activated(), 0)
    assert not job["optimizer"].state


def test_a_finished_run_whose_on_epoch_changed_a_mode_gives_its_model_again(tmp_path):
    def train():
        module = nn.Sequential(nn.BatchNorm1d(4).double(), linear())
        options = {"on_epoch": lambda _: module[0].eval(), "out": tmp_path, "resume": True}
        return bits_of(quietly(module, PAIRS, epochs=1, batch_size=8, **options))

    first, path = train(), tmp_path / "model.safetensors"
    content = path.read_bytes()
    path.unlink()
    assert (train(), path.read_bytes()) == (first, content)


# Mistakes.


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


# Several ranks.


def whole_job(pools, **options):
    module, fraction = Tagger(pools, dropout=0.2).float(), lambda outputs, y: outputs.logits.sum() / len(y)
    optimizer, scheduler = warmed_up(module)
    options |= {"optimizer": optimizer, "schedule": scheduler, "metrics": {"sum": fraction}, **SHORT}
    options |= {"validation": texts(11, 1, pools), "collate": jobs.pad_and_drop_words}
    return bits_of(quietly(module, texts(19, 0, pools), **options))


def check_a_whole_job_has_the_bits_of_one_rank():
    for pools in False, True:
        assert whole_job(pools) == whole_job(pools, comm=None)
    each = {"loss": jobs.loss_of_each_token}
    assert whole_job(False, **each) == whole_job(False, comm=None, **each)


def check_a_job_that_a_signal_stops_resumes_on_one_rank():
    def stop(progress):
        if fd.world().rank == 1:
            signal.raise_signal(signal.SIGUSR1)

    with tempfile.TemporaryDirectory() as folder:  # only rank 0's is used
        with pytest.raises(SystemExit):
            whole_job(False, on_step=stop, out=folder)
        if fd.world().rank == 0:
            assert fd.load_checkpoint(f"{folder}/checkpoint.safetensors")["step"] == 1
            assert whole_job(False, out=folder, resume=True, comm=None) == whole_job(False, comm=None)


def check_a_rank_reads_only_its_share_and_transforms_it_alike():
    def train(comm):
        data, options = Counting(960), {"epochs": "auto", "max_steps": 9, "batch_size": 96, "comm": comm}
        model = quietly(linear(), data, transform=lambda x, _: x + torch.rand(x.shape).numpy(), **options)
        return bits_of(model), data.reads

    (together, own_reads), (alone, all_reads) = train("auto"), train(None)
    assert together == alone and own_reads < 0.7 * all_reads


@pytest.mark.parametrize("name", checks_in(sys.modules[__name__]))
def test_on_three_ranks_under_mpirun(name):
    assert_check_passes(sys.modules[__name__], name, 3)
