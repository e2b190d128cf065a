"""`fastdist predict`, `evaluate` and `export`: what is done with a trained model."""

import functools
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

import fastdist as fd
from fastdist._cli.networks import build_network

_FILE_OPTIONS = ("encoding", "header", "separator", "quoting", "decimal", "sheet")


def predict(options: Namespace) -> None:
    with fd.failing_together():
        model = _load_model(options.model, options.network)
        _refuse_to_overwrite(options.out, options.model)
    summary = model.write_predictions(
        options.data,
        options.out,
        probabilities=options.probabilities,
        keep=options.keep,
        as_is=options.as_is,
        comm="auto",
        **_file_options(options),
    )
    if fd.world().rank == 0:
        print(summary)


def evaluate(options: Namespace) -> None:
    with fd.failing_together():
        model = _load_model(options.model, options.network)
    report = model.report(
        options.data,
        ignore=options.ignore,
        totals=options.totals,
        as_is=options.as_is,
        comm="auto",
        **_file_options(options),
    )
    if fd.world().rank == 0:
        print(report)


def export(options: Namespace) -> None:
    with fd.failing_together():
        if fd.world().rank == 0:
            _refuse_to_overwrite(options.out, options.model)
            model = fd.load_model(options.model)
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # the remarks say the same
                remarks = model.export_onnx(options.out)
            name = str(options.out)
            print(*remarks, f"Saved {name if name.isprintable() else ascii(name)[1:-1]}", sep="\n")


def _file_options(options: Namespace) -> dict[str, Any]:
    return {name: getattr(options, name) for name in _FILE_OPTIONS}


def _load_model(path: Path, network: str | None) -> fd.Model:
    if network is None:
        return fd.load_model(path)
    return fd.load_model(path, functools.partial(build_network, network))


def _refuse_to_overwrite(out: Path, model: Path) -> None:
    try:
        is_the_model = out.samefile(model)
    except OSError:  # one is absent or out of reach, which reading or writing it reports
        return
    if is_the_model:
        raise fd.SettingError(f"--out {out} is one of the inputs. Name another file.")
