"""Runs on data that is now read otherwise, or asked about. Commit 1e6a813 wrote them, running this file."""

import shutil
import sys
from pathlib import Path

import numpy as np

from fastdist import nn

# Each command's data, and its other flags.
COMMANDS = {
    "regions": ("table.csv", ["--target", "region", "--dates", "born"]),
    "prices": ("table.csv", ["--target", "price", "--epochs", "auto"]),
    "ages": ("table.csv", ["--target", "age"]),
    "sheet": ("book.xlsx", ["--target", "y"]),
    "signals": ("signals.npz", ["--epochs", "auto"]),
    "pictures": ("pictures", []),
}


def linear(example_shape, outputs):
    return nn.Sequential(nn.Flatten(), nn.Dense(int(np.prod(example_shape)), outputs))


def command(name, data_folder, out, steps):
    data, flags = COMMANDS[name]
    flags = flags + ["--features", "rich"] * ("--target" in flags)
    common = ["--model", f"{__file__}:linear", "--batch-size", 128, "--max-steps", steps, "--resume"]
    return ["train", "--data", data_folder / data, *flags, *common, "--learning-rate", 0.1, "--out", out]


def write_table(path, random):
    """It has copies, a key, rare categories, a unit, doubtful points and years, NA both ways, and totals."""
    lines, total = [], 0
    for row in range(130):
        price = round(random.uniform(10, 90), 2)
        cells = [
            row // 4,
            f"{random.uniform(1, 9):.1f} kg",
            random.choice(["820", "1.340", "2.075"]),
            f"town {random.geometric(0.2)}",
            f"{row % 12 + 1:02}/{row % 15 + 13}/{row % 50 + 45}",
            round(random.normal(), 3),
            random.choice(["EU", "eu", "Asia", "ASIA", '"NA"', "NA"]),
            row % 22,
            price,
        ]
        lines += [";".join(map(str, cells))] * 2
        total += 2 * price
    header = "customer_id;mass;count;town;born;x;region;age;price"
    path.write_text("\n".join([header, *lines, f";;;Total;;;;;{total:.2f}\n"]))


def write_data(folder):
    import openpyxl
    from PIL import Image

    random = np.random.default_rng(0)
    write_table(folder / "table.csv", random)
    book = openpyxl.Workbook()
    book.active.append(["shop", "x", "y"])
    for row in range(30):
        book.active.append(["ab"[row % 3 % 2], "#DIV/0!" if row == 9 else round(random.normal(), 2), row % 2])
    book.active.merge_cells("A2:A6")
    book.active.sheet_state = "hidden"
    book.create_sheet("Notes").append(["nothing"])
    book.active = 1
    book.save(folder / "book.xlsx")
    x = np.repeat(random.normal(size=(20, 6, 2)) * [0.01, 100], 2, axis=0).astype(np.float32)
    np.savez(folder / "signals.npz", x_train=x, y_train=np.repeat(np.arange(20) % 2, 2))
    for row in range(9):
        (folder / "pictures" / "abc"[row % 3]).mkdir(parents=True, exist_ok=True)
        name = f"{'abc'[row % 3]}/{row}.{'tga' if row % 3 == 2 else 'png'}"
        Image.fromarray(random.integers(0, 256, (2, 2), np.uint8)).save(folder / "pictures" / name)


if __name__ == "__main__":
    from fastdist._cli import main

    write_data(folder := Path(sys.argv[1]))
    for name in COMMANDS:
        run, resumed = folder / f"{name}_run", folder / "resumed"
        assert main(list(map(str, command(name, folder, run, 2)))) == 0
        assert main(list(map(str, command(name, folder, shutil.copytree(run, resumed), 6)))) == 0
        (resumed / "metrics.jsonl").rename(folder / f"{name}_resumed.jsonl")
        shutil.rmtree(resumed)
        (run / "curves.png").unlink()
        if name not in ("sheet", "pictures"):  # of which it read less than there is
            words = ["predict", run / "model.safetensors", folder / COMMANDS[name][0], "--out"]
            flags = ["--probabilities"] * (name != "prices")
            assert main(list(map(str, [*words, folder / f"{name}_predicted.npy", *flags]))) == 0
