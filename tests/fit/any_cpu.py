"""Prints digests that no CPU with fused multiply-add, compiler or NumPy may change. See .ci/same-bits."""

import contextlib
import hashlib
import io
import sys
import tempfile
from pathlib import Path

import numpy as np

import fastdist as fd
from fastdist import nn
from fastdist._cli import main


def values(*shape):
    """Exact arithmetic alone, so that the data is the same everywhere."""
    return (np.random.PCG64(0).random_raw(shape) >> 40) / 2.0**23 - 1


def write_data(folder):
    np.savez(folder / "images.npz", x_train=values(50, 12, 12, 3), y_train=np.arange(50) % 3)
    np.savez(folder / "signals.npz", x_train=values(50, 45, 2), y_train=values(50))
    rows = [f"{a},{b * b * 1e3 if b > -0.8 else ''},t{int(4 * c)},{a + b * c}" for a, b, c in values(900, 3)]
    (folder / "table.csv").write_text("\n".join(["a,b,town,y", *rows]))


def commands(folder):
    yield "table", [folder / "table.csv", "--target", "y", "--schedule", "cosine"]
    yield "cnn1d", [folder / "signals.npz", "--model", "cnn1d", "--optimizer", "adagrad"]
    for model in ("mlp", "cnn", "resnet"):
        yield model, [folder / "images.npz", "--model", model]


def fit_the_rest(out, dtype):
    """What no built-in model has: channels first, odd lengths, renorm, dropout, noise and clipping."""
    fd.set_seed(0)
    norms = [
        nn.BatchNorm(3, channel_axis=1, dtype=dtype),
        nn.BatchNorm(3, channel_axis=1, renorm=True, dtype=dtype),
    ]
    for length in (5, 37, 555):
        network = nn.Sequential(*norms, nn.Dropout(0.1), nn.Flatten(), nn.Dense(3 * length, 7, dtype=dtype))
        data = values(40, 3, length).astype(dtype), np.arange(40) % 7
        optimizer = nn.AdamW(network.parameters(), max_grad_norm=0.1)

        def noisy(x, random):
            return x + random.normal(x.shape[1:]).astype(dtype)

        fd.fit(network, data, optimizer=optimizer, transform=noisy, epochs=2, out=out / str(length))
    return out / str(length)


def digests(folder, dtype):
    write_data(folder)
    for name, words in [*commands(folder), ("fit", None)]:
        out = folder / name
        with contextlib.redirect_stdout(io.StringIO()):
            if words is None:
                out = fit_the_rest(out, dtype)
            else:
                common = ["--epochs", 2, "--batch-size", 20, "--dtype", dtype, "--out", out]
                assert main(["train", "--data", *map(str, words + common)]) == 0
        if fd.world().rank == 0:
            print(name, dtype, hashlib.sha256((out / "model.safetensors").read_bytes()).hexdigest()[:16])


if __name__ == "__main__":
    sys.modules["matplotlib"] = None
    for dtype in sys.argv[1:] or ["float32", "float64"]:
        with tempfile.TemporaryDirectory() as folder:
            digests(Path(folder), dtype)
