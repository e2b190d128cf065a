"""The command line."""

import argparse
import functools
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import fastdist as fd
from fastdist._cli.augment import AUGMENTATIONS
from fastdist._cli.networks import NETWORKS
from fastdist._cli.train import LEARNING_RATE, OPTIMIZERS

SEPARATORS = ("comma", "semicolon", "tab", "bar", "space")
QUOTINGS = ("double", "backslash", "single", "none")
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")
_LIST: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}


class UsageError(fd.SettingError):
    """The command line is wrong."""


class HelpRequested(Exception):
    """Carries the text of --help."""


class _Parser(argparse.ArgumentParser):
    """Raises where argparse would print, since every rank parses and only one should speak."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")

    def print_help(self, file: object = None) -> NoReturn:
        raise HelpRequested(self.format_help().rstrip())


class _Version(argparse.Action):
    def __call__(self, *arguments: object, **options: object) -> NoReturn:
        from importlib.metadata import version  # slow to import

        raise HelpRequested(f"fastdist {version('fastdist')}")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """Return the options of a command line, or raise `UsageError` or `HelpRequested`."""
    parser = _Parser(prog="fastdist", description="Start any command with `mpirun -n N` to use N ranks.")
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(
        dest="command", required=True, metavar="{train,predict,evaluate,export,info}"
    )

    def command(name: str, summary: str) -> _Parser:
        return commands.add_parser(name, help=summary, description=summary)

    train = command("train", "Train a classifier, or a regression.")
    _add_data_options(train)
    _add_training_options(train)
    predict = command("predict", "Label examples with a trained model.")
    evaluate = command("evaluate", "Score a trained model on labelled examples.")
    export = command("export", "Write a trained model as an ONNX graph.")
    command("info", "Show the configuration and, under a launcher, check the ranks.")
    _add_predict_options(predict)
    _add_evaluate_options(evaluate)
    _add_model_file(export)
    export.add_argument("--out", type=_path, metavar="FILE.onnx", required=True, help="receives the graph")

    options = parser.parse_args(argv)
    if options.command == "train" and options.resume and options.out is None:
        train.error("--resume needs --out, the folder of the run to continue")
    if options.command == "predict":
        suffix = options.out.suffix.lower()
        if suffix not in (*TABLE_SUFFIXES, ".npy", ""):
            predict.error(f"--out ends in {suffix}, but must end in {', '.join(TABLE_SUFFIXES)} or .npy")
        if options.keep and suffix not in TABLE_SUFFIXES:
            predict.error("--keep needs an --out that ends in .csv, .tsv or .parquet")
    return options


def _add_predict_options(parser: _Parser) -> None:
    add = parser.add_argument
    _add_model_file(parser)
    add(
        "data", type=_path, metavar="DATA", help="a table, an .npy of examples, a picture or a folder of them"
    )
    add("--out", type=_path, metavar="FILE", required=True, help="a .csv, a .tsv, a .parquet or an .npy")
    add("--probabilities", action="store_true", help="write each class's probability")
    add("--keep", **_LIST, metavar="COLUMN", help="of a table: copy to --out")
    _add_inference_options(parser)


def _add_evaluate_options(parser: _Parser) -> None:
    add = parser.add_argument
    _add_model_file(parser)
    add("data", type=_path, metavar="DATA", help="as train's --data; its test split, if it has one")
    _add_inference_options(parser)
    _add_totals(parser)
    add("--ignore", **_LIST, metavar="FOLDER", help="of pictures: folders that are no class")


def _add_model_file(parser: _Parser) -> None:
    parser.add_argument("model", type=_path, metavar="MODEL", help="a run's model.safetensors")


def _add_inference_options(parser: _Parser) -> None:
    add = parser.add_argument
    _add_file_options(parser)
    add("--as-is", action="store_true", help="accept data that is unlike training's, as in other units")
    add("--network", type=_function, metavar="FILE.py:FUNCTION", help="for a model with your own layers")


def _add_file_options(parser: _Parser) -> None:
    add = parser.add_argument
    add("--encoding", default="utf-8", metavar="NAME", help="of a CSV, such as cp1252 (default: %(default)s)")
    add(
        "--header",
        action=argparse.BooleanOptionalAction,
        help="whether a table's first line names its columns; without one, they are 1, 2 and so on",
    )
    add("--separator", choices=SEPARATORS, help="of a CSV (default: as its first lines show)")
    add("--quoting", choices=QUOTINGS, help="of a CSV (default: as its first lines show)")
    add(
        "--decimal", choices=(",", "."), metavar=",|.", help="the decimal mark (default: as the numbers show)"
    )
    add("--sheet", metavar="NAME", help="of a workbook (default: the first visible one that has rows)")


def _add_totals(parser: _Parser) -> None:
    parser.add_argument(
        "--totals",
        action=argparse.BooleanOptionalAction,
        help="whether a table's last row holds totals, and is left out (default: as it looks)",
    )


def _add_data_options(parser: _Parser) -> None:
    add, count = parser.add_argument, _whole_number(1)
    add(
        "--data",
        type=_path,
        metavar="PATH",
        help="a .csv, .tsv, .xlsx or .parquet table; an .npz, an .h5 or a folder of .npy, with x_train, "
        "y_train and optionally x_test, y_test; a folder of IDX files; or a folder of pictures, with a "
        "folder for each class (default: the built-in digits)",
    )
    add(
        "--test-data",
        dest="test",
        type=_path,
        metavar="PATH",
        help="(default: the data's test split, or else a fifth of it)",
    )
    columns: dict[str, Any] = {**_LIST, "metavar": "COLUMN"}
    add("--target", **columns, help="of a table: what to predict")
    add("--ignore", **columns, help="columns not to learn from, or folders of pictures that are no class")
    add("--categories", **columns, help="of a table: columns of categories, whatever they look like")
    add("--numbers", **columns, help="of a table: columns of numbers, whatever they look like")
    add("--dates", **columns, help="of a table: columns of dates or times to learn from")
    add("--date-format", **_LIST, metavar="FORMAT", help="of --dates, for strptime, such as %%d/%%m/%%y")
    add("--first-year", type=count, metavar="YEAR", help="of the hundred that a date's two digits stand for")
    add(
        "--groups",
        metavar="COLUMN",
        help="of a table: each value's rows stay on one side of every split (default: a key, as customer_id)",
    )
    add(
        "--features",
        choices=("rich", "plain"),
        help="of a table: rich spreads numbers over bins (default: rich)",
    )
    add(
        "--weights",
        metavar="COLUMN|balanced",
        help="each row's weight in the loss; balanced weighs all classes alike",
    )
    add(
        "--missing",
        **_LIST,
        metavar="TEXT",
        help="of a table: what stands for a missing value; among text, it replaces NA and the like",
    )
    _add_file_options(parser)
    _add_totals(parser)
    add(
        "--image-size",
        type=count,
        metavar="N",
        help="pictures become N by N (default: their usual size, up to 64)",
    )
    add("--task", choices=("classification", "regression"), help="(default: inferred from the targets)")


def _add_training_options(parser: _Parser) -> None:
    add, count = parser.add_argument, _whole_number(1)
    add(
        "--model",
        type=_model,
        default="mlp",
        help="; ".join(f"{name}: {network.summary}" for name, network in NETWORKS.items())
        + "; or FILE.py:FUNCTION, where FUNCTION(example_shape, outputs) gives a layer or a PyTorch module "
        "(default: mlp)",
    )
    add(
        "--augment",
        **_LIST,
        choices=AUGMENTATIONS,
        help="pictures are mirrored, or moved a little, at random",
    )
    add(
        "--epochs",
        type=_epochs,
        metavar="N|auto",
        help="in all, across resumes; auto ends when a held-out tenth stops improving "
        "(default: auto for a table without --schedule, and otherwise 10)",
    )
    add("--max-steps", type=count, metavar="N", help="stop at this step if --epochs has not been reached")
    add("--batch-size", type=count, default=256, metavar="N", help="over all ranks (default: %(default)s)")
    add(
        "--optimizer",
        choices=OPTIMIZERS,
        help="(default: adam; for a table under auto, adamw with a weight decay of 1)",
    )
    add(
        "--learning-rate",
        type=functools.partial(_number, positive=True),
        metavar="RATE",
        help=f"(default: {LEARNING_RATE}, or that of the resumed run)",
    )
    add("--weight-decay", type=_number, metavar="W", help="(default: 0.01 for adamw, otherwise 0)")
    add(
        "--no-reproducible",
        dest="reproducible",
        action="store_false",
        help="split batches evenly, to keep more ranks busy; the last bits then depend on their number",
    )
    add(
        "--schedule",
        choices=("constant", "cosine"),
        default="constant",
        help="of the learning rate (default: %(default)s)",
    )
    add("--seed", type=_whole_number(0), default=0, metavar="N", help="for weights and order (default: 0)")
    add("--dtype", choices=("float32", "float64"), default="float32", help="(default: %(default)s)")
    add("--device", choices=("cpu", "gpu"), default="cpu", help="(default: %(default)s)")
    add("--out", type=_path, metavar="DIR", help="receives the results (default: a new folder under runs/)")
    add("--resume", action="store_true", help="continue the run in --out, or start it if it has not begun")
    add("--checkpoint-every", type=count, metavar="STEPS", help="(default: each epoch; always at a stop)")


def _whole_number(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not least <= int(text) < 2**63:
            raise argparse.ArgumentTypeError(f"must be at least {least} and under 2**63, not {text}")
        return int(text)

    return integer


def _epochs(text: str) -> int | str:
    try:
        return text if text == "auto" else _whole_number(1)(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be a whole number or auto, not {text!r}") from None


def _number(text: str, *, positive: bool = False) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    is_large_enough = number > 0 if positive else number >= 0
    if not (is_large_enough and math.isfinite(number)):
        bound = " above 0" if positive else ", at least 0"
        raise argparse.ArgumentTypeError(f"must be a finite number{bound}, not {text!r}")
    return number


def _model(text: str) -> str:
    if text in NETWORKS:
        return text
    return _function(text, f"{', '.join(NETWORKS)} or ")


def _function(text: str, others: str = "") -> str:
    if not re.fullmatch(r".+\.py:\w+", text):
        raise argparse.ArgumentTypeError(f"invalid choice: {text!r} (choose {others}FILE.py:FUNCTION)")
    return text


def _path(text: str) -> Path:
    if not text:  # an unset shell variable, which Path would take for the current folder
        raise argparse.ArgumentTypeError("must not be empty")
    return Path(text)
