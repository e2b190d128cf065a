"""What the files in format_2/ hold. They were written by running this file with commit c24154f."""

import csv
import pickle
import shutil
import sys
from pathlib import Path

import numpy as np

import fastdist as fd
from fastdist import nn
from tests.cli.commands import run_here
from tests.released import objects

X = np.sin(np.arange(40 * 24.0) ** 2).reshape(40, 8, 3)
Y = np.where(X[:, :4].sum(axis=(1, 2)) > 0, "up", "down")
# Each command's data, and its other flags.
COMMANDS = {
    "classes": ("table.csv", ["--target", "kind", "--optimizer", "sgd", "--learning-rate", 0.05]),
    "prices": ("table.csv", ["--target", "price", "--model", f"{__file__}:small", "--schedule", "cosine"]),
    "pictures": ("photos", ["--model", "cnn", "--optimizer", "adagrad"]),
}


def small(example_shape, outputs):
    return nn.Sequential(nn.Dense(*example_shape, 8), nn.BatchNorm(8), nn.ReLU(), nn.Dense(8, outputs))


def command(name, data_folder, out, *more):
    data, flags = COMMANDS[name]
    common = ["--batch-size", 16, "--epochs", 3, "--resume", "--out", out]
    return ["train", "--data", data_folder / data, *flags, *common, *more]


def network():
    fd.set_seed(0)
    block = nn.Residual(nn.Sequential(nn.Conv1D(4, 4, 3, bias=False), nn.BatchNorm(4)))
    front = nn.Conv1D(3, 4, 3), nn.BatchNorm(4, activation="relu"), nn.MaxPool1D(2)
    return nn.Sequential(*front, block, nn.ReLU(), nn.Dropout(0.25), nn.GlobalAveragePool(), nn.Dense(4, 2))


def fit(out, **more):
    made = network()
    optimizer = nn.AdamW(made.parameters(), 0.01)
    settings = {"validation": (X[30:], Y[30:]), "batch_size": 8, "epochs": 3, "resume": True, "out": out}
    return fd.fit(made, (X[:30], Y[:30]), optimizer=optimizer, **settings, **more), made, optimizer


def write_data(folder):
    from PIL import Image

    random = np.random.default_rng(0)
    with (folder / "table.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["id", "year", "size", "rooms", "town", "ticked", "sold", "kind", "price"])
        for row in range(80):
            size, town = round(random.lognormal(4, 0.5), 1), random.choice(["Ayr", "Bath", "Cork", "NA"])
            rooms, ticked = random.choice(["1", "2", "3", ""]), random.choice(["1", ""])
            sold, kind = f"2020-{row % 12 + 1:02}-{row % 28 + 1:02}", "large" if size > 55 else "small"
            price = round(size * (2 + (town == "Bath")) + random.normal(), 2)
            table.writerow([f"H{row:03}", 1940 + row, size, rooms, town, ticked, sold, kind, price])
    for channel, name in enumerate(["red", "green"]):
        (folder / "photos" / name).mkdir(parents=True)
        for number in range(12):
            pixels = random.integers(0, 128, (6, 6, 3), np.uint8)
            pixels[..., channel] += 100
            Image.fromarray(pixels).save(folder / "photos" / name / f"{number}.png")


def write_runs(folder):
    """Each run stops within its second epoch. A copy then goes on, to show what resuming gave."""
    for name in [*COMMANDS, "fit"]:
        run, resumed = folder / name, folder / "resumed"
        if name == "fit":
            model, *trained = fit(run, max_steps=5)
            (folder / "fitted.pickle").write_bytes(pickle.dumps((model, *trained)))
            np.save(folder / "fit_predicted.npy", model.predict_proba(X))
            fit(shutil.copytree(run, resumed))
        else:
            assert run_here(*command(name, folder, run, "--max-steps", 3 if name == "pictures" else 5)) == 0
            flags = ["--probabilities"] * (name != "prices") + ["--out", folder / f"{name}_predicted.npy"]
            assert run_here("predict", run / "model.safetensors", folder / COMMANDS[name][0], *flags) == 0
            assert run_here(*command(name, folder, shutil.copytree(run, resumed))) == 0
        (resumed / "metrics.jsonl").rename(folder / f"{name}_resumed.jsonl")
        shutil.rmtree(resumed)
        (run / "curves.png").unlink()


def write_pickles(folder):
    import torch

    import fastdist.torch as fdt
    from tests.released import torch_objects

    job = objects.job()
    objects.step(job)
    (folder / "numpy.pickle").write_bytes(pickle.dumps(job))
    objects.step(job)
    np.savez(folder / "next_step.npz", *objects.outcome(job))
    fd.save_checkpoint(folder / "complex.safetensors", {"z": np.array([1 + 2j])})

    model, fused = fdt.convert(torch_objects.model()), fdt.convert(torch_objects.rectified(), fuse=True)
    ema = fdt.ModelEma(model, 0.5, zero_debias=True)
    model(torch_objects.X)
    ema.update()
    torch.save((model, ema, fused), folder / "torch.pickle")


if __name__ == "__main__":
    from tests.released import runs  # so that the pickles do not name __main__

    for write in (runs.write_data, runs.write_runs, runs.write_pickles):
        write(Path(sys.argv[1]))
