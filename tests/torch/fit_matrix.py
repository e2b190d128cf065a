"""Runs on each rank. It takes `FOLDER NAME [stop] [resume] [oracle]`, or a script for timm with arguments.

Under torchrun it leaves the process group to `fit`.
"""

import runpy
import sys
from pathlib import Path

import torch

from tests.torch.fit_networks import Shapes, assert_matches_plain_loop, quietly, transformer, unet
from tests.torch.timm_checks import import_timm

STOPPED_AT = 4  # within the second epoch


class Pictures(Shapes):
    def __getitem__(self, row):
        x, _ = super().__getitem__(row)
        return x[[0, 1, 0]].repeat_interleave(5, 1).repeat_interleave(5, 2), row % 3


def resnet(randomness):
    create = import_timm().create_model
    torch.manual_seed(0)
    module = create("resnet18.a1_in1k", pretrained=True, num_classes=3, drop_rate=0.2 * randomness)
    return module, Pictures(37, randomness), Pictures(5, False, 1)


NETWORKS = resnet, unet, transformer


def train(make, out, **options):
    module, data, validation = make(True)
    quietly(
        module, data, validation=validation, epochs=2, batch_size=16, out=out, checkpoint_every=6, **options
    )


def gently(module):
    return torch.optim.SGD(module.parameters(), 0.005, momentum=0.9)


if __name__ == "__main__" and sys.argv[1].endswith(".py"):
    import_timm()
    del sys.argv[0]
    runpy.run_path(sys.argv[0])
elif __name__ == "__main__":
    folder, *tasks = sys.argv[1:]
    for make in NETWORKS:
        train(make, Path(folder, tasks[0], make.__name__))
        if "stop" in tasks:
            train(make, Path(folder, "resumed", make.__name__), max_steps=STOPPED_AT)
        if "resume" in tasks:
            train(make, Path(folder, "resumed", make.__name__), resume=True)
        if "oracle" in tasks:
            module, data, _ = make(False)
            assert_matches_plain_loop(module.double(), data, gently, 1e-8, epochs=1)
