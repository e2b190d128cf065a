"""What every rank runs under torch.compile."""

import torch

from tests.torch.checks import train_beside_plain_torch


def check_compiled_training_matches_one_process():
    def compile_unless_empty(model):
        """Inductor's convolution backward fails on an empty batch, so compiled and eager ranks mix."""
        compiled = torch.compile(model)
        return lambda x: (compiled if len(x) else model)(x)

    train_beside_plain_torch(compile_unless_empty)
