"""What every rank runs, under both launchers: `fd.fit` on modules, beside one process and a plain loop."""

import pytest
import torch
from torch import nn

import fastdist.torch as fdt
from tests.torch.fit_networks import assert_matches_plain_loop, bits_of, mlp, quietly, rows, transformer, unet


def check_fit_has_the_bits_of_one_process_with_dropout_and_augmentation():
    for make in unet, transformer:
        found = []
        for comm in None, "auto":
            module, data, validation = make(True)
            model = quietly(module, data, validation=validation, epochs=1, batch_size=16, comm=comm)
            found.append(bits_of(model))
        assert found[0] == found[1]


def check_fit_matches_a_plain_loop_when_ranks_have_no_examples():
    class NeverEmpty(nn.Sequential):
        def forward(self, x):
            return super().forward(x.view(len(x), -1))

    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 5.0], dtype=torch.float64))
    for reproducible in True, False:  # the last batch has two examples
        assert_matches_plain_loop(NeverEmpty(*mlp()), rows(18), loss=loss, reproducible=reproducible)


def check_fit_leaves_out_a_parameter_that_no_rank_has_used():
    module, data, _ = transformer(False)
    assert_matches_plain_loop(module.double(), data, epochs=1, reproducible=False)


def check_fit_starts_from_the_first_ranks_module_and_refuses_another_shape():
    group, module = fdt.communicator(), mlp()
    nn.init.constant_(module[0].bias, group.rank)
    nn.init.zeros_((alone := mlp())[0].bias)
    assert bits_of(quietly(module, rows(), epochs=1)) == bits_of(quietly(alone, rows(), epochs=1, comm=None))
    if group.size > 1:
        module[0].bias.requires_grad_(group.rank > 0)
        with pytest.raises(ValueError, match="the network is .* on rank 0, but .* on rank 1"):
            quietly(module, rows())
