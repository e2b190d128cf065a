"""What every rank runs under torch.compile."""

import torch

from tests.torch.checks import train_beside_plain_torch


def check_compiled_training_matches_one_process():
    train_beside_plain_torch(torch.compile)
