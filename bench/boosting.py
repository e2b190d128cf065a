"""`fastdist train` beside gradient boosting on a folder of tables: the scores, and each launch's time."""

import importlib.util
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import fastdist as fd
from bench.options import Options
from bench.processes import RunError, output_of
from bench.tables import OURS, Measurement, Table, Target, counted

SECTIONS = ("boosting",)
PEER = "HistGradientBoosting"
TOLERANCE = 0.005


def split_file(folder: Path, name: str, split: str) -> Path:
    found = sorted(folder.glob(f"{name}_{split}.*"))
    if len(found) != 1:
        raise RunError(f"{folder} has {len(found)} files {name}_{split}.*, and needs one")
    return found[0]


def launch(arguments: list[object], **place: int) -> float:
    start = time.perf_counter()
    list(output_of(arguments, **place))
    return time.perf_counter() - start


def compare(flags: list[object], cores: int) -> tuple[str, dict[str, tuple[float, float]]]:
    """Return the score's name, and each side's score and seconds. scikit-learn scores both sides' files."""
    import pandas as pd
    from sklearn import metrics

    with tempfile.TemporaryDirectory() as folder:
        run, theirs = Path(folder, "run"), Path(folder, "predicted.csv")
        seconds = launch(["-m", "fastdist", "train", *flags, "--out", run], ranks=cores)
        classes = fd.load_model(run / "model.safetensors").classes
        task = "regression" if classes is None else "classification"
        command = ["-m", "bench.contenders.boosting", *flags, "--task", task, "--out", theirs]
        peer_seconds, peer = launch(command, threads=cores), pd.read_csv(theirs)
        rows = pd.read_csv(run / "test_rows.csv", dtype=str, keep_default_na=False)
    truth, predicted = rows.iloc[:, 1], rows.iloc[:, -1]
    if len(rows) != len(peer):
        raise RunError(f"fastdist scored {len(rows)} rows, and {PEER} {len(peer)}")
    if classes is None:
        name, score, own = "R²", metrics.r2_score, (truth.astype(float), predicted.astype(float))
    elif len(classes) == 2:
        name, score, own = "AUC", metrics.roc_auc_score, (truth == str(classes[1]), predicted.astype(float))
    else:
        name, score, own = "accuracy", metrics.accuracy_score, (truth, predicted)
    return name, {OURS: (score(*own), seconds), PEER: (score(peer.truth, peer.predicted), peer_seconds)}


def run(options: Options) -> Iterator[Table]:
    if not (options.tables and options.targets and importlib.util.find_spec("sklearn")):
        print("boosting was skipped: it needs --tables, --targets and scikit-learn", file=sys.stderr)
        return
    cores, seeds = max(options.threads), options.rounds_or(3, quick=1)
    setting, note = (
        counted(cores, "core"),
        f"Medians over {counted(seeds, 'seed')}, with each side's defaults.",
    )
    scores = Table("Test scores", setting, {}, [Target(-TOLERANCE)], "lead", "score", note=note)
    times = Table("From the files to the predictions", setting, comparison="cost")
    for name, target in (pair.split("=", 1) for pair in options.targets):
        train, test = (
            split_file(Path(options.tables).absolute(), name, split) for split in ("train", "test")
        )
        dates = [pair.partition("=")[2] for pair in options.dates if pair.partition("=")[0] == name]
        flags = [
            "--data",
            train,
            "--test-data",
            test,
            "--target",
            target,
            *(["--dates", *dates] * bool(dates)),
        ]
        titles, rounds = zip(
            *(compare([*flags, "--seed", seed], cores) for seed in range(seeds)), strict=True
        )
        for place, (table, label) in enumerate([(scores, f"{name}, {titles[0]}"), (times, name)]):
            table.rows[label] = {side: Measurement.of([r[side][place] for r in rounds]) for side in rounds[0]}
    yield from (scores, times)
