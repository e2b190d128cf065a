"""What each release's torch.pickle holds."""

import torch
from torch import nn

X = torch.arange(8.0).reshape(4, 2) ** 2


class Norm(nn.BatchNorm1d):
    pass


def model():
    return nn.Sequential(nn.BatchNorm1d(2), Norm(2, momentum=None))


def rectified():
    return nn.Sequential(nn.BatchNorm1d(2), nn.ReLU())
