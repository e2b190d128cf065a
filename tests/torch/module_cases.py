"""Modules that do more than compute, each with what `fit` promises for it. A plain loop is the oracle."""

import contextlib
import io
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import rnn
from torch.testing import assert_close

import fastdist as fd
import fastdist.torch as fdt
from fastdist.torch._passes import plan
from tests.torch.fit_networks import bits_of, rows
from tests.torch.module_parts import Part

SAME_BITS, ROUNDING, WHOLE_BATCH = "has the same bits", "only to rounding", "runs on whole batches"
EPOCHS, BATCH_SIZE, LATE = 2, 16, 3  # a late path is first taken at the first step of the second epoch
CASES = {}


@dataclass
class Case:
    module: nn.Module
    promise: str = SAME_BITS
    named: str = ""  # what the log or the error must name
    loss: Callable = functional.cross_entropy
    observe: Callable = list  # returns what hooks have seen, which must be as in a plain loop
    on_step: Callable = lambda step: None
    is_late: bool = False  # it has the same bits until its late path is taken
    draws: bool = False  # so that a plain loop would draw other numbers
    options: dict = field(default_factory=dict)


def case(make):
    def seeded():
        torch.manual_seed(0)
        made = make()
        made.module.double()
        return made

    CASES[make.__name__] = seeded
    return make


def around(function, *, norm=True, **layers):
    """A small network, with `function(self, hidden)` between its two halves."""
    middle = Part(function, **layers)
    front = [nn.Linear(4, 8), nn.BatchNorm1d(8)] if norm else [nn.Linear(4, 8)]
    return nn.Sequential(*front, nn.Tanh(), middle, nn.Linear(8, 3))


def with_buffer(part, name, value, persistent=True):
    part[-2].register_buffer(name, value, persistent)
    return part


def with_and_without_batch_norm(make):
    """The one is followed through a single call, and the other may be called on a grain at a time."""
    for norm in True, False:

        def named(norm=norm):
            return make(norm)

        named.__name__ = f"{make.__name__}{'' if norm else '_without_batch_norm'}"
        case(named)


@with_and_without_batch_norm
def a_teacher_that_forward_moves(norm):
    def forward(self, x):
        if self.training:
            self.teacher.weight.data.lerp_(self.student.weight.data, 0.25)
        return self.student(x) + self.teacher(x)

    teacher = nn.Linear(8, 8).requires_grad_(False)
    return Case(around(forward, norm=norm, student=nn.Linear(8, 8), teacher=teacher))


@with_and_without_batch_norm
def a_scale_from_the_first_batch(norm):
    def forward(self, x):
        if self.training and not self.is_set:
            self.scale.data, self.is_set = 1 / x.detach().std(0), True
        return x * self.scale

    module = around(forward, norm=norm, scale=nn.Parameter(torch.ones(8)), is_set=False)
    return Case(module, WHOLE_BATCH, "scale")


@with_and_without_batch_norm
def a_temperature_that_calls_anneal(norm):
    def forward(self, x):
        self.calls += 1
        return x / (1 + 1 / self.calls)

    return Case(around(forward, norm=norm, calls=0))


@with_and_without_batch_norm
def buffers_that_forward_fills_and_assigns(norm):
    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(8.0, dtype=x.dtype) / 8
        self.drift = self.drift + 0.1
        return x * self.table + self.drift

    module = with_buffer(around(forward, norm=norm), "table", None)
    return Case(with_buffer(module, "drift", torch.zeros(8), persistent=False))


@case
def a_cache_that_is_filled_once():
    def forward(self, x):
        if self.cache is None:
            self.cache = torch.linspace(0, 1, x.shape[1]).to(x)
        return x + self.cache

    return Case(around(forward, norm=False, cache=None))


@with_and_without_batch_norm
def running_sums_of_the_features(norm):
    def forward(self, x):
        if self.training:
            self.sums += x.detach().sum(0)
        return x

    return Case(with_buffer(around(forward, norm=norm), "sums", torch.zeros(8)), WHOLE_BATCH, "sums")


@case
def running_sums_in_a_plain_attribute():
    def forward(self, x):
        self.total += x.sum().item()
        return x

    return Case(around(forward, total=0.0), WHOLE_BATCH, "total")


@case
def a_state_that_is_carried_to_the_next_batch():
    def forward(self, x):
        y = x + self.carried.mean(0)
        self.carried = x.detach()
        return y

    return Case(around(forward, carried=torch.zeros(1, 8, dtype=torch.float64)), WHOLE_BATCH, "carried")


@case
def an_observer_for_quantization():
    observer = torch.ao.quantization.MovingAverageMinMaxObserver()
    return Case(around(lambda self, x: self.observer(x), observer=observer), WHOLE_BATCH, "observer")


@case
def an_embedding_with_a_largest_norm():
    words = nn.Embedding(8, 8, max_norm=1)
    return Case(around(lambda self, x: x + self.words(x.argmax(1)), words=words), WHOLE_BATCH, "words")


@with_and_without_batch_norm
def a_critic_that_appends_its_batchs_deviation(norm):
    def forward(self, x):
        return self.layer(torch.cat([x, x.std(0).mean().expand(len(x), 1)], 1))

    return Case(
        around(forward, norm=norm, layer=nn.Linear(9, 8)), WHOLE_BATCH, "(Part) combines examples, by std"
    )


@with_and_without_batch_norm
def examples_that_change_places(norm):
    return Case(around(lambda self, x: x + x.flip(0) / 2, norm=norm), WHOLE_BATCH, "flip")


@case
def a_division_by_the_batchs_size():
    return Case(around(lambda self, x: x / len(x)), WHOLE_BATCH, "size")


@case
def attention_across_the_examples_by_mistake():
    attention = nn.MultiheadAttention(4, 1, dropout=0.1)

    def forward(self, x):
        tokens = x.view(-1, 2, 4)
        return self.attention(tokens, tokens, tokens)[0].flatten(1)

    return Case(around(forward, attention=attention), WHOLE_BATCH, "attention", draws=True)


@case
def a_batch_that_must_be_even():
    return Case(around(lambda self, x: x.view(-1, 2, 8).flip(1).view(-1, 8)), WHOLE_BATCH, "another size")


@with_and_without_batch_norm
def mixing_behind_a_gate_that_starts_shut(norm):
    module = around(lambda self, x: x + self.gate * x.mean(0), norm=norm, gate=nn.Parameter(torch.zeros(())))
    return Case(module, WHOLE_BATCH, "mean", is_late=True)


@case
def a_shift_by_the_batchs_largest_value_that_changes_nothing():
    return Case(around(lambda self, x: (x - x.max()).softmax(1)), ROUNDING, "max")


@with_and_without_batch_norm
def a_hook_fills_a_dict_that_forward_reads(norm):
    features = {}
    module = around(lambda self, x: x + features["first"], norm=norm)
    module[0].register_forward_hook(lambda layer, x, y: features.update(first=y))
    return Case(module)


@with_and_without_batch_norm
def a_hook_fills_a_dict_that_the_loss_reads(norm):
    features, calls = {}, []
    module = around(lambda self, x: x, norm=norm)
    module[0].register_forward_hook(lambda layer, x, y: features.update(first=y))
    module[0].register_forward_pre_hook(lambda layer, x: calls.append(layer.training))

    def loss(outputs, y):
        return functional.cross_entropy(outputs, y) + features["first"].std(0).mean()

    return Case(module, loss=loss, observe=lambda: calls)


@with_and_without_batch_norm
def a_loss_for_each_example_reads_what_forward_keeps(norm):
    def forward(self, x):
        self.kept = x
        return x

    def loss(outputs, y):
        return functional.cross_entropy(outputs, y, reduction="none") + module[-2].kept.square().mean()

    module = around(forward, norm=norm)
    return Case(module, loss=loss)


@case
def a_penalty_that_forward_keeps_for_the_loss():
    def forward(self, x):
        self.penalty = x.mean(0).square().sum()
        return x

    module = around(forward)
    return Case(
        module,
        WHOLE_BATCH,
        "mean",
        lambda outputs, y: functional.cross_entropy(outputs, y) + module[-2].penalty,
    )


@case
def a_hook_that_logs_the_batchs_mean():
    log = []
    module = around(lambda self, x: x)
    module[0].register_forward_hook(lambda layer, x, y: log.append(y.mean().item()))
    return Case(module, observe=lambda: [len(log)])


@with_and_without_batch_norm
def hooks_of_parameters(norm):
    seen = []
    module = around(lambda self, x: self.layer(x) + x * self.layer.bias, norm=norm, layer=nn.Linear(8, 8))
    for parameter in *module[-2].parameters(), module[-4].bias:
        parameter.register_hook(lambda gradient: gradient / (1 + gradient.norm()))
        parameter.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.sum().item()))
    return Case(module, observe=lambda: sorted(seen))


@with_and_without_batch_norm
def a_hook_that_clamps_a_gradient(norm):
    def forward(self, x):
        if x.requires_grad:
            x.register_hook(lambda gradient: gradient.clamp(-0.005, 0.005))
        return x

    return Case(around(forward, norm=norm), loss=nn.CrossEntropyLoss(torch.tensor([1.0, 2, 5]).double()))


@case
def a_hook_that_scales_a_gradient_by_the_batchs():
    module = around(lambda self, x: x * 2)
    module[-2].register_full_backward_hook(lambda layer, dx, dy: (dx[0] / dx[0].norm() / 10,))
    return Case(module, WHOLE_BATCH, "backward hook")


@case
def a_batch_norms_output_that_is_kept_beside_its_relu():
    def forward(self, x):
        outputs = []
        for layer in self.body:
            outputs.append(x := layer(x))
        return x + outputs[1]

    return Case(around(forward, body=nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU())))


@case
def a_block_that_a_draw_skips():
    def forward(self, x):
        is_skipped = self.training and (torch.rand(()) < 0.3 or random.random() < 0.3)
        return x if is_skipped else x + self.block(x)

    return Case(around(forward, block=nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))), draws=True)


@case
def dropout_of_a_weight():
    def forward(self, x):
        return functional.linear(x, functional.dropout(self.weight, 0.3, self.training))

    return Case(around(forward, weight=nn.Parameter(torch.randn(8, 8))), draws=True)


@with_and_without_batch_norm
def experts_that_take_some_of_the_examples(norm):
    def forward(self, x):
        shares, y = self.gate(x).softmax(1), torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            chosen = (shares.argmax(1) == number).nonzero()[:, 0]
            if len(chosen):
                y = y.index_add(0, chosen, expert(x[chosen]) * shares[chosen, number, None])
        return y

    experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
    module = around(forward, norm=norm, gate=nn.Linear(8, 3), experts=experts)
    return Case(module, ROUNDING if norm else SAME_BITS)


@case
def two_views_that_share_a_batch_norm():
    def forward(self, x):
        first, second = self.body(torch.cat([x, x.flip(1)])).chunk(2)
        return first * second

    return Case(around(forward, body=nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))))


@case
def noise_from_numpy_for_each_example():
    def forward(self, x):
        return x + torch.from_numpy(np.random.normal(size=x.shape)) * self.training  # noqa: NPY002

    return Case(around(forward, norm=False), draws=True)


@case
def batch_norms_that_keep_no_statistics():
    still, forgetful = nn.BatchNorm1d(8, momentum=0), nn.BatchNorm1d(8, track_running_stats=False).eval()
    module = around(lambda self, x: self.forgetful(self.still(x).tanh()), still=still, forgetful=forgetful)
    return Case(module, observe=lambda: [still.running_mean, still.running_var])


@case
def a_batch_norm_in_eval_whose_weights_train():
    return Case(around(lambda self, x: self.resting(x), resting=nn.BatchNorm1d(8).eval()))


@case
def a_batch_norm_of_a_weight():
    def forward(self, x):
        return x @ functional.batch_norm(self.weight[None], None, None, training=True)[0]

    return Case(around(forward, weight=nn.Parameter(torch.randn(8, 8))))


@case
def layers_of_our_own():
    def forward(self, x):
        return self.last(x, residual=x)

    module = around(forward, last=fdt.SyncBatchNorm(8, activation="relu", comm=None))
    return Case(fdt.optimize(module))


@with_and_without_batch_norm
def masked_logits(norm):
    mask = torch.tensor([False, False, False, True])
    head = Part(lambda self, x: self.layer(x).masked_fill(mask, -torch.inf), layer=nn.Linear(3, 4))
    return Case(nn.Sequential(*around(lambda self, x: x, norm=norm), head))


@with_and_without_batch_norm
def a_sparse_buffer(norm):
    module = around(lambda self, x: torch.sparse.mm(self.graph, x.T).T, norm=norm)
    return Case(with_buffer(module, "graph", torch.eye(8).roll(1, 0).to_sparse()))


@with_and_without_batch_norm
def complex_weights(norm):
    weight = nn.Parameter(torch.randn(5, dtype=torch.complex128))
    return Case(
        around(lambda self, x: torch.fft.irfft(torch.fft.rfft(x) * self.weight), norm=norm, weight=weight)
    )


@with_and_without_batch_norm
def packed_sequences(norm):
    def forward(self, x):
        lengths = 1 + x[:, :4].argmax(1)
        packed = rnn.pack_padded_sequence(x.view(-1, 4, 2), lengths, batch_first=True, enforce_sorted=False)
        return rnn.pad_packed_sequence(self.layer(packed)[0], batch_first=True)[0].sum(1)

    return Case(around(forward, norm=norm, layer=nn.GRU(2, 8)), ROUNDING if norm else SAME_BITS)


@with_and_without_batch_norm
def transposed_and_sliced_parameters(norm):
    first, second = (
        nn.Parameter(x) for x in (torch.randn(8, 8).double().T, torch.randn(8, 16).double()[:, ::2])
    )
    module = around(
        lambda self, x: functional.linear(x @ self.first, self.second), norm=norm, first=first, second=second
    )
    if norm:  # Adam would magnify the rounding in a gradient that is truly zero
        module[0].bias = None
    return Case(module, options={"optimizer": None})


@with_and_without_batch_norm
def a_detour_through_numpy(norm):
    def forward(self, x):
        return x * torch.from_numpy(np.cos(x.detach().numpy()))

    return Case(around(forward, norm=norm), ROUNDING if norm else SAME_BITS, "numpy" * norm)


@with_and_without_batch_norm
def a_mean_taken_in_numpy(norm):
    def forward(self, x):
        return x - torch.from_numpy(x.detach().numpy().mean(0) + 1) ** 2

    return Case(around(forward, norm=norm), WHOLE_BATCH, "numpy")


@with_and_without_batch_norm
def a_loop_over_the_examples(norm):
    module = around(
        lambda self, x: torch.stack([self.layer(row) for row in x]), norm=norm, layer=nn.Linear(8, 8)
    )
    return Case(module, ROUNDING if norm else SAME_BITS)


@with_and_without_batch_norm
def a_gradient_that_forward_takes(norm):
    def forward(self, x):
        with torch.enable_grad():
            x = x if x.requires_grad else x.requires_grad_()
            return torch.autograd.grad(self.energy(x).tanh().sum(), x, create_graph=self.training)[0]

    return Case(around(forward, norm=norm, energy=nn.Linear(8, 8)), ROUNDING if norm else SAME_BITS)


@with_and_without_batch_norm
def a_branch_that_changes_nothing(norm):
    return Case(around(lambda self, x: x if (x.abs() < 0.9).all() else x.clamp(-0.9, 0.9), norm=norm))


@case
def a_batch_norm_that_a_sum_and_a_relu_overwrite():
    def forward(self, x):
        y = self.first(self.layer(x))
        y += x
        z = self.second(y.relu_())
        z += y
        return self.capped(self.third(z).relu() + z)

    norms = {name: nn.BatchNorm1d(8) for name in ("first", "second", "third")}
    capped = nn.Sequential(nn.BatchNorm1d(8), nn.ReLU6(inplace=True))
    nn.init.constant_(capped[0].weight, 7)
    return Case(around(forward, layer=nn.Linear(8, 8), capped=capped, **norms))


@case
def pictures_that_are_read_by_their_strides():
    def forward(self, x):
        y = self.layer(x.view(-1, 2, 2, 2))
        return y.as_strided((len(y), 8), (8, 1))

    return Case(around(forward, norm=False, layer=nn.Conv2d(2, 2, 1)))


def late(function, norm, *arguments, **layers):
    """A case whose function is first used after some steps."""

    def on_step(step):
        module[-2].is_on = step >= LATE

    module = around(lambda self, x: function(self, x) if self.is_on else x, norm=norm, is_on=False, **layers)
    return Case(module, *arguments, on_step=on_step, is_late=True)


@with_and_without_batch_norm
def a_late_path(norm):
    def function(self, x):
        return self.layer(x) + self.token.expand(len(x), -1)

    return late(function, norm, layer=nn.Linear(8, 8), token=nn.Parameter(torch.ones(1, 8)))


@with_and_without_batch_norm
def a_late_path_that_mixes(norm):
    return late(lambda self, x: x - x.mean(0) / 2, norm, WHOLE_BATCH, "mean")


@case
def a_late_layer_of_a_known_kind_that_mixes():
    made = late(lambda self, x: self.across(x), False, WHOLE_BATCH, "softmax", across=nn.Softmax(0))
    made.module[1] = nn.Softmax(1)
    return made


@with_and_without_batch_norm
def a_late_path_that_mixes_in_python(norm):
    return late(lambda self, x: x / max(x.detach().flatten().tolist()), norm, WHOLE_BATCH, "tolist")


@with_and_without_batch_norm
def a_late_batch_norm(norm):
    return late(lambda self, x: functional.batch_norm(x, None, None, training=True), norm)


@with_and_without_batch_norm
def a_late_counter(norm):
    def function(self, x):
        self.calls += 1
        self.count += 1
        return x * (self.calls + self.count) / 4

    return late(function, norm, calls=0, count=torch.zeros(()))


def plain_loop(made, data):
    module = made.module
    optimizer = torch.optim.Adam(module.parameters()) if "optimizer" in made.options else sgd(module)
    sampler, step = fd.ShardedSampler(len(data[0]), BATCH_SIZE, comm=None), 0
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        for batch in sampler:
            optimizer.zero_grad()
            made.loss(module(data[0][batch]), data[1][batch]).mean().backward()
            optimizer.step()
            made.on_step(step := step + 1)


def as_if_large():
    """Have a module be called on a grain at a time where it can be, as if its activations were large."""
    return mock.patch.multiple(plan, _FEW_BYTES=0, _ACTIVATIONS_PER_WEIGHT=0)


def sgd(module):
    return torch.optim.SGD(module.parameters(), 0.05, momentum=0.9)


def fitted(make, comm, **options):
    """Return a case after `fit`, with its model and its log."""
    made = make()
    options = {"optimizer": sgd(made.module), "validation": rows(20, 1), **made.options, **options}
    options |= {
        "epochs": EPOCHS,
        "batch_size": BATCH_SIZE,
        "on_step": lambda progress: made.on_step(progress["step"]),
    }
    with contextlib.redirect_stdout(io.StringIO()) as log, as_if_large():
        model = fd.fit(made.module, rows(38), loss=made.loss, comm=comm, **options)
    return made, model, log.getvalue()


def outcome(made):
    """All of a plain loop's result but the statistics that `fit` measures anew."""
    found = {"observed": made.observe()}
    for path, layer in made.module.named_modules():
        held = layer._parameters | layer._buffers | vars(layer)
        for name, value in held.items():
            is_measured = isinstance(layer, _BatchNorm) and name.startswith("running")
            if isinstance(value, torch.Tensor | int | float) and name != "kept" and not is_measured:
                found[f"{path}.{name}"] = value
    return found


def check_case(name, group):
    """`group` is None for one rank."""
    make = CASES[name]
    expected = make()
    if group is not None and expected.promise == WHOLE_BATCH:
        with pytest.raises(ValueError, match="needs the whole batch") as caught:
            fitted(make, group)
        assert expected.named in str(caught.value)
        if expected.named != "another size" and "reads" not in name:
            fitted(make, group, reproducible=False, validation=None)
        return

    made, model, log = fitted(make, group)
    if group is None or group.rank == 0:
        promises = [line for line in log.splitlines() if "The module" in line]
        assert made.promise in promises[-1] and made.named in promises[-1], log
        assert len(promises) == 1 or made.is_late, log
    if not made.draws:
        plain_loop(expected, rows(38))
        assert_close(outcome(made), outcome(expected), rtol=0, atol=1e-10)
    if group is not None and made.promise == SAME_BITS:
        assert bits_of(model) == bits_of(fitted(make, None)[1])
