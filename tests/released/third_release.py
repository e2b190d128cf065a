"""What the files in format_3/ hold. They were written by running this file with commit 1e6a813.

Beside the runs and pickles of `runs.py`, there are runs of PyTorch modules, and one that chooses its epochs.
"""

import pickle
import shutil
import sys
from pathlib import Path

import numpy as np

import fastdist as fd
from tests.released import runs

MODULES = ("arrays", "dataset", "table")
PICTURES = np.sin(np.arange(40 * 32.0) ** 2).reshape(40, 2, 4, 4).astype(np.float32)
LABELS = (PICTURES[:, 0].sum(axis=(1, 2)) > 0).astype(np.int64)


def module(name, inputs=None):
    import torch
    from torch import nn

    torch.manual_seed(0)
    if name == "table":
        return nn.Sequential(nn.Linear(inputs, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))
    front = nn.Conv2d(2, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU()
    return nn.Sequential(*front, nn.Flatten(), nn.Linear(64, 2))


def fit_module(name, data_folder, out, **more):
    """Return the model, the module and the examples to predict."""
    import torch

    settings = {"batch_size": 8, "epochs": 3, "resume": True, "out": out, **more}
    if name == "table":
        data = fd.load_data(data_folder / "table.csv", target="kind")
        made = module(name, *data.example_shape)
        return fd.fit(made, data, **settings), made, data_folder / "table.csv"
    made, train, test = module(name), (PICTURES[:30], LABELS[:30]), (PICTURES[30:], LABELS[30:])
    if name == "arrays":
        settings |= {"optimizer": torch.optim.AdamW(made.parameters(), 0.01), "schedule": "cosine"}
    else:
        train, test = (torch.utils.data.StackDataset(*pair) for pair in (train, test))
        settings |= {"optimizer": torch.optim.SGD(made.parameters(), 0.05, momentum=0.9)}
    return fd.fit(made, train, validation=test, **settings), made, PICTURES


def auto_command(data_folder, out, *more):
    flags = ["--target", "kind", "--model", f"{runs.__file__}:small", "--epochs", "auto", "--batch-size", 16]
    return ["train", "--data", data_folder / "table.csv", *flags, "--resume", "--out", out, *more]


def keep_metrics(folder, name):
    (folder / "resumed" / "metrics.jsonl").rename(folder / f"{name}_resumed.jsonl")
    shutil.rmtree(folder / "resumed")
    (folder / name / "curves.png").unlink()


def write_more_runs(folder):
    for name in MODULES:
        run = folder / f"module_{name}"
        model, _, x = fit_module(name, folder, run, max_steps=5 if name != "table" else 10)
        np.save(folder / f"module_{name}_predicted.npy", model.predict_proba(x))
        (folder / f"module_{name}.pickle").write_bytes(pickle.dumps(model))
        fit_module(name, folder, shutil.copytree(run, folder / "resumed"))
        keep_metrics(folder, run.name)
    assert runs.run_here(*auto_command(folder, folder / "auto", "--max-steps", 6)) == 0
    resumed = shutil.copytree(folder / "auto", folder / "resumed")
    assert runs.run_here(*auto_command(folder, resumed, "--max-steps", 16)) == 0
    keep_metrics(folder, "auto")
    (folder / "table_model.pickle").write_bytes(
        pickle.dumps(fd.load_model(folder / "prices/model.safetensors"))
    )


if __name__ == "__main__":
    for write in (runs.write_data, runs.write_runs, runs.write_pickles, write_more_runs):
        write(Path(sys.argv[1]))
