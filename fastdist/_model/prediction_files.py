"""Writing a model's predictions to a table or an .npy file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._comm import Group
from fastdist._comm.agreement import failing_together
from fastdist._data.reading import ReadOptions, is_path
from fastdist._data.targets import Classes, Targets
from fastdist._data.using import read_examples
from fastdist._model import inference
from fastdist._model.errors import RunError, SettingError, writing
from fastdist._model.model_file import Trained
from fastdist._model.spreadsheets import TABLE_SUFFIXES, write_predictions
from fastdist._util.files import MissingPackageError, replacing
from fastdist._util.wording import escaped, setting


def predict_to_file(
    trained: Trained,
    x: Any,
    out: Path,
    reading: ReadOptions,
    group: Group,
    *,
    probabilities: bool,
    keep: Sequence[str],
) -> str:
    """Write the predictions from rank 0, and return a line that says what was written. A collective."""
    suffix = out.suffix.lower()
    with failing_together(group, SettingError, RunError):
        _check_out(out, suffix, x, keep)
    examples, identifiers, notes = read_examples(x, trained.inputs, reading, group, keep)
    results = inference.predictions(trained, examples, group, probabilities=probabilities)
    with failing_together(group, RunError, MissingPackageError), writing(out):
        if group.rank == 0:
            out.parent.mkdir(parents=True, exist_ok=True)
            with replacing(out) as staged:
                if suffix in TABLE_SUFFIXES:
                    write_predictions(staged, suffix, trained.targets, results, identifiers)
                else:
                    _write_npy(staged, trained.targets, results, probabilities)
    saved = f"Saved {len(results):,} {_name_of_results(trained.targets, probabilities)} in {out}"
    return escaped("; ".join([saved, *notes]))


def _check_out(out: Path, suffix: str, x: Any, keep: Sequence[str]) -> None:
    name, suffixes = setting("out"), ", ".join(TABLE_SUFFIXES)
    if suffix not in (*TABLE_SUFFIXES, ".npy", ""):
        raise SettingError(f"{name} ends in {suffix}, but must end in {suffixes} or .npy.")
    if keep and suffix not in TABLE_SUFFIXES:
        raise SettingError(f"{setting('keep')} needs an {name} that ends in one of {suffixes}.")
    with writing(out):
        if is_path(x) and out.exists() and Path(x).exists() and out.samefile(x):
            raise SettingError(f"{name} {out} is one of the inputs. Name another file.")


def _name_of_results(targets: Targets, probabilities: bool) -> str:
    if probabilities:
        return "rows of probabilities"
    return "labels" if isinstance(targets, Classes) else "predictions"


def _write_npy(path: Path, targets: Targets, results: NDArray[Any], probabilities: bool) -> None:
    if isinstance(targets, Classes) and not probabilities:
        results = targets.decode(results)
    if results.dtype.kind == "O":  # which NumPy could only pickle
        results = results.astype(str)
    with path.open("wb") as file:
        np.save(file, results, allow_pickle=False)
