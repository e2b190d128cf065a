"""`fastdist predict`, `evaluate` and `export`: what is done with a trained model."""

import dataclasses
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdist._checkpoint import CheckpointError
from fastdist._cli.networks import build_network
from fastdist._comm import Group
from fastdist._comm.agreement import failing_together
from fastdist._data.dataset import inputs_from_json
from fastdist._data.errors import DataError
from fastdist._data.reading import Reading
from fastdist._data.targets import Classes, targets_from_json
from fastdist._data.using import read_examples, read_split
from fastdist._model import inference, scores
from fastdist._model.errors import RunError, SettingError, writing
from fastdist._model.model_file import Trained, assemble, read_model
from fastdist._model.spreadsheets import TABLE_SUFFIXES, write_predictions
from fastdist._util.files import MissingPackageError, replacing
from fastdist._util.wording import escaped

_ERRORS = (SettingError, RunError, CheckpointError, DataError, MissingPackageError)
_MOST_CLASSES_SHOWN, _WIDEST_CELL = 30, 100


def predict(options: Namespace, group: Group) -> None:
    with failing_together(group, *_ERRORS):
        trained, reading = _model(options), _reading(options)
        _refuse_to_overwrite(options.out, options.model, options.data)
    examples, identifiers, notes = read_examples(options.data, trained.inputs, reading, group, options.keep)
    results = inference.predictions(trained, examples, group, probabilities=options.probabilities)
    suffix = options.out.suffix.lower()
    with failing_together(group, RunError, MissingPackageError), writing(options.out):
        if group.rank == 0:
            options.out.parent.mkdir(parents=True, exist_ok=True)
            with replacing(options.out) as staged:
                if suffix in TABLE_SUFFIXES:
                    write_predictions(staged, suffix, trained.targets, results, identifiers)
                else:
                    _write_npy(staged, trained, results, options.probabilities)
            kind = "labels" if isinstance(trained.targets, Classes) else "predictions"
            kind = "rows of probabilities" if options.probabilities else kind
            _say("; ".join([f"Saved {len(results):,} {kind} in {options.out}", *notes]))


def evaluate(options: Namespace, group: Group) -> None:
    with failing_together(group, *_ERRORS):
        trained, reading = _model(options), _reading(options)
    split, notes = read_split(options.data, trained.inputs, trained.targets, reading, group)
    found, examples = inference.evaluation(trained, split, group, _MOST_CLASSES_SHOWN), split.examples
    if group.rank > 0:
        return
    score = f"{scores.summary(found)}, loss {found['loss']:.4f}"
    score += f" on the {len(examples):,} examples of {examples.name}"
    _say("; ".join([score, *scores.remarks(found), *notes]))
    if isinstance(trained.targets, Classes):
        names = trained.targets.texts()
        columns = [["class", *names]]
        columns += ([key, *(f"{share:.2%}" for share in found[key])] for key in ("precision", "recall"))
        if "confusion_matrix" in found:
            pairs = zip(names, found["confusion_matrix"].T, strict=True)
            columns += ([f"as {name}", *map(str, counts)] for name, counts in pairs)
        _print_table(columns)
    elif "r2_by_target" in found:
        names = trained.targets.names or list(map(str, range(len(found["r2_by_target"]))))
        errors = ["RMSE", *(f"{rmse:.4g}" for rmse in found["rmse_by_target"])]
        _print_table([["target", *names], errors, ["R²", *(f"{r2:.4f}" for r2 in found["r2_by_target"])]])


def export(options: Namespace, group: Group) -> None:
    with failing_together(group, *_ERRORS):
        if group.rank == 0:
            from fastdist._model.export import export

            _refuse_to_overwrite(options.out, options.model)
            for line in (*export(_model(options), options.out).values(), f"Saved {options.out}"):
                _say(line)


def _say(line: str) -> None:
    print(escaped(line))


def _reading(options: Namespace) -> Reading:
    """Each of the command's flags for reading is named after its option."""
    names = {each.name for each in dataclasses.fields(Reading)}
    return Reading(**{name: value for name, value in vars(options).items() if name in names})


def _model(options: Namespace) -> Trained:
    weights, fields = read_model(options.model)
    network = None
    if getattr(options, "network", None):
        (outputs,) = targets_from_json(fields["targets"]).output_shape or (1,)
        network = build_network(options.network, inputs_from_json(fields["inputs"]).shape, outputs)
    return assemble(
        options.model, weights, fields, network, "--network FILE.py:FUNCTION to predict or evaluate"
    )


def _refuse_to_overwrite(out: Path, *inputs: Path) -> None:
    with writing(out):
        if out.exists() and any(path.exists() and out.samefile(path) for path in inputs):
            raise SettingError(f"--out {out} is one of the inputs. Name another file.")


def _write_npy(path: Path, trained: Trained, results: NDArray[Any], probabilities: bool) -> None:
    if isinstance(trained.targets, Classes) and not probabilities:
        results = trained.targets.decode(results)
    with path.open("wb") as file:
        np.save(file, results.astype(str) if results.dtype.kind == "O" else results, allow_pickle=False)


def _print_table(columns: list[list[str]]) -> None:
    columns = [[(cell if cell.isprintable() else repr(cell))[:_WIDEST_CELL] for cell in c] for c in columns]
    widths = [max(map(len, column)) for column in columns]
    for first, *others in zip(*columns, strict=True):
        print(first.ljust(widths[0]), *map(str.rjust, others, widths[1:]), sep="  ")
