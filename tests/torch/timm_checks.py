"""What every rank runs, under both launchers: timm's models beside one plain process, in float64."""

import copy
import sys
from unittest import mock

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import fastdist.torch as fdt
from tests.torch.support import assert_same, normal
from tests.torch.training_checks import assert_same_step, splits

# torchvision would tie the tests to one build of torch, and these models use none of it.
_STUBBED = ["", ".datasets", ".models", ".models.feature_extraction", ".ops", ".ops.misc"]
_STUBBED += [".transforms", ".transforms.functional"]


class Frozen(nn.BatchNorm2d):
    """Stands in for torchvision's FrozenBatchNorm2d."""

    def forward(self, x):
        return nn.functional.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias)


def import_timm():
    stub = mock.MagicMock(FrozenBatchNorm2d=Frozen)
    sys.modules.update({f"torchvision{part}": stub for part in _STUBBED})
    import timm

    return timm


def create(name):
    timm = import_timm()
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=3).double()
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        nn.init.uniform_(norm.weight, 0.5, 1.5)  # a zero would cut off its block's gradients
        nn.init.uniform_(norm.bias, -0.5, 0.5)
    return model


def compare(name, layers, relus):
    model = create(name)
    for fuse in (False, True):
        ours, theirs = fdt.convert(copy.deepcopy(model), fuse=fuse, strict=True), copy.deepcopy(model)
        norms = [module for module in ours.modules() if isinstance(module, fdt.SyncBatchNorm)]
        assert (len(norms), sum("activation='relu'" in repr(norm) for norm in norms)) == (
            layers,
            relus * fuse,
        )
        for rows, mine in splits():
            x, labels = normal(rows, 3, 40, 40), torch.arange(rows) % 3
            loss = fdt.global_mean(cross_entropy(ours(x[mine]), labels[mine], reduction="none"))
            assert_same_step(ours, theirs, loss, cross_entropy(theirs(x), labels), 1e-8)
            ours.zero_grad()
            theirs.zero_grad()


def check_efficientnet_b0():
    compare("efficientnet_b0", 49, 0)


def check_mobilenetv3_small_100():
    compare("mobilenetv3_small_100", 34, 5)


def check_replacing_mobilenets_batch_norms_keeps_their_fused_relus():
    model, x = create("mobilenetv3_small_100").eval(), normal(2, 3, 40, 40)
    import timm.utils

    for replace in (timm.utils.freeze, timm.layers.convert_sync_batchnorm):
        ours = fdt.convert(copy.deepcopy(model), fuse=True)
        replace(ours)
        assert not any(isinstance(module, fdt.SyncBatchNorm) for module in ours.modules())
        assert_same(ours(x), model(x))


def check_freezing_a_converted_resnet_stops_its_statistics():
    theirs, x = create("resnet10t"), normal(2, 3, 32, 32)
    import timm.utils

    ours = fdt.convert(copy.deepcopy(theirs), fuse=True)
    for model in (ours, theirs):
        timm.utils.freeze(model)
    assert_same(ours(x), theirs(x))
    assert not any(buffer.any() for name, buffer in ours.named_buffers() if name.endswith("running_mean"))


def check_resnet18():
    compare("resnet18", 20, 0)
