"""More that `fit` promises a module, on its modes, errors and memory. `group` is None for one rank."""

import contextlib
import copy
import io
import random
import tempfile
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import fastdist as fd
from tests.torch import jobs
from tests.torch.fit_networks import bits_of, mlp, quietly, rows, sgd
from tests.torch.module_cases import around, as_if_large
from tests.torch.module_parts import Part


class CachingHead(nn.Linear):
    cached = None

    def forward(self, x):
        if self.training:
            return x @ functional.normalize(self.weight).T
        if self.cached is None:
            self.cached = functional.normalize(self.weight).detach()
        return x @ self.cached.T


class Folding(nn.Linear):
    """eval() folds the gain into the weight, and nothing unfolds it."""

    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.gain, self.is_folded = nn.Parameter(torch.full((sizes[1], 1), 3.0)), False

    def train(self, mode=True):
        if not mode and not self.is_folded:
            self.weight.data *= self.gain.data
            self.is_folded = True
        return super().train(mode)

    def forward(self, x):
        return functional.linear(x, self.weight if self.is_folded else self.weight * self.gain, self.bias)


def a_head_that_caches_or_folds_in_eval_is_scored_with_its_present_weights(group):
    def make(head):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), head(8, 3)).double()

    x, y = validation = rows(20, 1)
    for head in CachingHead, Folding:
        module = make(head)
        model = quietly(module, rows(), validation=validation, optimizer=sgd(module), epochs=3, comm=group)
        expected = functional.cross_entropy(module(x), y).item()  # in train(), with no cache and no folding
        assert model.history[-1]["test_loss"] == pytest.approx(expected, abs=1e-12)
        assert model.evaluate(x, y)["accuracy"] == model.history[-1]["ema_test_accuracy"]
        with tempfile.TemporaryDirectory() as folder:
            model.save(path := Path(folder, "model.safetensors"))
            loaded = fd.load_model(path, network=make(head))
            np.testing.assert_array_equal(loaded.predict_proba(x), model.predict_proba(x))

        unscored = make(head)
        quietly(unscored, rows(), optimizer=sgd(unscored), epochs=3, comm=group)
        assert_close(module.state_dict(), unscored.state_dict(), rtol=0, atol=0)


def a_module_in_eval_is_trained_in_train(group):
    expected = bits_of(quietly(mlp(0.3), rows(), epochs=2, comm=group))
    assert bits_of(quietly(mlp(0.3).eval(), rows(), epochs=2, comm=group)) == expected
    module = mlp(0.3)
    assert (
        bits_of(quietly(module, rows(), epochs=2, on_epoch=lambda _: module.eval(), comm=group)) == expected
    )


def a_setting_that_forward_makes_is_restored(group):
    def forward(self, x):
        with sdpa_kernel(SDPBackend.MATH):
            tokens = x.view(-1, 1, 2, 4)
            return self.last(functional.scaled_dot_product_attention(tokens, tokens, tokens).flatten(1))

    quietly(around(forward, last=nn.BatchNorm1d(8)).double(), rows(), epochs=1, comm=group)
    assert torch.backends.cuda.flash_sdp_enabled()


def a_stop_iteration_in_forward_shows(group):
    def forward(self, x):
        if self.is_spent:
            next(iter(()))
        return x

    module = around(forward, is_spent=False).double()
    with pytest.raises(StopIteration):
        quietly(module, rows(), on_step=lambda _: setattr(module[-2], "is_spent", True), comm=group)


def a_compiled_layer_is_refused_by_name(group):
    module = mlp()
    module[4].compile(backend="eager")
    with pytest.raises(TypeError, match=r"network\.4 has been given compile\(\)"):
        quietly(module, rows(), comm=group)


def the_first_check_leaves_no_trace(group):
    """The state is taken at the schedule's first call, just before the first step."""
    log, own, calls = [], torch.Generator().manual_seed(0), 0

    def forward(self, x):
        nonlocal calls
        calls += 1
        self.calls += 1
        self.scale.data *= 1.5
        self.last = x
        return x * self.scale * torch.rand((), generator=own) * random.random()

    def state():
        attributes = {name: value for name, value in vars(module[-2]).items() if not name.startswith("_")}
        generators = own.get_state().tolist(), torch.get_rng_state().tolist(), random.getstate()
        gradients = [parameter.grad for parameter in module.parameters()]
        weights = {name: tensor.tolist() for name, tensor in module.state_dict().items()}
        return weights, attributes, generators, gradients, list(log), calls, optimizer.state_dict()

    torch.manual_seed(0)
    module = around(forward, scale=nn.Parameter(torch.ones(())), calls=0).double()
    module[0].register_forward_hook(lambda *_: log.append("forward"))
    module[0].weight.register_hook(lambda _: log.append("gradient"))
    optimizer, found = sgd(module), []
    before = copy.deepcopy(state())
    quietly(
        module,
        rows(),
        optimizer=optimizer,
        max_steps=1,
        schedule=lambda *_: found.append(state()) or 1,
        comm=group,
    )
    assert found[0] == before
    assert (log, calls) == (["forward", "gradient"], 1)


def the_first_check_runs_the_module_a_few_times_on_a_few_examples(group):
    def forward(self, x):
        print("examples", len(x))  # which cannot be undone
        return x

    with contextlib.redirect_stdout(io.StringIO()) as log:
        fd.fit(
            around(forward).double(),
            rows(200),
            max_steps=1,
            schedule=lambda *_: print("step") or 1,
            comm=group,
        )
    lines = log.getvalue().partition("step\n")[0].splitlines()
    sizes = [int(line.split()[1]) for line in lines if line.startswith("examples")]
    assert 3 <= len(sizes) <= 7 and max(sizes) == 5


def a_large_batch_is_one_call_that_copies_no_buffer(group):
    def forward(self, x):
        if torch.is_grad_enabled():
            calls.append((len(x), id(self), self.table.data_ptr()))
        return x + self.table[:8]

    calls, module = [], around(forward).double()
    module[-2].register_buffer("table", torch.zeros(1 << 16, dtype=torch.float64))
    quietly(module, rows(4096), batch_size=4096, epochs=2, comm=group)
    assert [call[1:] for call in calls] == [(id(module[-2]), module[-2].table.data_ptr())] * 2
    assert calls[0][0] == pytest.approx(4096 / (group.size if group else 1), abs=32)


def a_module_without_state_holds_one_grains_activations_at_a_time(group):
    class Counter:
        """Not a list, which `fit` would take for the module's state."""

        __slots__ = ("alive", "most")

    def forward(self, x):
        y = x.tanh()
        counter.alive += (weakref.ref(y.untyped_storage()),)
        counter.most = max(counter.most, sum(len(y) for storage in counter.alive if storage() is not None))
        return y

    def start(step, steps):
        counter.alive, counter.most = (), 0 if step == 0 else counter.most
        return 1

    counter = Counter()
    start(0, 0)
    with as_if_large():
        quietly(
            around(forward, norm=False).double(),
            rows(128),
            batch_size=64,
            epochs=1,
            schedule=start,
            comm=group,
        )
    assert counter.most == 8


def outputs_in_a_dataclass_reach_the_loss_whole(group):
    for reproducible in True, False:
        module, examples = jobs.Tagger(pools=True), jobs.texts(21, pooled=True)
        expected = jobs.loop(module, examples, jobs.warmed_up, jobs.token_loss, jobs.pad)
        optimizer, scheduler = jobs.warmed_up(module)
        options = {"optimizer": optimizer, "schedule": scheduler, "epochs": 2, "batch_size": 8, "comm": group}
        quietly(
            module, examples, collate=jobs.pad, loss=jobs.token_loss, reproducible=reproducible, **options
        )
        jobs.assert_same_weights(module, expected)


def mixing_is_found_in_a_dataclass(group):
    last = Part(lambda self, x: jobs.Output(x, x - x.mean(0)))
    module = nn.Sequential(nn.Linear(4, 3), last).double()
    refusal = contextlib.nullcontext() if group is None else pytest.raises(ValueError, match="whole batch")
    with contextlib.redirect_stdout(io.StringIO()) as log, refusal:
        fd.fit(module, rows(), epochs=1, comm=group)
    assert group is not None or "whole batches" in log.getvalue()


PROMISES = [
    a_head_that_caches_or_folds_in_eval_is_scored_with_its_present_weights,
    a_module_in_eval_is_trained_in_train,
    a_setting_that_forward_makes_is_restored,
    a_stop_iteration_in_forward_shows,
    a_compiled_layer_is_refused_by_name,
    the_first_check_leaves_no_trace,
    the_first_check_runs_the_module_a_few_times_on_a_few_examples,
    a_large_batch_is_one_call_that_copies_no_buffer,
    a_module_without_state_holds_one_grains_activations_at_a_time,
    outputs_in_a_dataclass_reach_the_loss_whole,
    mixing_is_found_in_a_dataclass,
]
