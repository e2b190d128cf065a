"""The `fastdist` command."""

import contextlib
import io
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence

from fastdist._checkpoint.errors import CheckpointError
from fastdist._cli.info import info
from fastdist._cli.options import HelpRequested, UsageError, parse
from fastdist._cli.train import train
from fastdist._cli.use import evaluate, export, predict
from fastdist._comm import failure, resolve_group
from fastdist._comm.agreement import OutOfMemoryError
from fastdist._data.errors import DataError
from fastdist._fit.signals import StopSignals
from fastdist._model.errors import RunError, SettingError
from fastdist._util.files import MissingPackageError, reason
from fastdist._util.threads import get_num_threads
from fastdist._util.wording import escaped, spelled_by

_FLAGS = {"test": "test_data"}  # those that are not named after their argument
_LESS_MEMORY = "Start fewer ranks on each host or, in training, lower --batch-size or --image-size."


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command on every rank of the launch, and return the exit status."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # for a path that is no text, and for R² in ASCII
    with StopSignals() as signals, _ending_at_interrupt(), spelled_by(_as_flag), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print(
            escaped(f"fastdist: warning: {message}"), file=sys.stderr
        )
        try:
            group = resolve_group("auto")
            get_num_threads()
        except (RuntimeError, TypeError, ValueError) as error:
            # A bad launch or environment: the ranks cannot confer, so each speaks for itself.
            print(escaped(f"fastdist: error: {error}"), file=sys.stderr)
            return 1
        try:
            options = parse(argv)
            if options.command == "train":
                train(options, group)
            else:
                signals.release()
                {"predict": predict, "evaluate": evaluate, "export": export, "info": info}[options.command](
                    options, group
                )
            return 0
        except HelpRequested as request:
            status, text = 0, str(request)
        except (SettingError, RunError, CheckpointError, DataError, MissingPackageError) as error:
            status, text = 2 if isinstance(error, UsageError) else 1, escaped(f"fastdist: error: {error}")
        except MemoryError as error:
            status, text = 1, escaped(f"fastdist: error: {reason(error)}. {_LESS_MEMORY}")
            if group.size > 1 and not isinstance(error, OutOfMemoryError):  # the others are waiting
                print(text, file=sys.stderr)
                failure.abort("ran out of memory")
        # These are raised on all ranks at once, so one can speak for all.
        if group.rank == 0:
            print(text, file=sys.stderr if status else sys.stdout, flush=True)
        group.barrier()  # a launcher may kill rank 0 as soon as another has failed
        return status


def _as_flag(name: str, value: object) -> str:
    flag = f"--{'no-' * (value is False)}{_FLAGS.get(name, name).replace('_', '-')}"
    if isinstance(value, list):
        return " ".join([flag, *map(repr, value)])
    return flag if value is None or isinstance(value, bool) else f"{flag} {value}"


@contextlib.contextmanager
def _ending_at_interrupt() -> Iterator[None]:
    """Let Ctrl-C end the process at once. Python's handler would wait for a kernel to return."""
    with contextlib.ExitStack() as stack:
        in_main_thread = threading.current_thread() is threading.main_thread()
        if in_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.SIG_DFL))
        yield
