"""The files of a run's folder. Only rank 0 touches it, so it need not be on a shared file system."""

import fcntl
import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from fastdist._checkpoint import CheckpointError, load_checkpoint
from fastdist._comm import Group
from fastdist._comm.agreement import failing_together, gather_json
from fastdist._data.dataset import Dataset
from fastdist._fit.history import Line, as_text
from fastdist._migrations.runs import VERSION, run_state
from fastdist._model.errors import RunError, SettingError, writing
from fastdist._model.model_file import Trained, read_model
from fastdist._model.scores import Evaluation
from fastdist._model.spreadsheets import write_test_rows
from fastdist._util.files import remove_leftovers, replacing
from fastdist._util.wording import setting

CHECKPOINT, MODEL = "checkpoint.safetensors", "model.safetensors"
METRICS, CURVES, TEST_ROWS = "metrics.jsonl", "curves.png", "test_rows.csv"
_LOCK_PATIENCE_SECONDS = 3  # the ranks of a job that was just killed may take a moment to go


class LockedFolder:
    """A locked folder. Its methods are collectives, so that a full disk stops every rank with one message."""

    def __init__(self, path: Path, group: Group, saved: dict[str, Any] | None) -> None:
        self.path, self.group = path, group
        self.saved = saved  # the checkpoint that it held when it was opened, until the run has taken it
        self.options: dict[str, Any] | None = None  # the program's own, as given to `RunFolder`
        self._last_line: int | None = None  # where it starts in the metrics, once this job has written them
        self._lines = 0

    def record(self, history: Sequence[Line]) -> None:
        """Bring the metrics up to date, after a line has been added or the last one has grown."""

        def rewrite(path: Path) -> None:
            earlier = "".join(map(as_text, history[:-1]))
            with replacing(path) as staged:
                staged.write_text(earlier + as_text(history[-1]))
            self._last_line = len(earlier)

        def append(path: Path) -> None:
            if len(history) == self._lines and self._last_line is not None:
                os.truncate(path, self._last_line)
            with path.open("a") as file:
                self._last_line = file.tell()
                file.write(as_text(history[-1]))

        self._on_first_rank(METRICS, append if self._lines else rewrite)
        self._lines = len(history)

    def has_model_of(self, step: int) -> bool:
        """Return whether the run's results were written when it had taken so many steps."""
        found = False
        if self.group.rank == 0:
            with suppress(CheckpointError, LookupError):
                _, fields = read_model(self.path / MODEL)
                found = fields["history"][-1]["step"] == step
        return bool(self.group.broadcast(found))

    def lacks(self, name: str) -> bool:
        """Return whether the folder has no file of this name."""
        return bool(self.group.broadcast(self.group.rank == 0 and not (self.path / name).exists()))

    def write_model(self, model: Trained) -> None:
        """Write the model, which marks the other files as those of its step. The curves may follow it."""
        self._on_first_rank(CURVES, lambda path: path.unlink(missing_ok=True))
        self._on_first_rank(MODEL, model.save)

    def write_test_rows(self, data: Dataset, found: Evaluation) -> None:
        def write(path: Path) -> None:
            assert data.test is not None
            with replacing(path) as staged:
                write_test_rows(staged, data.targets, data.test, found)

        self._on_first_rank(TEST_ROWS, write)

    def _on_first_rank(self, name: str, write: Callable[[Path], None]) -> None:
        with failing_together(self.group, RunError, CheckpointError), writing(self.path / name):
            if self.group.rank == 0:
                write(self.path / name)


@contextmanager
def locked_folder(path: Path, resume: bool, group: Group) -> Iterator[LockedFolder]:
    """Create or reopen a folder, keep other jobs out of it, and load its checkpoint. A collective.

    A new folder is removed again if nothing is written to it.
    """
    with ExitStack() as held:
        with failing_together(group, SettingError, RunError), writing(path):
            if group.rank == 0:
                if path.exists() and not path.is_dir():
                    raise SettingError(f"{setting('out')} {path} is a file. Name a folder.")
                for level in reversed([path, *path.parents]):
                    if not level.exists():
                        held.callback(_remove_if_empty, level)
                path.mkdir(parents=True, exist_ok=True)
                held.enter_context(_locked(path))
                _refuse_to_overwrite(path, resume)
                remove_leftovers(path)
        has_checkpoint = group.rank == 0 and (path / CHECKPOINT).exists()
        first_ranks_path, has_begun = gather_json(group, [str(path), has_checkpoint])[0]
        path = Path(first_ranks_path)
        saved = _read_run(path / CHECKPOINT, group) if has_begun else None
        folder = LockedFolder(path, group, saved)
        del saved  # so that it is freed once the run has taken it
        yield folder


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _read_run(path: Path, group: Group) -> dict[str, Any]:
    """Return a run's checkpoint in today's form."""
    state = load_checkpoint(path, comm=group)
    if not all(isinstance(state.get(key), dict) for key in ("settings", "optimizer", "tally")):
        raise SettingError(
            f"{path} was not written by `fastdist train` or fd.fit. Name another {setting('out')}."
        )
    if state.get("version", 0) > VERSION:
        raise CheckpointError(f"{path} holds a run of a later release. Resume it with a newer fastdist.")
    return run_state(state)


def _refuse_to_overwrite(path: Path, resume: bool) -> None:
    found = [name for name in (CHECKPOINT, MODEL, METRICS, CURVES, TEST_ROWS) if os.path.lexists(path / name)]
    has_begun = CHECKPOINT in found
    if METRICS in found and not has_begun and _are_our_metrics(path / METRICS):
        found.remove(METRICS)  # of a run that died before its first checkpoint
        has_begun = not found
    out, resuming = f"{setting('out')} {path}", setting("resume", True)
    if has_begun and not resume:
        raise SettingError(
            f"{out} already holds a run ({(found or [METRICS])[0]}). Pass {resuming} to continue it, or name "
            "another folder."
        )
    if found and not has_begun:
        raise SettingError(
            f"{out} holds {found[0]} but no {CHECKPOINT}, so a run would start afresh and overwrite it. "
            "Name another folder."
        )


def _are_our_metrics(path: Path) -> bool:
    with path.open("rb") as file:
        first = file.readline(1 << 20)
    try:
        return not first or {"epoch", "step", "train_loss", "weights"} <= json.loads(first).keys()
    except (ValueError, AttributeError, RecursionError):
        return False


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY)
    deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
    try:
        while not _try_lock(descriptor):
            if time.monotonic() > deadline:
                raise RunError(
                    f"another job is training in {path}. Stop it, or name another {setting('out')}."
                )
            time.sleep(0.05)
        yield
    finally:
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # many cluster file systems have no locks; train there all the same
        pass
    return True
