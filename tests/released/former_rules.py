"""Runs on data that today's rules read otherwise. Commit c24154f wrote them, running this file."""

import shutil
import sys
from pathlib import Path

import numpy as np

from fastdist import nn

# Each command's data, and its other flags.
COMMANDS = {
    "codes": ("table.csv", ["--target", "code"]),
    "answers": ("table.csv", ["--target", "answer"]),
    "deep": ("deep", []),
    "linked": ("linked.h5", []),
}


def linear(example_shape, outputs):
    return nn.Sequential(nn.Flatten(), nn.Dense(int(np.prod(example_shape)), outputs))


def command(name, data_folder, out, *more):
    data, flags = COMMANDS[name]
    common = ["--model", f"{__file__}:linear", "--batch-size", 8, "--epochs", 3, "--resume", "--out", out]
    return ["train", "--data", data_folder / data, *flags, *common, "--learning-rate", 0.1, *more]


def write_data(folder):
    import h5py
    from PIL import Image

    random = np.random.default_rng(0)
    lines = ["T,t,day,code,answer"]
    for row in range(60):  # the held-out fifth takes all of some codes
        answer = '"NA"' if row % 7 == 0 else random.choice(["True", "False"])
        numbers = ",".join(map(str, random.normal(size=2).round(2)))
        lines += [f"{numbers},2014101{row % 3}T000000,{row % 8 if row > 11 else row + 8:02},{answer}"]
        lines += [",,,,"] * (row == 20)
    (folder / "table.csv").write_text("\n".join(lines) + "\n")
    for row in range(10):
        (folder / "deep" / "ab"[row % 2]).mkdir(parents=True, exist_ok=True)
        pixels = random.integers(0, 4096, (2, 2), np.uint16)
        Image.fromarray(pixels).save(folder / "deep" / "ab"[row % 2] / f"{row}.png")
    with h5py.File(folder / "linked.h5", "w") as file:
        file["x_train"], file["y_train"] = random.normal(size=(20, 2)), np.arange(20) % 2
        file["x"], file["y"] = random.normal(size=(6, 2)), np.arange(6) % 2
        file["x_test"], file["y_test"] = h5py.SoftLink("/x"), h5py.SoftLink("/y")


if __name__ == "__main__":
    from fastdist._cli import main

    write_data(folder := Path(sys.argv[1]))
    for name in COMMANDS:
        run, resumed = folder / f"{name}_run", folder / "resumed"
        assert main(list(map(str, command(name, folder, run, "--max-steps", 1)))) == 0
        assert main(list(map(str, command(name, folder, shutil.copytree(run, resumed))))) == 0
        (resumed / "metrics.jsonl").rename(folder / f"{name}_resumed.jsonl")
        shutil.rmtree(resumed)
        (run / "curves.png").unlink()
        words = ["predict", run / "model.safetensors", folder / COMMANDS[name][0], "--probabilities", "--out"]
        assert main(list(map(str, [*words, folder / f"{name}_predicted.npy"]))) == 0
