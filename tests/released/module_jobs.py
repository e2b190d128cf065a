"""What the folders job_* in format_3/ hold. They were written by running this file with commit 1e6a813.

That release knew a module's Dataset, or its several arrays, only by their shapes and labels.
"""

import pickle
import shutil
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import StackDataset

import fastdist as fd

JOBS = ("tuple", "auto", "pixels")
X = torch.arange(40 * 6.0).square().sin().reshape(40, 6)
LABELS = (X[:, 0] > 0).long()


def fit(name, out, labels=LABELS, **more):
    """Return the model, and the x and y to score it on."""
    torch.manual_seed(0)
    module, x, y, options = nn.Linear(6, 2), X, labels, {"epochs": 3}
    if name == "tuple":
        module, x = nn.Bilinear(4, 2, 2), (X[:, :4], X[:, 4:])
    elif name == "pixels":
        module, x, y = nn.Conv1d(2, 2, 1), X.reshape(40, 2, 3), (X[:, :3] > 0).long()
    else:
        y, options = labels.roll(7), {"epochs": "auto"}  # noise, on which it soon stalls
    data = (x, y) if name == "tuple" else StackDataset(x, y)
    optimizer = torch.optim.SGD(module.parameters(), 0.5, momentum=0.5)
    options |= {"validation": data, "optimizer": optimizer, "batch_size": 8, "out": out, "resume": True}
    return fd.fit(module, data, **options, **more), x, y


if __name__ == "__main__":
    sys.modules["matplotlib"] = None
    folder = Path(sys.argv[1])
    for name in JOBS:
        run, resumed = folder / f"job_{name}", folder / "resumed"
        model, x, y = fit(name, run, max_steps=7)
        (folder / f"job_{name}.pickle").write_bytes(pickle.dumps((model, model.evaluate(x, y)["loss"])))
        fit(name, shutil.copytree(run, resumed))
        (resumed / "metrics.jsonl").rename(folder / f"job_{name}_resumed.jsonl")
        shutil.rmtree(resumed)
