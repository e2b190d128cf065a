"""A run's folder. Only rank 0 touches it, so it need not be on a shared file system."""

import fcntl
import json
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastdist._checkpoint.errors import CheckpointError
from fastdist._comm import Group
from fastdist._comm.agreement import failing_together, gather_json
from fastdist._data.dataset import Dataset
from fastdist._files import remove_leftovers, replacing
from fastdist._training.errors import RunError, SettingError, writing
from fastdist._training.model_file import Trained
from fastdist._training.scores import Evaluation
from fastdist._training.spreadsheets import write_test_rows
from fastdist._wording import setting

CHECKPOINT, MODEL = "checkpoint.safetensors", "model.safetensors"
METRICS, CURVES, TEST_ROWS = "metrics.jsonl", "curves.png", "test_rows.csv"
_LOCK_PATIENCE_SECONDS = 3  # the ranks of a job that was just killed may take a moment to go


@dataclass(frozen=True)
class RunFolder:
    """Its methods are collectives, so that a full disk stops every rank with the one message."""

    path: Path
    group: Group

    def write_metrics(self, history: Sequence[Mapping[str, Any]]) -> None:
        def write(path: Path) -> None:
            with replacing(path) as staged:
                staged.write_text("".join(map(_line, history)))

        self._on_first_rank(METRICS, write)

    def append_metrics(self, metrics: Mapping[str, Any]) -> None:
        def append(path: Path) -> None:
            with path.open("a") as file:
                file.write(_line(metrics))

        self._on_first_rank(METRICS, append)

    def write_model(self, model: Trained) -> None:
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


def _line(metrics: Mapping[str, Any]) -> str:
    return json.dumps(metrics, allow_nan=False) + "\n"


@contextmanager
def locked_folder(path: Path, resume: bool, group: Group) -> Iterator[RunFolder]:
    """Create or reopen the folder, and keep other jobs out of it. A collective."""
    with ExitStack() as held:
        with failing_together(group, SettingError, RunError), writing(path):
            if group.rank == 0:
                if path.exists() and not path.is_dir():
                    raise SettingError(f"{setting('out')} {path} is a file. Name a folder.")
                path.mkdir(parents=True, exist_ok=True)
                held.enter_context(_locked(path))
                _refuse_to_overwrite(path, resume)
                remove_leftovers(path)
        yield RunFolder(Path(gather_json(group, str(path))[0]), group)


def _refuse_to_overwrite(path: Path, resume: bool) -> None:
    found = [name for name in (CHECKPOINT, MODEL, METRICS, CURVES) if (path / name).exists()]
    if found and not resume:
        raise SettingError(
            f"{setting('out')} {path} already holds a run ({found[0]}). Pass {setting('resume', True)} to "
            "continue it, or name another folder."
        )
    if MODEL in found and CHECKPOINT not in found:
        raise SettingError(
            f"{setting('out')} {path} holds {MODEL} but no {CHECKPOINT}, so {setting('resume', True)} "
            "would start afresh and overwrite it. Name another folder."
        )


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    descriptor, deadline = os.open(path, os.O_RDONLY), time.monotonic() + _LOCK_PATIENCE_SECONDS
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
