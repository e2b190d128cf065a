"""The `fastdist` command. It uses only fastdist's public names, as a user's script would."""

import functools
import io
import sys
from collections.abc import Sequence

import fastdist as fd
from fastdist._cli.info import info
from fastdist._cli.options import HelpRequested, UsageError, parse
from fastdist._cli.signals import HeldSignals, ending_at_interrupt
from fastdist._cli.train import train
from fastdist._cli.use import evaluate, export, predict

_SHORT_COMMANDS = {"predict": predict, "evaluate": evaluate, "export": export, "info": info}
# The arguments whose flags are not named after them.
_FLAGS = {
    "test": "--test-data",
    "form": "--model",
    "network": "--network FILE.py:FUNCTION to predict or evaluate",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command on every rank of the launch, and return the exit status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # for a path that is no text, and for R² in ASCII
    with HeldSignals() as signals, ending_at_interrupt():
        return fd.run_program(functools.partial(_run, argv, signals), name="fastdist", spelling=_as_flag)


def _run(argv: Sequence[str] | None, signals: HeldSignals) -> int:
    try:
        options = parse(argv)
    except HelpRequested as request:
        if fd.world().rank == 0:
            print(request, flush=True)
        return 0
    except UsageError as error:
        if fd.world().rank == 0:
            print(f"fastdist: error: {error}".replace("\n", r"\n"), file=sys.stderr, flush=True)
        fd.world().barrier()  # a launcher may kill rank 0 as soon as another has failed
        return 2
    if options.command == "train":
        train(options, signals)
    else:
        signals.release()  # there is nothing to save
        _SHORT_COMMANDS[options.command](options)
    return 0


def _as_flag(name: str, value: object) -> str:
    """Return what a user of the command types for one of the library's arguments."""
    flag = _FLAGS.get(name, "--" + name.replace("_", "-"))
    if (name, value) == ("form", "any"):
        return f"{flag} mlp"
    if value is None or value is True or name == "network":
        return flag
    if value is False:
        return flag.replace("--", "--no-", 1)
    if isinstance(value, list):
        return " ".join([flag, *map(repr, value)])
    return f"{flag} {value}"
